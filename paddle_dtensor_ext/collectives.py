"""Communication inside `local_map`, with exact gradients.

`axis` is a mesh axis's name or index, or a list of several, the first varying slowest. Every rank along it makes
the same call. `mesh` is needed only where no mapped function is running, as in a custom backward.
"""

from .api.collectives import (
    all_gather,
    all_reduce,
    all_to_all,
    axis_index,
    axis_size,
    local_box,
    permute,
    reduce_scatter,
)

__all__ = [
    "all_gather",
    "all_reduce",
    "all_to_all",
    "axis_index",
    "axis_size",
    "local_box",
    "permute",
    "reduce_scatter",
]
