"""Where each stored piece lies, and its hashes. Both follow from the manifest's grids, so it lists neither."""

import abc
import functools
import re
from array import array
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import xxhash

from ....errors import CheckpointError
from ...files import MAX_OPEN_FILES, DataFile, damaged
from ...limits import MAX_HEADER_BYTES, brief
from ...paths import Place
from ...tensors.file_tensor import WINDOW_BYTES
from ..safetensors import PIECE_FILE_PREFIX
from .grid import Grid

HASH = np.dtype("<u8")
# The last entry of a data file. The name of a piece ends in a bracket.
HASHES_NAME = "dtx.hashes"
# For the header's length, its metadata, and the entry of the hashes.
_HEADER_BASE_BYTES = 200
_HASHES_AT_ONCE = 512


def data_file_name(save_id: str, rank: int) -> str:
    return f"{PIECE_FILE_PREFIX}{save_id}-{rank:05}.safetensors"


def header_size_for(entry_bytes: int) -> int:
    return _HEADER_BASE_BYTES + entry_bytes + -entry_bytes % 8


def masked(digests: np.ndarray, file_name: str) -> np.ndarray:
    """Its own inverse. With the mask, the file of another rank or save fails under this name."""
    return digests ^ np.array(xxhash.xxh3_64_intdigest(file_name.encode()), HASH)


class PieceFile(DataFile):
    is_immutable = True

    def __init__(self, path: Place, size: int, header_size: int) -> None:
        super().__init__(path, size)
        self.header_size = header_size
        self.header_verified = False

    def verify_header(self, digest: int) -> None:
        state, size = xxhash.xxh3_64(), self.header_size
        for start in range(0, size, WINDOW_BYTES):
            state.update(self.read(start, min(WINDOW_BYTES, size - start)))
        if state.intdigest() != digest:
            raise damaged(self.path, "its header fails its hash")
        self.header_verified = True


class Pieces(abc.ABC):
    """What the tensors of one checkpoint share. A tensor is known by the number that `add` gave it."""

    def __init__(self, block_bytes: int) -> None:
        self.block_bytes = block_bytes

    @abc.abstractmethod
    def add(self, key: str, entry: dict[str, Any], grid: Grid, itemsize: int) -> int:
        """Raises a LookupError or a TypeError for an entry that lacks a field."""

    @abc.abstractmethod
    def check(self, grids: Sequence[Grid]) -> None:
        """Once all tensors are added."""

    @abc.abstractmethod
    def file_numbers(self) -> Iterable[int]: ...

    @abc.abstractmethod
    def file(self, number: int) -> PieceFile: ...

    @abc.abstractmethod
    def header_digest(self, number: int) -> int: ...

    @abc.abstractmethod
    def locate(self, tensor: int, grid: Grid, cell: int, nbytes: int) -> tuple[PieceFile, int]:
        """A piece's file, and its offset there."""

    @abc.abstractmethod
    def digests(self, tensor: int, grid: Grid, cell: int, count: int) -> Sequence[int]: ...


class _Table:
    """One file. By a tensor's place: its piece's offset, and its first hash. Then the end of each."""

    def __init__(
        self, file: PieceFile, name: str, offsets: Sequence[int], first_hashes: Sequence[int]
    ) -> None:
        self.file, self._name, self.offsets, self.first_hashes = file, name, offsets, first_hashes
        self._held: tuple[int, list[int]] = (0, [])

    def digests(self, first: int, count: int) -> list[int]:
        start, held = self._held
        if not start <= first <= start + len(held) - count:
            start, stop = first - first % _HASHES_AT_ONCE, first + count + -(first + count) % _HASHES_AT_ONCE
            data = self.file.read(self.offsets[-1] + start * HASH.itemsize, (stop - start) * HASH.itemsize)
            held = masked(np.frombuffer(data, HASH), self._name).tolist()
            self._held = start, held
        return held[first - start : first - start + count]


