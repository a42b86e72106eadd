"""Open a checkpoint of our own format. The work per tensor does not grow with its number of pieces."""

from __future__ import annotations

import math
import operator
import struct
from array import array
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import xxhash

from .... import dtypes
from ....errors import CheckpointError
from ....layout import Box, Shape
from ...contents import Checkpoint, flat_key
from ...files import DataFile, Span, blaming, damaged
from ...folders import exists, is_folder
from ...hashing import MAX_BLOCK_BYTES, BlockHashes
from ...limits import MAX_TENSORS, brief, checked_shape
from ...paths import Place
from ...tensors.base import StoredTensor
from ...tensors.file_tensor import WINDOW_BYTES, FileTensor, as_bytes
from ..safetensors import PIECE_FILE_PREFIX
from . import values
from .grid import Grid, Overlap
from .manifest import MANIFEST_NAME, read_manifest

HASH_DIGITS = 16
# Every element type's size divides this, and so every block's size.
_BLOCK_ALIGNMENT = 16


class PieceFile(DataFile):
    """A data file. The manifest gives every offset, so its header is only hashed."""

    is_immutable = True

    def __init__(self, path: Place, size: int, header_size: int, header_hash: str) -> None:
        super().__init__(path, size)
        self.header_size, self.data_end = header_size, size
        self.header_verified = False
        self._header_hash = header_hash

    def verify_header(self) -> None:
        state, size = xxhash.xxh3_64(), self.header_size
        for start in range(0, size, WINDOW_BYTES):
            state.update(self.read(start, min(WINDOW_BYTES, size - start)))
        if state.hexdigest() != self._header_hash:
            raise damaged(self.path, "its header fails its hash")
        self.header_verified = True


