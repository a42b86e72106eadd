"""A tensor that is an offset, sizes and strides into a flat storage in a file."""

from __future__ import annotations

import abc
import itertools
import operator
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ...layout import Box, Shape
from ..files import DataFile, Span
from .base import VIEW_BUFFER_BYTES, ArrayTensor, StoredTensor
from .file_tensor import MAX_GAP_BYTES, FileTensor


class Storage(abc.ABC):
    """`nbytes` of `file`. Finding their start may take a read, so that waits until they are needed."""

    file: DataFile
    nbytes: int

    @abc.abstractmethod
    def start(self) -> int: ...


class View(NamedTuple):
    """`offset` and `strides` count elements. The flags say what turns a stored number into its value."""

    dtype: np.dtype
    offset: int
    shape: Shape
    strides: Shape
    big_endian: bool = False
    conjugated: bool = False
    negated: bool = False


def span(shape: Shape, strides: Shape) -> int:
    """How many elements lie from the first of a view that is not empty to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


class StridedTensor(StoredTensor):
    """The caller has checked that `view` lies within `storage`. `key` names the tensor in errors."""

    __slots__ = ("_key", "_storage", "_view")

    def __init__(self, storage: Storage, view: View, key: str) -> None:
        super().__init__(view.shape, view.dtype)
        self._storage, self._view, self._key = storage, view, key

    def storage_order(self) -> Shape:
        strides = self._view.strides
        moving = [dim for dim in range(self.ndim) if self.shape[dim] > 1 and strides[dim]]
        by_stride = iter(sorted(moving, key=lambda dim: -strides[dim]))
        return tuple(next(by_stride) if dim in moving else dim for dim in range(self.ndim))

    def _files(self, box: Box) -> Iterable[DataFile]:
        return (self._storage.file,)

    def _form(self) -> object:
        return self._storage.file.identity, self._storage.start(), self._view

    def spans(self, box: Box, verify: bool) -> Iterable[Span]:
        view, itemsize = self._view, self.dtype.itemsize
        start = (
            self._storage.start() + (view.offset + sum(map(operator.mul, box.start, view.strides))) * itemsize
        )
        return [Span(self._storage.file, start, start + span(box.shape, view.strides) * itemsize)]

    def _read(self, box: Box, out: np.ndarray, verify: bool) -> None:
        view = self._view
        first = view.offset + sum(map(operator.mul, box.start, view.strides))
        dims = sorted(range(self.ndim), key=lambda dim: -view.strides[dim])
        strides = tuple(view.strides[dim] for dim in dims if out.shape[dim] > 1)
        out = out.transpose(dims).squeeze()
        is_plain = not (view.big_endian or view.conjugated or view.negated)
        if is_plain and (outer := _enclosing_shape(out.shape, strides)):
            out = out.reshape(out.shape + (1,) * (len(outer) - out.ndim))
            self._row_major(first, outer).read_unchecked(Box.whole(out.shape), out, verify)
        else:
            self._gather(first, strides, out)

    def _row_major(self, first: int, shape: Shape) -> FileTensor:
        start = self._storage.start() + first * self.dtype.itemsize
        return FileTensor(self._storage.file, start, shape, self.dtype, self._key)

    def _gather(self, first: int, strides: Shape, out: np.ndarray) -> None:
        """For any strides: halve `out` until the run that holds it fits the buffer and is not mostly waste."""
        count, itemsize = span(out.shape, strides), self.dtype.itemsize
        if count * itemsize > min(VIEW_BUFFER_BYTES, max(MAX_GAP_BYTES, 64 * out.size * itemsize)):
            dim = max(range(out.ndim), key=lambda dim: (out.shape[dim] - 1) * strides[dim])
            half = out.shape[dim] // 2
            low, high = np.split(out, [half], dim)
            self._gather(first, strides, low)
            self._gather(first + half * strides[dim], strides, high)
            return
        run = self._decoded(self._row_major(first, (count,)).numpy())
        steps = [stride * itemsize for stride in strides]
        values = np.ndarray(out.shape, self.dtype, run.view(np.uint8), strides=steps)
        ArrayTensor(values).read_unchecked(Box.whole(out.shape), out, False)

    def _decoded(self, run: np.ndarray) -> np.ndarray:
        if self._view.big_endian:
            width = self.dtype.itemsize // (2 if self.dtype.kind == "c" else 1)
            run.view(f"u{width}").byteswap(inplace=True)
        if self._view.conjugated:
            np.conjugate(run, out=run)
        if self._view.negated:
            np.negative(run, out=run)
        return run


def _enclosing_shape(shape: Shape, strides: Shape) -> Shape | None:
    """The row-major tensor whose corner has these falling strides, as slices and transposes have; or None."""
    if not shape:
        return (1,)
    if not strides[-1]:
        return None
    outer = [shape[0]]
    for size, (slow, fast) in zip(shape[1:], itertools.pairwise(strides), strict=True):
        if slow % fast or slow // fast < size:
            return None
        outer.append(slow // fast)
    return (*outer, strides[-1]) if strides[-1] > 1 else tuple(outer)
