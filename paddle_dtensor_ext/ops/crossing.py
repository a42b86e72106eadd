"""Between a DistTensor and the dense piece that a kernel takes or gives, with the gradient's way back.

Kernels run in Paddle's dense graph, between one node that enters it and one that leaves. Every rank builds the
same graph, so Paddle runs the backward's collectives in one order. A rank with nothing to do therefore runs the
kernel too, on one row of filler, and drops what comes out.
"""

import functools
import os
import weakref
from typing import Any

import numpy as np
import paddle

from ..comm import trace
from ..comm.trace import Cause
from ..comm.transfer import move_boxes, transfer
from ..eager.accumulation import accumulate_in_one_layout
from ..eager.gradients import needs_gradient, unshared
from ..errors import GradientError, LayoutError
from ..layout import Layout, Partial, Shape
from ..layout.blocks import in_blocks
from ..layout.rules import Port, needs_communication
from ..runtime import devices, introspection, memory, native, tensors, world
from ..runtime.autograd import Node

_SUM = Partial()


class Crossing:
    """One tensor, laid out as `outer`, and the `port` at which a kernel sees it. Get one from `crossing_for`.

    A dense tensor counts as replicated. A weight's gradient stays Partial, to be reduced once in a step.
    With `fills`, a rank outside the mesh makes filler for the kernel.
    """

    def __init__(
        self, outer: Layout, port: Port, dtype: np.dtype, is_dense: bool, is_weight: bool, fills: bool = False
    ) -> None:
        rank = world.rank()
        self.outer, self.port, self.dtype = outer, port, dtype
        self.is_dense, self.is_weight, self.fills = is_dense, is_weight, fills
        self.native, self.spec = native.load(), tensors.spec_for(outer)
        self.is_member = rank in outer.mesh
        self.idles = self.is_member and port.idles(rank)
        self.shape = outer.shape
        if self.is_member or fills:
            self.shape = in_blocks(port.layout, port.block).box(outer.mesh.ranks[0] if fills else rank).shape
        sizes = zip(self.shape, port.block, port.layout.dim_axes, strict=True)
        self.padded_shape = tuple(size or (block if axes else 0) for size, block, axes in sizes)
        self.moves = port.is_shifted or not outer.matches(port.layout)
        self.communicates = port.is_shifted or needs_communication(outer, port.layout)
        # Whether the piece is the shard itself.
        self.is_plain = self.is_member and not self.moves and not self.idles
        kept = [axis for axis in port.gradient.partials if is_weight and axis not in outer.partials]
        self.gradient_spec = tensors.spec_for(outer.reduced.replacing(kept, _SUM))
        self.has_plain_gradient = self.is_plain and port.gradient.matches(self.gradient_spec.layout)
        self.averaged = outer.mesh.size([axis for axis, p in port.layout.partials.items() if p.op == "avg"])

    def piece_of(self, tensor: paddle.Tensor, cause: Cause) -> paddle.Tensor:
        """Outside any graph. A rank outside the mesh gets a stand-in without data."""
        if not self.is_member:
            return memory.detached(tensor) if self.is_dense and not self.fills else self.stand_in()
        local = memory.detached(tensor) if self.is_dense else self.spec.unwrap(tensor)
        if self.is_plain:
            return local
        with trace.because(cause):
            return self.fetch(local, self.outer, self.port.layout)

    def labelled(self, piece: paddle.Tensor, cause: Cause) -> paddle.Tensor:
        """The inverse of `piece_of`."""
        if self.is_plain and (result := self.spec.try_wrap(piece)) is not None:
            return result
        if not self.is_member:
            return self.spec.unallocated(self.dtype)
        if memory.shape_of(piece) != self.padded_shape:
            raise LayoutError(
                f"{cause.operator} gave rank {world.rank()} a piece of shape {list(memory.shape_of(piece))}, where "
                f"its rule says {list(self.padded_shape)}. Correct the rule; testing.check_rule tries it."
            )
        with trace.because(cause):
            return self.spec.wrap(self.deliver(piece, self.port.layout, self.outer))

    def stand_in(self) -> paddle.Tensor:
        if self.fills:
            return memory.fill(self.zeros(), 0 if self.dtype.kind in "iu" else 1)
        return tensors.spec_for(self.outer.replicated).unallocated(self.dtype)

    def fetch(self, local: paddle.Tensor, source: Layout, inner: Layout) -> paddle.Tensor:
        """From a shard under `source` to the kernel's piece under `inner`."""
        dtype = memory.dtype_of(local)
        local = transfer(local, source, inner, dtype)
        if self.port.is_shifted:
            local = self._shifted(local, inner, in_blocks(inner, self.port.block))
        if self.shape == self.padded_shape:
            return local
        return memory.fill(
            memory.allocate_like(local, self.padded_shape), self.port.filler if dtype.kind in "iu" else 1
        )

    def deliver(self, piece: paddle.Tensor, inner: Layout, target: Layout) -> paddle.Tensor:
        """The inverse of `fetch`."""
        if 0 in self.shape or (self.idles and inner.partials):
            device = devices.device_of(piece)
            piece = memory.fill(memory.allocate(self.shape, memory.dtype_of(piece), device), 0)
        elif not memory.is_contiguous(piece):
            piece = memory.detached(piece).contiguous()
        if self.port.is_shifted:
            piece = self._shifted(piece, in_blocks(inner, self.port.block), inner)
        return transfer(piece, inner, target, memory.dtype_of(piece))

    @staticmethod
    def _shifted(local: paddle.Tensor, source: Layout, target: Layout) -> paddle.Tensor:
        with trace.between(source, target):
            return move_boxes(local, source, target, memory.dtype_of(local), None)

    def zeros(self, shape: Shape | None = None) -> paddle.Tensor:
        return memory.fill(memory.allocate(shape or self.padded_shape, self.dtype, devices.current()), 0)


