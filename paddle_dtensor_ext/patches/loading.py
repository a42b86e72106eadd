"""dist.load_state_dict."""

import inspect
import warnings
from collections.abc import Mapping
from typing import Any

import paddle
import paddle.distributed as dist

from .. import checkpoint
from ..comm import control
from ..runtime import hooks, tensors, world
from ..runtime.patcher import Patcher
from ..runtime.rebinding import wrap_everywhere
from ..runtime.tensors import supported_spec
from ..storage.limits import listed
from ..storage.remote.redaction import redacted

# These say how Paddle moves data between ranks and devices. We move none.
_WITHOUT_EFFECT = ("coordinator_rank", "offload", "comm_method", "worker_groups")
_MASTER_NAMES = ("master_weights", "_fp32_master")


@hooks.LOAD_STATE_DICT.implement
def _apply(patcher: Patcher) -> None:
    wrap_everywhere(patcher, (dist,), "load_state_dict", _load_state_dict)


def _load_state_dict(stock: Any, *args: Any, **kwargs: Any) -> None:
    signature = inspect.signature(stock)
    given = signature.bind(*args, **kwargs).arguments
    state, path = given.pop("state_dict"), given.pop("path")
    maps_masters = given.pop("mw_name_compatibility", "mw_name_compatibility" in signature.parameters)
    changed = [name for name, value in given.items() if value != signature.parameters[name].default]
    if not set(changed) <= set(_WITHOUT_EFFECT):
        stock(*args, **kwargs)
        return
    if not world.is_single_process() and not dist.is_initialized():
        dist.init_parallel_env()
    # Also the barrier that Paddle starts with: a rank may still be writing the files.
    ranks = range(world.size())
    if not control.exchange("tensors", ranks, _is_ours(state), purpose="load_state_dict", combine=all):
        stock(*args, **kwargs)
        return
    # Paddle fills the keys that it is given, at any depth, and adds none.
    result = checkpoint.load(state, path, ignore="*")
    if maps_masters and all(any(map(_names_master, keys)) for keys in result):
        stock(*args, **kwargs)  # it knows the names that its static mode gives to master weights
    elif result.missing:
        warnings.warn(
            f"load_state_dict: {redacted(path)} lacks these keys, which keep their values:{listed(result.missing)}",
            stacklevel=3,
        )


def _is_ours(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(map(_is_ours, value.values()))
    if isinstance(value, paddle.Tensor):
        return tensors.is_dense(value) or supported_spec(value) is not None
    return type(value).__name__ != "ShardedWeight"


def _names_master(key: str) -> bool:
    return any(part in key for part in _MASTER_NAMES)
