"""Axis-aligned regions of a tensor."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from types import EllipsisType
from typing import NamedTuple

Shape = tuple[int, ...]


class Box(NamedTuple):
    """The elements with `start[d] <= index[d] < stop[d]` in every dim d. A 0-d box holds one element."""

    start: Shape
    stop: Shape

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Box:
        return cls((0,) * len(shape), tuple(shape))

    @classmethod
    def at(cls, start: Sequence[int], shape: Sequence[int]) -> Box:
        return cls(tuple(start), tuple(map(operator.add, start, shape)))

    @property
    def shape(self) -> Shape:
        return tuple(map(operator.sub, self.stop, self.start))

    @property
    def size(self) -> int:
        return math.prod(map(operator.sub, self.stop, self.start))

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.start, self.stop))

    @property
    def view_index(self) -> tuple[slice | EllipsisType, ...]:
        """An index that gives a NumPy view; plain `slices` would turn a 0-d array into a scalar."""
        return (*self.slices, ...)

    def overlap(self, other: Box) -> Box | None:
        """The elements in both boxes, or None when there is none."""
        start = tuple(map(max, self.start, other.start))
        stop = tuple(map(min, self.stop, other.stop))
        return Box(start, stop) if all(map(operator.lt, start, stop)) else None

    def relative_to(self, outer: Box) -> Box:
        """This box, counted from the corner of `outer`."""
        return Box.at(tuple(map(operator.sub, self.start, outer.start)), self.shape)

    def placed_in(self, outer: Box) -> Box:
        """The inverse of `relative_to`."""
        return Box.at(tuple(map(operator.add, self.start, outer.start)), self.shape)

    def with_range(self, dim: int, start: int, stop: int) -> Box:
        return Box(
            (*self.start[:dim], start, *self.start[dim + 1 :]),
            (*self.stop[:dim], stop, *self.stop[dim + 1 :]),
        )

    def split(self, dim: int, sizes: Sequence[int]) -> list[Box]:
        """Consecutive slabs of the given sizes along `dim`."""
        edges = itertools.accumulate(sizes, initial=self.start[dim])
        return [self.with_range(dim, start, stop) for start, stop in itertools.pairwise(edges)]

    def chunks(self, max_size: int) -> Iterator[Box]:
        """Tile the box with boxes of at most `max_size` elements, each a run of its row-major order."""
        size = self.size
        if size <= max(max_size, 1):
            if size:
                yield self
            return
        dim, length = next((dim, length) for dim, length in enumerate(self.shape) if length > 1)
        step = max(max_size // (size // length), 1)
        for start in range(self.start[dim], self.stop[dim], step):
            yield from self.with_range(dim, start, min(start + step, self.stop[dim])).chunks(max_size)

    def __str__(self) -> str:
        return (
            "["
            + ", ".join(f"{start}:{stop}" for start, stop in zip(self.start, self.stop, strict=True))
            + "]"
        )
