"""The public functions. Each checks its arguments and converts them once; `dispatch` chooses the mode."""

from .boundary import dtensor_from_local, dtensor_to_local, full_tensor, get_tensor, reshard, set_value
from .creation import dtensor_from_callback, dtensor_from_fn, shard_tensor
from .dist_attr import build_distributed_state_dict, build_distributed_tensor
from .mapping import local_map
from .models import materialize, shard_parameters
from .visualization import visualize

__all__ = [
    "build_distributed_state_dict",
    "build_distributed_tensor",
    "dtensor_from_callback",
    "dtensor_from_fn",
    "dtensor_from_local",
    "dtensor_to_local",
    "full_tensor",
    "get_tensor",
    "local_map",
    "materialize",
    "reshard",
    "set_value",
    "shard_parameters",
    "shard_tensor",
    "visualize",
]
