"""The functions of paddle.distributed that take a shard with a split factor for one box."""

import copy
from collections.abc import Callable
from typing import Any

import paddle
import paddle.distributed as dist
from paddle.base import core
from paddle.distributed.auto_parallel import api

from ..eager import assigning, resharding
from ..eager.sharding import sharded_value
from ..runtime import convert, hooks, tensors, version
from ..runtime.patcher import Patcher
from ..runtime.rebinding import wrap_everywhere

# By the id of a tensor: that tensor, and its copy.
_Copies = dict[int, tuple[paddle.Tensor, paddle.Tensor]]


@hooks.FUSED_TENSORS.implement
def _apply(patcher: Patcher) -> None:
    if version.HAS_SPLIT_FACTOR:
        wrap_everywhere(patcher, (dist,), "save_state_dict", _save)
        wrap_everywhere(patcher, (dist,), "load_state_dict", _load)
        wrap_everywhere(patcher, (api, dist), "reshard", _reshard)


def _reshard(stock: Callable[..., Any], dist_tensor: Any, mesh: Any, placements: Any) -> Any:
    if paddle.in_dynamic_mode() and (spec := tensors.supported_spec(dist_tensor)):
        tensors.restore(dist_tensor)
        shards = (each for each in placements if isinstance(each, core.Shard))
        if spec.layout.dealing or any(shard.get_split_factor() > 1 for shard in shards):
            grid = convert.as_mesh(mesh)
            # Paddle's own code may pass more placements than the mesh has axes.
            return resharding.reshard(dist_tensor, grid, convert.as_placements(placements[: len(grid.shape)]))
    return stock(dist_tensor, mesh, placements)


def _save(stock: Callable[..., Any], state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    return stock(_without_factors(state_dict, {}), *args, **kwargs)


def _load(stock: Callable[..., Any], state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    copies: _Copies = {}
    result = stock(_without_factors(state_dict, copies), *args, **kwargs)
    for tensor, loaded in copies.values():
        assigning.set_value(tensor, loaded)
    return result


def _without_factors(item: Any, copies: _Copies) -> Any:
    """With a plainly sharded copy for each such tensor; `item` itself if it holds none."""
    if isinstance(item, dict):
        found = {key: _without_factors(value, copies) for key, value in item.items()}
        if all(found[key] is value for key, value in item.items()):
            return item
        item = copy.copy(item)
        item.update(found)
        return item
    spec = tensors.supported_spec(item)
    if spec is None or spec.layout.dealing is None or spec.box is None or not tensors.has_values(item):
        return item
    if id(item) not in copies:
        plain = spec.layout.without_factor
        copies[id(item)] = item, sharded_value(item, plain.mesh, plain.placements)
        copies[id(item)][1].name = item.name
    return copies[id(item)][1]
