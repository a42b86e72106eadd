"""Programs of the IR before PIR, in which a layout is an annotation that Paddle's planner reads."""

from typing import Any

import paddle
from paddle.distributed.auto_parallel import interface

from ..errors import UnsupportedError
from ..layout import Mesh, Placements
from ..runtime import convert
from . import values


def as_variable(data: Any, dtype: Any = None) -> Any:
    if isinstance(data, paddle.static.Variable):
        return data if dtype is None else data.astype(dtype)
    return paddle.to_tensor(convert.as_array(data) if isinstance(data, paddle.Tensor) else data, dtype)


def annotate(variable: Any, mesh: Mesh, placements: Placements) -> Any:
    """The same Variable, whose `dist_attr` now has these placements."""
    layout = values.static_layout(variable.shape, mesh, placements)
    if layout.partials:
        raise UnsupportedError(
            f"a legacy static program has no {next(iter(layout.partials.values()))}. "
            "Use Shard or Replicate, or set FLAGS_enable_pir_api=1 on Paddle 3."
        )
    if values.uneven_axes(layout):
        raise UnsupportedError(
            f"a legacy static program cannot split {layout} unevenly. "
            "Pad the dim, or set FLAGS_enable_pir_api=1 on Paddle 3."
        )
    specs = [mesh.names[axes[0]] if axes else None for axes in layout.dim_axes]
    return interface.shard_tensor(variable, convert.to_paddle_mesh(mesh), specs)
