"""An optimizer's step on this rank's shards, where Paddle's operators would gather them whole or mislabel them."""

import contextlib
import functools
import types
from collections.abc import Iterator, Sequence
from typing import Any

import paddle
from paddle.optimizer import SGD, Adam, Momentum

from ..comm.transfer import reduce_over
from ..layout.layout import Layout
from ..runtime import hooks, memory, tensors, version, world
from . import optimizers
from .masters import shard_for

# A parameter and its gradient.
Pair = tuple[paddle.Tensor, Any]

_WITHOUT_RULE = (Momentum,) if version.NUMBERS >= (3,) else (Momentum, SGD, Adam)


@hooks.SHARD_UPDATE.implement
def update_shards_locally(optimizer: Any) -> None:
    inner = optimizers.inner_of(optimizer)
    has_rule = all(type(inner)._append_optimize_op is not kind._append_optimize_op for kind in _WITHOUT_RULE)
    if has_rule and not any(map(_is_partial, optimizers.parameters_of(inner))):
        return

    def update(self: Any, block: Any, given: Any) -> Any:
        parameter, gradient = given["params"] if isinstance(given, dict) else given
        if _is_partial(parameter):
            # Some operators reduce it themselves. In the others every addend would take the whole step.
            gradient_spec = tensors.spec_of(parameter).of_gradient
            reduced = gradient_spec.unallocated(memory.dtype_of(parameter))
            local = shard_for(reduced, parameter)
            parameter._set_impl(reduced if local is None else gradient_spec.wrap(local))
        held = (
            [parameter, *optimizers.state_of(self, parameter).values()] if tensors.is_dist(parameter) else []
        )
        if has_rule or not held or not all(map(tensors.is_dist, (gradient, *held))) or not _alike(held):
            return type(self)._append_optimize_op(self, block, given)
        pair = parameter, shard_for(parameter, gradient)
        if pair[1] is None or (0 in memory.shape_of(parameter) and not isinstance(self, Adam)):
            return None
        with _as_local(held):
            return type(self)._append_optimize_op(
                self, block, given | {"params": pair} if isinstance(given, dict) else pair
            )

    vars(inner).setdefault("_append_optimize_op", types.MethodType(update, inner))


def _is_partial(parameter: Any) -> bool:
    return tensors.is_dist(parameter) and any(placement.is_partial() for placement in parameter.placements)


def _alike(held: Sequence[paddle.Tensor]) -> bool:
    """Whether each has the first's layout, or is a replicated scalar such as a power of beta."""
    layouts = list(map(tensors.layout_of, held))
    return all(
        each.matches(layouts[0].reduced) or (each.shape == (1,) and not each.shard_axes) for each in layouts
    )


@contextlib.contextmanager
def _as_local(held: Sequence[paddle.Tensor]) -> Iterator[None]:
    """Inside, each of these DistTensors is its own shard."""
    originals = [paddle.Tensor() for _ in held]
    for original, tensor in zip(originals, held, strict=True):
        original._set_impl(tensor)
        tensor._set_impl(tensors.local_of(original))
    try:
        yield
    finally:
        for original, tensor in zip(originals, held, strict=True):
            tensor._set_impl(original)


@hooks.SHARD_CLIP.implement
def clip_shards_locally(optimizer: Any) -> None:
    """Paddle 2.6's clip by the global norm gathers each gradient, and ends the process on uneven shards."""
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
