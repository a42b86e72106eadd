"""A row-major tensor at an offset of a file: the one place where tensor data is read."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator

import numpy as np

from ...layout import Box, Shape
from ..files import DataFile, Span, damaged
from ..hashing import MAX_BLOCK_BYTES, BlockHashes, digest
from ..limits import brief
from .base import StoredTensor, copy_cast
from .indexing import flat_index
from .scatter import scatter_rows

# What passes through the buffer at a time: it should still be in the CPU's cache when it is copied out.
WINDOW_BYTES = 512 << 10
# Reading over a gap up to this long costs less than another system call from Python.
MAX_GAP_BYTES = 32 << 10
# Shorter or fewer rows are quicker to copy out of the buffer than to describe to the kernel one by one.
MIN_SCATTER_BYTES = 1 << 10
_MIN_SCATTER_ROWS = 32

_NO_BYTES = memoryview(b"")
_scratch = threading.local()


def as_bytes(array: np.ndarray) -> memoryview:
    """The memory of a contiguous array. NumPy's own buffer export refuses bfloat16."""
    return array.ravel().view(np.uint8).data


class FileTensor(StoredTensor):
    """`key` names the tensor in errors. With `hashes`, every block that a read touches is verified."""

    __slots__ = ("file", "hashes", "key", "offset")

    def __init__(
        self,
        file: DataFile,
        offset: int,
        shape: Shape,
        dtype: np.dtype,
        key: str,
        hashes: BlockHashes | None = None,
    ) -> None:
        super().__init__(shape, dtype)
        self.file = file
        self.offset = offset
        self.key = key
        self.hashes = hashes
        if hashes is not None and not (
            0 < hashes.block_bytes <= MAX_BLOCK_BYTES
            and len(hashes.digests) == -(-self.nbytes // hashes.block_bytes)
        ):
            raise damaged(file.path, f"the hashes of {brief(key)} do not cover its {self.nbytes:,} bytes")

    def _files(self, box: Box) -> Iterable[DataFile]:
        return (self.file,)

    def _form(self) -> object:
        return self.file.identity, self.offset

    def spans(self, box: Box, verify: bool) -> Iterable[Span]:
        return [self.span(box, self.hashes.block_bytes if self.hashes and verify else 1)]

    def span(self, box: Box, block: int) -> Span:
        """In whole blocks of that many bytes."""
        start = flat_index(box.start, self.shape) * self.dtype.itemsize
        stop = (flat_index(tuple(end - 1 for end in box.stop), self.shape) + 1) * self.dtype.itemsize
        start, stop = start - start % block, min(stop + -stop % block, self.nbytes)
        return Span(self.file, self.offset + start, self.offset + stop)

    def _read(self, box: Box, out: np.ndarray, verify: bool) -> None:
        strides: Shape = ()
        start, stride = 0, self.dtype.itemsize
        for first, size in zip(box.start[::-1], self.shape[::-1], strict=False):
            strides = (stride, *strides)
            start += first * stride
            stride *= size
        _Reader(self, stride, self.hashes if verify else None).read(start, strides, out)
        self.file.check()  # Bytes from a file that was rewritten meanwhile belong to some other tensor.


class _Reader:
    """One read, which moves forward through the tensor. Offsets count from the tensor's first byte."""

    __slots__ = ("_block", "_hashes", "_nbytes", "_tensor", "_window", "_window_start")

    def __init__(self, tensor: FileTensor, nbytes: int, hashes: BlockHashes | None) -> None:
        self._tensor = tensor
        self._nbytes = nbytes
        self._hashes = hashes
        self._block = hashes.block_bytes if hashes else 1
        self._window = _NO_BYTES
        self._window_start = 0

    def read(self, start: int, strides: Shape, out: np.ndarray) -> None:
        """Fill `out` with the elements that lie `strides` apart from `start` on."""
        dtype = self._tensor.dtype
        span = dtype.itemsize
        for size, stride in zip(out.shape, strides, strict=False):
            span += (size - 1) * stride
        if span == out.nbytes and out.dtype == dtype and out.flags.c_contiguous:
            self._read_run(start, as_bytes(out))
            return
        if not strides:
            out, strides = out[None], (span,)
        rows, stride = len(out), strides[0]
        row_span = span - (rows - 1) * stride
        far_apart = stride - row_span > max(MAX_GAP_BYTES, self._block)
        plain_rows = self._hashes is None and out.dtype == dtype and row_span * rows == out.nbytes
        file, offset = self._tensor.file, self._tensor.offset + start
        done = 0
        if plain_rows and far_apart and out.flags.c_contiguous:
            target = as_bytes(out)
            for row in range(rows):
                file.read_into(offset + row * stride, target[row * row_span : (row + 1) * row_span])
            return
        if plain_rows and not far_apart and row_span >= MIN_SCATTER_BYTES and rows >= _MIN_SCATTER_ROWS:
            done = (
                scatter_rows(file, offset, stride, out) if out[:1].flags.c_contiguous and not file.url else 0
            )
        if len(strides) > 1 and (far_apart or row_span > WINDOW_BYTES):
            for row in range(done, rows):
                self.read(start + row * stride, strides[1:], out[row])
        elif done < rows:
            self._read_through_buffer(start + done * stride, strides, row_span, out[done:])

    def _read_through_buffer(self, start: int, strides: Shape, row_span: int, out: np.ndarray) -> None:
        rows, stride = len(out), strides[0]
        stop = start + (rows - 1) * stride + row_span
        transposes = row_span >= MIN_SCATTER_BYTES and abs(out.strides[0]) < abs(out.strides[-1])
        # Each visit to a row of a transposed `out` should fill whole cache lines.
        reach = min(max(64 * stride, WINDOW_BYTES), 8 * WINDOW_BYTES) if transposes else WINDOW_BYTES
        row = 0
        while row < rows:
            first = start + row * stride
            data = self._buffered(first, first + row_span, min(first + reach, stop))
            part = out[row : row + (len(data) - row_span) // stride + 1]
            values = np.ndarray(part.shape, self._tensor.dtype, data, strides=strides)
            copy_cast(part, _with_padded_rows(values) if transposes and stride % 512 == 0 else values)
            row += len(part)

    def _read_run(self, start: int, target: memoryview) -> None:
        """Whole blocks go straight into `target`; a partial one at either end goes through the buffer."""
        stop = start + len(target)
        if head := min(-start % self._block, len(target)):
            target[:head] = self._buffered(start, start + head, start + head)[:head]
            start, target = start + head, target[head:]
        tail = min(stop % self._block, len(target)) if stop < self._nbytes else 0
        self._read_blocks(start, target[: len(target) - tail])
        if tail:
            target[-tail:] = self._buffered(stop - tail, stop, stop)[:tail]

    def _read_blocks(self, start: int, target: memoryview) -> None:
        tensor = self._tensor
        if self._hashes is None:
            tensor.file.read_into(tensor.offset + start, target)
            return
        size, digests = self._hashes
        batch = max(WINDOW_BYTES // size, 1) * size
        for done in range(0, len(target), size):
            if done % batch == 0:
                tensor.file.read_into(tensor.offset + start + done, target[done : done + batch])
            if digest(target[done : done + size]) != digests[(start + done) // size]:
                raise damaged(
                    tensor.file.path,
                    f"{brief(tensor.key)} at byte {tensor.offset + start + done:,} fails its hash",
                )

    def _buffered(self, start: int, needed: int, wanted: int) -> memoryview:
        """The bytes from `start` up to `needed` at least. If that takes a read, it goes on to `wanted`."""
        window_stop = self._window_start + len(self._window)
        if needed > window_stop:
            block = self._block
            # A row that the last window cut short is carried over, so that no block is read twice.
            carried = self._window[start - self._window_start :] if start < window_stop else _NO_BYTES
            first = window_stop if carried else start - start % block
            last = max(needed, wanted)
            last = min(last + -last % block, self._nbytes)
            self._window = _buffer(len(carried) + last - first)
            self._window[: len(carried)] = carried
            self._window_start = first - len(carried)
            self._read_blocks(first, self._window[len(carried) :])
        return self._window[start - self._window_start :]


def _with_padded_rows(values: np.ndarray) -> np.ndarray:
    """Rows a power of two apart share their cache sets, which slows a walk down a column severalfold."""
    width = values[0].size
    padded = np.empty((len(values), width + 64 // values.itemsize), values.dtype)[:, :width].reshape(
        values.shape
    )
    padded[...] = values
    return padded


def _buffer(size: int) -> memoryview:
    """This thread's buffer, kept between reads so that its pages are touched for the first time only once."""
    if len(getattr(_scratch, "buffer", _NO_BYTES)) < size:
        _scratch.buffer = np.empty(max(size, 3 * WINDOW_BYTES), np.uint8).data
    return _scratch.buffer[:size]


def row_major_bytes(run: np.ndarray, step: int = WINDOW_BYTES) -> Iterator[memoryview]:
    if run.flags.c_contiguous:
        data = as_bytes(run)
        return (data[start : start + step] for start in range(0, len(data), step))
    boxes = Box.whole(run.shape).chunks(step // run.itemsize)
    return (as_bytes(np.ascontiguousarray(run[box.view_index])) for box in boxes)
