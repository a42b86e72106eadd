"""The same global value in another layout."""

import weakref
from typing import Any

import paddle

from ..comm.transfer import TensorMeta, redistribute, share_meta, transfer
from ..layout import Layout, Mesh, Placements
from ..runtime import memory, tensors, world
from ..runtime.autograd import Node
from .accumulation import accumulate_in_one_layout
from .gradients import (
    LocalMeta,
    averaged_over,
    local_gradient,
    refuse_second_derivative,
)


def reshard(
    tensor: paddle.Tensor, mesh: Mesh, placements: Placements, *, copy: bool = False
) -> paddle.Tensor:
    source = share_meta(tensor, mesh)
    target = tensors.layout_or_placeholder(source.layout.shape, mesh, placements)
    if not source.needs_gradient:
        return _forward(tensor, source, target, copy)
    if tensor.stop_gradient:
        # Only a rank outside the source's mesh gets here, and it must still send the gradient back.
        tensor = tensors.spec_of(tensor).unallocated(source.dtype)
        tensor.stop_gradient = False
    # A copy, or an in-place operator on the result would change the input behind the back of its graph.
    return _Reshard.record(tensor, source, target)


def _forward(tensor: paddle.Tensor, source: TensorMeta, target: Layout, copy: bool) -> paddle.Tensor:
    result = redistribute(tensor, source.layout, target, source.dtype)
    if copy and memory.shares_memory(result, tensor):
        return tensors.wrap(memory.copy_of(result), target)
    return result


class _Reshard(Node):
    @staticmethod
    def forward(ctx: Any, tensor: paddle.Tensor, source: TensorMeta, target: Layout) -> paddle.Tensor:
        ctx.set_materialize_grads(False)
        result = _forward(tensor, source, target, True)
        ctx.input = weakref.ref(tensor)
        ctx.source, ctx.target, ctx.meta = source.layout, target, LocalMeta.of(result)
        ctx.spec, ctx.input_dtype = tensors.spec_of(tensor), memory.dtype_of(tensor)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor | None) -> paddle.Tensor:
        source, target, rank = ctx.source, ctx.target, world.rank()
        averaged_over(source.mesh, source.placements, "reshard")
        accumulate_in_one_layout(ctx.input())
        same_mesh = source.mesh.same_grid(target.mesh)
        if same_mesh and rank in source.mesh and tensors.is_dist(gradient):
            # In one step, so that a Partial gradient is scattered, not reduced whole and then sliced.
            return reshard(gradient, source.mesh, source.reduced.placements, copy=True)
        if not same_mesh:
            refuse_second_derivative("reshard between two meshes")
        # The other mesh cannot see how the gradient arrived, so it is first put in a layout that both know.
        if rank in target.mesh:
            local = ctx.meta.or_zeros(None if gradient is None else local_gradient(gradient, target))
        elif rank in source.mesh:
            local = tensors.spec_for(target.reduced).unallocated(ctx.meta.dtype)
        else:
            return ctx.spec.of_gradient.unallocated(ctx.input_dtype)
        local = transfer(local, target.reduced, source.reduced, ctx.meta.dtype)
        return (
            ctx.spec.of_gradient.unallocated(ctx.input_dtype)
            if local is None
            else ctx.spec.of_gradient.wrap(local)
        )
