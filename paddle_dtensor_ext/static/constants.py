"""Steps that make a rank's shard out of nothing."""

import numpy as np
import paddle

from ..fill import shards
from ..fill.formulas import Formula
from ..layout import Layout, Mesh
from ..runtime import memory, tensors, world
from . import steps, values
from .steps import Step
from .values import Value


def from_formula(
    formula: Formula | None, layout: Layout, dtype: np.dtype, function: str, seed: int = 0
) -> Value:
    """A value filled anew on each run, which draws its key as dygraph mode does. None leaves it unset."""
    is_random, is_member = formula is not None and formula.is_random, world.rank() in layout.mesh

    def make(*_: paddle.Tensor) -> paddle.Tensor:
        tensor = shards.from_formula(formula, layout, dtype, None, seed, function)
        return tensors.local_of(tensor) if is_member else memory.allocate_like(tensor, [0])

    # A rank outside the mesh must run a step that draws.
    mesh = Mesh.of([1], [world.rank()]) if is_random and not is_member else layout.mesh
    return steps.append(Step(function, make, is_random=is_random), None, layout, mesh, dtype=dtype).value


def from_tensor(tensor: paddle.Tensor, function: str) -> Value:
    """A constant of the program with the value of a DistTensor, whose shard it keeps."""
    own, local = tensors.layout_of(tensor), tensors.local_of(tensor)
    layout = values.static_layout(own.shape, own.mesh, own.placements)
    step = Step(function, lambda *_: memory.copy_of(local))
    return steps.append(step, None, layout, layout.mesh, dtype=memory.dtype_of(tensor)).value
