"""The pieces of format version 1, whose manifest lists every file, offset and hash."""

import struct
from array import array
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ....errors import CheckpointError
from ...files import damaged
from ...limits import brief
from ...paths import Place
from ..safetensors import PIECE_FILE_PREFIX
from .grid import Grid
from .manifest import MANIFEST_NAME, field_of
from .pieces import PieceFile, Pieces

_DIGITS = 16


class _Entry(NamedTuple):
    key: str
    block_size: int
    offsets: Sequence[Any]
    hashes: str


class ListedPieces(Pieces):
    def __init__(self, folder: Place, files: list[Any], block_bytes: int) -> None:
        super().__init__(block_bytes)
        self._manifest = folder / MANIFEST_NAME
        self._files = [_file(folder, entry) for entry in files]
        self._header_hashes = [field_of(entry, "header_hash", str) for entry in files]
        self._entries: list[_Entry] = []

    def add(self, key: str, entry: dict[str, Any], grid: Grid, itemsize: int) -> int:
        offsets, hashes, block_size = entry["offsets"], entry["hashes"], self.block_bytes // itemsize
        if type(offsets) not in (list, array) or type(hashes) is not str:
            raise TypeError
        if len(offsets) != len(grid.files) or len(hashes) != grid.first_blocks(block_size).item(-1) * _DIGITS:
            raise CheckpointError("the offsets or the hashes of its pieces are incomplete")
        self._entries.append(_Entry(key, block_size, offsets, hashes))
        return len(self._entries) - 1

    def check(self, grids: Sequence[Grid]) -> None:
        if any(max(grid.files) >= len(self._files) for grid in grids if grid.files):
            raise CheckpointError("a grid puts a piece in a file that is not listed")

    def file_numbers(self) -> Iterable[int]:
        return range(len(self._files))

    def file(self, number: int) -> PieceFile:
        return self._files[number]

    def header_digest(self, number: int) -> int:
        return self._parse(self._header_hashes[number], 1, "a header")[0]

    def locate(self, tensor: int, grid: Grid, cell: int, nbytes: int) -> tuple[PieceFile, int]:
        key, _, offsets, _ = self._entries[tensor]
        file, offset = self._files[grid.files[cell]], offsets[cell]
        if type(offset) is not int or not file.header_size <= offset <= file.size - nbytes:
            raise damaged(self._manifest, f"a piece of {brief(key)} lies outside its file")
        return file, offset

    def digests(self, tensor: int, grid: Grid, cell: int, count: int) -> Sequence[int]:
        key, block_size, _, hashes = self._entries[tensor]
        start = grid.first_blocks(block_size).item(cell) * _DIGITS
        return self._parse(hashes[start : start + count * _DIGITS], count, key)

    def _parse(self, digits: str, count: int, owner: str) -> Sequence[int]:
        try:
            return struct.unpack(f">{count}Q", bytes.fromhex(digits))
        except (ValueError, struct.error):
            raise damaged(self._manifest, f"a hash of {brief(owner)} is not hexadecimal") from None


def _file(folder: Place, entry: Any) -> PieceFile:
    name, size = field_of(entry, "name", str), field_of(entry, "size", int)
    header_size = field_of(entry, "header_size", int)
    if not name.startswith(PIECE_FILE_PREFIX) or "/" in name or not name.isprintable():
        raise CheckpointError(f"{brief(name)} is not the name of a data file in its folder")
    if not 0 <= header_size <= size < 2**63:
        raise CheckpointError(f"the sizes of {brief(name)} are impossible")
    return PieceFile(folder / name, size, header_size)
