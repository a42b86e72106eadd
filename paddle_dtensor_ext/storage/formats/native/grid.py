"""How a stored tensor is cut into pieces. A grid has no holes or overlaps, and is searched by bisection."""

import bisect
import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ....errors import CheckpointError
from ....layout import Box, Shape
from ....layout.runs import Runs, count_of, from_runs, to_runs
from ...limits import MAX_GRID_NUMBERS, brief, checked_shape
from .manifest import field_of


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
        self.size = math.prod(self.shape)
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

    def piece_sizes(self) -> np.ndarray:
        sizes = np.ones(1 if self.files else 0, np.int64)
        for cuts in self.edges:
            sizes = np.outer(sizes, np.diff(cuts)).ravel()
        return sizes

    def first_blocks(self, block_size: int) -> np.ndarray:
        """How many blocks of `block_size` elements come before each piece; then how many there are in all."""
        if block_size not in self._first_blocks:
            self._first_blocks[block_size] = np.append(0, -(-self.piece_sizes() // block_size)).cumsum()
        return self._first_blocks[block_size]

    @functools.cached_property
    def _strides(self) -> Shape:
        return tuple(math.prod(self.counts[dim + 1 :]) for dim in range(len(self.counts)))

    @functools.cached_property
    def _file_grid(self) -> np.ndarray:
        return np.asarray(self.files, np.int64).reshape(self.counts)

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


def encode_grids(grids: Sequence[Grid]) -> list[dict[str, Any]]:
    return [{"edges": list(map(to_runs, grid.edges)), "files": to_runs(grid.files)} for grid in grids]


def decode_grids(entries: list[Any]) -> list[Grid]:
    for entry in entries:
        if not all(map(_is_runs, [*field_of(entry, "edges", list), field_of(entry, "files", list)])):
            raise CheckpointError(f"the pieces are incomplete: {brief(entry)} is no grid of whole numbers")
    require_few_numbers(
        sum(count_of(runs) for entry in entries for runs in (*entry["edges"], entry["files"]))
    )
    return [_checked(list(map(from_runs, entry["edges"])), from_runs(entry["files"])) for entry in entries]


def _is_runs(runs: Runs) -> bool:
    def is_sound(run: Any) -> bool:
        first, step, count = run if type(run) is list and len(run) == 3 else (run, 1, 1)
        if not (type(first) is type(step) is type(count) is int and step and count > 0):
            return False
        return 0 <= first < 2**62 and 0 <= first + step * (count - 1) < 2**62

    return type(runs) is list and all(map(is_sound, runs))


def require_few_numbers(count: int) -> None:
    if count > MAX_GRID_NUMBERS:
        raise CheckpointError(
            f"its grids take {count:,} numbers, over the limit of {MAX_GRID_NUMBERS:,} for one checkpoint"
        )


def _checked(edges: list[Sequence[int]], files: Sequence[int]) -> Grid:
    for cuts in edges:
        if not cuts or cuts[0]:
            raise CheckpointError(f"the pieces are incomplete: the edges {brief(cuts)} do not count from 0")
        if not all(map(operator.lt, cuts, cuts[1:])):
            raise CheckpointError(f"the pieces overlap: the edges {brief(cuts)} do not rise")
    checked_shape([cuts[-1] for cuts in edges], "grid's shape")
    grid = Grid(edges, files)
    if len(files) != math.prod(grid.counts):
        raise CheckpointError(
            f"the pieces are incomplete: a grid of {list(grid.counts)} has {len(files)} files"
        )
    return grid
