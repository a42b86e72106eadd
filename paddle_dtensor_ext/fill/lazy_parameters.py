"""Filling one lazy parameter, dense or distributed, from its initializer."""

import numpy as np
import paddle
import xxhash

from ..comm import control
from ..comm.transfer import transfer
from ..eager.assigning import fill_from_whole
from ..layout import Box, Layout, Mesh
from ..params import lazy, masters
from ..runtime import convert, devices, memory, tensors, world
from ..runtime.modes import in_any_mode
from . import formulas, initializers, kernels
from .initializers import Initial


@in_any_mode
def initialize(parameter: paddle.Tensor) -> None:
    """`parameter.initialize()`, shard by shard. A loop of these gives the values that `materialize` gives."""
    function = lazy.init_function_of(parameter)
    if function is None:
        return
    initial, key = initial_of(parameter, function), kernels.draw_key()
    is_fixed = isinstance(initial.values, np.ndarray | formulas.Constant)
    if not is_fixed:
        (key,) = kernels.agree([key], layout_or_own(parameter).mesh, f"initialize({list(parameter.shape)})")
    fill(parameter, initial, key)


def initial_of(parameter: paddle.Tensor, function: lazy.InitFunction) -> Initial:
    return initializers.read_initializer(function, tuple(parameter.shape), memory.dtype_of(parameter))


def layout_or_own(parameter: paddle.Tensor) -> Layout:
    """A dense parameter counts as this rank's alone."""
    spec = tensors.spec_or_none(parameter)
    return (
        spec.layout if spec else convert.layout_from(tuple(parameter.shape), Mesh.of([1], [world.rank()]), ())
    )


def fill(parameter: paddle.Tensor, initial: Initial, key: int) -> None:
    """Every rank of the mesh calls this with the same key."""
    layout, values, key = layout_or_own(parameter), initial.values, initial.seed or key
    if callable(values):
        # Outside the mesh too, since the function may draw from generators that must stay in step.
        values = initializers.run_whole(values, parameter, key)
    local = tensors.writable_local(parameter)
    if local is None:
        return
    if isinstance(values, formulas.Formula):
        kernels.fill(local, layout, values, key)
    elif isinstance(values, np.ndarray) or _equal_on_all(values, layout.mesh):
        fill_from_whole(local, layout, values)
    else:
        lowest = convert.layout_from(layout.shape, Mesh.of([1], [min(layout.mesh.ranks)]), ())
        transfer(values, lowest, layout, memory.dtype_of(local), out=local)
    _zero_row(local, layout, lazy.padding_row_of(parameter))
    masters.sync(parameter)


def _equal_on_all(whole: paddle.Tensor, mesh: Mesh) -> bool:
    if world.is_single_process() or len(mesh.ranks) == 1:
        return True
    digest = xxhash.xxh3_128()
    for _, values in memory.read(whole):
        digest.update(values.reshape(-1).view(np.uint8).data)
    return control.exchange(
        "tensors",
        sorted(mesh.ranks),
        digest.hexdigest(),
        purpose="comparing an initializer's results",
        combine=lambda found: len(set(found)) == 1,
    )


def _zero_row(local: paddle.Tensor, layout: Layout, row: int | None) -> None:
    box = layout.box(world.rank())
    if row is not None and box.size and box.start[0] <= row < box.stop[0]:
        part = box.with_range(0, row, row + 1).relative_to(box)
        zeros = memory.fill(memory.allocate(part.shape, memory.dtype_of(local), devices.HOST), 0)
        memory.copy_box(local, part, zeros, Box.whole(part.shape))
