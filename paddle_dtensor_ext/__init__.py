"""Sharded equals dense, and no rank holds more than its shard.

The public names are resolved on first use, so that the checkpoint commands run without Paddle.
"""

from typing import TYPE_CHECKING, Any

from .errors import CheckpointError, CommunicationError, DTensorError
from .lazy_names import import_for

_HOMES = {
    "build_distributed_state_dict": "api.dist_attr",
    "build_distributed_tensor": "api.dist_attr",
    "dtensor_from_callback": "eager",
    "dtensor_from_fn": "api.creation",
    "dtensor_from_local": "eager.boundary",
    "dtensor_to_local": "eager.boundary",
    "full_tensor": "eager.boundary",
    "get_tensor": "eager.handle",
    "install": "patches",
    "local_map": "api.mapping",
    "materialize": "models",
    "reshard": "eager.resharding",
    "set_value": "eager.assigning",
    "shard_parameters": "models",
    "shard_tensor": "eager.sharding",
    "uninstall": "patches",
    "visualize": "api.visualization",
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
    from .api.dist_attr import build_distributed_state_dict as build_distributed_state_dict
    from .api.dist_attr import build_distributed_tensor as build_distributed_tensor
    from .api.mapping import local_map as local_map
    from .api.visualization import visualize as visualize
    from .eager import dtensor_from_callback as dtensor_from_callback
    from .eager import dtensor_from_fn as dtensor_from_fn
    from .eager.assigning import set_value as set_value
    from .eager.boundary import dtensor_from_local as dtensor_from_local
    from .eager.boundary import dtensor_to_local as dtensor_to_local
    from .eager.boundary import full_tensor as full_tensor
    from .eager.handle import get_tensor as get_tensor
    from .eager.resharding import reshard as reshard
    from .eager.sharding import shard_tensor as shard_tensor
    from .models import materialize as materialize
    from .models import shard_parameters as shard_parameters
    from .patches import install as install
    from .patches import uninstall as uninstall


def __getattr__(name: str) -> Any:
    home = _HOMES.get(name) or _MODULES.get(name)
    if home is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = import_for(name, home, __name__)
    value = globals()[name] = getattr(module, name) if name in _HOMES else module
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
