"""Replacing Paddle's functions and methods so that each change can be undone."""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

# Takes Paddle's function, and then the caller's arguments.
Adapter = Callable[..., Any]


class Patcher(contextlib.ExitStack):
    """Closing it undoes its changes. `callback` adds the undoing of one that is no attribute."""

    def set(self, owner: Any, name: str, value: Any) -> None:
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, value)

    def wrap(self, owner: Any, name: str, adapter: Adapter) -> None:
        """Route one attribute of a class or a module through `adapter`, if this Paddle has it."""
        stock = getattr(owner, name, None)
        if stock is not None:
            self.set(owner, name, _routed(name, stock, adapter))

    def wrap_everywhere(self, homes: Sequence[types.ModuleType], name: str, adapter: Adapter) -> None:
        """Route a function through `adapter` in each module that imported it, and add it to homes that lack it."""
        stock = next((vars(home)[name] for home in homes if callable(vars(home).get(name))), None)
        ours = _routed(name, stock, adapter)
        if stock is not None:
            _rebind(name, stock, ours)
            # By a new search, since modules that are imported meanwhile get ours.
            self.callback(_rebind, name, ours, stock)
        for home in homes:
            if name not in vars(home):
                self.set(home, name, ours)


def _routed(name: str, stock: Any, adapter: Adapter) -> Callable[..., Any]:
    def routed(*args: Any, **kwargs: Any) -> Any:
        return adapter(stock, *args, **kwargs)

    if stock is not None:
        # With Paddle's module name, its dygraph-to-static converter leaves the function's source alone.
        return functools.wraps(stock)(routed)
    routed.__name__ = routed.__qualname__ = name
    routed.__module__, routed.__doc__ = "paddle.distributed", adapter.__doc__
    return routed


def _rebind(name: str, old: Any, new: Any) -> None:
    for module in list(sys.modules.values()):
        if issubclass(type(module), types.ModuleType):
            names = object.__getattribute__(module, "__dict__")  # `vars` would wake a lazily loaded module
            if names.get(name) is old:
                names[name] = new
