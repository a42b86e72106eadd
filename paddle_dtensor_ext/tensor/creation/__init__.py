"""Creating DistTensors shard by shard."""

from .callback import dtensor_from_callback
from .from_fn import dtensor_from_fn

__all__ = ["dtensor_from_callback", "dtensor_from_fn"]
