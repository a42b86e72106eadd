"""Sharded equals dense, and no rank holds more than its shard.

The public names are resolved on first use, so that the checkpoint commands run without Paddle.
"""

# ruff: noqa: F403, F405
from typing import TYPE_CHECKING, Any

from .errors import CheckpointError, CommunicationError, DTensorError, needing_paddle

if TYPE_CHECKING:
    from . import checkpoint, collectives, static, testing
    from .api import *
    from .patches import install, uninstall

__all__ = [
    "CheckpointError",
    "CommunicationError",
    "DTensorError",
    "build_distributed_state_dict",
    "build_distributed_tensor",
    "checkpoint",
    "collectives",
    "dtensor_from_callback",
    "dtensor_from_fn",
    "dtensor_from_local",
    "dtensor_to_local",
    "full_tensor",
    "get_tensor",
    "install",
    "local_map",
    "materialize",
    "reshard",
    "set_value",
    "shard_parameters",
    "shard_tensor",
    "static",
    "testing",
    "uninstall",
    "visualize",
]


def __getattr__(name: str) -> Any:
    # Importing a submodule binds its name here. `from . import` would ask this function again.
    if name == "checkpoint":
        import paddle_dtensor_ext.checkpoint
    elif name == "testing":
        import paddle_dtensor_ext.testing
    elif name in __all__:
        with needing_paddle(name):
            import paddle_dtensor_ext.collectives
            import paddle_dtensor_ext.patches
        for home in (paddle_dtensor_ext.api, paddle_dtensor_ext.patches):
            globals().update((public, getattr(home, public)) for public in home.__all__)
    else:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals()[name]


def __dir__() -> list[str]:
    return sorted(__all__)
