"""The edge of the public functions: the mode is decided here, and errors get the function's name."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import paddle

from ..errors import DTensorError, name_in
from ..static import programs

_P = ParamSpec("_P")
_R = TypeVar("_R")


def in_any_mode(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """For functions on concrete tensors, which work the same while static mode is on."""

    def on_concrete_tensors(*args: Any, **kwargs: Any) -> _R:
        with programs.dygraph():
            return function(*args, **kwargs)

    return _entry(function, on_concrete_tensors)


def public(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """For functions that take part in a graph. In static mode, their namesake in `programs` runs."""
    return _entry(function, lambda *args, **kwargs: in_programs(function.__name__)(*args, **kwargs))


def in_each_mode(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """For functions whose one body serves both dygraph mode and programs."""
    return _entry(function, function)


def in_programs(name: str) -> Any:
    # On first use, since that package builds on the dygraph functions.
    return getattr(importlib.import_module("..static.entry_points", __package__), name)


def _entry(function: Callable[_P, _R], in_static_mode: Callable[..., _R]) -> Callable[_P, _R]:
    @functools.wraps(function)
    def entry(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        simulator = programs.swap_simulator(None)
        try:
            return (function if paddle.in_dynamic_mode() else in_static_mode)(*args, **kwargs)
        except DTensorError as error:
            name_in(error, function.__name__)
            raise
        finally:
            if simulator is not None:
                programs.swap_simulator(simulator)

    programs.leave_unconverted(entry)
    return entry
