"""Communication inside `local_map`, with exact gradients.

`axis` is a mesh axis's name or index, or a list of several, the first varying slowest. Every rank along it makes
the same call. `mesh` is needed only where no mapped function is running, as in a custom backward.

The reductions compare their input's shape between the ranks only when it changes, or at every call under
`out_shapes="dynamic"`. The others exchange sizes first. Under a `recompute` inside the function, pass `mesh`.
"""

from .api.collectives import *  # noqa: F403
from .api.collectives import __all__ as __all__
