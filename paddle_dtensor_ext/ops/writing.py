"""Operators that change a tensor in place."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import paddle
from paddle.base import core

from ..comm import trace
from ..comm.trace import Cause
from ..comm.transfer import redistribute, transfer
from ..eager import views
from ..eager.gradients import needs_gradient
from ..errors import ArgumentError, UnsupportedError
from ..layout.rules import Operand, Plan
from ..runtime import memory, native, tensors
from .crossing import Crossing, leave

# The places of the operands that these overwrite, for calls that have no rule to say so.
_WRITTEN = {
    "assign_out_": (1,),
    "batch_norm": (1, 2),
    "_setitem_dygraph": (0,),
    "__setitem__": (0,),
    "where_": (1,),
}


def is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__")


def leaf_error(name: str) -> ArgumentError:
    return ArgumentError(
        f"{name}: a leaf that needs a gradient cannot change in place. Use the form without the underscore, or "
        "paddle.no_grad()."
    )


def is_legacy(op: Any) -> bool:
    """Such an operator has another's name and its own arguments, among which may be its results."""
    return getattr(op, "__self__", None) is core.eager.ops.legacy


def has_gradient(name: str) -> bool:
    return name not in ("copy_", "tensor_copy", "_copy_to", "numpy", "_getitem_from_offset")


def written_operands(name: str, plan: Plan | None, operands: Sequence[Operand]) -> Sequence[int]:
    if plan and plan.rule.writes:
        return [at for at, x in enumerate(operands) if x in plan.rule.writes]
    if name == "where_" or (plan is None and name in _WRITTEN):
        return _WRITTEN[name]
    return (0,) if is_in_place(name) else ()


def write_back(
    name: str, target: paddle.Tensor, piece: paddle.Tensor, crossing: Crossing, cause: Cause
) -> bool:
    """Make `target` what the kernel left in `piece`. It keeps its layout and its memory where it can.

    Returns whether the kernel had written to its shard, so that nothing was left to do but tell its views.
    """
    module, is_tracked = native.load(), needs_gradient(piece) and not piece.is_leaf
    is_same = tuple(target.shape) == crossing.outer.shape and memory.dtype_of(target) == crossing.dtype
    is_same = is_same and name != "set_"  # which changes the strides, and not the memory
    if is_same and not is_tracked and crossing.is_plain and memory.shares_memory(piece, target):
        views.follow_write(target)
        return True
    if is_tracked and target.is_leaf and not target.stop_gradient:
        is_tracked, piece = False, memory.detached(piece)
    value = leave(piece, crossing, cause)
    if not tensors.is_dist(target) and (is_tracked or not is_same or not crossing.is_member):
        if crossing.is_member and not memory.is_contiguous(target):
            raise UnsupportedError(
                f"{name}: a strided view of a dense tensor cannot take a DistTensor's gradient. Replicate its base "
                "with shard_tensor first."
            )
        target._set_impl(
            tensors.wrap(memory.detached(target), crossing.outer.replicated) if is_same else value
        )
    if not is_same:
        views.forget(target)
        module.adopt(target, value)
    elif crossing.is_member:
        _store(target, value, cause)
        views.follow_write(target)
    if is_tracked:
        module.take_place_in_graph(target, value)
    return False


def _store(target: paddle.Tensor, value: paddle.Tensor, cause: Cause) -> None:
    spec, source = tensors.spec_or_none(target), tensors.layout_of(value)
    layout, local = spec.layout if spec else source.replicated, tensors.local_of(value)
    if is_written := memory.shares_memory(local, target):
        if source.matches(layout):
            return
        local = memory.copy_of(local)
    with trace.because(
        cause._replace(reason="a tensor that is changed in place keeps its layout", advice="")
    ):
        transfer(local, source, layout, memory.dtype_of(value), out=memory.detached(target))
    if not is_written:
        memory.mark_written(target)


def replayable(
    op: Any, attributes: Any, pieces: Sequence[paddle.Tensor], args: Any, kwargs: Any
) -> Callable[[paddle.Tensor], Any]:
    """A kernel's call, as a function of its first piece. It holds no graph, and none of that piece's data."""
    if attributes is not None:
        return lambda piece: op(piece, *attributes)
    module, others = native.load(), list(map(memory.detached, pieces[1:]))
    first = module.without_data(memory.detached(pieces[0]))
    args, kwargs = _frozen(module.substitute(args, kwargs, [first, *others]))
    return lambda piece: module.call_with(op, args, kwargs, [piece, *others])


def _frozen(value: Any) -> Any:
    """With its own lists, since the caller may go on to change theirs."""
    if isinstance(value, dict):
        return {key: _frozen(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_frozen, value))
    return value


class ViewLink(NamedTuple):
    """A view operator's call, to be run again. `replay` gives the dense view of the base's piece."""

    base: Crossing
    replay: Callable[[paddle.Tensor], paddle.Tensor]
    view: Crossing
    cause: Cause

    def moves(self, base: paddle.Tensor) -> bool:
        return self.base.communicates or self.view.moves or not _has_layout_of(base, self.base)

    def read(self, base: paddle.Tensor, view: paddle.Tensor) -> None:
        piece = self.replay(self._piece_of(base, self.base))
        _store(view, self.view.labelled(piece, self.cause), self.cause)

    def write(self, base: paddle.Tensor, view: paddle.Tensor) -> None:
        piece = self._piece_of(base, self.base)
        window, values = self.replay(piece), self._piece_of(view, self.view)
        if not memory.shares_memory(window, values):
            memory.copy_into(window, values)
            memory.mark_written(base)
        if self.base.moves or not _has_layout_of(base, self.base):
            layout = self.base.port.layout
            _store(base, tensors.wrap(self.base.deliver(piece, layout, layout), layout), self.cause)

    def _piece_of(self, tensor: paddle.Tensor, crossing: Crossing) -> paddle.Tensor:
        if not _has_layout_of(tensor, crossing):
            with trace.because(self.cause):
                tensor = redistribute(tensor, tensors.layout_of(tensor), crossing.outer, crossing.dtype)
        return crossing.piece_of(tensor, self.cause)


def _has_layout_of(tensor: paddle.Tensor, crossing: Crossing) -> bool:
    """A gradient changes its layout in place, as when it is reduced."""
    return tensors.layout_of(tensor).matches(crossing.outer)
