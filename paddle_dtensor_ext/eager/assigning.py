"""Giving a DistTensor new values."""

from typing import Any

import numpy as np
import paddle

from ..comm.agreement import Piece, check_replicas
from ..comm.transfer import share_meta, transfer
from ..errors import ArgumentTypeError, LayoutError
from ..layout import Box, Layout
from ..params import masters
from ..runtime import convert, memory, tensors, world
from ..runtime.modes import in_any_mode


@in_any_mode
def set_value(dist_tensor: paddle.Tensor, value: Any) -> None:
    """Copy the global `value` into `dist_tensor`, in place. The target keeps its layout.

    An array or a dense tensor is read only at this rank's box, and nothing is communicated. A DistTensor in
    any layout is resharded, so every rank of both meshes calls this. Shape and dtype must be the target's.

    >>> mesh = dist.ProcessMesh([0, 1], dim_names=["x"])
    >>> weight = dtx.shard_tensor(np.zeros(4, "float32"), mesh, [dist.Shard(0)])
    >>> dtx.set_value(weight, np.arange(4, dtype="float32"))
    >>> dtx.dtensor_to_local(weight).tolist()
    [0.0, 1.0]
    """
    spec = tensors.spec_of(dist_tensor)
    if tensors.is_dist(value):
        _set_from_distributed(dist_tensor, spec, value)
    else:
        _set_from_whole(dist_tensor, spec, value)
    masters.sync(dist_tensor)


def _set_from_whole(target: paddle.Tensor, spec: tensors.ShardSpec, value: Any) -> None:
    whole, dtype = as_whole(value), memory.dtype_of(target)
    if not isinstance(value, paddle.Tensor | np.ndarray | np.generic) and _holds(dtype, whole):
        whole = whole.astype(dtype)
    if not spec.is_placeholder:
        _require_like(spec.layout, dtype, tuple(whole.shape), dtype_of_whole(whole))
    if spec.box is not None and tensors.is_dense(whole):
        tensors.check_has_data(whole)
    local = tensors.writable_local(target)
    if local is not None:
        fill_from_whole(local, spec.layout, whole)


def as_whole(value: Any) -> Any:
    """A dense tensor as it is, and anything else as an array."""
    if not isinstance(value, paddle.Tensor):
        return convert.as_array(value)
    if not tensors.is_dense(value):
        raise ArgumentTypeError(f"the value is {tensors.describe(value)}. Convert it with to_dense() first.")
    return value


def dtype_of_whole(whole: Any) -> np.dtype:
    return np.dtype(whole.dtype.name) if isinstance(whole, np.ndarray) else memory.dtype_of(whole)


def fill_from_whole(local: paddle.Tensor, layout: Layout, whole: Any) -> None:
    """Fill this rank's shard from the global value, an array or a dense tensor, casting if need be."""
    rank = world.rank()
    box, identity = layout.box(rank), layout.identity_held_by(rank)
    if identity is not None:
        memory.fill(local, identity)
    elif isinstance(whole, np.ndarray):
        memory.write_array(local, whole[box.view_index])
    else:
        memory.copy_box(local, Box.whole(box.shape), whole, box)
    if world.checks_replicas(None):
        remedy = "Pass the same value on every rank; if it is random, seed the ranks alike."
        check_replicas(
            layout.mesh, [Piece("the value", local, layout.placements)], "copying a value in", remedy
        )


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
