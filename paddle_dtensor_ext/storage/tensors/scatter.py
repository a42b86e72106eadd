"""Read evenly spaced rows of a file straight to their places, hundreds in one system call.

os.preadv would need a Python object for each row, which costs as much as reading a short one.
"""

import ctypes
import functools
from typing import Any

import numpy as np

from ..files import DataFile

_ROWS_PER_CALL = 512  # A row and the gap after it take two of the kernel's 1,024 vectors.


@functools.cache
def _preadv() -> Any:
    function = ctypes.CDLL(None).preadv
    function.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_long]
    function.restype = ctypes.c_ssize_t
    return function


def scatter_rows(file: DataFile, offset: int, stride: int, out: np.ndarray) -> int:
    """Fill the rows of `out`, each contiguous, from `stride` bytes apart. Returns how many were filled.

    It stops early at a short or failed read, and leaves it to an ordinary read to retry or to tell why.
    """
    row_bytes = out[0].nbytes
    gap = np.empty(stride - row_bytes, np.uint8)
    vectors = np.empty((_ROWS_PER_CALL, 4), np.intp)
    vectors[:] = 0, row_bytes, gap.ctypes.data, gap.size
    addresses = out.ctypes.data + np.arange(_ROWS_PER_CALL) * out.strides[0]
    descriptor = file.descriptor()
    for row in range(0, len(out), _ROWS_PER_CALL):
        count = min(_ROWS_PER_CALL, len(out) - row)
        vectors[:, 0] = addresses + row * out.strides[0]
        done = _preadv()(descriptor.number, vectors.ctypes.data, 2 * count - 1, offset + row * stride)
        if done != count * stride - gap.size:
            return row
    return len(out)
