"""Whether a cast keeps every value's meaning: it may round, but not overflow."""

import functools

import ml_dtypes
import numpy as np

from ... import dtypes
from ...errors import CheckpointError
from ...layout import Box
from ..limits import brief
from .base import StoredTensor, copy_cast
from .tiles import read_tiles

_CHECKED_AT_ONCE = 1 << 17


@functools.cache
def _largest(dtype: np.dtype) -> float:
    return float(ml_dtypes.finfo(dtype).max)


def may_overflow(stored: np.dtype, target: np.dtype) -> bool:
    return stored != target and _largest(target) < _largest(stored)


def require_in_range(key: str, tensor: StoredTensor, dtype: np.dtype, verify: bool = True) -> None:
    """Read `tensor`, and raise if a cast to `dtype` would make a finite value infinite, or either NaN."""
    for _, tile in read_tiles(tensor, tensor.dtype, verify):
        _require_values_in_range(key, tile, dtype)
    if tensor.size:
        _require_type(tensor, Box.whole(tensor.shape), dtype)


def _require_type(tensor: StoredTensor, box: Box, dtype: np.dtype) -> None:
    """Some tensors refuse a type whatever their values are."""
    corner = Box.at(box.start, (1,) * tensor.ndim)
    tensor.read_into(corner, np.empty(corner.shape, dtype), verify=False)


def read_in_range(key: str, tensor: StoredTensor, box: Box, out: np.ndarray, verify: bool = True) -> None:
    """`read_into` with that check on the way, for bytes that should not be read twice."""
    if not may_overflow(tensor.dtype, out.dtype):
        tensor.read_into(box, out, verify)
        return
    values = np.empty(box.shape, tensor.dtype)
    tensor.read_into(box, values, verify)
    _require_values_in_range(key, values, out.dtype)
    _require_type(tensor, box, out.dtype)
    copy_cast(out, values)


def _require_values_in_range(key: str, values: np.ndarray, dtype: np.dtype) -> None:
    flat = values.reshape(-1)
    for start in range(0, flat.size, _CHECKED_AT_ONCE):
        if (value := _first_overflow(flat[start : start + _CHECKED_AT_ONCE], dtype)) is not None:
            raise CheckpointError(
                f"{brief(key)} holds {value:g}, which overflows {dtype.name}: its largest value is "
                f"{_largest(dtype):g}. Use a wider type for this tensor."
            )


def _first_overflow(values: np.ndarray, dtype: np.dtype) -> float | None:
    if dtype.kind == "c":
        values, dtype = values.view(values.real.dtype), np.finfo(dtype).dtype
    if dtypes.is_narrow_float(values.dtype):
        values = values.astype(np.float32)
    if -_largest(dtype) <= values.min() and values.max() <= _largest(dtype):
        return None
    with np.errstate(over="ignore", invalid="ignore"):
        cast = values.astype(dtype).astype(values.dtype)
    changed = values[~np.isfinite(cast) & (cast != values) & ~np.isnan(values)]
    return float(changed[0]) if changed.size else None
