"""Keeping a DistTensor and its views in step, where a dense view would share its memory.

A shard is contiguous, and may come from other ranks, so a slice or a transpose is often a copy. The routes record each
view in csrc/bindings/views.cc, with its base and a `link` that can read it from that, or write it back.
"""

from collections.abc import Iterable
from typing import Any

import paddle

from ..runtime import memory, native, tensors


def forget(tensor: paddle.Tensor) -> None:
    """For a tensor that got another shape or other memory, and so is no longer the view or the base that it was."""
    module = native.load()
    for entry in filter(None, [module.as_view(tensor), *module.views_over(tensor)]):
        entry.forget()


def leave_memory(tensor: paddle.Tensor) -> None:
    """Before the tensor gets other memory. Its base and its views keep the old, and stay in step with each other."""
    if is_linked(tensor):
        heir = tensors.spec_of(tensor).unallocated(memory.dtype_of(tensor))
        native.load().adopt(heir, tensor)
        hand_over(tensor, heir)


def hand_over(tensor: paddle.Tensor, heir: paddle.Tensor) -> None:
    """`heir` becomes the view and the base that `tensor` was."""
    module = native.load()
    # First, since only the aliases that are made afterwards keep the heir's own entry alive.
    if (own := module.as_view(tensor)) is not None:
        if (replaced := module.as_view(heir)) is not None:
            replaced.forget()
        module.record_view(heir, own.base, own.link)
        module.as_view(heir).is_stale = own.is_stale
        own.forget()
    for entry in module.views_over(tensor):
        entry.base = heir


def is_linked(tensor: paddle.Tensor) -> bool:
    return native.load().is_linked(tensor)


def _read_again(view: paddle.Tensor) -> None:
    """At its next use, which all ranks make together."""
    entry = native.load().as_view(view)
    if entry is not None and entry.is_stale:
        entry.is_stale = False
        native.load().set_local(view, tensors.spec_of(view).allocate(memory.dtype_of(view)))
        with paddle.no_grad():
            entry.link.read(entry.base, view)


tensors.restorers.append(_read_again)


def follow_write(tensor: paddle.Tensor) -> None:
    """Bring new values up to the tensor's bases, and down to their other views. All ranks of its mesh call this."""
    if not is_linked(tensor):
        return
    came_from = None
    with paddle.no_grad():
        while True:
            _refresh_views_of(tensor, came_from)
            if (came_from := native.load().as_view(tensor)) is None:
                return
            came_from.link.write(came_from.base, tensor)
            tensor = came_from.base


def follow_changes(versions: Iterable[tuple[paddle.Tensor, int]]) -> None:
    """After code that was given the pieces of these tensors. `versions` is `linked_versions` from before it."""
    version_of = native.load().version_of
    follow_writes([tensor for tensor, version in versions if version_of(tensor) != version])


def follow_writes(written: Iterable[paddle.Tensor]) -> None:
    """For tensors that were all written first. Two may be views of one base, and must not undo each other."""
    module = native.load()
    linked = list(filter(module.is_linked, written))
    # The views come last, each with a copy of what was written to it.
    copies = [(x, memory.copy_of(tensors.local_of(x))) for x in linked if module.as_view(x)]
    for base in (x for x in linked if not module.as_view(x)):
        follow_write(base)
    for view, values in copies:
        memory.copy_into(tensors.local_of(view), values)
        follow_write(view)


def expire_views_of(base: paddle.Tensor) -> None:
    """For a write that passes no operator, as a gradient's do. Each view is read again at its next use."""
    if is_linked(base):
        _refresh_views_of(base, None, is_lazy=True)


def _refresh_views_of(base: paddle.Tensor, skipped: Any, *, is_lazy: bool = False) -> None:
    """This must not communicate, since a view may be alive on one rank and collected on another."""
    module = native.load()
    for entry in module.views_over(base):
        if entry is skipped or (view := entry.tensor()) is None:
            continue
        if is_lazy or entry.link.moves(base) or entry.is_stale or not memory.has_data(base):
            entry.is_stale = True
            module.set_local(view, tensors.spec_of(view).unallocated(memory.dtype_of(view)))
        else:
            entry.link.read(base, view)
        _refresh_views_of(view, None)
