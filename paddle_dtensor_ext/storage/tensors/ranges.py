"""Whether a cast keeps every value's meaning: it may round, but not overflow."""

import functools

import ml_dtypes
import numpy as np

from ... import dtypes
from ...errors import CheckpointError
from ...layout import Box
from ..limits import brief
from .base import StoredTensor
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
        flat = tile.reshape(-1)
        for start in range(0, flat.size, _CHECKED_AT_ONCE):
            if (value := _first_overflow(flat[start : start + _CHECKED_AT_ONCE], dtype)) is not None:
                raise CheckpointError(
                    f"{brief(key)} holds {value:g}, which overflows {dtype.name}: its largest value is "
                    f"{_largest(dtype):g}. Use a wider type for this tensor."
                )
    if tensor.size:  # Some tensors refuse a type whatever their values are.
        corner = Box.whole((1,) * tensor.ndim)
        tensor.read_into(corner, np.empty(corner.shape, dtype), verify=False)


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
