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
    "register_rule",
    "reshard",
    "set_value",
    "shard_parameters",
    "shard_tensor",
    "static",
    "testing",
    "trace",
    "uninstall",
    "visualize",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # Importing a submodule binds its name here. `from . import` would ask this function again.
    with needing_paddle(name):
        if name == "checkpoint":
            import paddle_dtensor_ext.checkpoint
        elif name == "testing":
            import paddle_dtensor_ext.testing
        elif name in ("install", "uninstall"):
            import paddle_dtensor_ext.patches

            globals()[name] = getattr(paddle_dtensor_ext.patches, name)
        else:
            import paddle_dtensor_ext.collectives

            globals()[name] = globals().get(name) or getattr(paddle_dtensor_ext.api, name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted(__all__)
