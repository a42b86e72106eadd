"""Creating DistTensors shard by shard."""

from ..api.creation import dtensor_from_fn
from .from_callback import dtensor_from_callback

__all__ = ["dtensor_from_callback", "dtensor_from_fn"]
