"""An optimizer's moments and master weights."""

from collections.abc import Sequence
from typing import Any

import paddle

from ..eager.assigning import as_whole, fill_from_whole
from ..errors import LayoutError, UnsupportedError
from ..params import clipping, optimizers
from ..params.masters import shard_for
from ..runtime import memory, tensors
from . import optimizer_state


def create_state(optimizer: Any, parameters: Sequence[paddle.Tensor] | None = None) -> None:
    """Create the state that is missing, shard by shard and without a step; by default, of all it trains."""
    if optimizers.fuses_tensors(optimizer):
        raise UnsupportedError(
            "this optimizer fuses its tensors, and only its first step lays their state out. "
            "Switch tensor fusion off, or take a step first."
        )
    if parameters is None:
        parameters = [p for p in optimizers.parameters_of(optimizer) if not p.stop_gradient]
    optimizer_state.create(optimizer, parameters, _assign)
    optimizer_state.update_shards_locally(optimizer, shard_for)
    clipping.clip_shards_locally(optimizer, shard_for)


def _assign(target: paddle.Tensor, value: Any) -> None:
    """`set_value`, but it casts."""
    layout, is_dist = tensors.layout_of(target), tensors.is_dist(value)
    value = (
        shard_for(target, _of_shape(value, layout.shape))
        if is_dist
        else _of_shape(as_whole(value), layout.shape)
    )
    local = tensors.writable_local(target)
    if local is not None and is_dist:
        memory.copy_into(local, value)
    elif local is not None:
        fill_from_whole(local, layout, value)


def _of_shape(value: Any, shape: tuple[int, ...]) -> Any:
    if tuple(value.shape) != shape:
        raise LayoutError(
            f"the optimizer was given state of shape {list(value.shape)} where it needs {list(shape)}. "
            "Give set_state_dict the whole state of this model."
        )
    return value
