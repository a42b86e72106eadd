"""Tensors that are made of pieces."""

from __future__ import annotations

import collections
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from ...errors import ArgumentError, ArgumentTypeError, CheckpointError
from ...layout import Box, Shape
from .base import StoredTensor

_MAX_CORNERS = 1 << 22


class Tiling:
    """Boxes that hold every element of `shape` exactly once. Tensors that are cut alike can share one.

    Raises a CheckpointError with the bare cause otherwise: build it under `blaming(path, key)`.
    """

    def __init__(self, shape: Shape, boxes: Sequence[Box]) -> None:
        _check_tiles(shape, boxes)
        self.shape = shape
        self.boxes = boxes
        corners = np.array(boxes, np.int64).reshape(len(boxes), 2, len(shape))
        self._starts, self._stops = corners[:, 0], corners[:, 1]
        self._last: tuple[Box | None, list[tuple[int, Box, Box]]] = (None, [])

    def overlaps(self, box: Box) -> list[tuple[int, Box, Box]]:
        """For each piece that `box` meets: its number, and the overlap seen from the piece and from `box`."""
        last_box, found = self._last  # A rank asks for the same box of tensor after tensor.
        if box != last_box:
            near = np.flatnonzero(((self._starts < box.stop) & (self._stops > box.start)).all(axis=1))
            found = [
                (number, overlap.relative_to(self.boxes[number]), overlap.relative_to(box))
                for number in near.tolist()
                if (overlap := self.boxes[number].overlap(box)) is not None
            ]
            self._last = box, found
        return found


def _check_tiles(shape: Shape, boxes: Sequence[Box]) -> None:
    for box in boxes:
        if not len(box.start) == len(box.stop) == len(shape) or not all(
            0 <= start <= stop <= size for start, stop, size in zip(*box, shape, strict=True)
        ):
            raise CheckpointError(
                f"a piece from {list(box.start)} to {list(box.stop)} lies outside {list(shape)}"
            )
    filled = [box for box in boxes if box.size]
    held, size = sum(box.size for box in filled), math.prod(shape)
    if held < size:
        raise CheckpointError(f"the pieces are incomplete: they hold {held:,} of {size:,} elements")
    if held > size or (len(filled) > 1 and not _corners_cancel(shape, filled)):
        raise CheckpointError("the pieces overlap")


def _corners_cancel(shape: Shape, boxes: list[Box]) -> bool:
    """Boxes tile a shape exactly when their corners, counted with alternating signs, add up to its own."""
    cut = [dim for dim, size in enumerate(shape) if any(b.stop[dim] - b.start[dim] < size for b in boxes)]
    if len(boxes) << len(cut) > _MAX_CORNERS:
        raise CheckpointError(f"{len(boxes):,} pieces, cut along {len(cut)} dims, are over the limit")
    signs = [math.prod(corner) for corner in itertools.product((1, -1), repeat=len(cut))]
    counts: dict[Shape, int] = collections.defaultdict(int)
    for weight, (start, stop) in ((-1, Box.whole(shape)), *((1, box) for box in boxes)):
        corners = itertools.product(*((start[dim], stop[dim]) for dim in cut))
        for corner, sign in zip(corners, signs, strict=True):
            counts[corner] += weight * sign
    return not any(counts.values())


class PiecedTensor(StoredTensor):
    """`piece(n)` is the tensor that fills `tiling.boxes[n]`. It is asked for only when a read meets it."""

    __slots__ = ("_piece", "tiling")

    def __init__(self, tiling: Tiling, dtype: np.dtype, piece: Callable[[int], StoredTensor]) -> None:
        super().__init__(tiling.shape, dtype)
        self.tiling = tiling
        self._piece = piece

    def storage_order(self) -> Shape:
        first = next((number for number, box in enumerate(self.tiling.boxes) if box.size), None)
        return super().storage_order() if first is None else self._piece(first).storage_order()

    def _read(self, box: Box, out: np.ndarray, verify: bool) -> None:
        overlaps = self.tiling.overlaps(box)
        for number, in_piece, in_box in overlaps:
            self._piece(number)._read(in_piece, out if len(overlaps) == 1 else out[in_box.slices], verify)

    def _parts(self, box: Box) -> Iterable[tuple[StoredTensor, Box]]:
        return ((self._piece(number), in_piece) for number, in_piece, _ in self.tiling.overlaps(box))

    def _form(self) -> object:
        return tuple(self.tiling.boxes)

    def cuts(self) -> Sequence[Sequence[int]]:
        cuts: list[set[int]] = [set() for _ in self.shape]
        for number, box in enumerate(self.tiling.boxes):
            for dim, inner in enumerate(self._piece(number).cuts() if box.size else ()):
                cuts[dim].update(box.start[dim] + cut for cut in (0, *inner) if 0 <= cut < box.shape[dim])
        return list(map(sorted, cuts))


def concat(stored_tensors: Iterable[StoredTensor], axis: int = 0) -> StoredTensor:
    """Join stored tensors along `axis`. Returns a lazy view: it reads nothing and does not communicate.

    >>> dtx.checkpoint.export({"a": np.zeros((2, 3)), "b": np.ones((2, 1))}, "parts.safetensors")
    >>> stored = dtx.checkpoint.open("parts.safetensors")
    >>> dtx.checkpoint.concat([stored["a"], stored["b"]], axis=1)[0].numpy().tolist()
    [0.0, 0.0, 0.0, 1.0]
    """
    is_collection = isinstance(stored_tensors, Iterable) and not isinstance(stored_tensors, StoredTensor)
    parts = list(stored_tensors) if is_collection else []
    if not parts or not all(isinstance(part, StoredTensor) for part in parts):
        raise ArgumentTypeError("concat takes a list of one or more tensors from checkpoint.open.")
    first = parts[0]
    try:
        dim = range(first.ndim)[operator.index(axis)]
    except (IndexError, TypeError):
        raise ArgumentError(f"concat: axis {axis!r} is not a dim of shape {list(first.shape)}.") from None
    if len({(part.dtype, part.ndim, part.shape[:dim], part.shape[dim + 1 :]) for part in parts}) > 1:
        found = ", ".join(f"{part.dtype.name}{list(part.shape)}" for part in parts)
        raise ArgumentError(f"concat: the tensors may differ in the size of dim {dim} only, but are {found}.")
    sizes = [part.shape[dim] for part in parts]
    whole = Box.whole(first.shape).with_range(dim, 0, sum(sizes))
    joined = PiecedTensor(Tiling(whole.shape, whole.split(dim, sizes)), first.dtype, parts.__getitem__)
    joined.origins = frozenset().union(*(part.origins for part in parts))
    return joined
