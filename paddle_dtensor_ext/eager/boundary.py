"""Crossing between a rank's local tensor and the DistTensor that it is a piece of."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from ..comm.agreement import Piece, check_replicas, global_shapes
from ..errors import ArgumentTypeError, LayoutError
from ..layout import Layout, Mesh, Placements, Shard
from ..layout.placement import normalize
from ..mapping import scope
from ..runtime import convert, memory, tensors, world
from ..runtime.autograd import Node
from ..runtime.modes import public
from ..runtime.tensors import ShardSpec
from .gradients import (
    GradientRule,
    LocalMeta,
    accumulate_in_one_layout,
    averaged_over,
    local_gradient,
    needs_gradient,
    refuse_second_derivative,
    unshared,
)
from .resharding import reshard_to


@public
def dtensor_from_local(
    local_tensor: paddle.Tensor,
    mesh: Any,
    placements: Sequence[Any],
    *,
    shape: Sequence[int] | None = None,
    check: bool | None = None,
) -> paddle.Tensor:
    """The DistTensor of which `local_tensor` is this rank's piece. It aliases the piece, and is differentiable.

    Without `shape`, the ranks of a sharded tensor exchange their shapes and dtypes, on the host. With it,
    nothing is communicated. `check=True` also compares the values of replicas.

    >>> mesh = dist.ProcessMesh([0, 1], dim_names=["x"])
    >>> list(dtx.dtensor_from_local(paddle.ones([3, 4]), mesh, [dist.Shard(0)], shape=[5, 4]).shape)
    [5, 4]
    """
    return from_piece(local_tensor, convert.as_mesh(mesh), convert.as_placements(placements), shape, check)


@public
def dtensor_to_local(
    dist_tensor: paddle.Tensor, mesh: Any = None, placements: Sequence[Any] | None = None
) -> paddle.Tensor:
    """This rank's piece as a dense tensor. It aliases the piece, communicates nothing, and is differentiable.

    `placements` says how the local gradients are placed, if not as the tensor is: Partial() for a replicated
    weight that each rank applies to its own rows. `mesh`, if given, must be the tensor's.

    >>> mesh = dist.ProcessMesh([0, 1], dim_names=["x"])
    >>> dtx.dtensor_to_local(dtx.shard_tensor(np.arange(5), mesh, [dist.Shard(0)])).tolist()
    [0, 1, 2]
    """
    spec = tensors.spec_of(dist_tensor)
    layout = spec.layout
    if mesh is not None and not convert.as_mesh(mesh).same_grid(layout.mesh):
        raise LayoutError(
            f"the tensor is on {layout.mesh}, not on {convert.as_mesh(mesh)}. Move it with reshard first."
        )
    if not needs_gradient(dist_tensor):
        return spec.unwrap(dist_tensor)
    label = layout.placements
    if placements is not None and not spec.is_placeholder:
        label = normalize(convert.as_placements(placements), layout.mesh, len(layout.shape))
    return to_piece(dist_tensor, spec, label, world.checks_replicas(None))


@public
def full_tensor(dist_tensor: paddle.Tensor) -> paddle.Tensor:
    """A dense copy of the whole value, on every rank of the mesh, each of which calls it. Differentiable.

    >>> mesh = dist.ProcessMesh([0], dim_names=["x"])
    >>> dtx.full_tensor(dtx.shard_tensor(np.arange(3), mesh, [dist.Shard(0)])).tolist()
    [0, 1, 2]
    """
    whole = reshard_to(dist_tensor, tensors.layout_of(dist_tensor).mesh, (), copy=True)
    spec = tensors.spec_of(whole)
    if not needs_gradient(whole):
        return spec.unwrap(whole)
    return to_piece(whole, spec, spec.layout.placements, world.checks_replicas(None))


def from_piece(
    local: Any, mesh: Mesh, placements: Placements, shape: Any, check: bool | None, name: str = ""
) -> paddle.Tensor:
    check = world.checks_replicas(check)
    is_sharded = any(isinstance(placement, Shard) for placement in placements)
    if world.rank() not in mesh:
        return _outside_mesh(local, mesh, placements, shape, is_sharded)

    def checked_piece() -> list[Piece]:
        require_local(local)
        if shape is not None:
            tensors.spec_for(convert.as_layout(shape, mesh, placements)).check_piece(local)
        return [Piece(name, local, placements)]

    if check or (is_sharded and shape is None):
        (found,) = global_shapes(mesh, checked_piece, f"the shape exchange of {name or 'a local tensor'}")
    else:
        require_local(local)
        found = memory.shape_of(local)
    spec = tensors.spec_for(
        convert.layout_from(found if shape is None else convert.as_shape(shape), mesh, placements)
    )
    if check:
        pieces = [Piece(name or "the tensor", local, placements)]
        check_replicas(
            mesh, pieces, "dtensor_from_local", "Place it Partial or Shard, or broadcast it first."
        )
    return wrap_piece(local, spec)


def require_local(local: Any) -> None:
    if not tensors.is_dense(local):
        remedy = (
            "Use reshard on a DistTensor" if tensors.is_dist(local) else "Convert it with paddle.to_tensor"
        )
        raise ArgumentTypeError(
            f"expected a local dense tensor, but got {tensors.describe(local)}. {remedy}."
        )
    tensors.check_has_data(local)


def wrap_piece(local: paddle.Tensor, spec: ShardSpec) -> paddle.Tensor:
    return _FromLocal.record(local, spec) if needs_gradient(local) else spec.wrap(local)


def to_piece(tensor: paddle.Tensor, spec: ShardSpec, label: Placements, check: bool = False) -> paddle.Tensor:
    running = scope.current.get()
    if running is not None and running.mesh is not None and not running.is_manual:
        raise scope.closed_over_error("its argument")
    return _ToLocal.record(
        tensor, spec, GradientRule.of(spec.layout.mesh, spec.layout.placements, label), check
    )


def _outside_mesh(
    local: Any, mesh: Mesh, placements: Placements, shape: Any, is_sharded: bool
) -> paddle.Tensor:
    is_tensor = tensors.is_dense(local)
    if shape is None and is_tensor and not is_sharded and min(memory.shape_of(local), default=0) >= 0:
        shape = memory.shape_of(local)
    layout: Layout = (
        tensors.placeholder_layout(mesh, placements)
        if shape is None
        else convert.as_layout(shape, mesh, placements)
    )
    spec = tensors.spec_for(layout)
    return wrap_piece(local, spec) if is_tensor else spec.unallocated(np.dtype(np.float32))


class _FromLocal(Node):
    @staticmethod
    def forward(ctx: Any, local: paddle.Tensor, spec: ShardSpec) -> paddle.Tensor:
        ctx.set_materialize_grads(False)
        ctx.spec, ctx.meta = spec, LocalMeta.of(local)
        ctx.stand_in = None if memory.has_data(local) else memory.detached(local)
        return spec.wrap(local)

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor | None) -> paddle.Tensor:
        layout = ctx.spec.layout
        if ctx.spec.box is None or gradient is None:
            return ctx.meta.or_zeros(None) if ctx.stand_in is None else ctx.stand_in
        count = averaged_over(layout.mesh, layout.placements, "dtensor_from_local")
        if layout.partials:
            refuse_second_derivative("dtensor_from_local with a Partial placement")
        if needs_gradient(gradient) and tensors.is_dist(gradient):
            return to_piece(
                reshard_to(gradient, layout.mesh, layout.placements, copy=True), ctx.spec, layout.placements
            )
        return unshared(memory.scaled(local_gradient(gradient, layout), 1, count), gradient)


class _ToLocal(Node):
    @staticmethod
    def forward(
        ctx: Any, tensor: paddle.Tensor, spec: ShardSpec, rule: GradientRule, check: bool
    ) -> paddle.Tensor:
        ctx.set_materialize_grads(False)
        ctx.spec, ctx.rule, ctx.check, ctx.meta = spec, rule, check, LocalMeta.of(tensor)
        ctx.input = weakref.ref(tensor)
        return spec.unwrap(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor | None) -> paddle.Tensor:
        spec, layout = ctx.spec, ctx.spec.layout
        if spec.box is None:
            return spec.of_gradient.unallocated(ctx.meta.dtype)
        if tensors.is_dist(gradient):
            # paddle.grad relabels a dense loss as replicated when it is asked about a DistTensor.
            refuse_second_derivative("dtensor_to_local or full_tensor, with respect to a DistTensor")
            gradient = memory.detached(gradient)
        accumulate_in_one_layout(ctx.input())
        arrived, gradient = gradient, ctx.meta.or_zeros(gradient)
        if layout.partials or ctx.rule.reductions:
            refuse_second_derivative("dtensor_to_local with a Partial placement")
            gradient = ctx.rule.apply(gradient, "dtensor_to_local")
        if ctx.check:
            pieces = [Piece("dtensor_to_local: the gradient", gradient, layout.reduced.placements)]
            remedy = "If each rank's gradient is an addend, pass placements with Partial() on that axis."
            check_replicas(layout.mesh, pieces, "the backward of dtensor_to_local", remedy)
        gradient = gradient.clone() if needs_gradient(gradient) else unshared(gradient, arrived)
        return wrap_piece(gradient, spec.of_gradient)