class DerivedPieces(Pieces):
    """A file's number is its rank. A reader works out only the files that it meets."""

    def __init__(self, folder: Place, save_id: str, block_bytes: int) -> None:
        super().__init__(block_bytes)
        if not re.fullmatch("[0-9a-f]{1,64}", save_id):
            raise CheckpointError(f"the save_id {brief(save_id)} is not hexadecimal")
        self._folder, self._save_id = folder, save_id
        self._grids: dict[Grid, int] = {}
        # By place: the grid's number, the size of an element, and the room in a header.
        self._entries: dict[int, tuple[int, int, int]] = {}
        self._files: dict[int, PieceFile] = {}
        self._tables: dict[int, _Table] = {}

    def add(self, key: str, entry: dict[str, Any], grid: Grid, itemsize: int) -> int:
        place, entry_bytes = entry["place"], entry["entry_bytes"]
        if type(place) is not int or type(entry_bytes) is not int or not 0 <= entry_bytes <= MAX_HEADER_BYTES:
            raise TypeError
        if place in self._entries:
            raise CheckpointError("its place is that of another tensor")
        self._entries[place] = self._grids.setdefault(grid, len(self._grids)), itemsize, entry_bytes
        return place

    def check(self, grids: Sequence[Grid]) -> None:
        entries = self._entries
        if entries and (min(entries), max(entries)) != (0, len(entries) - 1):
            raise CheckpointError("the places of its tensors do not count from 0")
        sizes = [grid.size for grid in self._grids]
        if sum(sizes[grid] * itemsize for grid, itemsize, _ in entries.values()) >= 2**61:
            raise CheckpointError("the sizes of its tensors are impossible")
        if any(len(set(grid.files)) < len(grid.files) for grid in grids):
            raise CheckpointError("a grid puts two pieces in one file")

    def file_numbers(self) -> Iterable[int]:
        return np.unique(self._cells[0]).tolist()

    def file(self, number: int) -> PieceFile:
        return self._files.get(number) or self._table(number).file

    def header_digest(self, number: int) -> int:
        return self._table(number).digests(0, 1)[0]

    def locate(self, tensor: int, grid: Grid, cell: int, nbytes: int) -> tuple[PieceFile, int]:
        table = self._table(grid.files[cell])
        return table.file, table.offsets[tensor]

    def digests(self, tensor: int, grid: Grid, cell: int, count: int) -> Sequence[int]:
        table = self._table(grid.files[cell])
        return table.digests(table.first_hashes[tensor], count)

    def _table(self, number: int) -> _Table:
        return self._tables.get(number) or self._new_table(number)

    def _new_table(self, number: int) -> _Table:
        (files, grids, sizes), (grid_of, itemsizes, entry_bytes) = self._cells, self._columns
        own = slice(*files.searchsorted([number, number + 1]))
        by_grid = np.zeros(len(self._grids), np.int64)
        by_grid[grids[own]] = sizes[own]
        nbytes = by_grid[grid_of] * itemsizes
        offsets = _running_sums(header_size_for(int(entry_bytes[nbytes > 0].sum())), nbytes)
        first_hashes = _running_sums(1, -(-nbytes // self.block_bytes))
        name, size = data_file_name(self._save_id, number), offsets[-1] + first_hashes[-1] * HASH.itemsize
        file = self._files.setdefault(number, PieceFile(self._folder / name, size, offsets[0]))
        if len(self._tables) >= MAX_OPEN_FILES:
            self._tables = {}
        table = self._tables[number] = _Table(file, name, offsets, first_hashes)
        return table

    @functools.cached_property
    def _columns(self) -> np.ndarray:
        return np.array([self._entries[place] for place in range(len(self._entries))], np.int64).T

    @functools.cached_property
    def _cells(self) -> np.ndarray:
        """The file, the grid and the size of every cell, sorted by file."""
        rows = [
            np.stack([np.asarray(grid.files, np.int64), np.full(len(grid.files), number), grid.piece_sizes()])
            for grid, number in self._grids.items()
        ]
        cells = np.concatenate([np.empty((3, 0), np.int64), *rows], axis=1)
        return np.ascontiguousarray(cells[:, cells[0].argsort()])


def _running_sums(first: int, sizes: np.ndarray) -> Sequence[int]:
    """As compact as NumPy's array, and quicker to index."""
    return array("q", np.append(first, sizes).cumsum().tobytes())
