"""Giving a DistTensor new values."""

from typing import Any

import numpy as np
import paddle

from ..comm.transfer import share_meta, transfer
from ..errors import LayoutError
from ..fill import shards
from ..layout import Layout
from ..params import masters
from ..runtime import convert, memory, native, tensors, world
from . import views


def set_value(dist_tensor: paddle.Tensor, value: Any) -> None:
    spec = tensors.spec_of(dist_tensor)
    if tensors.is_dist(value):
        _set_from_distributed(dist_tensor, spec, value)
    else:
        _set_from_whole(dist_tensor, spec, value)
    masters.sync(dist_tensor)
    views.follow_write(dist_tensor)


def handle_of(dist_tensor: paddle.Tensor) -> Any:
    return native.load().DistTensorHandle(dist_tensor, tensors, views.leave_memory)


def _set_from_whole(target: paddle.Tensor, spec: tensors.ShardSpec, value: Any) -> None:
    whole, dtype = shards.as_whole(value), memory.dtype_of(target)
    if not isinstance(value, paddle.Tensor | np.ndarray | np.generic) and _holds(dtype, whole):
        whole = whole.astype(dtype)
    if not spec.is_placeholder:
        _require_like(spec.layout, dtype, tuple(whole.shape), memory.dtype_of_values(whole))
    if spec.box is not None and tensors.is_dense(whole):
        tensors.check_has_data(whole)
    shards.overwrite(target, spec, whole)


def _holds(dtype: np.dtype, numbers: np.ndarray) -> bool:
    """Python's numbers have no width, so they take the target's unless that would lose more than rounding."""
    if numbers.dtype.kind == "c":
        return dtype.kind == "c"
    return dtype.kind not in "biu" or bool((numbers.astype(dtype) == numbers).all())


def _set_from_distributed(target: paddle.Tensor, spec: tensors.ShardSpec, value: paddle.Tensor) -> None:
    layout, dtype, rank = spec.layout, memory.dtype_of(target), world.rank()
    source = share_meta(value, layout.mesh)
    if rank not in source.layout.mesh and spec.box is None:
        tensors.cancel_initializer(target)
        return
    if spec.is_placeholder:
        layout = convert.layout_from(source.layout.shape, layout.mesh, layout.placements)
    else:
        _require_like(layout, dtype, source.layout.shape, source.dtype)
    local = tensors.local_of(value)
    if memory.shares_memory(local, target):
        local = memory.copy_of(local)
    if world.is_single_process():
        # A transfer that needs absent ranks fails, and must do so before the target changes.
        local, source = transfer(local, source.layout, layout, dtype), source._replace(layout=layout)
    transfer(local, source.layout, layout, source.dtype, out=tensors.writable_local(target))


def _require_like(layout: Layout, dtype: np.dtype, shape: tuple[int, ...], value_dtype: np.dtype) -> None:
    if shape != layout.shape:
        raise LayoutError(
            f"the value has shape {list(shape)}, but the target has the global shape {list(layout.shape)}. "
            "Pass the whole value; to assign this rank's piece, wrap it with dtensor_from_local first."
        )
    if value_dtype != dtype:
        raise LayoutError(
            f"the value is {value_dtype}, but the target is {dtype}. Cast it with astype first."
        )