crossing_for: "functools._lru_cache_wrapper[Crossing]" = functools.lru_cache(maxsize=8192)(Crossing)
os.register_at_fork(after_in_child=crossing_for.cache_clear)


class Visit:
    """What the two nodes of one call share.

    `passing` lists the axes on which a weight's gradient came in Partial, and went through the kernel so.
    `released` holds gathered weights whose memory was given back until the backward needs it.
    """

    __slots__ = ("passing", "released")

    def __init__(self, passes: bool) -> None:
        self.passing: tuple[int, ...] | None = () if passes else None
        self.released: list[tuple[paddle.Tensor, paddle.Tensor, Crossing, int]] = []

    def release(self, piece: paddle.Tensor, weight: paddle.Tensor, crossing: Crossing) -> None:
        module = crossing.native
        if crossing.is_member and module.is_saved(piece):
            self.released.append((piece, weight, crossing, module.version_of(weight)))
            module.set_local(piece, module.without_data(piece))

    def gather_again(self, cause: Cause) -> None:
        for piece, weight, crossing, version in self.released:
            if crossing.native.version_of(weight) != version:
                raise GradientError(
                    f"{cause.operator}: the weight {weight.name!r} changed in place after the forward used it. "
                    "Run the backward first."
                )
            if not memory.has_data(piece):
                crossing.native.set_local(piece, crossing.piece_of(weight, cause))


def enter(
    tensor: paddle.Tensor, crossing: Crossing, cause: Cause, visit: Visit | None = None
) -> paddle.Tensor:
    """The piece of a tensor that needs a gradient, through a node of its own."""
    accumulate_in_one_layout(tensor)
    return _Enter.record(tensor, crossing, _placed(cause), visit)


# By the id of a tensor: a weak reference, its place, and for each crossing the piece that entered, and its version.
_entered: dict[int, tuple[Any, tuple[int, int], dict[Crossing, tuple[paddle.Tensor, int | None]]]] = {}


def enter_shared(tensor: paddle.Tensor, crossing: Crossing, cause: Cause) -> paddle.Tensor:
    """`enter`, with one node for all operators that take the tensor alike. Their gradients are added, then moved.

    An activation that had to move is kept too, as long as it lives. A leaf is not: anyone may write to it.
    """
    module, identity = crossing.native, id(tensor)
    found = _entered.get(identity)
    if found is not None and found[1] == _place_of(tensor) and crossing in found[2]:
        position, version = found[2][crossing]
        is_current = version is not None and version == module.version_of(tensor)
        return module.in_graph_at(position if is_current else crossing.piece_of(tensor, cause), position)
    piece = enter(tensor, crossing, cause)
    if crossing.is_member:
        node = _place_of(tensor)
        if found is None or found[1] != node:
            found = _entered[identity] = weakref.ref(tensor, lambda _: _entered.pop(identity, None)), node, {}
        if crossing.moves and not crossing.is_weight and not tensor.is_leaf:
            found[2][crossing] = module.in_graph_at(piece, piece), module.version_of(tensor)
        else:
            found[2][crossing] = module.without_data(piece), None
    return piece


def _place_of(tensor: paddle.Tensor) -> tuple[int, int]:
    """In the graph and in memory. Assigning `.data` changes only the second."""
    module = native.load()
    return module.node_address(tensor), module.address_of(tensor)


def leave(
    piece: paddle.Tensor, crossing: Crossing, cause: Cause, visit: Visit | None = None
) -> paddle.Tensor:
    if needs_gradient(piece):
        return _Leave.record(piece, crossing, _placed(cause), visit)
    return crossing.labelled(piece, cause)


def _placed(cause: Cause) -> Cause:
    if not trace.active:
        return cause
    return (trace.current_cause() or cause)._replace(place=introspection.callers_line()[:2])


def _backward_of(cause: Cause, reason: str) -> Cause:
    return Cause(f"{cause.operator} backward", reason, "", cause.place)


