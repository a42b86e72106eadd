"""Open a checkpoint of our own format. The work per tensor does not grow with its number of pieces."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .... import dtypes
from ....errors import CheckpointError
from ....layout import Box
from ...contents import Checkpoint, flat_key
from ...files import DataFile, Span, blaming
from ...folders import exists, is_folder
from ...hashing import MAX_BLOCK_BYTES, BlockHashes, digest
from ...limits import MAX_TENSORS, brief
from ...paths import Place
from ...tensors.base import StoredTensor
from ...tensors.file_tensor import FileTensor
from . import values
from .grid import Grid, Overlap, decode_grids
from .manifest import MANIFEST_NAME, field_of, read_manifest
from .pieces import DerivedPieces, PieceFile, Pieces
from .version1 import ListedPieces

# Every element type's size divides this, and so every block's size.
_BLOCK_ALIGNMENT = 16


class NativeCheckpoint(Checkpoint):
    def __init__(self, folder: Place) -> None:
        self.manifest_path = folder / MANIFEST_NAME
        manifest = read_manifest(self.manifest_path)
        self.save_id: str = manifest["save_id"]
        paths: dict[str, tuple[Any, ...]] = {}
        with blaming(self.manifest_path):
            size = field_of(manifest, "block_bytes", int)
            if not 0 < size <= MAX_BLOCK_BYTES or size % _BLOCK_ALIGNMENT:
                raise CheckpointError(f"{brief(size)} is not a valid block size")
            self._pieces: Pieces = (
                ListedPieces(folder.absolute(), field_of(manifest, "files", list), size)
                if manifest["version"] == 1
                else DerivedPieces(folder.absolute(), self.save_id, size)
            )
            grids = decode_grids(field_of(manifest, "grids", list))
            tensors = self._read_tensors(field_of(manifest, "tensors", dict), grids)
            self._pieces.check(grids)
            plain = {
                key: self._value(key, entry, paths)
                for key, entry in field_of(manifest, "values", dict).items()
            }
            # What each entry was in the state. "other" is a parameter, a DistTensor or an optimizer's tensor.
            self.types: dict[str, str] = {}
            self.type_paths: dict[str, tuple[Any, ...]] = {}
            if "types" in manifest:
                self.types = dict.fromkeys(tensors, "other") | {
                    key: str(self._value(key, entry, self.type_paths))
                    for key, entry in field_of(manifest, "types", dict).items()
                }
            if both := tensors.keys() & plain.keys():
                raise CheckpointError(f"{brief(min(both))} is both a tensor and a value")
        super().__init__(str(folder), "paddle_dtensor_ext", tensors, plain, hashed=True, value_paths=paths)

    @property
    def files(self) -> list[PieceFile]:
        return list(map(self._pieces.file, self._pieces.file_numbers()))

    def _read_tensors(self, entries: dict[str, Any], grids: list[Grid]) -> dict[str, StoredTensor]:
        if len(entries) > MAX_TENSORS:
            raise CheckpointError(f"it lists more tensors than the limit of {MAX_TENSORS:,}")
        shared = {grid: _Shared(grid, self._pieces) for grid in grids}
        tensors: dict[str, StoredTensor] = {}
        tied = {}
        for key, entry in entries.items():
            try:
                if "same_as" in entry:
                    tied[key] = field_of(entry, "same_as", str)
                    continue
                dtype, number = dtypes.BY_NAME[entry["dtype"]], entry["grid"]
                grid, shape = grids[number], entry["shape"]
                if number < 0:
                    raise TypeError
                if tuple(shape) != grid.shape:
                    raise CheckpointError(f"its pieces make {list(grid.shape)}, not its shape {brief(shape)}")
                number = self._pieces.add(key, entry, grid, dtype.itemsize)
            except CheckpointError as error:
                raise CheckpointError(f"for {brief(key)}, {error}") from None
            except (LookupError, TypeError):
                raise CheckpointError(
                    f"{brief(key)} lacks a known dtype, a shape, a grid, or the place of its pieces"
                ) from None
            tensors[key] = _GridTensor(key, dtype, number, shared[grid])
        for key, other in tied.items():
            if other not in tensors:
                raise CheckpointError(f"{brief(key)} is the same as {brief(other)}, which has no pieces")
        return {key: tensors[tied.get(key, key)] for key in entries} if tied else tensors

    def _value(self, key: str, entry: Any, paths: dict[str, tuple[Any, ...]]) -> Any:
        with blaming(self.manifest_path, key):
            value = values.decode(field_of(entry, "value", object))
            path = values.decode(field_of(entry, "path", list)) if "path" in entry else key.split(".")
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


class _Shared:
    """What the tensors of one grid share. A rank asks for the same box of tensor after tensor."""

    def __init__(self, grid: Grid, pieces: Pieces) -> None:
        self.grid, self.pieces = grid, pieces
        self._last: tuple[Box | None, list[PieceFile]] = (None, [])

    def files_of(self, box: Box) -> list[PieceFile]:
        last_box, found = self._last
        if box != last_box:
            found = list(map(self.pieces.file, self.grid.files_of(box)))
            self._last = box, found
        return found


class _GridTensor(StoredTensor):
    __slots__ = ("_grid", "_key", "_number", "_pieces", "_shared")

    def __init__(self, key: str, dtype: np.dtype, number: int, shared: _Shared) -> None:
        super().__init__(shared.grid.shape, dtype)
        self._key, self._number = key, number
        self._shared, self._grid, self._pieces = shared, shared.grid, shared.pieces

    def _files(self, box: Box) -> Iterable[DataFile]:
        return self._shared.files_of(box)

    def _read(self, box: Box, out: np.ndarray, verify: bool) -> None:
        overlaps = self._grid.overlaps(box)
        for overlap in overlaps:
            self._read_piece(overlap, out if len(overlaps) == 1 else out[overlap.in_box.slices], verify)

    def _form(self) -> object:
        return self._pieces.file(self._grid.files[0]).identity if self.size else None, self._key

    def cuts(self) -> Sequence[Sequence[int]]:
        return self._grid.edges

    def spans(self, box: Box, verify: bool) -> Iterable[Span]:
        block = self._pieces.block_bytes if verify else 1
        for cell, shape, in_piece, _ in self._grid.overlaps(box):
            file, offset = self._pieces.locate(
                self._number, self._grid, cell, math.prod(shape) * self.dtype.itemsize
            )
            if verify and _is_header_due(file, offset):
                yield Span(file, 0, file.header_size)
            yield FileTensor(file, offset, shape, self.dtype, self._key).span(in_piece, block)

    def read_block(self, box: Box, target: memoryview) -> bool:
        grid, pieces, nbytes = self._grid, self._pieces, len(target)
        overlaps = grid.overlaps(box)
        cell, shape, _, _ = overlaps[0]
        if len(overlaps) > 1 or not math.prod(shape) * self.dtype.itemsize == nbytes <= pieces.block_bytes:
            return False
        file, offset = pieces.locate(self._number, grid, cell, nbytes)
        if _is_header_due(file, offset):
            return False
        file.read_into(offset, target)
        return digest(target) == pieces.digests(self._number, grid, cell, 1)[0]

    def _read_piece(self, overlap: Overlap, out: np.ndarray, verify: bool) -> None:
        (cell, shape, in_piece, _), pieces, hashes = overlap, self._pieces, None
        nbytes = math.prod(shape) * self.dtype.itemsize
        file, offset = pieces.locate(self._number, self._grid, cell, nbytes)
        if verify:
            if _is_header_due(file, offset):
                file.verify_header(pieces.header_digest(self._grid.files[cell]))
            digests = pieces.digests(self._number, self._grid, cell, -(-nbytes // pieces.block_bytes))
            hashes = BlockHashes(pieces.block_bytes, digests)
        FileTensor(file, offset, shape, self.dtype, self._key, hashes)._read(in_piece, out, verify)


def _is_header_due(file: PieceFile, offset: int) -> bool:
    """No reader of ours needs a header, so it is verified only along with the piece that follows it."""
    return offset == file.header_size and not file.header_verified
