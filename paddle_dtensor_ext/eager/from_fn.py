"""dtensor_from_fn: Paddle's factories make only a shard; any other callable runs whole on every rank."""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle

from ..comm import control
from ..comm.agreement import digest
from ..comm.transfer import redistribute
from ..errors import LayoutError
from ..fill import shards
from ..fill.factories import read_factory_call
from ..layout import Layout, Sharding
from ..params import parameters
from ..runtime import convert, memory, tensors
from .sharding import shard_tensor

_LARGE_BYTES = 64 << 20


def from_fn(
    fn: Callable[..., Any], target: Sharding, args: Sequence[Any], kwargs: dict[str, Any]
) -> paddle.Tensor:
    call = read_factory_call(fn, args, kwargs)
    if call is None:
        return shard_result_of(lambda: fn(*args, **kwargs), target)
    layout = convert.layout_from(*target.with_shape(call.shape))
    result = shards.from_formula(call.formula, layout, call.dtype, call.device, call.seed, "dtensor_from_fn")
    result.stop_gradient = not call.requires_grad
    return result


def shard_result_of(call: Callable[[], Any], sharding: Sharding) -> paddle.Tensor:
    """The result of `call` on the mesh's lowest rank. No data moves if every rank has the same."""
    value: Any = None

    def describe() -> list[Any]:
        nonlocal value
        value = call()
        if tensors.is_dist(value):
            return ["a DistTensor", None]
        whole = shards.as_whole(value)
        layout, dtype = convert.layout_from(*sharding.with_shape(whole.shape)), memory.dtype_of_values(whole)
        is_compared = len(ranks) > 1 and (isinstance(whole, np.ndarray) or memory.has_data(whole))
        return [f"{dtype} of shape {list(layout.shape)}", digest(whole) if is_compared else None]

    def all_equal(found: list[list[Any]]) -> bool:
        for rank, (kind, _) in zip(ranks, found, strict=True):
            if kind != found[0][0]:
                raise LayoutError(
                    f"fn returned {found[0][0]} on rank {ranks[0]}, but {kind} on rank {rank}. It must return "
                    "the whole tensor on every rank; to return this rank's box, use dtensor_from_callback."
                )
        return all(each == found[0] for each in found)

    ranks = control.peers_in(sharding.mesh)
    equal = control.exchange_outcome("tensors", ranks, describe, purpose="dtensor_from_fn", combine=all_equal)
    layout = convert.layout_from(
        *sharding.with_shape(value.shape if isinstance(value, paddle.Tensor) else np.shape(value))
    )
    result = (
        shard_tensor(value, layout.mesh, layout.placements) if equal else _from_rank(ranks[0], value, layout)
    )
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
    source = convert.on_one_rank(layout.shape, rank)
    whole = tensors.wrap(value, source) if is_tensor else shard_tensor(value, source.mesh, ())
    result = redistribute(whole, source, layout, memory.dtype_of(whole))
    if is_tensor and memory.shares_memory(result, value):
        result = tensors.wrap(memory.copy_of(result), layout)
    if tensors.is_parameter(value):
        return parameters.parameter_like(value, result)
    result.stop_gradient = value.stop_gradient if is_tensor else True
    return result


@functools.cache
def _warn_of_memory() -> None:
    warnings.warn(
        f"dtensor_from_fn built a tensor of {_LARGE_BYTES >> 20} MiB or more whole on every rank, since only "
        "Paddle's own factories can be made shard by shard. dtensor_from_callback would spare that memory.",
        stacklevel=7,
    )
