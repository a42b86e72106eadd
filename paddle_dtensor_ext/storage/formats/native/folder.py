"""A checkpoint's folder during a save: claim it, commit into it, and remove what is ours and stale."""

import contextlib
import errno
import fcntl
import os
import secrets
import time
from collections.abc import Iterable
from pathlib import Path

from ....errors import CheckpointError
from ...files import sync_folder
from ..safetensors import PIECE_FILE_PREFIX
from .manifest import MANIFEST_NAME
from .writing import SyncedFile, writing

# Network file systems may show another machine's new file late.
SECONDS_TO_APPEAR = 5.0

_LOCK_SUFFIX = ".lock"


class SaveFiles:
    """The names of one save's files. They are fresh, so a save never writes into an older one's."""

    def __init__(self, folder: Path, save_id: str) -> None:
        self.folder = folder
        self.save_id = save_id
        self.prefix = f"{PIECE_FILE_PREFIX}{save_id}"
        self.lock = folder / f"{self.prefix}{_LOCK_SUFFIX}"
        self.draft = folder / f"{self.prefix}.draft"

    def data(self, rank: int) -> Path:
        return self.folder / f"{self.prefix}-{rank:05}.safetensors"

    def write_draft(self, manifest: bytes) -> None:
        with writing(self.draft), SyncedFile(self.draft) as file:
            file.write(manifest)


class Claim(SaveFiles):
    """Held by one process from the start of a save to its end. Only its holder commits or removes.

    Its lock file shows the other ranks that they share the folder, and other jobs that it is in use. It is
    removed last, so it also marks the debris of a save that was killed.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, secrets.token_hex(8))
        self._descriptor: int | None = None
        self._created: list[Path] = []
        self._may_be_committed = False

    def take(self) -> None:
        with writing(self.folder):
            if os.path.lexists(self.folder) and not os.path.isdir(self.folder):
                raise CheckpointError(f"{self.folder} exists and is not a folder. Choose another path.")
            for folder in (*reversed(self.folder.parents), self.folder):
                if not os.path.lexists(folder):
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(folder)
                        self._created.append(folder)
                    sync_folder(folder.parent)
            self._descriptor = os.open(self.lock, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
            # Unlike flock, this lock dies with its process even if forked data loaders live on.
            with contextlib.suppress(OSError):  # Some file systems have no locks.
                fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if any(_is_held(self.folder / name) for name in locks_in(self.folder) if name != self.lock.name):
                raise CheckpointError(
                    f"another process is saving into {self.folder}. Give each job a folder of its own."
                )

    def commit(self) -> None:
        """Put the draft in the manifest's place. The rename is the moment at which the new save counts."""
        manifest = self.folder / MANIFEST_NAME
        with writing(manifest):
            sync_folder(self.folder)
            self._may_be_committed = True
            os.replace(self.draft, manifest)
            sync_folder(self.folder)

    def remove_stale(self) -> None:
        self._remove(name for name in _our_files(self.folder) if not name.startswith(self.prefix))

    def remove_checkpoint(self) -> None:
        """The manifest goes first, so what a kill leaves is debris and not a damaged checkpoint."""
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.folder / MANIFEST_NAME)
            sync_folder(self.folder)
        self.remove_stale()
        self._created.append(self.folder)

    def release(self) -> None:
        """Give the folder back, without this save's files unless they were committed."""
        try:
            with contextlib.suppress(OSError):
                if not self._may_be_committed:
                    mine = [name for name in _our_files(self.folder) if name.startswith(self.prefix)]
                    self._remove(name for name in mine if name != self.lock.name)
                os.unlink(self.lock)
        finally:
            descriptor, self._descriptor = self._descriptor, None
            with contextlib.suppress(OSError):
                if descriptor is not None:
                    os.close(descriptor)
        if not self._may_be_committed and self.folder in self._created:
            with contextlib.suppress(OSError):  # It stays if it holds anything else.
                os.rmdir(self.folder)

    def _remove(self, names: Iterable[str]) -> None:
        for name in sorted(names, key=lambda name: name.endswith(_LOCK_SUFFIX)):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self.folder / name)


def appears(path: Path, size: int | None = None) -> bool:
    """Whether a file that another rank has made can be seen from here, soon."""
    deadline = time.monotonic() + SECONDS_TO_APPEAR
    while True:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            found = os.stat(path).st_size
            if size in (None, found):
                return True
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
        # Opening a folder makes an NFS client look at it again, and forget the names that it found absent.
        for folder in reversed(path.parents):
            with contextlib.suppress(OSError):
                os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))


def locks_in(folder: Path) -> list[str]:
    return [name for name in _our_files(folder) if name.endswith(_LOCK_SUFFIX)]


def has_lost_manifest(folder: Path) -> bool:
    """For a folder without a manifest. The debris of a save that never finished has a lock."""
    try:
        return bool(_our_files(folder)) and not locks_in(folder)
    except OSError:
        return False


def _our_files(folder: Path) -> list[str]:
    with os.scandir(folder) as entries:
        return [
            entry.name
            for entry in entries
            if entry.name.startswith(PIECE_FILE_PREFIX) and not entry.is_dir(follow_symlinks=False)
        ]


def _is_held(lock: Path) -> bool:
    try:
        descriptor = os.open(lock, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno in (errno.EACCES, errno.EAGAIN)
    finally:
        os.close(descriptor)
    return False
