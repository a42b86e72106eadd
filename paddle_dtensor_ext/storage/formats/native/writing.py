"""Write one rank's data file, hashing its bytes while they are in the CPU's cache."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from ....errors import CheckpointError
from ....layout import Shape
from ...hashing import BlockHasher
from ...paths import Place
from ...remote.url import Url
from ...remote.writing import Upload
from ...tensors.file_tensor import row_major_bytes
from ..safetensors import PIECE_MARKER, encode_header
from .manifest import VERSION
from .pieces import HASH, HASHES_NAME, header_size_for, masked
from .planning import WriteItem, printable

_WRITE_BYTES = 2 << 20
# Pieces under this size are gathered, to save system calls.
_GATHER_BYTES = 64 << 10
_WRITEBACK_BYTES = 16 << 20


class _Entry(NamedTuple):
    shape: Shape
    dtype: np.dtype


@contextlib.contextmanager
def writing(path: Place) -> Iterator[None]:
    """Name the file and the cause when the system refuses."""
    try:
        yield
    except OSError as error:
        remedy = (
            "Check the URL, the network, and that the credentials may write, list and delete there"
            if isinstance(path, Url)
            else "Make room, or choose another folder"
        )
        raise CheckpointError(f"{path} cannot be written: {error.strerror or error}. {remedy}.") from error


class SyncedFile:
    """A new or empty file whose content is on the disk once the `with` block has ended without an error."""

    def __init__(self, path: Path, create: bool = True) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | (os.O_CREAT | os.O_EXCL if create else 0), 0o666)
        self._gathered = bytearray()
        self._written = self._handed_over = 0

    def __enter__(self) -> "SyncedFile":
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        try:
            if kind is None:
                self._flush()
                os.fsync(self._descriptor)
        finally:
            os.close(self._descriptor)

    def write(self, data: bytes | memoryview) -> None:
        if len(data) >= _GATHER_BYTES:
            self._flush()
            self._write(memoryview(data))
            return
        self._gathered += data
        if len(self._gathered) >= _WRITE_BYTES:
            self._flush()

    def _flush(self) -> None:
        gathered, self._gathered = self._gathered, bytearray()
        self._write(memoryview(gathered))

    def _write(self, data: memoryview) -> None:
        self._written += len(data)
        while data:
            data = data[os.write(self._descriptor, data) :]
        if (waiting := self._written - self._handed_over) >= _WRITEBACK_BYTES:
            # On dirty pages this advice starts the disk and drops nothing, so little is left for fsync.
            with contextlib.suppress(OSError):
                os.posix_fadvise(self._descriptor, self._handed_over, waiting, os.POSIX_FADV_DONTNEED)
            self._handed_over = self._written


def write_pieces(
    path: Place, pieces: Sequence[WriteItem], runs: Iterable[np.ndarray], block_bytes: int
) -> int:
    """Write and sync a data file, and give its size. `runs` has the pieces' elements in order; none spans two."""
    sizes, runs = [piece.box.size * piece.dtype.itemsize for piece in pieces], iter(runs)
    header, size = header_and_size(pieces, block_bytes)
    digests = [xxhash.xxh3_64_intdigest(header)]
    with writing(path), Upload(path, size) if isinstance(path, Url) else SyncedFile(path) as file:
        file.write(header)
        for nbytes in sizes:
            digests += _write_piece(file, runs, nbytes, block_bytes)
        file.write(masked(np.array(digests, HASH), path.name).tobytes())
    return size


def header_and_size(pieces: Sequence[WriteItem], block_bytes: int) -> tuple[bytes, int]:
    entries = {f"{printable(piece.key)}{piece.box}": _entry(piece) for piece in pieces}
    blocks = sum(-(-piece.box.size * piece.dtype.itemsize // block_bytes) for piece in pieces)
    hash_bytes = (1 + blocks) * HASH.itemsize
    entries[HASHES_NAME] = _Entry((hash_bytes,), np.dtype(np.uint8))
    size = header_size_for(sum(piece.entry_bytes for piece in pieces))
    header, offsets = encode_header(entries, {PIECE_MARKER: str(VERSION)}, size)
    assert len(entries) == len(pieces) + 1 and len(header) == size
    return header, offsets[HASHES_NAME] + hash_bytes


def _entry(piece: WriteItem) -> _Entry:
    """Few readers know complex numbers, so in a header each is two real ones."""
    if piece.dtype.kind == "c":
        return _Entry((*piece.box.shape, 2), np.finfo(piece.dtype).dtype)
    return _Entry(piece.box.shape, piece.dtype)


def _write_piece(
    file: SyncedFile | Upload, runs: Iterator[np.ndarray], nbytes: int, block_bytes: int
) -> Sequence[int]:
    hasher = BlockHasher(block_bytes)
    while nbytes:
        run = next(runs)
        nbytes -= run.nbytes
        for chunk in row_major_bytes(run, _WRITE_BYTES):
            hasher.update(chunk)
            file.write(chunk)
    return hasher.finish().digests
