"""Reducing many Partial tensors in few collectives."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import paddle

from ..layout import Box, Layout, Shard
from ..runtime import memory, tensors, world
from .transfer import redistribute, reduce_over
from .transport import current_transport

BUCKET_BYTES = 25 << 20

# A tensor, and the layout that it is to have.
Request = tuple[paddle.Tensor, Layout]


def reduced(requests: Sequence[Request]) -> Iterator[tuple[paddle.Tensor, paddle.Tensor]]:
    """Each tensor with its result, a bucket at a time. The buckets follow from global shapes, so ranks agree."""
    groups: dict[tuple[Any, ...], list[Request]] = {}
    for tensor, target in requests:
        source = tensors.layout_of(tensor)
        kind = source.mesh, memory.dtype_of(tensor), tuple(source.partials.items()), _kind_of(source, target)
        groups.setdefault(kind, []).append((tensor, target))
    for (mesh, dtype, _, collective), group in groups.items():
        for bucket in _buckets(group):
            if collective is None or len(bucket) == 1 or world.rank() not in mesh:
                results = [
                    redistribute(tensor, tensors.layout_of(tensor), target, dtype)
                    for tensor, target in bucket
                ]
            else:
                results = _reduce_together(bucket, collective == "reduce_scatter")
            yield from zip((tensor for tensor, _ in bucket), results, strict=True)


def _kind_of(source: Layout, target: Layout) -> str | None:
    """The one collective that does it, if there is one."""
    if target.matches(source.reduced):
        return "all_reduce"
    (axis, *others), placement = source.partials, target.placements[next(iter(source.partials))]
    if others or not isinstance(placement, Shard) or source.dim_axes[placement.dim] or placement.factor > 1:
        return None
    return "reduce_scatter" if target.matches(source.replacing([axis], placement)) else None


def _buckets(group: Sequence[Request]) -> Iterator[list[Request]]:
    bucket: list[Request] = []
    total = 0
    for tensor, target in group:
        source = tensors.layout_of(tensor)
        size = (
            math.prod(source.shape) * memory.dtype_of(tensor).itemsize // source.mesh.size(source.shard_axes)
        )
        if size >= BUCKET_BYTES // 4:  # its collective costs less than copying it in and out
            yield [(tensor, target)]
            continue
        if bucket and total + size > BUCKET_BYTES:
            yield bucket
            bucket, total = [], 0
        bucket.append((tensor, target))
        total += size
    if bucket:
        yield bucket


def _reduce_together(bucket: Sequence[Request], scatters: bool) -> list[paddle.Tensor]:
    rank, source = world.rank(), tensors.layout_of(bucket[0][0])
    reductions = {axis: partial.op for axis, partial in source.partials.items()}
    receivers = source.mesh.ranks_along(rank, list(reductions)) if scatters else (rank,)
    parts = [
        [
            (tensor, target.box(peer).relative_to(tensors.layout_of(tensor).box(rank)))
            for tensor, target in bucket
        ]
        for peer in receivers
    ]
    sizes = [sum(box.size for _, box in own) for own in parts]
    flat = memory.allocate_like(bucket[0][0], [sum(sizes)])
    ordered = list(itertools.chain(*parts))
    for (tensor, box), window in zip(ordered, _windows(flat, [box for _, box in ordered]), strict=True):
        memory.copy_box(window, Box.whole(box.shape), tensors.local_of(tensor), box)
    if scatters:
        (reduction,) = reductions.values()
        flat = current_transport().reduce_scatter(flat, receivers, reduction, 0, sizes)
    else:
        flat = reduce_over(flat, source.mesh, reductions)
    windows = _windows(flat, [target.box(rank) for _, target in bucket])
    return [
        tensors.wrap(memory.copy_of(window), target)
        for window, (_, target) in zip(windows, bucket, strict=True)
    ]


def _windows(flat: paddle.Tensor, boxes: Sequence[Box]) -> Iterator[paddle.Tensor]:
    dtype, start = memory.dtype_of(flat), 0
    for box in boxes:
        yield memory.reinterpret(flat, start * dtype.itemsize, box.shape, dtype)
        start += box.size
