"""Keeping a DistTensor and its views in step, where a dense view would share its memory.

A shard is contiguous, and may come from other ranks, so a slice or a transpose is often a copy. The routes record each
view in csrc/bindings/views.cc, with its base and a `link` that can read it from that, or write it back.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import paddle

from ..errors import ArgumentError
from ..runtime import devices, memory, native, tensors
from ..runtime.autograd import without_data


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
    module = native.load()
    written = [tensor for tensor, version in versions if module.version_of(tensor) != version]
    if not written:
        return
    identities = set(map(module.identity, written))
    for view in written:
        if any(
            module.identity(x) in identities and not memory.shares_memory(x, view) for x in _bases_of(view)
        ):
            raise ArgumentError(
                "the function wrote to two arguments, of which one is a view of the other, but their pieces share no "
                "memory. Pass the base alone, and take the view inside."
            )
    follow_writes(written)


def follow_writes(written: Iterable[paddle.Tensor]) -> None:
    """For tensors that were all written first, in an order that the ranks agree on."""
    module = native.load()
    families: dict[int, list[paddle.Tensor]] = {}
    for tensor in {module.identity(x): x for x in written if module.is_linked(x)}.values():
        families.setdefault(module.identity([tensor, *_bases_of(tensor)][-1]), []).append(tensor)
    for first, *others in families.values():
        # Following one refreshes the others, which would undo what was written to them.
        copies = [memory.copy_of(tensors.local_of(other)) for other in others]
        follow_write(first)
        for other, values in zip(others, copies, strict=True):
            memory.copy_into(tensors.local_of(other), values)
            follow_write(other)


def _bases_of(tensor: paddle.Tensor) -> Iterator[paddle.Tensor]:
    while (entry := native.load().as_view(tensor)) is not None:
        yield (tensor := entry.base)


def expire_views_of(base: paddle.Tensor) -> None:
    """Before or after a write that passes no operator, as a gradient's do. A copy is read again at its next use."""
    if is_linked(base):
        _refresh_views_of(base, None, is_lazy=True)


def _refresh_views_of(base: paddle.Tensor, skipped: Any, *, is_lazy: bool = False) -> None:
    """This must not communicate, since a view may be alive on one rank and collected on another."""
    for entry in native.load().views_over(base):
        if entry is skipped or (view := entry.tensor()) is None:
            continue
        is_local = not (entry.link.moves(base) or entry.is_stale) and memory.has_data(base)
        if is_local and not is_lazy:
            entry.link.read(base, view)
        elif not (is_local and memory.shares_memory(view, base)):
            entry.is_stale = True
            # Of one element, since an empty shard counts as having its data as long as it has a device.
            stand_in = memory.allocate((1,), memory.dtype_of(view), devices.device_of(view))
            native.load().set_local(view, without_data(stand_in))
        _refresh_views_of(view, None, is_lazy=is_lazy)
