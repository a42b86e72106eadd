"""A checkpoint's folder during a save: claim it, commit into it, and remove what is ours and stale.

Safety rests on no lock, since stores and some network file systems have none. Each save has file names of its
own, and another save's files are removed only once that save can no longer commit, and is not the one committed.
"""

import abc
import contextlib
import errno
import fcntl
import os
import secrets
import time
from collections.abc import Iterable
from pathlib import Path

from ....errors import CheckpointError
from ...files import DataFile
from ...folders import entry_at, for_each, listing, sync_folder
from ...paths import Place
from ...remote.store import Entry
from ...remote.url import Url
from ..safetensors import PIECE_FILE_PREFIX
from .manifest import MANIFEST_NAME, read_stamp
from .pieces import data_file_name
from .writing import SyncedFile, writing

# Network file systems may show another machine's new file late.
SECONDS_TO_APPEAR = 5.0
# In a store without conditional writes, an unfinished save counts as dead after this long.
SECONDS_TO_ABANDON = 24 * 3600

_LOCK_SUFFIX = ".lock"
_ID_BYTES = 8
_NOTHING = Entry(False, 0, "", None)


class SaveFiles:
    """The names of one save's files. They are fresh, so a save never writes into an older one's."""

    def __init__(self, folder: Place, save_id: str) -> None:
        self.folder = folder
        self.save_id = save_id
        self.prefix = f"{PIECE_FILE_PREFIX}{save_id}"
        self.lock = folder / f"{self.prefix}{_LOCK_SUFFIX}"
        self.draft = folder / f"{self.prefix}.draft"

    def data(self, rank: int) -> Place:
        return self.folder / data_file_name(self.save_id, rank)

    def write_draft(self, manifest: bytes) -> None:
        with writing(self.draft):
            if isinstance(self.draft, Url):
                self.draft.store.put(self.draft.path, manifest)
                return
            try:
                with SyncedFile(self.draft, create=False) as file:
                    file.write(manifest)
            except FileNotFoundError:
                raise self.overtaken() from None

    def overtaken(self) -> CheckpointError:
        return CheckpointError(
            f"another process saved into {self.folder} meanwhile, so this save was dropped. Give each job a "
            "folder of its own."
        )


class Claim(SaveFiles, abc.ABC):
    """Held by one process from the start of a save to its end. Only its holder commits or removes.

    Its lock file shows the other ranks that they share the folder, and other jobs that it is in use. It is
    removed last, so it also marks the debris of a save that was killed.
    """

    def __init__(self, folder: Place) -> None:
        super().__init__(folder, secrets.token_hex(_ID_BYTES))
        self.manifest = folder / MANIFEST_NAME
        self._may_be_committed = False

    @abc.abstractmethod
    def take(self) -> None: ...

    @abc.abstractmethod
    def commit(self) -> None:
        """Put the draft in the manifest's place, in one step. That is the moment at which the new save counts."""

    @abc.abstractmethod
    def _stop_others(self) -> list[str]:
        """The files of the other saves that can no longer commit."""

    def remove_stale(self) -> None:
        stale = self._stop_others()
        if stale and (stamp := read_stamp(self.folder)):
            stale = [name for name in stale if _save_id(name) != stamp.save_id]
        self._remove(stale)

    def remove_checkpoint(self) -> None:
        """The manifest goes first, so what a kill leaves is debris and not a damaged checkpoint."""
        self.manifest.unlink(missing_ok=True)
        sync_folder(self.folder)
        self.remove_stale()

    def release(self) -> None:
        """Give the folder back, without this save's files unless they were committed."""
        with contextlib.suppress(OSError):
            if not self._may_be_committed:
                mine = [name for name in _our_files(self.folder) if name.startswith(self.prefix)]
                self._remove(name for name in mine if name != self.lock.name)
            self.lock.unlink()

    def _is_committed(self) -> bool:
        """A commit whose reply was lost is sent again, and then fails on its own result."""
        with contextlib.suppress(CheckpointError):
            return (stamp := read_stamp(self.folder)) is not None and stamp.save_id == self.save_id
        return False

    def _others(self) -> list[str]:
        return [name for name in _our_files(self.folder) if not name.startswith(self.prefix)]

    def _remove(self, names: Iterable[str]) -> None:
        paths = [self.folder / name for name in names]
        for locks in (False, True):
            doomed = (path for path in paths if (path.suffix == _LOCK_SUFFIX) == locks)
            for_each(lambda path: path.unlink(missing_ok=True), doomed)


def claim_of(folder: Place) -> Claim:
    return _StoreClaim(folder) if isinstance(folder, Url) else _LocalClaim(folder)


