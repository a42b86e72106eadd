"""Which of Paddle's modes is on, and stepping out of static mode to work on concrete tensors."""

import contextlib
import inspect
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import paddle
from paddle.base import core, framework
from paddle.base.dygraph import base as dygraph_base
from paddle.jit.sot.utils import paddle_api_config

from ..errors import UnsupportedError
from ..runtime import version

HAS_DISTRIBUTED_PIR = version.NUMBERS >= (3, 0, 0)

# The attributes that keep dy2static from rewriting a function. Ours choose the mode themselves.
UNCONVERTED: dict[str, Any] = vars(paddle.jit.not_to_static(lambda: None))
# The bytecode simulator would also go into each frame that those functions open.
core.eval_frame_skip_file_prefix((f"{Path(__file__).parents[1]}{os.sep}",))


# Sets the simulator's hook on new frames, and returns the last one. While it is set, the simulator also goes
# into the libraries that we call, and fails in some.
swap_simulator: Callable[[Any], Any] = core.set_eval_frame


def leave_unconverted(function: Callable[..., Any]) -> None:
    """Have `paddle.jit.to_static` call `function` as it is, whether it rewrites source or simulates bytecode."""
    vars(function).update(UNCONVERTED)
    if hasattr(paddle_api_config, "add_break_graph_function"):
        paddle_api_config.add_break_graph_function(function)
    else:
        paddle_api_config.add_break_graph_apis([function])


def is_legacy() -> bool:
    """Whether programs are built in the IR that came before PIR."""
    return not framework.in_pir_mode()


def is_converting() -> bool:
    """Whether dygraph code is being turned into a program, by either `to_static`."""
    return bool(dygraph_base.in_to_static_mode())


def require_distributed_pir() -> None:
    """Refuse the programs in which a distributed value would not get lowered."""
    if not HAS_DISTRIBUTED_PIR:
        raise UnsupportedError(
            f"Paddle {version.NAME} has no distributed PIR programs. Use Paddle 3.0 or newer, or dygraph mode."
        )
    if is_legacy():
        raise UnsupportedError(
            "a legacy static program can only be annotated, with shard_tensor and dtensor_from_fn. "
            "Set FLAGS_enable_pir_api=1, or use dygraph mode."
        )
    refuse_plain_to_static()


def refuse_plain_to_static() -> None:
    if is_converting() and not _is_building_dist_model():
        raise UnsupportedError(
            "paddle.jit.to_static(full_graph=True) drops placements, so the result would be a bare local shard. "
            "Use paddle.distributed.to_static, or full_graph=False, which leaves this call in dygraph mode."
        )


def _is_building_dist_model() -> bool:
    # Both run the same converter, so only the caller tells them apart.
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == "paddle.distributed.auto_parallel.static.helper":
            return True
        frame = frame.f_back
    return False


def converted(function: Callable[..., Any]) -> Callable[..., Any]:
    """A user's function as `to_static` would call it, had it not been reached through one of ours."""
    return paddle.jit.dy2static.convert_call_func.convert_call(function) if is_converting() else function


@contextlib.contextmanager
def dygraph() -> Iterator[None]:
    """Dygraph mode. Unlike Paddle's own guard, it leaves the current programs and the name counters alone."""
    if paddle.in_dynamic_mode():
        yield
        return
    tracer = dygraph_base.Tracer()
    with framework._dygraph_guard(tracer):
        tracer._expected_place = place()
        yield


@contextlib.contextmanager
def static() -> Iterator[None]:
    """Static mode."""
    with framework._dygraph_guard(None):
        yield


def place() -> Any:
    """The current device. In PIR mode Paddle's usual function gives an undefined one."""
    return getattr(framework, "_current_expected_place_", framework._current_expected_place)()


def is_on_host() -> bool:
    return isinstance(place(), core.CPUPlace)
