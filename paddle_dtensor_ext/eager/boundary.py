"""Crossing between a rank's local tensor and the DistTensor that it is a piece of."""

import weakref
from typing import Any

import numpy as np
import paddle

from ..comm.agreement import Piece, check_replicas, global_shapes
from ..errors import LayoutError
from ..layout import Layout, Mesh, Placements, Shape
from ..layout.placement import is_sharded, normalize
from ..runtime import convert, devices, memory, tensors, world
from ..runtime.autograd import Node
from ..runtime.tensors import ShardSpec
from .accumulation import accumulate_in_one_layout
from .gradients import (
    GradientRule,
    LocalMeta,
    averaged_over,
    local_gradient,
    needs_gradient,
    refuse_second_derivative,
    unshared,
)
from .resharding import reshard

ADDEND_REMEDY = "If each rank's gradient is an addend, pass placements with Partial() on that axis."


def from_local(
    local: Any,
    mesh: Mesh,
    placements: Placements,
    shape: Any,
    check: bool,
    name: str = "a local tensor",
) -> paddle.Tensor:
    if world.rank() not in mesh:
        return _outside_mesh(local, mesh, placements, None if shape is None else convert.as_shape(shape))

    def checked_piece() -> list[Piece]:
        tensors.require_dense(local)
        if shape is not None:  # read here, so that a bad one on one rank raises on all
            tensors.spec_for(convert.layout_from(convert.as_shape(shape), mesh, placements)).check_piece(
                local
            )
        return [Piece("", local, placements)]

    if check or (shape is None and is_sharded(placements)):
        (found,) = global_shapes(mesh, checked_piece, f"the shape exchange of {name}")
    else:
        tensors.require_dense(local)
        found = memory.shape_of(local)
    spec = tensors.spec_for(
        convert.layout_from(found if shape is None else convert.as_shape(shape), mesh, placements)
    )
    if check:
        remedy = "Place it Partial or Shard, or broadcast it first."
        check_replicas(mesh, [Piece("the tensor", local, placements)], "dtensor_from_local", remedy)
    return wrap_piece(local, spec)


def to_local(
    tensor: paddle.Tensor, mesh: Mesh | None = None, label: Placements | None = None
) -> paddle.Tensor:
    """`label` says how the local gradients are placed."""
    spec = tensors.spec_of(tensor)
    require_mesh(spec.layout, mesh)
    if not needs_gradient(tensor):
        return spec.unwrap(tensor)
    rule = gradient_rule(spec.layout, None if spec.is_placeholder else label)
    return _ToLocal.record(tensor, spec, rule, world.checks_replicas(None))


def full_tensor(tensor: paddle.Tensor) -> paddle.Tensor:
    return to_local(reshard(tensor, tensors.layout_of(tensor).mesh, (), copy=True))


def whole_gradient(gradient: paddle.Tensor) -> paddle.Tensor:
    """A DistTensor as a dense tensor's gradient. Outside its mesh that is zero, as it is through an operator."""
    if (spec := tensors.spec_of(gradient)).box is None:
        return LocalMeta(spec.layout.shape, memory.dtype_of(gradient), devices.current()).or_zeros(None)
    return full_tensor(gradient)


def require_mesh(layout: Layout, mesh: Mesh | None) -> None:
    if mesh is not None and not mesh.same_grid(layout.mesh):
        raise LayoutError(f"the tensor is on {layout.mesh}, not on {mesh}. Move it with reshard first.")


def gradient_rule(layout: Layout, label: Placements | None) -> GradientRule:
    label = layout.placements if label is None else normalize(label, layout.mesh, len(layout.shape))
    return GradientRule.of(layout.mesh, layout.placements, label)


def wrap_piece(local: paddle.Tensor, spec: ShardSpec) -> paddle.Tensor:
    return _FromLocal.record(local, spec) if needs_gradient(local) else spec.wrap(local)


def _outside_mesh(local: Any, mesh: Mesh, placements: Placements, shape: Shape | None) -> paddle.Tensor:
    is_tensor = tensors.is_dense(local)
    if shape is None and is_tensor and not is_sharded(placements):
        shape = memory.shape_of(local)
    spec = tensors.spec_for(tensors.layout_or_placeholder(shape, mesh, placements))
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
            return to_local(reshard(gradient, layout.mesh, layout.placements, copy=True))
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
        if tensors.is_dist(gradient):  # as a user's PyLayer may return
            is_global = tensors.layout_of(gradient).shape == layout.shape
            placements = layout.reduced.placements if is_global else ()
            gradient = to_local(reshard(gradient, layout.mesh, placements))
        accumulate_in_one_layout(ctx.input())
        arrived, gradient = gradient, ctx.meta.or_zeros(gradient)
        if layout.partials or ctx.rule.reductions:
            refuse_second_derivative("dtensor_to_local with a Partial placement")
            gradient = ctx.rule.apply(gradient, "dtensor_to_local")
        if ctx.check:
            ctx.rule.check(gradient, "", "dtensor_to_local", ADDEND_REMEDY)
        gradient = gradient.clone() if needs_gradient(gradient) else unshared(gradient, arrived)
        return wrap_piece(gradient, spec.of_gradient)
