"""Positioned reads from checkpoint files. Nothing is mapped, so a shrinking file cannot cause SIGBUS."""

from __future__ import annotations

import collections
import contextlib
import os
import stat
import traceback
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ..errors import CheckpointError
from .limits import brief
from .paths import PathLike
from .remote import reading
from .remote.store import Entry
from .remote.url import Url

MAX_OPEN_FILES = 64

_LFS_POINTER = b"version https://git-lfs"
_ANNEX_POINTER = b"/annex/objects/"


class FileError(CheckpointError):
    """A fault that already names its file."""


class MissingCheckpointError(FileError):
    """Nothing is at the path that the caller gave, as opposed to a checkpoint that lacks a file."""


class UnreadableError(FileError):
    """The system refused a read. The file itself may well be sound."""


def damaged(path: PathLike, cause: object) -> FileError:
    return FileError(f"{path} is damaged: {cause}. Copy or download it again, or use another save.")


def unreadable(path: PathLike, error: OSError | ValueError) -> FileError:
    name = str(path)
    if isinstance(error, FileNotFoundError):
        if isinstance(path, Url):
            return FileError(f"{name} is missing. Check the URL, and that every file was copied there.")
        if os.path.islink(name):
            return FileError(f"{name} is missing: it links to {os.readlink(name)}, which does not exist.")
        return FileError(
            f"{name} is missing. Check the path, and that every file was copied to this machine."
        )
    kind = FileError if isinstance(error, IsADirectoryError | ValueError) else UnreadableError
    remedy = " Check the URL, the credentials and the network." if isinstance(path, Url) else ""
    return kind(f"{name} cannot be read: {getattr(error, 'strerror', None) or error}.{remedy}")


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
            f"{path} is too large to open in the memory that this process may take. Raise its limit."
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

    `size` is the length that an index or manifest promises, if there is one. `url` is None for a local file.
    """

    # Whether the name is never used for other content.
    is_immutable = False

    _open: collections.deque[weakref.ref[DataFile]] = collections.deque()  # noqa: RUF012

    def __init__(self, path: PathLike, size: int | None = None) -> None:
        self.url = path if isinstance(path, Url) else None
        if isinstance(path, Url) or os.path.isabs(path):
            self.path = str(path)
        else:
            self.path = os.path.join(os.getcwd(), path)
        self._size = size
        self._modified: int | str | None = None
        self._descriptor: _Descriptor | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_descriptor": None}

    @property
    def size(self) -> int:
        if self._size is None:
            self.check()
        assert self._size is not None
        return self._size

    @property
    def identity(self) -> tuple[object, ...]:
        place = self.url.address if self.url else self.path
        return place, self.size, None if self.is_immutable else self._modified

    def check(self) -> None:
        """Raise unless the file can be opened, has the right size, and is the one seen before."""
        if self.url:
            self._entry(self.url)
            return
        descriptor = self.descriptor()
        try:
            status = os.fstat(descriptor.number)
        except OSError as error:
            raise unreadable(self.path, error) from error
        self._compare(status.st_size, status.st_mtime_ns)

    def _entry(self, url: Url, fresh: bool = False) -> Entry:
        try:
            entry = url.store.entry(url.path, fresh=fresh)
        except OSError as error:
            raise unreadable(url, error) from None
        if entry is None or entry.is_folder:
            raise unreadable(url, FileNotFoundError())
        self._compare(entry.size, entry.version)
        return entry

    def _fetch_into(self, url: Url, offset: int, target: memoryview) -> None:
        entry = self._entry(url)
        if offset + len(target) > entry.size:
            raise damaged(url, f"it is truncated, and ends before byte {offset + len(target):,}")
        try:
            reading.read_into(url, entry, offset, target)
        except OSError as error:
            raise unreadable(url, error) from None

    def read_into(self, offset: int, target: memoryview) -> None:
        """Fill `target`, a flat view of bytes."""
        if self.url:
            self._fetch_into(self.url, offset, target)
            return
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
        self._compare(status.st_size, status.st_mtime_ns)
        self._descriptor = descriptor
        self._open.append(weakref.ref(self))
        if len(self._open) > MAX_OPEN_FILES and (oldest := self._open.popleft()()):
            oldest._descriptor = None
        return descriptor

    def _compare(self, size: int, modified: int | str) -> None:
        if size == self._size and modified == self._modified:
            return
        if self._size is not None and size != self._size:
            DataFile(self.url or self.path).refuse_pointer()
            fault = "is truncated" if size < self._size else "has the wrong size"
            raise damaged(self.path, f"it {fault}, with {size:,} bytes instead of {self._size:,}")
        if self._modified is not None:
            raise FileError(f"{self.path} was changed after the checkpoint was opened. Open it again.")
        self._size, self._modified = size, modified


class Span(NamedTuple):
    file: DataFile
    start: int
    stop: int


@contextlib.contextmanager
def fetching(spans: Iterable[Span]) -> Iterator[None]:
    """Around reads of `spans`, in their order. The remote ones are fetched ahead, unless a caller sees to that."""
    remote = [] if reading.is_prefetching() else [(span, span.file.url) for span in spans if span.file.url]
    if not remote:
        yield
        return
    with reading.prefetching(reading.Extent(url, *span[1:]) for span, url in remote):
        yield
    # Bytes from a file that was replaced meanwhile belong to some other tensor.
    for file, url in {span.file: url for span, url in remote if not span.file.is_immutable}.items():
        file._entry(url, fresh=True)
