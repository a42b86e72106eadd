"""The public functions. Each checks its arguments and converts them once; `dispatch` chooses the mode."""

from ..models import data_position, training  # noqa: F401
from ..static import to_static  # noqa: F401
from . import lazy_models  # noqa: F401
from .boundary import dtensor_from_local, dtensor_to_local, full_tensor, get_tensor, reshard, set_value
from .creation import dtensor_from_callback, dtensor_from_fn, shard_tensor
from .dist_attr import build_distributed_state_dict, build_distributed_tensor
from .mapping import local_map
from .models import materialize, shard_parameters
from .operators import register_rule, trace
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
    "register_rule",
    "reshard",
    "set_value",
    "shard_parameters",
    "shard_tensor",
    "trace",
    "visualize",
]
