"""Turning one layout's local tensor into another's, outside any graph."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import paddle

from ..layout import REPLICATE, Layout, Mesh, Partial, Shard
from ..layout.parts import plan_rounds
from ..layout.transfer import kept_partial_axes
from ..runtime import convert, devices, memory, tensors, world
from . import control, trace
from .transport import current_transport


class TensorMeta(NamedTuple):
    """A DistTensor as every rank of a transfer knows it."""

    layout: Layout
    dtype: np.dtype
    needs_gradient: bool


def ranks_of(first: Mesh, second: Mesh) -> tuple[int, ...]:
    return first.ranks if first.same_grid(second) else tuple(sorted({*first.ranks, *second.ranks}))


def share_meta(tensor: paddle.Tensor, mesh: Mesh) -> TensorMeta:
    """Describe `tensor` before it moves to `mesh`, whose ranks may hold only a placeholder for it."""
    layout, rank = tensors.layout_of(tensor), world.rank()
    source = TensorMeta(
        layout, memory.dtype_of(tensor), paddle.is_grad_enabled() and not tensor.stop_gradient
    )
    ranks = ranks_of(layout.mesh, mesh)
    if len(ranks) == len(layout.mesh.ranks) or rank not in ranks or world.is_single_process():
        return source

    def describe() -> list[object]:
        tensors.local_of(tensor)
        return [layout.shape, source.dtype.name, source.needs_gradient, convert.encode(layout.placements)]

    shape, dtype, needs_gradient, codes = control.exchange_outcome(
        "tensors",
        ranks,
        describe,
        purpose=f"a transfer from {control.name_ranks(layout.mesh.ranks)} to {control.name_ranks(mesh.ranks)}",
        combine=lambda found: found[ranks.index(layout.mesh.ranks[0])],
    )
    layout = convert.layout_from(tuple(shape), layout.mesh, convert.decode(codes))
    return TensorMeta(layout, np.dtype(dtype), needs_gradient)


def reduce_over(local: paddle.Tensor, mesh: Mesh, reductions: Mapping[int, str]) -> paddle.Tensor:
    """All-reduce along each mesh axis by its op, with one collective per op."""
    for op in sorted(set(reductions.values())):
        ranks = mesh.ranks_along(world.rank(), [axis for axis in reductions if reductions[axis] == op])
        if len(ranks) > 1:
            local = current_transport().all_reduce(local, ranks, op)
    return local


def transfer(
    local: paddle.Tensor, source: Layout, target: Layout, dtype: np.dtype, out: paddle.Tensor | None = None
) -> paddle.Tensor | None:
    """This rank's shard under `target`, or None outside its mesh. Every rank of the two meshes calls this.

    The result is `out` if that is given; otherwise it may be `local` itself, when nothing had to move.
    """
    rank = world.rank()
    if rank not in source.mesh and rank not in target.mesh:
        return None
    if trace.active:
        with trace.between(source, target):
            return _transfer(local, source, target, dtype, out)
    return _transfer(local, source, target, dtype, out)


def _transfer(
    local: paddle.Tensor, source: Layout, target: Layout, dtype: np.dtype, out: paddle.Tensor | None
) -> paddle.Tensor | None:
    if source.partials:
        local, source = _reduce(local, source, target)
    result = local if source.matches(target) else _by_collective(local, source, target)
    if result is None:
        return move_boxes(local, source, target, dtype, out)
    if out is None:
        return result
    memory.copy_into(out, result)
    return out


def _reduce(local: paddle.Tensor, source: Layout, target: Layout) -> tuple[paddle.Tensor, Layout]:
    """Reduce the Partial axes that `target` lacks, scattering where it shards along them."""
    rank, mesh, kept = world.rank(), source.mesh, kept_partial_axes(source, target)
    reductions = {axis: partial.op for axis, partial in source.partials.items() if axis not in kept}
    # Axes of one dim must be scattered from the outermost in.
    for dim, axes in enumerate(target.dim_axes if mesh.same_grid(target.mesh) else ()):
        for depth, axis in enumerate(() if source.dealing and source.dealing.dim == dim else axes):
            if axis in reductions and source.dim_axes[dim] == axes[:depth]:
                sizes = source.rule.sizes(memory.shape_of(local)[dim], [mesh.shape[axis]])
                line, op = mesh.ranks_along(rank, [axis]), reductions.pop(axis)
                local = current_transport().reduce_scatter(local, line, op, dim, sizes)
                source = _sharded_along(source, dim, axes[: depth + 1])
    if rank in mesh:
        local = reduce_over(local, mesh, reductions)
    return local, source.replacing(list(reductions), REPLICATE)


def _sharded_along(layout: Layout, dim: int, axes: tuple[int, ...]) -> Layout:
    placements = enumerate(layout.placements)
    return layout.with_placements(
        [Shard(dim, axes.index(axis)) if axis in axes else p for axis, p in placements]
    )


def _by_collective(local: paddle.Tensor, source: Layout, target: Layout) -> paddle.Tensor | None:
    """The result of one all-gather or all-to-all, where the layouts differ by just that."""
    if not source.mesh.same_grid(target.mesh) or source.dealing != target.dealing:
        return None
    changed = [axis for axis, p in enumerate(source.placements) if p != target.placements[axis]]
    before, after = source.placements[changed[0]], target.placements[changed[0]]
    if not isinstance(before, Shard) or isinstance(after, Partial):
        return None
    axes = source.dim_axes[before.dim]
    if sorted(axes) != changed:
        return None
    ranks, sizes = source.mesh.ranks_along(world.rank(), axes), source.sizes(before.dim)
    if all(target.placements[axis] == REPLICATE for axis in axes):
        return current_transport().all_gather(local, ranks, before.dim, sizes)
    if isinstance(after, Shard) and after.dim != before.dim and target.dim_axes[after.dim] == axes:
        if source.dim_axes[after.dim] or target.dim_axes[before.dim]:
            return None
        return current_transport().all_to_all(
            local, ranks, after.dim, target.sizes(after.dim), before.dim, sizes
        )
    return None


def move_boxes(
    local: paddle.Tensor, source: Layout, target: Layout, dtype: np.dtype, out: paddle.Tensor | None
) -> paddle.Tensor | None:
    """`transfer` by sends and receives alone, which serve any boxes."""
    rank = world.rank()
    rounds = plan_rounds(source, target, rank)
    if out is None and rank in target.mesh:
        device = devices.device_of(local) if rank in source.mesh else devices.current()
        out = memory.allocate(target.box(rank).shape, dtype, device)
    if out is not None and rounds[0].fill is not None:
        memory.fill(out, rounds[0].fill)
    into = local if out is None else out
    for plan in rounds:
        current_transport().move(local, plan.sends, into, plan.receives, ranks_of(source.mesh, target.mesh))
    return out


def redistribute(tensor: paddle.Tensor, source: Layout, target: Layout, dtype: np.dtype) -> paddle.Tensor:
    """`transfer` from DistTensor to DistTensor."""
    local = transfer(tensors.local_of(tensor), source, target, dtype)
    held = tensors.spec_for(target)
    return held.unallocated(dtype) if local is None else held.wrap(local)