class NativeCheckpoint(Checkpoint):
    def __init__(self, folder: Place) -> None:
        self.manifest_path = folder / MANIFEST_NAME
        manifest = read_manifest(self.manifest_path)
        self.save_id: str = manifest["save_id"]
        paths: dict[str, tuple[Any, ...]] = {}
        with blaming(self.manifest_path):
            self.block_bytes = size = _field(manifest, "block_bytes", int)
            if not 0 < size <= MAX_BLOCK_BYTES or size % _BLOCK_ALIGNMENT:
                raise CheckpointError(f"{brief(size)} is not a valid block size")
            base = folder.absolute()
            self.files = [_file(base, entry) for entry in _field(manifest, "files", list)]
            grids = [_grid(entry, len(self.files)) for entry in _field(manifest, "grids", list)]
            tensors = self._read_tensors(_field(manifest, "tensors", dict), grids)
            plain = {
                key: self._value(key, entry, paths) for key, entry in _field(manifest, "values", dict).items()
            }
            # What each entry was in the state. "other" is a parameter, a DistTensor or an optimizer's tensor.
            self.types: dict[str, str] = {}
            self.type_paths: dict[str, tuple[Any, ...]] = {}
            if "types" in manifest:
                self.types = dict.fromkeys(tensors, "other") | {
                    key: str(self._value(key, entry, self.type_paths))
                    for key, entry in _field(manifest, "types", dict).items()
                }
            if both := tensors.keys() & plain.keys():
                raise CheckpointError(f"{brief(min(both))} is both a tensor and a value")
        super().__init__(str(folder), "paddle_dtensor_ext", tensors, plain, hashed=True, value_paths=paths)

    def _read_tensors(self, entries: dict[str, Any], grids: list[Grid]) -> dict[str, StoredTensor]:
        if len(entries) > MAX_TENSORS:
            raise CheckpointError(f"it lists more tensors than the limit of {MAX_TENSORS:,}")
        pieces = _Pieces(self.manifest_path, self.files, self.block_bytes)
        tensors: dict[str, StoredTensor] = {}
        tied = {}
        for key, entry in entries.items():
            try:
                if "same_as" in entry:
                    tied[key] = _field(entry, "same_as", str)
                    continue
                dtype, number = dtypes.BY_NAME[entry["dtype"]], entry["grid"]
                grid, shape, offsets, hashes = (
                    grids[number],
                    entry["shape"],
                    entry["offsets"],
                    entry["hashes"],
                )
                if number < 0 or type(offsets) not in (list, array) or type(hashes) is not str:
                    raise TypeError
                if tuple(shape) != grid.shape:
                    raise CheckpointError(f"its pieces make {list(grid.shape)}, not its shape {brief(shape)}")
                blocks = grid.first_blocks(self.block_bytes // dtype.itemsize).item(-1)
                if len(offsets) != len(grid.files) or len(hashes) != blocks * HASH_DIGITS:
                    raise CheckpointError("the offsets or the hashes of its pieces are incomplete")
            except CheckpointError as error:
                raise CheckpointError(f"for {brief(key)}, {error}") from None
            except (LookupError, TypeError):
                raise CheckpointError(
                    f"{brief(key)} lacks a known dtype, a shape, a grid, offsets or hashes"
                ) from None
            tensors[key] = _GridTensor(key, dtype, grid, offsets, hashes, pieces)
        for key, other in tied.items():
            if other not in tensors:
                raise CheckpointError(f"{brief(key)} is the same as {brief(other)}, which has no pieces")
        return {key: tensors[tied.get(key, key)] for key in entries} if tied else tensors

    def _value(self, key: str, entry: Any, paths: dict[str, tuple[Any, ...]]) -> Any:
        with blaming(self.manifest_path, key):
            value = values.decode(_field(entry, "value", object))
            path = values.decode(_field(entry, "path", list)) if "path" in entry else key.split(".")
            try:
                hash(tuple(path))
                sound = flat_key(path) == key
            except (TypeError, ValueError):
                sound = False
            if not sound:
                raise CheckpointError("its path does not spell its key")
        paths[key] = tuple(path)
        return value


def open_native(path: Place) -> Checkpoint | None:
    """The checkpoint, given its folder or its manifest; None for any other path."""
    if is_folder(path) and exists(path / MANIFEST_NAME):
        return NativeCheckpoint(path)
    return NativeCheckpoint(path.parent) if path.name == MANIFEST_NAME and exists(path) else None


def _field(entry: Any, name: str, kind: type) -> Any:
    if not isinstance(entry, dict) or name not in entry or not isinstance(entry[name], kind):
        raise CheckpointError(f"{name!r} is absent or of the wrong type")
    return entry[name]


def _file(folder: Place, entry: Any) -> PieceFile:
    name, size, header_size = (
        _field(entry, "name", str),
        _field(entry, "size", int),
        _field(entry, "header_size", int),
    )
    if not name.startswith(PIECE_FILE_PREFIX) or "/" in name or not name.isprintable():
        raise CheckpointError(f"{brief(name)} is not the name of a data file in its folder")
    if not 0 <= header_size <= size < 2**63:
        raise CheckpointError(f"the sizes of {brief(name)} are impossible")
    return PieceFile(folder / name, size, header_size, _field(entry, "header_hash", str))


def _grid(entry: Any, file_count: int) -> Grid:
    edges, files = _field(entry, "edges", list), _field(entry, "files", list)
    for cuts in edges:
        if not _integers(cuts) or cuts[:1] != [0]:
            raise CheckpointError(f"the pieces are incomplete: the edges {brief(cuts)} do not count from 0")
        if not all(map(operator.lt, cuts, cuts[1:])):
            raise CheckpointError(f"the pieces overlap: the edges {brief(cuts)} do not rise")
    grid = Grid(edges, files)
    checked_shape(grid.shape, "grid's shape")
    if len(files) != math.prod(grid.counts):
        raise CheckpointError(
            f"the pieces are incomplete: a grid of {list(grid.counts)} has {len(files)} files"
        )
    if not _integers(files) or (files and not 0 <= min(files) <= max(files) < file_count):
        raise CheckpointError("a grid puts a piece in a file that is not listed")
    return grid


def _integers(items: Any) -> bool:
    return isinstance(items, list) and set(map(type, items)) <= {int}


class _Pieces:
    """What the tensors of one checkpoint share."""

    def __init__(self, manifest_path: Place, files: list[PieceFile], block_bytes: int) -> None:
        self.manifest_path = manifest_path
        self.files = files
        self.block_bytes = block_bytes
        self._last: tuple[Grid | None, Box | None, list[PieceFile]] = (None, None, [])

    def files_of(self, grid: Grid, box: Box) -> list[PieceFile]:
        last_grid, last_box, found = self._last
        if grid is not last_grid or box != last_box:
            found = [self.files[number] for number in grid.files_of(box)]
            self._last = grid, box, found
        return found


class _GridTensor(StoredTensor):
    __slots__ = ("_grid", "_hashes", "_key", "_offsets", "_pieces")

    def __init__(
        self, key: str, dtype: np.dtype, grid: Grid, offsets: Sequence[Any], hashes: str, pieces: _Pieces
    ) -> None:
        super().__init__(grid.shape, dtype)
        self._key = key
        self._grid = grid
        self._offsets = offsets
        self._hashes = hashes
        self._pieces = pieces

    def _files(self, box: Box) -> Iterable[DataFile]:
        return self._pieces.files_of(self._grid, box)

    def _read(self, box: Box, out: np.ndarray, verify: bool) -> None:
        overlaps = self._grid.overlaps(box)
        for overlap in overlaps:
            self._read_piece(overlap, out if len(overlaps) == 1 else out[overlap.in_box.slices], verify)

    def _form(self) -> object:
        return self._pieces.files[0].identity if self.size else None, self._key

    def cuts(self) -> Sequence[Sequence[int]]:
        return self._grid.edges

    def spans(self, box: Box, verify: bool) -> Iterable[Span]:
        for number, shape, in_piece, _ in self._grid.overlaps(box):
            file, offset, digits = self._locate(number, shape)
            if verify and not file.header_verified:
                yield Span(file, 0, file.header_size)
            yield from self._piece(file, offset, shape, digits if verify else None).spans(in_piece, verify)

    def _locate(self, number: int, shape: Shape) -> tuple[PieceFile, int, str]:
        """A piece's file, offset and hashes."""
        pieces, itemsize = self._pieces, self.dtype.itemsize
        file, offset = pieces.files[self._grid.files[number]], self._offsets[number]
        nbytes = math.prod(shape) * itemsize
        if type(offset) is not int or not file.header_size <= offset <= file.data_end - nbytes:
            raise damaged(pieces.manifest_path, f"a piece of {brief(self._key)} lies outside its file")
        start = self._grid.first_blocks(pieces.block_bytes // itemsize).item(number) * HASH_DIGITS
        return file, offset, self._hashes[start : start + -(-nbytes // pieces.block_bytes) * HASH_DIGITS]

    def _piece(self, file: PieceFile, offset: int, shape: Shape, digits: str | None) -> FileTensor:
        hashes = None
        try:
            if digits is not None:
                digests = struct.unpack(f">{len(digits) // HASH_DIGITS}Q", bytes.fromhex(digits))
                hashes = BlockHashes(self._pieces.block_bytes, digests)
        except (ValueError, struct.error):
            fault = f"a hash of {brief(self._key)} is not hexadecimal"
            raise damaged(self._pieces.manifest_path, fault) from None
        return FileTensor(file, offset, shape, self.dtype, self._key, hashes)

    def _read_piece(self, overlap: Overlap, out: np.ndarray, verify: bool) -> None:
        number, shape, in_piece, _ = overlap
        file, offset, digits = self._locate(number, shape)
        if verify and not file.header_verified:
            file.verify_header()
        # A small piece that is wanted whole needs none of the general reader's set-up.
        is_whole = out.shape == shape and out.dtype == self.dtype and out.flags.c_contiguous
        if verify and len(digits) == HASH_DIGITS and is_whole:
            target = as_bytes(out)
            file.read_into(offset, target)
            if xxhash.xxh3_64_hexdigest(target) == digits:
                return
        self._piece(file, offset, shape, digits if verify else None)._read(in_piece, out, verify)
