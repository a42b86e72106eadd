"""Steps that make a rank's shard out of nothing."""

from collections.abc import Callable

import numpy as np
import paddle

from ..fill import kernels
from ..fill.formulas import Formula
from ..layout import Layout, Mesh
from ..runtime import devices, memory, tensors, world
from . import steps, values
from .steps import Step
from .values import Value


def from_formula(
    formula: Formula | None, layout: Layout, dtype: np.dtype, function: str, seed: int = 0
) -> Value:
    """A value filled anew on each run, which draws its key as dygraph mode does. None leaves it unset."""
    is_random, is_member = formula is not None and formula.is_random, world.rank() in layout.mesh
    purpose = f"{function}({formula}, {dtype}, {list(layout.shape)}, {list(layout.placements)})"

    def make() -> paddle.Tensor:
        (key,) = kernels.agree([seed or kernels.draw_key()], layout.mesh, purpose) if is_random else (0,)
        local = memory.allocate(
            layout.box(world.rank()).shape if is_member else [0], dtype, devices.current()
        )
        if formula is not None and is_member:
            kernels.fill(local, layout, formula, key)
        return local

    # A rank outside the mesh draws too, so that the generators stay in step.
    mesh = Mesh.of([1], [world.rank()]) if is_random and not is_member else layout.mesh
    return _append(make, layout, dtype, mesh, function, is_random)


def from_tensor(tensor: paddle.Tensor, function: str) -> Value:
    """A constant of the program with the value of a DistTensor, whose shard it keeps."""
    held, local = tensors.layout_of(tensor), tensors.local_of(tensor)
    layout = values.static_layout(held.shape, held.mesh, held.placements)
    return _append(
        lambda: memory.copy_of(local), layout, memory.dtype_of(tensor), layout.mesh, function, False
    )


def _append(
    make: Callable[[], paddle.Tensor],
    layout: Layout,
    dtype: np.dtype,
    mesh: Mesh,
    function: str,
    is_random: bool,
) -> Value:
    step = Step(function, lambda *_: make(), is_random=is_random)
    return steps.append(step, None, layout, mesh, dtype=dtype).value
