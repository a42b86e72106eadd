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
from .planning import Receipt, WriteItem, number_type

_WRITE_BYTES = 1 << 20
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
) -> Receipt:
    """Write and sync a data file. `runs` gives the pieces' elements in order; no run spans two pieces."""
    entries = {f"{_printable(piece.key)}{piece.box}": _entry(piece) for piece in pieces}
    header, offsets = encode_header(entries, {PIECE_MARKER: str(VERSION)})
    assert list(offsets) == list(entries) and len(entries) == len(pieces)
    sizes = [piece.box.size * piece.dtype.itemsize for piece in pieces]
    size, runs = len(header) + sum(sizes), iter(runs)
    with writing(path), Upload(path, size) if isinstance(path, Url) else SyncedFile(path) as file:
        file.write(header)
        hashes = [_write_piece(file, runs, nbytes, block_bytes) for nbytes in sizes]
    described = {
        "name": path.name,
        "size": size,
        "header_size": len(header),
        "header_hash": xxhash.xxh3_64_hexdigest(header),
    }
    return Receipt(described, list(offsets.values()), hashes)


def _printable(key: str) -> str:
    """Python's strings can hold lone surrogates, which safetensors readers refuse."""
    return key if key.isascii() else key.encode("utf-8", "backslashreplace").decode()


def _entry(piece: WriteItem) -> _Entry:
    if piece.dtype.kind == "c":
        return _Entry((*piece.box.shape, 2), number_type(piece.dtype))
    return _Entry(piece.box.shape, piece.dtype)


def _write_piece(file: SyncedFile | Upload, runs: Iterator[np.ndarray], nbytes: int, block_bytes: int) -> str:
    hasher = BlockHasher(block_bytes)
    while nbytes:
        run = next(runs)
        nbytes -= run.nbytes
        for chunk in row_major_bytes(run):
            hasher.update(chunk)
            file.write(chunk)
    return "".join([f"{digest:016x}" for digest in hasher.finish().digests])
