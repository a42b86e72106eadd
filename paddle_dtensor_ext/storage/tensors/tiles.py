"""Walk a stored tensor in bounded tiles that are cheap both to read and to write in row-major order."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from ...layout import Box, Shape
from .base import StoredTensor

# A tile that follows the file's order stays in the CPU's cache. One across it must be long both ways.
TILE_BYTES = 2 << 20
TRANSPOSED_TILE_BYTES = 16 << 20
_MIN_RUN_BYTES = 2 << 10


def tiles(tensor: StoredTensor, itemsize: int) -> Iterator[Box]:
    """Boxes that tile `tensor`, bounded at `itemsize` bytes an element. The first is the largest.

    Plain row-major chunks of a transposed view would each read through the whole stored tensor.
    """
    if not tensor.size:
        return
    row_major = tuple(range(tensor.ndim))
    order = tensor.storage_order() if tensor.size * itemsize > TILE_BYTES else row_major
    max_bytes = TILE_BYTES if order == row_major else TRANSPOSED_TILE_BYTES
    tile = [1] * tensor.ndim
    for dims, nbytes in ((row_major, min(_MIN_RUN_BYTES, max_bytes)), (order, max_bytes)):
        for dim in reversed(dims):
            others = math.prod(tile) // tile[dim]
            tile[dim] = min(max(nbytes // itemsize // others, tile[dim]), tensor.shape[dim])
    for start in itertools.product(*map(range, [0] * tensor.ndim, tensor.shape, tile)):
        yield Box(start, tuple(map(min, Box.at(start, tile).stop, tensor.shape)))


def read_tiles(
    tensor: StoredTensor, dtype: np.dtype, verify: bool = True
) -> Iterator[tuple[Box, np.ndarray]]:
    """Each tile and its values, which are valid until the next one is asked for."""
    buffer = None
    for box in tiles(tensor, dtype.itemsize):
        if buffer is None:
            buffer = np.empty(box.size, dtype)
        values = buffer[: box.size].reshape(box.shape)
        tensor.read_into(box, values, verify)
        yield box, values


def runs(box: Box, shape: Shape) -> tuple[list[int], int]:
    """Where each unbroken run of `box` starts in the row-major order of `shape`, and their common length."""
    sizes = box.shape
    cut = max((dim for dim, size in enumerate(sizes) if size < shape[dim]), default=0)
    starts = np.zeros(1, np.int64)
    for dim, size in enumerate(shape):
        stop = box.stop[dim] if dim < cut else box.start[dim] + 1
        starts = np.add.outer(starts * size, np.arange(box.start[dim], stop)).ravel()
    return starts.tolist(), math.prod(sizes[cut:])
