"""How a stored tensor is cut into pieces. A grid has no holes or overlaps, and is searched by bisection."""

import bisect
import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ....layout import Box, Shape


class Overlap(NamedTuple):
    """Where a box meets piece `number`, seen from the piece and from the box."""

    number: int
    piece_shape: Shape
    in_piece: Box
    in_box: Box


class Grid:
    """`edges[d]` rises from 0 to the size of dim d. Pieces count in row-major order, each with its file."""

    def __init__(self, edges: Sequence[Sequence[int]], files: Sequence[int]) -> None:
        self.edges = edges
        self.files = files
        self.shape = tuple(cuts[-1] for cuts in edges)
        self._last: tuple[Box | None, list[Overlap]] = (None, [])
        self._first_blocks: dict[int, np.ndarray] = {}

    @functools.cached_property
    def counts(self) -> Shape:
        return tuple(len(cuts) - 1 for cuts in self.edges)

    def box(self, number: int) -> Box:
        return self._box(
            [number // step % count for step, count in zip(self._strides, self.counts, strict=True)]
        )

    def overlaps(self, box: Box) -> list[Overlap]:
        """The pieces that a box with elements meets."""
        last_box, found = self._last  # A rank asks for the same box of tensor after tensor.
        if box != last_box:
            found = []
            for cell in itertools.product(*self._ranges(box)):
                piece = self._box(cell)
                shared = piece.overlap(box)
                assert shared is not None
                number = sum(map(operator.mul, cell, self._strides))
                found.append(Overlap(number, piece.shape, shared.relative_to(piece), shared.relative_to(box)))
            self._last = box, found
        return found

    def files_of(self, box: Box) -> set[int]:
        """The files of `overlaps(box)`, without the work for each piece."""
        cells = tuple(slice(span.start, span.stop) for span in self._ranges(box))
        return set(np.ravel(self._file_grid[cells]).tolist())

    def first_blocks(self, block_size: int) -> np.ndarray:
        """How many blocks of `block_size` elements come before each piece; then how many there are in all."""
        if block_size not in self._first_blocks:
            sizes = np.ones(1 if self.files else 0, np.int64)
            for cuts in self.edges:
                sizes = np.outer(sizes, np.diff(cuts)).ravel()
            self._first_blocks[block_size] = np.concatenate([[0], np.cumsum(-(-sizes // block_size))])
        return self._first_blocks[block_size]

    @functools.cached_property
    def _strides(self) -> Shape:
        return tuple(math.prod(self.counts[dim + 1 :]) for dim in range(len(self.counts)))

    @functools.cached_property
    def _file_grid(self) -> np.ndarray:
        return np.array(self.files, np.int32).reshape(self.counts)

    def _ranges(self, box: Box) -> list[range]:
        return [
            range(bisect.bisect_right(cuts, start) - 1, bisect.bisect_left(cuts, stop))
            for cuts, start, stop in zip(self.edges, *box, strict=True)
        ]

    def _box(self, cell: Sequence[int]) -> Box:
        return Box(
            tuple(cuts[index] for cuts, index in zip(self.edges, cell, strict=True)),
            tuple(cuts[index + 1] for cuts, index in zip(self.edges, cell, strict=True)),
        )
