"""An exception inside a backward, such as Ctrl-C's, comes out as itself. Paddle makes an OSError of its text."""

import functools
import threading
from collections.abc import Callable
from typing import Any

from paddle.autograd.py_layer import PyLayerBackward
from paddle.base import core

from . import hooks, native
from .patcher import Patcher

_raised = threading.local()
# It runs no Python code, in which a second signal could raise.
keep = functools.partial(setattr, _raised, "error")


def kept(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that Paddle's backward calls."""
    return native.load().reporting(function, keep)


@hooks.BACKWARD_ERRORS.implement
def _apply(patcher: Patcher) -> None:
    patcher.set(PyLayerBackward, "backward", kept(PyLayerBackward.backward))
    patcher.wrap(
        core.eager.Tensor, "_register_backward_hook", lambda stock, self, hook: stock(self, kept(hook))
    )
    for name in ("run_backward", "run_partial_grad"):
        patcher.wrap(core.eager, name, _run)


def _run(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    keep(None)
    try:
        return stock(*args, **kwargs)
    except Exception:
        if vars(_raised).get("error") is None:
            raise
    # Outside the `except`, so that Paddle's error is not shown as its context.
    raise vars(_raised).pop("error")
