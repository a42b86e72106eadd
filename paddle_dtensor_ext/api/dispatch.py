"""The one place where the mode is chosen."""

from collections.abc import Callable
from typing import Any, TypeVar

import paddle

from ..runtime import modes
from ..static import programs, values

_T = TypeVar("_T")


def by_mode(eager: _T, static: _T) -> _T:
    return eager if paddle.in_dynamic_mode() else static


def by_operand(eager: Callable[..., Any], static: Callable[..., Any], operand: Any, *args: Any) -> Any:
    """Call one of the two. A concrete tensor, such as `static.run` returns, is no part of a program being built."""
    if paddle.in_dynamic_mode():
        return eager(operand, *args)
    if isinstance(operand, paddle.Tensor) and not programs.is_converting():
        with modes.dygraph():
            return eager(operand, *args)
    programs.require_distributed_pir()
    return static(values.captured(operand), *args)
