"""The way for callables that have no recipe: every rank builds the whole result, and keeps its box."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
import xxhash

from ..comm import control
from ..comm.transfer import redistribute
from ..errors import LayoutError
from ..layout import Layout, Mesh, Shape
from ..params import parameters
from ..runtime import convert, memory, tensors, world
from .assigning import as_whole, dtype_of_whole
from .sharding import shard_tensor

_LARGE_BYTES = 64 << 20


def shard_result_of(
    call: Callable[[], Any], mesh: Mesh, layout_for: Callable[[Shape], Layout]
) -> paddle.Tensor:
    """The result of `call` on the mesh's lowest rank. No data moves if every rank has the same."""
    value: Any = None

    def describe() -> list[Any]:
        nonlocal value
        value = call()
        if tensors.is_dist(value):
            return ["a DistTensor", None]
        whole = as_whole(value)
        layout, dtype = layout_for(tuple(whole.shape)), dtype_of_whole(whole)
        return [f"{dtype} of shape {list(layout.shape)}", _digest(whole) if len(ranks) > 1 else None]

    def all_equal(found: list[list[Any]]) -> bool:
        for rank, (kind, _) in zip(ranks, found, strict=True):
            if kind != found[0][0]:
                raise LayoutError(
                    f"fn returned {found[0][0]} on rank {ranks[0]}, but {kind} on rank {rank}. It must return "
                    "the whole tensor on every rank; to return this rank's box, use dtensor_from_callback."
                )
        return all(note == found[0] for note in found)

    alone = world.is_single_process() or world.rank() not in mesh
    ranks = [world.rank()] if alone else sorted(mesh.ranks)
    equal = control.exchange_outcome("tensors", ranks, describe, purpose="dtensor_from_fn", combine=all_equal)
    layout = layout_for(tuple(value.shape if isinstance(value, paddle.Tensor) else np.shape(value)))
    result = shard_tensor(value, mesh, layout.placements) if equal else _from_rank(ranks[0], value, layout)
    whole_bytes = math.prod(layout.shape) * memory.dtype_of(result).itemsize
    if whole_bytes >= _LARGE_BYTES and layout.shard_axes and not tensors.is_dist(value):
        _warn_of_memory()
    return result


def _from_rank(rank: int, value: Any, layout: Layout) -> paddle.Tensor:
    """One rank's value for all. Boxes of different draws would not make up, say, a permutation."""
    is_tensor = isinstance(value, paddle.Tensor)
    if is_tensor and not value.stop_gradient and not value.is_leaf:
        raise LayoutError(
            "the result of fn differs between ranks, so no gradient can flow back through it. "
            "Seed the ranks alike, or detach the result."
        )
    source = convert.layout_from(layout.shape, Mesh.of([1], [rank]), ())
    whole = tensors.wrap(value, source) if is_tensor else shard_tensor(value, source.mesh, [])
    result = redistribute(whole, source, layout, memory.dtype_of(whole))
    if is_tensor and memory.shares_memory(result, value):
        result = tensors.wrap(memory.copy_of(result), layout)
    if tensors.is_parameter(value):
        return parameters.parameter_like(value, result)
    result.stop_gradient = value.stop_gradient if is_tensor else True
    return result


def _digest(whole: Any) -> str | None:
    if isinstance(whole, np.ndarray):
        runs = iter([whole])
    elif memory.has_data(whole):
        runs = (values for _, values in memory.read(whole))
    else:
        return None
    digest = xxhash.xxh3_128()
    for values in runs:
        digest.update(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


@functools.cache
def _warn_of_memory() -> None:
    warnings.warn(
        f"dtensor_from_fn built a tensor of {_LARGE_BYTES >> 20} MiB or more whole on every rank, since only "
        "Paddle's own factories can be made shard by shard. dtensor_from_callback would spare that memory.",
        stacklevel=6,
    )
