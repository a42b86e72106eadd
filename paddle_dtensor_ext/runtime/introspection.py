"""What Paddle offers no way to ask, and we read from the interpreter instead. Each function says why."""

import gc
import inspect
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

_LIBRARIES = ("paddle", "paddle_dtensor_ext", "contextlib", "decorator", "functools")
_WRAPPERS = ("entry", "eagerly", "routed", "wrapper", "fun", "__impl__", "_decorate_function")


def instances_of(kind: type) -> "weakref.WeakValueDictionary[int, Any]":
    """By id. Paddle lists neither its optimizers nor its leaves, and a hook sees only the later ones.

    It searches the whole heap, so call it once, when that hook is turned on.
    """
    # Not isinstance, which would ask each proxy for its __class__.
    return weakref.WeakValueDictionary(
        {id(each): each for each in gc.get_objects() if issubclass(type(each), kind)}
    )


def is_in_paddle_grad() -> bool:
    """Whether the innermost backward is `paddle.grad`. A tensor's hooks are not told, and run for both kinds."""
    for frame in _callers():
        if frame.f_globals["__name__"].startswith("paddle.") and frame.f_code.co_name in ("grad", "backward"):
            return frame.f_code.co_name == "grad"
    return False


def is_building_dist_model() -> bool:
    """`dist.to_static` calls `jit.to_static` and sets no flag, and may have begun before any hook was on."""
    helper = "paddle.distributed.auto_parallel.static.helper"
    return any(frame.f_globals.get("__name__") == helper for frame in _callers())


def initializer_inside(function: Any) -> Any:
    """What Paddle's `shard_tensor` wrapped in `function`, or None. It keeps no other reference to it."""
    is_wrapper = inspect.isfunction(function) and "origin_hook" in function.__code__.co_freevars
    return inspect.getclosurevars(function).nonlocals["origin_hook"] if is_wrapper else None


def is_mixed_operands_error(error: Exception) -> bool:
    """Whether a static op refused a dense value beside a distributed one. That has no class, and leaves no op.

    It only chooses the message of an error that is raised either way.
    """
    return "dist attri" in str(error)


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def callers_line() -> tuple[str, int, str]:
    """The innermost file and line outside Paddle and this package, and the function of theirs that it called.

    Python's own `stacklevel` counts frames, and the depth of Paddle's between us and the user is not known.
    """
    called = ""
    for frame in _callers():
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            return frame.f_code.co_filename, frame.f_lineno, called
        called = frame.f_code.co_name if frame.f_code.co_name not in _WRAPPERS else called
    return "", 0, called
