"""Paddle runs its final hooks, and drops them, at the end of any backward: also one that is started inside another."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from paddle.base import core

from ..runtime import backward_errors, hooks
from ..runtime.patcher import Patcher

# For each inner backward that is running, the hooks that it has set off. Paddle's list is the process's too.
_waiting: list[list[Callable[[], Any]]] = []


@hooks.FINAL_HOOKS.implement
def _apply(patcher: Patcher) -> None:
    def add(stock: Any, hook: Callable[[], Any]) -> None:
        stock(backward_errors.kept(lambda: _waiting[-1].append(hook) if _waiting else hook()))

    patcher.wrap(core.eager, "_add_backward_final_hook", add)


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    _waiting.append([])
    try:
        yield
    finally:
        for hook in _waiting.pop():
            core.eager._add_backward_final_hook(hook)
