"""Positioned reads from checkpoint files. Nothing is mapped, so a shrinking file cannot cause SIGBUS."""

from __future__ import annotations

import collections
import contextlib
import errno
import os
import stat
import traceback
import weakref
from collections.abc import Iterator
from typing import Any

from ..errors import CheckpointError
from .limits import brief

MAX_OPEN_FILES = 64
PathLike = str | os.PathLike[str]

_LFS_POINTER = b"version https://git-lfs"
_ANNEX_POINTER = b"/annex/objects/"


class FileError(CheckpointError):
    """A fault that already names its file."""


class MissingCheckpointError(FileError):
    """Nothing is at the path that the caller gave, as opposed to a checkpoint that lacks a file."""


class UnreadableError(FileError):
    """The system refused a read. The file itself may well be sound."""


def damaged(path: PathLike, cause: object) -> FileError:
    return FileError(
        f"{os.fspath(path)} is damaged: {cause}. Copy or download it again, or use another save."
    )


def unreadable(path: PathLike, error: OSError | ValueError) -> FileError:
    name = os.fspath(path)
    if isinstance(error, FileNotFoundError):
        if os.path.islink(name):
            return FileError(f"{name} is missing: it links to {os.readlink(name)}, which does not exist.")
        return FileError(
            f"{name} is missing. Check the path, and that every file was copied to this machine."
        )
    kind = FileError if isinstance(error, IsADirectoryError | ValueError) else UnreadableError
    return kind(f"{name} cannot be read: {getattr(error, 'strerror', None) or error}.")


@contextlib.contextmanager
def blaming(path: PathLike, key: object = None) -> Iterator[None]:
    """Turn a bare cause, raised as a CheckpointError, into one that names the file and the key."""
    try:
        yield
    except FileError:
        raise
    except MemoryError as error:
        traceback.clear_frames(error.__traceback__)  # They hold what was parsed so far.
        raise UnreadableError(
            f"{os.fspath(path)} is too large to open in the memory that this process may take. Raise its limit."
        ) from None
    except CheckpointError as error:
        raise damaged(path, error if key is None else f"for {brief(key)}, {error}") from None


class _Descriptor:
    """Closed by its last reference, so that evicting a file never disturbs a read in another thread."""

    def __init__(self, number: int) -> None:
        self.number = number

    def __del__(self, close: Any = os.close) -> None:
        close(self.number)


class DataFile:
    """A file that is opened on first use and must not change afterwards.

    `size` is the length that an index or manifest promises, if there is one.
    """

    _open: collections.deque[weakref.ref[DataFile]] = collections.deque()  # noqa: RUF012

    def __init__(self, path: PathLike, size: int | None = None) -> None:
        self.path = os.path.join(os.getcwd(), path) if not os.path.isabs(path) else os.fspath(path)
        self._size = size
        self._modified: int | None = None
        self._descriptor: _Descriptor | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_descriptor": None}

    @property
    def size(self) -> int:
        if self._size is None:
            self.descriptor()
        assert self._size is not None
        return self._size

    def check(self) -> None:
        """Raise unless the file can be opened, has the right size, and is the one seen before."""
        descriptor = self.descriptor()
        try:
            self._compare(os.fstat(descriptor.number))
        except OSError as error:
            raise unreadable(self.path, error) from error

    def read_into(self, offset: int, target: memoryview) -> None:
        """Fill `target`, a flat view of bytes."""
        descriptor = self.descriptor()
        try:
            while (count := os.preadv(descriptor.number, (target,), offset)) < len(target):
                if not count:
                    raise damaged(
                        self.path, f"it is truncated, and ends before byte {offset + len(target):,}"
                    )
                offset, target = offset + count, target[count:]
        except OSError as error:
            raise unreadable(self.path, error) from error

    def read(self, offset: int, count: int) -> bytearray:
        """Up to `count` bytes: fewer at the end of the file."""
        data = bytearray(max(min(count, self.size - offset), 0))
        if data:
            self.read_into(offset, memoryview(data))
        return data

    def refuse_pointer(self) -> None:
        """Raise if this is the small text that stands in for a large file in a repository."""
        head = self.read(0, 64)
        if head.startswith(_LFS_POINTER):
            raise FileError(f"{self.path} is a git-lfs pointer, not the data. Run `git lfs pull` beside it.")
        if head.startswith(_ANNEX_POINTER):
            raise FileError(
                f"{self.path} is a git-annex pointer, not the data. Run `git annex get` beside it."
            )

    def descriptor(self) -> _Descriptor:
        """Keep the result for as long as its number is in use."""
        if descriptor := self._descriptor:
            return descriptor
        try:
            # Without O_NONBLOCK, opening a named pipe would wait for a writer.
            descriptor = _Descriptor(os.open(self.path, os.O_RDONLY | os.O_NONBLOCK))
            status = os.fstat(descriptor.number)
        except (OSError, ValueError) as error:
            raise unreadable(self.path, error) from error
        if not stat.S_ISREG(status.st_mode):
            raise FileError(f"{self.path} is not a regular file. Copy the data into one.")
        self._compare(status)
        self._descriptor = descriptor
        self._open.append(weakref.ref(self))
        if len(self._open) > MAX_OPEN_FILES and (oldest := self._open.popleft()()):
            oldest._descriptor = None
        return descriptor

    def _compare(self, status: os.stat_result) -> None:
        if status.st_size == self._size and status.st_mtime_ns == self._modified:
            return
        if self._size is not None and status.st_size != self._size:
            DataFile(self.path).refuse_pointer()
            fault = "is truncated" if status.st_size < self._size else "has the wrong size"
            raise damaged(self.path, f"it {fault}, with {status.st_size:,} bytes instead of {self._size:,}")
        if self._modified is not None:
            raise FileError(f"{self.path} was changed after the checkpoint was opened. Open it again.")
        self._size, self._modified = status.st_size, status.st_mtime_ns


def sync_folder(folder: PathLike) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)
