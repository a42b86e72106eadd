"""The lazy stored tensor, and the views of one."""

from __future__ import annotations

import abc
import itertools
import math
import operator
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ... import dtypes
from ...errors import ArgumentError, ArgumentTypeError
from ...layout import Box, Shape
from ..files import DataFile, Span, fetching
from .indexing import Selection, flat_index, permutation, reshape_groups, resolve_shape, run_boxes, select

# Each stacked view holds at most one buffer of this size.
VIEW_BUFFER_BYTES = 2 << 20
# Below this size, reading unwanted neighbours costs less than another read.
_SMALL_READ_BYTES = 32 << 10
# Among the origins of a tensor that reads from behind a URL.
REMOTE = "remote"


def can_cast(stored: np.dtype, target: np.dtype) -> bool:
    """Whether a read converts between these types: real floats among themselves, and complex ones too."""
    return (
        stored == target
        or (dtypes.is_float(stored) and dtypes.is_float(target))
        or stored.kind == target.kind == "c"
    )


def copy_cast(out: np.ndarray, values: np.ndarray) -> None:
    if (
        out.dtype != values.dtype
        and dtypes.is_narrow_float(out.dtype)
        and dtypes.is_narrow_float(values.dtype)
    ):
        values = values.astype(np.float32)  # ml_dtypes lacks some direct casts; this step is exact.
    out[...] = values


