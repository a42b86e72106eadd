"""Finding the tensors in a call, and saying how two values differ."""

from typing import Any

import numpy as np
import paddle

from .. import dtypes
from ..api import full_tensor
from ..runtime import memory, tensors


def tensors_in(value: Any) -> list[paddle.Tensor]:
    if isinstance(value, list | tuple | dict):
        return [
            x for item in (value.values() if isinstance(value, dict) else value) for x in tensors_in(item)
        ]
    return [value] if isinstance(value, paddle.Tensor) else []


def array_of(tensor: paddle.Tensor) -> np.ndarray:
    whole = full_tensor(tensor.detach()) if tensors.is_dist(tensor) else tensor
    values = np.empty(whole.shape, memory.dtype_of(whole))
    for box, part in memory.read(whole):
        values[box.view_index] = part
    return values


def difference(found: np.ndarray, expected: np.ndarray, tolerance: float | None = None) -> str | None:
    """In words, or None. The tolerance is relative to the largest value, since sums in another order round so."""
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return f"it is {found.dtype} {list(found.shape)}, not {expected.dtype} {list(expected.shape)}"
    if tolerance is None:
        tolerance = (
            0 if expected.dtype.kind in "biu" else 3e-2 if dtypes.is_narrow_float(expected.dtype) else 1e-4
        )
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    found, expected = found.astype(wide), expected.astype(wide)
    scale = max(np.abs(expected[np.isfinite(expected)]).max(initial=0), 1e-2)
    wrong = ~np.isclose(found, expected, 0, tolerance * scale, equal_nan=True)
    if not wrong.any():
        return None
    first = tuple(np.argwhere(wrong)[0].tolist())
    example = f"{found[first]:.6g} for {expected[first]:.6g}"
    return f"{wrong.sum()} of {wrong.size} values differ, first at {list(first)}: {example}"
