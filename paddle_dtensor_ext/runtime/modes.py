"""Stepping between Paddle's dygraph and static modes, and keeping its JIT out of our functions."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import paddle
from paddle.base import core, framework
from paddle.base.dygraph.base import Tracer
from paddle.jit.sot.utils import paddle_api_config

from ..errors import DTensorError, name_in
from . import devices, hooks

_P = ParamSpec("_P")
_R = TypeVar("_R")
_calls = threading.local()

# The attributes that keep dy2static from rewriting a function.
UNCONVERTED: dict[str, Any] = vars(paddle.jit.not_to_static(lambda: None))
# Sets the bytecode simulator's hook on new frames, and returns the last one. While it is set, the simulator also
# goes into the libraries that we call, and fails in some.
swap_simulator: Callable[[Any], Any] = core.set_eval_frame


@hooks.JIT_OPT_OUT.implement
def leave_unconverted(function: Callable[..., Any]) -> None:
    """Have `paddle.jit.to_static` call `function` as it is, whether it rewrites source or simulates bytecode."""
    vars(function).update(UNCONVERTED)
    # The simulator would also go into each frame that the function opens.
    core.eval_frame_skip_file_prefix((f"{Path(__file__).parents[1]}{os.sep}",))
    if hasattr(paddle_api_config, "add_break_graph_function"):
        paddle_api_config.add_break_graph_function(function)
    else:
        paddle_api_config.add_break_graph_apis([function])


def entry_point(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """For a function that users call: the JIT stays out of it, and its errors start with its name."""

    @functools.wraps(function)
    def entry(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        simulator = swap_simulator(None)
        try:
            if hooks.awaits_first_use:
                hooks.enable_all((hooks.When.FIRST_USE,))
            return function(*args, **kwargs)
        except DTensorError as error:
            name_in(error, function.__name__)
            raise
        finally:
            if simulator is not None:
                swap_simulator(simulator)

    leave_unconverted(entry)
    return entry


def eager_entry_point(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """`entry_point` for a function of concrete tensors, which works the same while static mode is on."""

    @functools.wraps(function)
    def eagerly(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        outer = running_calls()
        try:
            _calls.running = (*outer, {})
            with dygraph():
                return function(*args, **kwargs)
        finally:
            _calls.running = outer

    return entry_point(eagerly)


def running_calls() -> tuple[dict[str, Any], ...]:
    """A place for notes in each of this thread's unfinished `eager_entry_point`s, outermost first."""
    return getattr(_calls, "running", ())


def dygraph() -> contextlib.AbstractContextManager[Any]:
    """Dygraph mode. Unlike Paddle's own guard, it leaves the current programs and the name counters alone."""
    return contextlib.nullcontext() if paddle.in_dynamic_mode() else _with_new_tracer()


@contextlib.contextmanager
def _with_new_tracer() -> Iterator[None]:
    tracer = Tracer()
    with framework._dygraph_guard(tracer):
        tracer._expected_place = devices.current_place()
        yield


def static() -> contextlib.AbstractContextManager[None]:
    return framework._dygraph_guard(None)
