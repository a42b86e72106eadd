"""Paddle's own save_state_dict and load_state_dict get a copy without it in place of a tensor with a split factor."""

import copy
from collections.abc import Callable
from typing import Any

import paddle
import paddle.distributed as dist

from ..eager import assigning
from ..eager.sharding import sharded_value
from ..runtime import hooks, memory, tensors, version
from ..runtime.patcher import Patcher

# By the id of a tensor: that tensor, and its copy.
_Copies = dict[int, tuple[paddle.Tensor, paddle.Tensor]]


@hooks.FUSED_STATE.implement
def _apply(patcher: Patcher) -> None:
    if version.HAS_SPLIT_FACTOR:
        patcher.wrap_everywhere((dist,), "save_state_dict", _save)
        patcher.wrap_everywhere((dist,), "load_state_dict", _load)


def _save(stock: Callable[..., Any], state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    return stock(_without_factors(state_dict, {}), *args, **kwargs)


def _load(stock: Callable[..., Any], state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    copies: _Copies = {}
    result = stock(_without_factors(state_dict, copies), *args, **kwargs)
    for tensor, loaded in copies.values():
        assigning.set_value(tensor, loaded)
    return result


def _without_factors(item: Any, copies: _Copies) -> Any:
    """`item` itself if it holds no such tensor."""
    if isinstance(item, dict):
        found = {key: _without_factors(value, copies) for key, value in item.items()}
        if all(found[key] is value for key, value in item.items()):
            return item
        item = copy.copy(item)
        item.update(found)
        return item
    spec = tensors.supported_spec(item)
    if spec is None or spec.layout.dealing is None or spec.box is None or not memory.has_data(item):
        return item
    if id(item) not in copies:
        plain = spec.layout.without_factor
        copies[id(item)] = item, sharded_value(item, plain.mesh, plain.placements)
        copies[id(item)][1].name = item.name
    return copies[id(item)][1]
