"""Between a DistTensor and the dense piece that a kernel takes or gives, with the gradient's way back.

Kernels run in Paddle's dense graph, between one node that enters it and one that leaves. Every rank builds the
same graph, so Paddle runs the backward's collectives in one order. A rank with nothing to do therefore runs the
kernel too, on one row of filler, and drops what comes out.
"""

import functools
import os
import weakref
from collections.abc import Callable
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
from ..runtime import backward_errors, convert, devices, introspection, memory, native, tensors, world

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
            piece = self.native.packed(piece)
        if self.port.is_shifted:
            piece = self._shifted(piece, in_blocks(inner, self.port.block), inner)
        return transfer(piece, inner, target, memory.dtype_of(piece))

    @staticmethod
    def _shifted(local: paddle.Tensor, source: Layout, target: Layout) -> paddle.Tensor:
        with trace.between(source, target):
            return move_boxes(local, source, target, memory.dtype_of(local), None)

    def in_native(self, passage: Any, link: Any = None) -> Any:
        """For a shortcut. See csrc/bindings/shortcut.cc."""
        spec = self.spec.native if self.is_plain else None
        return self.native.Crossing(spec, convert.DTYPE_CODES[self.dtype], passage, link)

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


def entry(crossing: Crossing, cause: Cause, visit: Visit | None = None, *, is_shared: bool = False) -> Any:
    """The native Passage into the dense graph. See csrc/bindings/passage.h."""
    is_plain = crossing.has_plain_gradient and visit is None and not crossing.is_dense
    return crossing.native.Passage(
        True,
        functools.partial(_backward, _enter_backward, crossing, _placed(cause), visit),
        backward_errors.keep,
        crossing.gradient_spec.native if is_plain else None,
        id(crossing) if is_shared and crossing.is_member else 0,
        None,
    )


def way_out(crossing: Crossing, cause: Cause, visit: Visit | None = None) -> Any:
    """The native Passage out of it. A backward that does not retain the graph frees `visit`."""
    is_plain = crossing.has_plain_gradient and visit is None and crossing.averaged == 1
    return crossing.native.Passage(
        False,
        functools.partial(_backward, _leave_backward, crossing, _placed(cause), None),
        backward_errors.keep,
        crossing.gradient_spec.native if is_plain else None,
        0,
        visit,
    )


def enter(
    tensor: paddle.Tensor,
    crossing: Crossing,
    cause: Cause,
    visit: Visit | None = None,
    *,
    is_shared: bool = False,
) -> paddle.Tensor:
    """The piece of a tensor that needs a gradient.

    If `is_shared`, all operators that take the tensor alike have one node. Their gradients are added, then moved.
    """
    accumulate_in_one_layout(tensor)
    if not crossing.is_member:
        piece = crossing.stand_in()
    elif is_shared and crossing.moves and not crossing.is_weight and not tensor.is_leaf:
        piece = _moved_once(tensor, crossing, cause)
    else:
        piece = crossing.piece_of(tensor, cause)
    return entry(crossing, cause, visit, is_shared=is_shared).cross(tensor, piece)


# By the id of a tensor: a weak reference, the state that it was in, and its piece for each crossing.
_moved: dict[int, tuple[Any, tuple[int, int, int], dict[Crossing, paddle.Tensor]]] = {}


def _moved_once(tensor: paddle.Tensor, crossing: Crossing, cause: Cause) -> paddle.Tensor:
    """An activation that had to move is kept as long as it lives. A leaf is not: anyone may write to it."""
    module, identity = crossing.native, id(tensor)
    state = module.node_address(tensor), module.address_of(tensor), module.version_of(tensor)
    found = _moved.get(identity)
    if found is None or found[1] != state:
        found = _moved[identity] = weakref.ref(tensor, lambda _: _moved.pop(identity, None)), state, {}
    if crossing not in found[2]:
        found[2][crossing] = crossing.piece_of(tensor, cause)
    return memory.detached(found[2][crossing])


def leave(
    piece: paddle.Tensor, crossing: Crossing, cause: Cause, visit: Visit | None = None
) -> paddle.Tensor:
    if not needs_gradient(piece):
        return crossing.labelled(piece, cause)
    return way_out(crossing, cause, visit).cross(piece, crossing.labelled(memory.detached(piece), cause))


def _placed(cause: Cause) -> Cause:
    if not trace.active:
        return cause
    return (trace.current_cause() or cause)._replace(place=introspection.callers_line()[:2])


def _backward_of(cause: Cause, reason: str) -> Cause:
    return Cause(f"{cause.operator} backward", reason, "", cause.place)


def _backward(
    backward: Callable[..., paddle.Tensor | None],
    crossing: Crossing,
    cause: Cause,
    visit: Visit | None,
    gradient: paddle.Tensor | None,
    creates_graph: bool,
    retained: Visit | None,
) -> paddle.Tensor | None:
    with paddle.set_grad_enabled(creates_graph):
        return backward(gradient, crossing, cause, visit or retained)


def _enter_backward(
    gradient: paddle.Tensor | None, crossing: Crossing, cause: Cause, visit: Visit | None
) -> paddle.Tensor | None:
    spec, port, passing = crossing.gradient_spec, crossing.port, visit.passing if visit else None
    if gradient is None:
        return None
    if paddle.is_grad_enabled():
        return _enter_backward_in_graph(gradient, crossing, cause)
    source = port.gradient
    if passing:
        source, spec = (
            source.replacing(passing, _SUM),
            tensors.spec_for(spec.layout.replacing(passing, _SUM)),
        )
    if not crossing.is_member:
        return crossing.zeros(crossing.outer.shape) if crossing.is_dense else spec.unallocated(crossing.dtype)
    with trace.because(_backward_of(cause, "the operand's gradient takes the operand's layout")):
        local = crossing.deliver(gradient, source, spec.layout)
    return local if crossing.is_dense else spec.wrap(local)


def _leave_backward(
    gradient: paddle.Tensor | None, crossing: Crossing, cause: Cause, visit: Visit | None
) -> paddle.Tensor:
    if not crossing.is_member:
        return crossing.stand_in()
    if visit is not None and visit.released:
        visit.gather_again(
            _backward_of(cause, "a weight that is split over the batch's axis is gathered again")
        )
    spec = tensors.spec_or_none(gradient)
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
