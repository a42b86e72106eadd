"""Keeping master weights in step: an optimizer's next step would overwrite a parameter from a stale one."""

import numpy as np
import paddle

from .. import dtypes
from ..comm.transfer import transfer
from ..layout import Box
from ..runtime import memory, tensors
from . import optimizers

_COMPARED_AT_ONCE = 1 << 18


def sync(parameter: paddle.Tensor) -> None:
    """Give each master weight of `parameter` its new values. Every rank of the mesh calls this."""
    if not tensors.is_parameter(parameter) or not dtypes.is_narrow_float(memory.dtype_of(parameter)):
        return
    for master in optimizers.masters_of(parameter):
        if tensors.is_dist(master) == tensors.is_dist(parameter):
            values = shard_for(master, parameter)
            # State that was restored just before the weights keeps the precision that they lack.
            if values is not None and not (memory.has_data(master) and _rounds_to(master, values)):
                memory.copy_into(tensors.writable_local(master), values)


def shard_for(target: paddle.Tensor, source: paddle.Tensor) -> paddle.Tensor | None:
    """What `target` would hold of `source` on this rank, in the dtype of `source`; None outside the mesh."""
    if not tensors.is_dist(source):
        return source
    layouts = tensors.layout_of(source), tensors.layout_of(target)
    return transfer(tensors.local_of(source), *layouts, memory.dtype_of(source))


def _rounds_to(master: paddle.Tensor, values: paddle.Tensor) -> bool:
    for box in Box.whole(memory.shape_of(master)).chunks(_COMPARED_AT_ONCE):
        ((_, wide),), ((_, narrow),) = memory.read(master, box), memory.read(values, box)
        with np.errstate(over="ignore"):
            equal = wide.astype(narrow.dtype) == narrow
        if narrow.dtype == dtypes.BFLOAT16:
            # Paddle's CPU kernels cut the low bits off.
            equal = equal | (wide.view(np.uint32) >> 16 == narrow.view(np.uint16))
        if not equal.all():
            return False
    return True
