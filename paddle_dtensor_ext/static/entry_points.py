"""The public functions as they work in static programs. `entry` finds them here by name."""

from .boundary import dtensor_from_local, dtensor_to_local, full_tensor, reshard
from .collectives import TracedAxisGroup
from .creation import dtensor_from_callback, dtensor_from_fn, shard_tensor
from .mapping import call_mapped

__all__ = [
    "TracedAxisGroup",
    "call_mapped",
    "dtensor_from_callback",
    "dtensor_from_fn",
    "dtensor_from_local",
    "dtensor_to_local",
    "full_tensor",
    "reshard",
    "shard_tensor",
]
