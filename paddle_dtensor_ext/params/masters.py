"""Keeping master weights in step: an optimizer's next step would overwrite a parameter from a stale one."""

import numpy as np
import paddle

from .. import dtypes
from ..comm.transfer import transfer
from ..layout import Box, Layout
from ..runtime import memory, tensors, world
from . import optimizers

_COMPARED_AT_ONCE = 1 << 18


def sync(parameter: paddle.Tensor) -> None:
    """Give each master weight of `parameter` its new values. Every rank of the mesh calls this."""
    if not tensors.is_parameter(parameter) or not dtypes.is_narrow_float(memory.dtype_of(parameter)):
        return
    for master in optimizers.masters_of(parameter):
        if tensors.is_dist(master) == tensors.is_dist(parameter):
            if tensors.is_dist(parameter):
                part = part_for(parameter, tensors.layout_of(master))
            else:
                part = parameter, Box.whole(memory.shape_of(parameter))
            # State that was restored just before the weights keeps the precision that they lack.
            if part is not None and not (memory.has_data(master) and _rounds_to(master, *part)):
                memory.copy_box(tensors.writable_local(master), Box.whole(part[1].shape), *part)


def part_for(source: paddle.Tensor, target: Layout) -> tuple[paddle.Tensor, Box] | None:
    """This rank's shard of `source` under `target`, as a box of a dense tensor; None outside the mesh.

    A sharding stage gives a master weight a part of its parameter's shard, and that takes no copy.
    """
    layout, local, rank = tensors.layout_of(source), tensors.local_of(source), world.rank()
    if layout.includes(target) and rank in target.mesh:
        return local, target.box(rank).relative_to(layout.box(rank))
    piece = transfer(local, layout, target, memory.dtype_of(source))
    return None if piece is None else (piece, Box.whole(memory.shape_of(piece)))


def _rounds_to(master: paddle.Tensor, values: paddle.Tensor, part: Box) -> bool:
    for box in Box.whole(memory.shape_of(master)).chunks(_COMPARED_AT_ONCE):
        ((_, wide),), ((_, narrow),) = memory.read(master, box), memory.read(values, box.placed_in(part))
        with np.errstate(over="ignore"):
            equal = wide.astype(narrow.dtype) == narrow
        if narrow.dtype == dtypes.BFLOAT16:
            # Paddle's CPU kernels cut the low bits off.
            equal = equal | (wide.view(np.uint32) >> 16 == narrow.view(np.uint16))
        if not equal.all():
            return False
    return True
