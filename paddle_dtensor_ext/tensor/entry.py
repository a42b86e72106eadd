"""The edge of the public functions: the mode is decided here, and errors get the function's name."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import paddle

from ..errors import DTensorError, UnsupportedError

_P = ParamSpec("_P")
_R = TypeVar("_R")


def name_in(error: DTensorError, function: str) -> None:
    """Start the message with the innermost public function that the error passed through."""
    if not vars(error).get("named") and error.args:
        vars(error)["named"] = True
        if not str(error).startswith(function):
            error.args = (f"{function}: {error}",)


def in_any_mode(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """For functions on concrete tensors, which work the same while static mode is on."""

    @functools.wraps(function)
    def entry(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        try:
            return function(*args, **kwargs)
        except DTensorError as error:
            name_in(error, function.__name__)
            raise

    return entry


def public(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """For functions that take part in a graph."""

    @functools.wraps(function)
    def entry(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if not paddle.in_dynamic_mode():
            raise UnsupportedError("this needs dygraph mode. Call paddle.disable_static() first.")
        return function(*args, **kwargs)

    return in_any_mode(entry)
