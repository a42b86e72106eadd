"""Stream a new file into a store."""

import contextlib

from .url import Url

_PART_BYTES = 8 << 20
# S3 takes 10,000 parts of at least 5 MiB, and Google wants each to be a multiple of 256 KiB.
_MAX_PARTS = 9_000


class Upload:
    """A file of `size` bytes, which is in the store once the `with` block has ended without an error."""

    def __init__(self, path: Url, size: int) -> None:
        self._store = path.store
        part_bytes = _PART_BYTES * (size // (_PART_BYTES * _MAX_PARTS) + 1)
        with self._store.calling() as system:
            self._file = system.open(path.path, "wb", block_size=part_bytes)

    def __enter__(self) -> "Upload":
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        try:
            if kind is None:
                with self._store.calling():
                    self._file.close()
        except BaseException:
            self._discard()
            raise
        if kind is not None:
            self._discard()

    def _discard(self) -> None:
        """fsspec would otherwise commit the part that it has, when the file is collected."""
        with contextlib.suppress(Exception):
            self._file.forced = True
            self._file.discard()
        with contextlib.suppress(Exception):
            self._file.close()

    def write(self, data: bytes | memoryview) -> None:
        with self._store.calling():
            self._file.write(data)
