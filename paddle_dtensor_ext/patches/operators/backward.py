"""Operators whose backward is wrong for a Partial gradient, as a replicated result gets from a sharded batch."""

from typing import Any

import paddle

from ...runtime import tensors, version
from ...runtime.patcher import Patcher
from .operands import layout_of, replicated_on, wrap_operators

_OPERATORS = "divide divide_ expand scatter scatter_ split split_with_num"
_METHODS = "__div__ __truediv__ __rdiv__ __rtruediv__"
if version.NUMBERS < (3,):
    _OPERATORS += " cos cos_ embedding exp exp_ pow pow_ relu relu_ rsqrt rsqrt_ silu sin sin_ square unbind"
    _METHODS += " __pow__"


def apply(patcher: Patcher) -> None:
    wrap_operators(patcher, _OPERATORS, _with_summed_gradient)
    for name in _METHODS.split():
        patcher.wrap(paddle.Tensor, name, _with_summed_gradient)


def _with_summed_gradient(stock: Any, *args: Any, **kwargs: Any) -> Any:
    results = stock(*args, **kwargs)
    for result in results if isinstance(results, list | tuple) else (results,):
        if tensors.is_dist(result) and not result.stop_gradient and not result.is_leaf:
            result.register_hook(_summed)
    return results


def _summed(gradient: paddle.Tensor) -> paddle.Tensor | None:
    layout = layout_of(gradient)
    return replicated_on(gradient, layout.partials) if layout and layout.partials else None