class _LocalClaim(Claim):
    """The commit renames a draft that was made at the start, so removing that draft stops a save for certain."""

    folder: Path
    lock: Path
    draft: Path
    manifest: Path

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._descriptor: int | None = None
        self._owns_folder = False

    def take(self) -> None:
        with writing(self.folder):
            if os.path.lexists(self.folder) and not os.path.isdir(self.folder):
                raise CheckpointError(f"{self.folder} exists and is not a folder. Choose another path.")
            for folder in (*reversed(self.folder.parents), self.folder):
                if not os.path.lexists(folder):
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(folder)
                        self._owns_folder = folder == self.folder
                    sync_folder(folder.parent)
            self._descriptor = os.open(self.lock, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
            # Unlike flock, this lock dies with its process even if forked data loaders live on.
            with contextlib.suppress(OSError):  # Some file systems have no locks.
                fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if any(_is_held(self.folder / name) for name in locks_in(self.folder) if name != self.lock.name):
                raise CheckpointError(
                    f"another process is saving into {self.folder}. Give each job a folder of its own."
                )
            open(self.draft, "xb").close()

    def commit(self) -> None:
        with writing(self.manifest):
            sync_folder(self.folder)
            self._may_be_committed = True
            try:
                os.replace(self.draft, self.manifest)
            except FileNotFoundError:
                if not self._is_committed():
                    raise self.overtaken() from None
            sync_folder(self.folder)

    def _stop_others(self) -> list[str]:
        others = self._others()
        # By name, since a listing may miss a draft that is being made or renamed.
        for save_id in {_save_id(name) for name in others if name.endswith((_LOCK_SUFFIX, ".draft"))}:
            SaveFiles(self.folder, save_id).draft.unlink(missing_ok=True)
        return others

    def remove_checkpoint(self) -> None:
        super().remove_checkpoint()
        self._owns_folder = True

    def release(self) -> None:
        try:
            super().release()
        finally:
            descriptor, self._descriptor = self._descriptor, None
            with contextlib.suppress(OSError):
                if descriptor is not None:
                    os.close(descriptor)
        if not self._may_be_committed and self._owns_folder:
            with contextlib.suppress(OSError):  # It stays if it holds anything else.
                os.rmdir(self.folder)


class _StoreClaim(Claim):
    """The commit requires the manifest that was there at the start, so it stops every save that had begun."""

    folder: Url
    lock: Url
    draft: Url
    manifest: Url

    def __init__(self, folder: Url) -> None:
        super().__init__(folder)
        self._store = folder.store
        self._stopped: set[str] = set()
        self._is_in_doubt = False

    def take(self) -> None:
        with writing(self.folder):
            if (entry := self._store.entry(self.folder.path)) and not entry.is_folder:
                raise CheckpointError(f"{self.folder} exists and is not a folder. Choose another path.")
            self._store.make_folder(self.folder.path)
            self._replaced = self._store.entry(self.manifest.path)
            self._store.put(self.lock.path, self.save_id.encode())

    def commit(self) -> None:
        store = self._store
        with writing(self.manifest):
            found = store.entries(self.folder.path)
            if self._was_replaced() or self.lock.name not in found:
                raise self.overtaken()
            condition = store.condition(self._replaced) if store.obeys_conditions(self.lock.path) else {}
            draft = DataFile(self.draft)
            text = bytes(draft.read(0, draft.size)) if condition else b""
            self._may_be_committed = self._is_in_doubt = True
            try:
                if condition:
                    store.put(self.manifest.path, text, **condition)
                else:
                    store.move(self.draft.path, self.manifest.path)
            except OSError:
                was_replaced = self._was_replaced()
                if not self._is_committed():
                    if condition and was_replaced:
                        self._is_in_doubt = False
                        raise self.overtaken() from None
                    raise
            self._is_in_doubt = False
        self._stopped = set(map(_save_id, found)) if condition else set()

    def _was_replaced(self) -> bool:
        return (self._store.entry(self.manifest.path) or _NOTHING).version != (
            self._replaced or _NOTHING
        ).version

    def _stop_others(self) -> list[str]:
        found = self._store.entries(self.folder.path)
        now = found.get(self.lock.name, _NOTHING).modified or 0
        running = {
            _save_id(name)
            for name, entry in found.items()
            if name.endswith(_LOCK_SUFFIX) and now - (entry.modified or now) < SECONDS_TO_ABANDON
        }
        spared = running - self._stopped | {self.save_id}
        return [name for name in found if name.startswith(PIECE_FILE_PREFIX) and _save_id(name) not in spared]

    def release(self) -> None:
        # A commit that got no answer may yet arrive. The lock keeps its files until a later one stops it.
        if not self._is_in_doubt:
            with contextlib.suppress(OSError):
                self.draft.unlink()
            super().release()


def appears(path: Place, size: int | None = None) -> bool:
    """Whether a file that another rank has made can be seen from here, soon."""
    deadline = time.monotonic() + SECONDS_TO_APPEAR
    while (found := _size_of(path)) is None or size not in (None, found):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
        # Opening a folder makes an NFS client look at it again, and forget the names that it found absent.
        for folder in () if isinstance(path, Url) else reversed(path.parents):
            with contextlib.suppress(OSError):
                os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
    return True


def _size_of(path: Place) -> int | None:
    if isinstance(path, Url):
        return entry.size if (entry := entry_at(path)) else None
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return os.stat(path).st_size
    return None


def locks_in(folder: Place) -> list[str]:
    return [name for name in _our_files(folder) if name.endswith(_LOCK_SUFFIX)]


def has_lost_manifest(folder: Place) -> bool:
    """For a folder without a manifest. The debris of a save that never finished has a lock."""
    try:
        return bool(_our_files(folder)) and not locks_in(folder)
    except OSError:
        return False


def _our_files(folder: Place) -> list[str]:
    found = listing(folder)
    return [name for name, is_folder in found.items() if name.startswith(PIECE_FILE_PREFIX) and not is_folder]


def _save_id(name: str) -> str:
    return name.removeprefix(PIECE_FILE_PREFIX)[: 2 * _ID_BYTES]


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