class _Enter(Node):
    @staticmethod
    def forward(
        ctx: Any, tensor: paddle.Tensor, crossing: Crossing, cause: Cause, visit: Any
    ) -> paddle.Tensor:
        ctx.materialize_grads = False
        ctx.call = crossing, cause, visit
        piece = crossing.piece_of(tensor, cause)
        return crossing.stand_in() if crossing.is_dense and not crossing.is_member else piece

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor | None) -> paddle.Tensor | None:
        crossing, cause, visit = ctx.call
        spec, port, passing = crossing.gradient_spec, crossing.port, visit and visit.passing
        if gradient is None:
            return None
        if paddle.is_grad_enabled():
            return _enter_backward_in_graph(gradient, crossing, cause)
        is_plain = crossing.has_plain_gradient and not passing and not crossing.is_dense
        if is_plain and (result := spec.try_wrap(gradient)) is not None:
            return result
        source = port.gradient
        if passing:
            source, spec = (
                source.replacing(passing, _SUM),
                tensors.spec_for(spec.layout.replacing(passing, _SUM)),
            )
        if not crossing.is_member:
            return (
                crossing.zeros(crossing.outer.shape)
                if crossing.is_dense
                else spec.unallocated(crossing.dtype)
            )
        with trace.because(_backward_of(cause, "the operand's gradient takes the operand's layout")):
            local = crossing.deliver(gradient, source, spec.layout)
        return local if crossing.is_dense else spec.wrap(local)


class _Leave(Node):
    @staticmethod
    def forward(
        ctx: Any, piece: paddle.Tensor, crossing: Crossing, cause: Cause, visit: Any
    ) -> paddle.Tensor:
        ctx.materialize_grads = False
        ctx.call, ctx.retained = (crossing, cause), visit
        return crossing.labelled(piece, cause)

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor | None) -> paddle.Tensor:
        (crossing, cause), visit = ctx.call, ctx.retained
        if not crossing.is_member:
            return crossing.stand_in()
        if visit is not None and visit.released:
            visit.gather_again(
                _backward_of(cause, "a weight that is split over the batch's axis is gathered again")
            )
        spec = tensors.spec_or_none(gradient)
        if spec is crossing.gradient_spec and crossing.has_plain_gradient and visit is None:
            is_quick = crossing.averaged == 1 and not paddle.is_grad_enabled()
            if is_quick and (piece := crossing.native.gradient_piece(gradient)) is not None:
                return piece
        source, inner = spec.layout if spec else crossing.outer.replicated, crossing.port.gradient
        if visit is not None and visit.passing is not None:
            passing = [axis for axis in inner.replica_axes if source.placements[axis] == _SUM]
            visit.passing = () if paddle.is_grad_enabled() else tuple(passing)
            inner = inner.replacing(visit.passing, _SUM)
        if gradient is None and not crossing.port.sparse and not crossing.outer.dims_with_empty_shards():
            return crossing.zeros()
        if gradient is not None and needs_gradient(gradient):
            return _leave_backward_in_graph(gradient, source, crossing, cause)
        if gradient is None or not memory.has_data(gradient):
            # Paddle drops an empty shard's gradient, and this rank must still take part.
            source = source if spec else crossing.outer.reduced
            local = memory.fill(
                memory.allocate(source.box(world.rank()).shape, crossing.dtype, devices.current()), 0
            )
        else:
            local = spec.unwrap(gradient) if spec else gradient
        with trace.because(_backward_of(cause, "the result's gradient takes the result's layout")):
            local = crossing.fetch(local, source, inner)
        return unshared(memory.scaled(local, 1, crossing.averaged), gradient)


def _enter_backward_in_graph(gradient: paddle.Tensor, crossing: Crossing, cause: Cause) -> paddle.Tensor:
    """For a second derivative: the backward of entering is a leaving.

    Where the operand stayed Partial, every rank has the whole gradient, so each takes an equal share of what returns.
    """
    port = crossing.port
    inner = port.gradient.replacing(list(port.layout.partials), Partial("avg"))
    dual = port._replace(layout=inner, gradient=inner.reduced)
    result = leave(gradient, crossing_for(crossing.outer.reduced, dual, crossing.dtype, False, False), cause)
    if not crossing.is_dense:
        return result
    whole = crossing_for(crossing.outer, Port.plain(crossing.outer), crossing.dtype, False, False)
    return enter(result, whole, cause) if needs_gradient(result) else whole.piece_of(result, cause)


def _leave_backward_in_graph(
    gradient: paddle.Tensor, source: Layout, crossing: Crossing, cause: Cause
) -> paddle.Tensor:
    port = crossing.port
    dual = port._replace(
        layout=port.gradient, gradient=port.gradient.replacing(list(port.layout.partials), _SUM)
    )
    piece = enter(
        gradient, crossing_for(source, dual, crossing.dtype, not tensors.is_dist(gradient), False), cause
    )
    return piece / crossing.averaged
