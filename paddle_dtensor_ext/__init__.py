"""Sharded equals dense, and no rank holds more than its shard.

The public names are resolved on first use, so that the checkpoint commands run without Paddle.
"""

from typing import TYPE_CHECKING, Any

from .errors import CheckpointError, CommunicationError, DTensorError
from .lazy_names import import_for

_HOMES = {
    "build_distributed_state_dict": "tensor.dist_attr",
    "build_distributed_tensor": "tensor.dist_attr",
    "dtensor_from_callback": "tensor.creation",
    "dtensor_from_fn": "tensor.creation",
    "dtensor_from_local": "tensor.boundary",
    "dtensor_to_local": "tensor.boundary",
    "full_tensor": "tensor.boundary",
    "get_tensor": "tensor.handle",
    "install": "patches",
    "local_map": "tensor.mapping",
    "materialize": "tensor.models",
    "reshard": "tensor.resharding",
    "set_value": "tensor.values",
    "shard_parameters": "tensor.models",
    "shard_tensor": "tensor.sharding",
    "uninstall": "patches",
    "visualize": "tensor.visualization",
}
_MODULES = {
    "checkpoint": "checkpoint",
    "collectives": "collectives",
    "static": "static",
    "testing": "testing",
}

__all__ = ["CheckpointError", "CommunicationError", "DTensorError"]
__all__ += [*_HOMES, *_MODULES]

if TYPE_CHECKING:
    from . import checkpoint as checkpoint
    from . import collectives as collectives
    from . import static as static
    from . import testing as testing
    from .patches import install as install
    from .patches import uninstall as uninstall
    from .tensor.boundary import dtensor_from_local as dtensor_from_local
    from .tensor.boundary import dtensor_to_local as dtensor_to_local
    from .tensor.boundary import full_tensor as full_tensor
    from .tensor.creation import dtensor_from_callback as dtensor_from_callback
    from .tensor.creation import dtensor_from_fn as dtensor_from_fn
    from .tensor.dist_attr import build_distributed_state_dict as build_distributed_state_dict
    from .tensor.dist_attr import build_distributed_tensor as build_distributed_tensor
    from .tensor.handle import get_tensor as get_tensor
    from .tensor.mapping import local_map as local_map
    from .tensor.models import materialize as materialize
    from .tensor.models import shard_parameters as shard_parameters
    from .tensor.resharding import reshard as reshard
    from .tensor.sharding import shard_tensor as shard_tensor
    from .tensor.values import set_value as set_value
    from .tensor.visualization import visualize as visualize


def __getattr__(name: str) -> Any:
    home = _HOMES.get(name) or _MODULES.get(name)
    if home is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = import_for(name, home, __name__)
    value = globals()[name] = getattr(module, name) if name in _HOMES else module
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
