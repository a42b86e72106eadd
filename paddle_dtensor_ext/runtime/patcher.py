"""Replacing Paddle's functions and methods so that each change can be undone."""

import contextlib
import functools
from collections.abc import Callable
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
            self.set(owner, name, routed_through(name, stock, adapter))


def routed_through(name: str, stock: Any, adapter: Adapter) -> Callable[..., Any]:
    def routed(*args: Any, **kwargs: Any) -> Any:
        return adapter(stock, *args, **kwargs)

    if stock is not None:
        # With Paddle's module name, its dygraph-to-static converter leaves the function's source alone.
        return functools.wraps(stock)(routed)
    routed.__name__ = routed.__qualname__ = name
    routed.__module__, routed.__doc__ = "paddle.distributed", adapter.__doc__
    return routed
