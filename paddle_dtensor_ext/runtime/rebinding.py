"""Replacing a function of Paddle's that other modules have imported by name."""

import types
from collections.abc import Sequence

from . import native
from .patcher import Adapter, Patcher, routed_through


def wrap_everywhere(patcher: Patcher, homes: Sequence[types.ModuleType], name: str, adapter: Adapter) -> None:
    """Route a function through `adapter` in each module that imported it, and add it to homes that lack it."""
    stock = next((vars(home)[name] for home in homes if callable(vars(home).get(name))), None)
    ours = routed_through(name, stock, adapter)
    if stock is not None:
        rebind = native.load().rebind_in_modules
        rebind(name, stock, ours)
        # By a new search, since modules that are imported meanwhile get ours.
        patcher.callback(rebind, name, ours, stock)
    for home in homes:
        if name not in vars(home):
            patcher.set(home, name, ours)