class StoredTensor(abc.ABC):
    """A tensor in a checkpoint. Indexing, `.T`, `transpose` and `reshape` give views and read nothing.

    A subclass implements `_read`; a view also `_parts` and `_form`, and a tensor in a file `_files` and `spans`.
    They get a box that is in range and not empty.
    `origins` has the `origin` of each opened checkpoint that it reads from.
    """

    __slots__ = ("dtype", "origins", "shape")

    def __init__(self, shape: Shape, dtype: np.dtype, origins: frozenset[str] = frozenset()) -> None:
        self.shape = shape
        self.dtype = dtype
        self.origins = origins

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_remote(self) -> bool:
        return REMOTE in self.origins

    @property
    def T(self) -> StoredTensor:
        """The view with the dims in reverse order."""
        return self.transpose()

    def transpose(self, *dims: int | Sequence[int]) -> StoredTensor:
        """The view whose dim i is this tensor's `dims[i]`, as in NumPy."""
        order = permutation(dims, self.ndim)
        return self if order == tuple(range(self.ndim)) else _Transposed(self, order)

    def reshape(self, *shape: int | Sequence[int]) -> StoredTensor:
        """The view with the same elements in row-major order; one size may be -1."""
        resolved = resolve_shape(shape, self.shape)
        return self if resolved == self.shape else _Reshaped(self, resolved)

    def view(self, dtype: Any) -> StoredTensor:
        """The view with the same bits as another type of the same size, such as "bfloat16" for uint16."""
        target = dtypes.BY_NAME.get(dtypes.name_of(dtype))
        if target is None or target.itemsize != self.dtype.itemsize:
            raise ArgumentError(f"view: {dtype!r} is not a dtype of the size of {self.dtype.name}.")
        return self if target == self.dtype else _Reinterpreted(self, target)

    def __getitem__(self, index: Any) -> StoredTensor:
        selection, shape = select(index, self.shape)
        return _Sliced(self, selection).reshape(shape)

    def numpy(self) -> np.ndarray:
        """Read all of this tensor or view into a new array."""
        out = np.empty(self.shape, self.dtype)
        self.read_into(Box.whole(self.shape), out)
        return out

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ArgumentError("A stored tensor is on disk, so it cannot become an array without a copy.")
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)

    def read_into(self, box: Box, out: np.ndarray, verify: bool = True) -> None:
        """Read the elements in `box` into `out`, which has the box's shape and any strides.

        Floats are cast to `out.dtype`. With `verify`, block hashes are checked where the format has them.
        """
        self._check_box(box)
        if out.shape != box.shape or not out.flags.writeable:
            raise ArgumentError(
                f"read_into: the box {box} needs a writable array of shape {list(box.shape)}."
            )
        if out.dtype != self.dtype and not can_cast(self.dtype, out.dtype):
            raise ArgumentTypeError(
                f"read_into: {self.dtype} is stored, and only floats are cast, so it cannot fill {out.dtype}."
            )
        if out.size and self.is_remote:
            with fetching(self.spans(box, verify)):
                self._read(box, out, verify)
        elif out.size:
            self._read(box, out, verify)

    def files(self, box: Box | None = None) -> set[DataFile]:
        """The files that a read of `box` touches; `check()` each to find faults before reading."""
        if box is None:
            box = Box.whole(self.shape)
        self._check_box(box)
        return set(self._files(box)) if box.size else set()

    def read_unchecked(self, box: Box, out: np.ndarray, verify: bool) -> None:
        """`read_into` for a caller that has checked its arguments, and whose box has elements."""
        self._read(box, out, verify)

    def read_block(self, box: Box, target: memoryview) -> bool:
        """Whether the box was one hashed block, and its bytes are now in `target`, verified.

        It spares small tensors the general reader's set-up. After False, that reader fills them or says why not.
        """
        return False

    def files_unchecked(self, box: Box) -> Iterable[DataFile]:
        """`files` for such a caller. A file may come more than once."""
        return self._files(box)

    def storage_order(self) -> Shape:
        """The dims from the slowest to the fastest in the file. A hint for reading in parts."""
        return tuple(range(self.ndim))

    def spans(self, box: Box, verify: bool) -> Iterable[Span]:
        """The ranges of files that a read of `box` stays within, in the order of the read."""
        return (span for base, part in self._parts(box) for span in base.spans(part, verify))

    def cuts(self) -> Sequence[Sequence[int]]:
        """For each dim, the indices at which another stored piece begins. A hint for reading in parts."""
        return [()] * self.ndim

    def signature(self) -> tuple[Any, ...]:
        """Equal, on any rank, for two tensors that take the same elements from the same files."""
        parts = self._parts(Box.whole(self.shape)) if self.size else ()
        bases = [(base.signature(), part) for base, part in parts]
        return type(self).__name__, self.shape, self.dtype.name, self._form(), bases

    def __repr__(self) -> str:
        return f"StoredTensor(shape={list(self.shape)}, dtype={self.dtype.name})"

    def _check_box(self, box: Box) -> None:
        start, stop = box
        if len(start) == len(stop) == len(self.shape):
            for low, high, size in zip(start, stop, self.shape, strict=False):
                if not 0 <= low <= high <= size:
                    break
            else:
                return
        raise ArgumentError(f"The box {box} lies outside a stored tensor of shape {list(self.shape)}.")

    @abc.abstractmethod
    def _read(self, box: Box, out: np.ndarray, verify: bool) -> None: ...

    def _parts(self, box: Box) -> Iterable[tuple[StoredTensor, Box]]:
        """The tensors that a view reads for `box`, each with its box."""
        return ()

    def _form(self) -> object:
        """What the signature needs beside the parts. By default, no other tensor is known to be the same."""
        return uuid.uuid4()

    def _files(self, box: Box) -> Iterable[DataFile]:
        return (file for base, part in self._parts(box) for file in base._files(part))


