"""Clipping sharded gradients by their global norm, on a Paddle that has no sharding rule for the norm.

Its own clip gathers each gradient whole, and ends the process if the shards are uneven.
"""

import functools
from collections.abc import Sequence
from typing import Any

import paddle

from ..comm.transfer import reduce_over
from ..layout import Layout
from ..runtime import hooks, tensors, version, world
from . import optimizers
from .masters import shard_for

# A parameter and its gradient.
Pair = tuple[paddle.Tensor, Any]


@hooks.SHARD_CLIP.implement
def clip_shards_locally(optimizer: Any) -> None:
    clip = optimizers.inner_of(optimizer)._grad_clip
    if not version.HAS_SHARDED_NORM and type(clip) is paddle.nn.ClipGradByGlobalNorm:
        vars(clip).setdefault("_dygraph_clip", functools.partial(_clip, clip))


@paddle.no_grad()
def _clip(clip: Any, pairs: Sequence[Pair]) -> list[Pair]:
    counted = [(p, g) for p, g in pairs if g is not None and getattr(p, "need_clip", True)]
    if not counted or not all(tensors.is_dist(p) and tensors.is_dist(g) for p, g in counted):
        return type(clip)._dygraph_clip(clip, pairs)
    layouts = [tensors.layout_of(p).reduced for p, _ in counted]
    mesh = layouts[0].mesh
    if world.rank() not in mesh or not all(layout.mesh.same_grid(mesh) for layout in layouts):
        return type(clip)._dygraph_clip(clip, pairs)

    shards: list[Any] = [shard_for(p, g) for p, g in counted]
    dtype = "float64" if any(shard.dtype == paddle.float64 for shard in shards) else "float32"
    total = paddle.zeros([], dtype)
    for shard, layout in zip(shards, layouts, strict=True):
        if _is_first_copy(layout) and 0 not in shard.shape:
            total += shard.astype(dtype).square().sum()
    norm = reduce_over(total, mesh, dict.fromkeys(range(len(mesh.shape)), "sum")).sqrt()
    scale = clip.clip_norm / paddle.maximum(norm, paddle.full([], clip.clip_norm, dtype))

    clipped = {
        id(p): tensors.wrap(shard if 0 in shard.shape else shard * scale.astype(shard.dtype), layout)
        for (p, _), shard, layout in zip(counted, shards, layouts, strict=True)
    }
    return [(p, clipped.get(id(p), g)) for p, g in pairs if g is not None]


def _is_first_copy(layout: Layout) -> bool:
    coordinates = layout.mesh.coordinates(world.rank())
    return not any(coordinates[axis] for axis in layout.replica_axes)
