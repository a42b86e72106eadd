"""Keeping a DistTensor and its views in step, where a dense view would share its memory.

A shard is contiguous, and may come from other ranks, so a slice or a transpose is often a copy.
"""

import weakref
from typing import Any, Protocol

import paddle

from ..runtime import memory, native, tensors


class Link(Protocol):
    """How a view was made from its base."""

    @property
    def moves(self) -> bool: ...

    def read(self, base: paddle.Tensor, view: paddle.Tensor) -> None: ...

    def write(self, base: paddle.Tensor, view: paddle.Tensor) -> None: ...


class _View:
    __slots__ = ("__weakref__", "base", "is_stale", "link", "own")

    def __init__(self, base: paddle.Tensor, link: Link) -> None:
        self.base, self.link = base.detach(), link
        self.own: Any = None
        self.is_stale = False


# By the identity of the view. An entry lives as long as the view's DistTensor does.
_views: "weakref.WeakValueDictionary[int, _View]" = weakref.WeakValueDictionary()


def record(view: paddle.Tensor, base: paddle.Tensor, link: Link) -> None:
    module, entry = native.load(), _View(base, link)
    module.attach(view, entry)
    entry.own = module.WeakTensor(view)
    _views[module.identity(view)] = entry


def forget(tensor: paddle.Tensor) -> None:
    """For a tensor that got another shape or other memory, and so is no longer the view or the base that it was."""
    identity = native.load().identity
    for key, entry in list(_views.items()):
        if identity(tensor) in (key, identity(entry.base)):
            del _views[key]


def hand_over(tensor: paddle.Tensor, heir: paddle.Tensor) -> None:
    """`heir` becomes the view and the base that `tensor` was."""
    identity = native.load().identity
    # First, since only the aliases that are made afterwards keep the heir's own entry alive.
    if (own := _views.pop(identity(tensor), None)) is not None:
        record(heir, own.base, own.link)
    for entry in list(_views.values()):
        if identity(entry.base) == identity(tensor):
            entry.base = heir.detach()


def is_linked(tensor: paddle.Tensor) -> bool:
    identity = native.load().identity
    return identity(tensor) in _views or any(
        identity(each.base) == identity(tensor) for each in _views.values()
    )


def _read_again(view: paddle.Tensor) -> None:
    """At its next use, which all ranks make together."""
    entry = _views.get(native.load().identity(view))
    if entry is not None and entry.is_stale:
        entry.is_stale = False
        native.load().set_local(view, tensors.spec_of(view).allocate(memory.dtype_of(view)))
        with paddle.no_grad():
            entry.link.read(entry.base, view)


tensors.restorers.append(_read_again)


def follow_write(tensor: paddle.Tensor) -> None:
    """Bring new values up to the tensor's bases, and down to their other views. All ranks of its mesh call this."""
    if not _views:
        return
    identity, came_from = native.load().identity, None
    with paddle.no_grad():
        while True:
            _refresh_views_of(tensor, came_from)
            if (came_from := _views.get(identity(tensor))) is None:
                return
            came_from.link.write(came_from.base, tensor)
            tensor = came_from.base


def _refresh_views_of(base: paddle.Tensor, skipped: _View | None) -> None:
    """This must not communicate, since a view may be alive on one rank and collected on another."""
    module = native.load()
    address = module.identity(base)
    for entry in [
        each for each in _views.values() if each is not skipped and module.identity(each.base) == address
    ]:
        if (view := entry.own.get()) is None:
            continue
        if entry.link.moves or entry.is_stale or not memory.has_data(base):
            entry.is_stale = True
            module.set_local(view, tensors.spec_of(view).unallocated(memory.dtype_of(view)))
        else:
            entry.link.read(base, view)
        _refresh_views_of(view, None)
