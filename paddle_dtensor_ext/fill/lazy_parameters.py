"""Filling one lazy parameter, dense or distributed, from its initializer."""

import numpy as np
import paddle

from ..comm import control
from ..comm.agreement import digest
from ..layout import Box, Mesh
from ..layout.parts import Chunk
from ..params import lazy, masters
from ..runtime import convert, devices, memory, tensors
from ..runtime.modes import eager_entry_point
from . import formulas, initializers, keys, shards
from .initializers import Initial


@eager_entry_point
def initialize(parameter: paddle.Tensor) -> None:
    """`parameter.initialize()`, shard by shard. A loop of these gives the values that `materialize` gives."""
    function = lazy.init_function_of(parameter)
    if function is None:
        return
    initial, key = initial_of(parameter, function), keys.draw_key()
    is_fixed = isinstance(initial.values, np.ndarray | formulas.Constant)
    if not is_fixed:
        (key,) = keys.agree(
            [key], tensors.own_spec(parameter).layout.mesh, f"initialize({list(parameter.shape)})"
        )
    fill(parameter, initial, key)


def initial_of(parameter: paddle.Tensor, function: lazy.InitFunction) -> Initial:
    return initializers.read_initializer(function, tuple(parameter.shape), memory.dtype_of(parameter))


def fill(parameter: paddle.Tensor, initial: Initial, key: int) -> None:
    """Every rank of the mesh calls this with the same key."""
    spec, values, key = tensors.own_spec(parameter), initial.values, initial.seed or key
    if callable(values):
        # Outside the mesh too, since the function may draw from generators that must stay alike.
        values = _from_lowest_rank(initializers.run_whole(values, parameter, key), spec.layout.mesh)
    shards.overwrite(parameter, spec, values, key)
    if spec.box is not None:
        for chunk in spec.chunks:
            _zero_row(parameter, chunk, lazy.padding_row_of(parameter))
        masters.sync(parameter)


def _from_lowest_rank(whole: paddle.Tensor, mesh: Mesh) -> paddle.Tensor:
    """`whole` if the ranks have the same, and else the lowest one's as a DistTensor."""
    ranks, purpose = control.peers_in(mesh), "comparing an initializer's results"
    is_alike = len(ranks) == 1 or control.exchange(
        "tensors", ranks, digest(whole), purpose=purpose, combine=lambda found: len(set(found)) == 1
    )
    return whole if is_alike else tensors.wrap(whole, convert.on_one_rank(whole.shape, ranks[0]))


def _zero_row(local: paddle.Tensor, chunk: Chunk, row: int | None) -> None:
    box = chunk.in_tensor
    if row is not None and box.size and box.start[0] <= row < box.stop[0]:
        part = box.with_range(0, row, row + 1).relative_to(box).placed_in(chunk.in_shard)
        zeros = memory.fill(memory.allocate(part.shape, memory.dtype_of(local), devices.HOST), 0)
        memory.copy_box(local, part, zeros, Box.whole(part.shape))