class ArrayTensor(StoredTensor):
    """An array that is already in memory."""

    __slots__ = ("_array",)

    def __init__(self, array: np.ndarray) -> None:
        super().__init__(array.shape, array.dtype)
        self._array = array

    def _read(self, box: Box, out: np.ndarray, verify: bool) -> None:
        values = self._array[box.view_index]
        if values.dtype == out.dtype:
            out[...] = values
            return
        for part in Box.whole(out.shape).chunks(VIEW_BUFFER_BYTES // 4):
            copy_cast(out[part.view_index], values[part.view_index])


class _Reinterpreted(StoredTensor):
    __slots__ = ("_base",)

    def __init__(self, base: StoredTensor, dtype: np.dtype) -> None:
        super().__init__(base.shape, dtype, base.origins)
        self._base = base

    def storage_order(self) -> Shape:
        return self._base.storage_order()

    def _read(self, box: Box, out: np.ndarray, verify: bool) -> None:
        if out.dtype == self.dtype:
            self._base._read(box, out.view(self._base.dtype), verify)
            return
        for part in box.chunks(VIEW_BUFFER_BYTES // 4):
            bits = np.empty(part.shape, self._base.dtype)
            self._base._read(part, bits, verify)
            copy_cast(out[part.relative_to(box).view_index], bits.view(self.dtype))

    def _parts(self, box: Box) -> Iterable[tuple[StoredTensor, Box]]:
        return [(self._base, box)]

    def _form(self) -> object:
        return ()

    def cuts(self) -> Sequence[Sequence[int]]:
        return self._base.cuts()


class _Transposed(StoredTensor):
    __slots__ = ("_base", "_inverse")

    def __init__(self, base: StoredTensor, order: Shape) -> None:
        super().__init__(tuple(base.shape[dim] for dim in order), base.dtype, base.origins)
        self._base = base
        self._inverse = tuple(map(order.index, range(len(order))))

    def storage_order(self) -> Shape:
        return tuple(self._inverse[dim] for dim in self._base.storage_order())

    def _in_base(self, box: Box) -> Box:
        return Box(*(tuple(corner[dim] for dim in self._inverse) for corner in box))

    def _read(self, box: Box, out: np.ndarray, verify: bool) -> None:
        self._base._read(self._in_base(box), out.transpose(self._inverse), verify)

    def _parts(self, box: Box) -> Iterable[tuple[StoredTensor, Box]]:
        return [(self._base, self._in_base(box))]

    def _form(self) -> object:
        return self._inverse

    def cuts(self) -> Sequence[Sequence[int]]:
        return [cuts for _, cuts in sorted(zip(self._inverse, self._base.cuts(), strict=True))]


class _Sliced(StoredTensor):
    """A range of indices in each dim of the base."""

    __slots__ = ("_base", "_selection")

    def __init__(self, base: StoredTensor, selection: Selection) -> None:
        super().__init__(tuple(map(len, selection)), base.dtype, base.origins)
        self._base = base
        self._selection = selection

    def storage_order(self) -> Shape:
        return self._base.storage_order()

    def _cover(self, box: Box) -> Box:
        ends = [
            (indices[start], indices[stop - 1])
            for indices, start, stop in zip(self._selection, *box, strict=True)
        ]
        return Box(tuple(map(min, ends)), tuple(max(pair) + 1 for pair in ends))

    def _read(self, box: Box, out: np.ndarray, verify: bool) -> None:
        steps = tuple(slice(None, None, indices.step) for indices in self._selection)
        cover = self._cover(box)
        if cover.size == out.size:
            flips = tuple(slice(None, None, -1 if step.step < 0 else 1) for step in steps)
            self._base._read(cover, out[flips] if flips else out, verify)
            return
        for part, cover in _bounded_covers(box, self._cover, out.itemsize):
            buffer = np.empty(cover.shape, out.dtype)
            self._base._read(cover, buffer, verify)
            out[part.relative_to(box).view_index] = buffer[steps]

    def _parts(self, box: Box) -> Iterable[tuple[StoredTensor, Box]]:
        return [(self._base, self._cover(box))]

    def _form(self) -> object:
        return self._selection

    def cuts(self) -> Sequence[Sequence[int]]:
        return [
            sorted(-((taken.start - cut + (taken.step < 0)) // taken.step) for cut in cuts)
            for taken, cuts in zip(self._selection, self._base.cuts(), strict=True)
        ]


class _Reshaped(StoredTensor):
    """Dims fall into groups that hold equally many elements here and in the base, and map independently."""

    __slots__ = ("_base", "_groups")

    def __init__(self, base: StoredTensor, shape: Shape) -> None:
        super().__init__(shape, base.dtype, base.origins)
        self._base: StoredTensor = base._base if isinstance(base, _Reshaped) else base
        self._groups = reshape_groups(shape, self._base.shape) if self.size else []

    def storage_order(self) -> Shape:
        order = [
            dim
            for base_dim in self._base.storage_order()
            for group, base_group in self._groups
            if base_dim == base_group.stop - 1
            for dim in range(self.ndim)[group]
        ]
        return (*dict.fromkeys([*order, *range(self.ndim)]),)

    def _cover(self, box: Box) -> Box:
        """The smallest box around `box` that is one row-major run in every group."""
        for group, _ in self._groups:
            dims = range(self.ndim)[group]
            outermost = next((dim for dim in dims if box.stop[dim] - box.start[dim] > 1), dims.stop)
            for dim in range(outermost + 1, dims.stop):
                box = box.with_range(dim, 0, self.shape[dim])
        return box

    def _runs(self, cover: Box) -> Iterator[tuple[Box, tuple[slice, ...]]]:
        """The boxes of the base that make up a cover, each with its place in the cover, one dim a group."""
        choices = []
        for group, base_group in self._groups:
            first = flat_index(cover.start[group], self.shape[group])
            boxes = list(
                run_boxes(self._base.shape[base_group], first, first + math.prod(cover.shape[group]))
            )
            edges = itertools.pairwise(itertools.accumulate((box.size for box in boxes), initial=0))
            choices.append([(box, slice(*edge)) for box, edge in zip(boxes, edges, strict=True)])
        for choice in itertools.product(*choices):
            start = sum((box.start for box, _ in choice), ())
            stop = sum((box.stop for box, _ in choice), ())
            yield Box(start, stop), tuple(place for _, place in choice)

    def _read_cover(self, cover: Box, out: np.ndarray, verify: bool) -> None:
        grouped = out.reshape([math.prod(out.shape[group]) for group, _ in self._groups])
        for box, place in self._runs(cover):
            # This reshape only splits dims, so it is a view whatever the strides are.
            self._base._read(box, (grouped[place] if place else grouped).reshape(box.shape), verify)

    def _read(self, box: Box, out: np.ndarray, verify: bool) -> None:
        merges_dims = any(sum(size > 1 for size in out.shape[group]) > 1 for group, _ in self._groups)
        if self._cover(box) == box and (out.flags.c_contiguous or not merges_dims):
            self._read_cover(box, out, verify)
            return
        for part, cover in _bounded_covers(box, self._cover, out.itemsize):
            buffer = np.empty(cover.shape, out.dtype)
            self._read_cover(cover, buffer, verify)
            out[part.relative_to(box).view_index] = buffer[part.relative_to(cover).view_index]

    def _parts(self, box: Box) -> Iterable[tuple[StoredTensor, Box]]:
        return ((self._base, part) for part, _ in self._runs(self._cover(box)))

    def _form(self) -> object:
        return ()

    def cuts(self) -> Sequence[Sequence[int]]:
        """A cut in the outermost dim of a group falls between two indices here, or inside one."""
        cuts: list[Sequence[int]] = [()] * self.ndim
        base_cuts = self._base.cuts()
        for group, base_group in self._groups:
            dim = next((dim for dim in range(self.ndim)[group] if self.shape[dim] > 1), None)
            for outer in [dim for dim in range(self._base.ndim)[base_group] if self._base.shape[dim] > 1][:1]:
                assert dim is not None
                ratio = self.shape[dim] / self._base.shape[outer]
                cuts[dim] = sorted(
                    {to(cut * ratio) for cut in base_cuts[outer] for to in (math.floor, math.ceil)}
                )
        return cuts


def _bounded_covers(box: Box, cover_of: Callable[[Box], Box], itemsize: int) -> Iterator[tuple[Box, Box]]:
    """Halve `box` until the region to read for each part fits the buffer and is not nearly all waste."""
    cover = cover_of(box)
    if cover.size * itemsize <= min(VIEW_BUFFER_BYTES, max(_SMALL_READ_BYTES, 64 * box.size * itemsize)):
        yield box, cover
        return
    dim, length = next((dim, n) for dim, n in enumerate(map(operator.sub, box.stop, box.start)) if n > 1)
    for half in box.split(dim, (length // 2, length - length // 2)):
        yield from _bounded_covers(half, cover_of, itemsize)
