"""What is at a place, whether it is local or remote."""

import errno
import os
from collections.abc import Callable, Iterable
from typing import TypeVar

from .files import unreadable
from .paths import Place
from .remote.reading import in_parallel
from .remote.store import Entry
from .remote.url import Url

_T = TypeVar("_T")
_P = TypeVar("_P", Url, Place)


def entry_at(path: Url) -> Entry | None:
    try:
        return path.store.entry(path.path)
    except OSError as error:
        raise unreadable(path, error) from None


def exists(path: Place) -> bool:
    """A broken link exists, so that its error can name it."""
    return entry_at(path) is not None if isinstance(path, Url) else os.path.lexists(path)


def is_folder(path: Place) -> bool:
    return (
        bool((found := entry_at(path)) and found.is_folder) if isinstance(path, Url) else os.path.isdir(path)
    )


def is_file(path: Place) -> bool:
    if isinstance(path, Url):
        return bool((found := entry_at(path)) and not found.is_folder)
    return os.path.isfile(path)


def is_link(path: Place) -> bool:
    return not isinstance(path, Url) and os.path.islink(path)


def listing(folder: Place) -> dict[str, bool]:
    """Whether each name in `folder` is a folder itself; a link is none. Raises the system's error."""
    if isinstance(folder, Url):
        return {name: entry.is_folder for name, entry in folder.store.entries(folder.path).items()}
    with os.scandir(folder) as entries:
        return {entry.name: entry.is_dir(follow_symlinks=False) for entry in entries}


def names_in(folder: Place) -> list[str]:
    try:
        return sorted(listing(folder))
    except OSError as error:
        raise unreadable(folder, error) from error


def snapshot_of(path: _P) -> _P:
    """For reading one checkpoint. A store is asked each question once, and a folder's listing answers most."""
    if not isinstance(path, Url):
        return path
    path = Url(path.store.snapshot(), path.path)
    if is_folder(path):
        names_in(path)
    return path


def for_each(function: Callable[[Place], _T], places: Iterable[Place]) -> list[_T]:
    """Remote places are asked at once, since each answer is a round trip."""
    places = list(places)
    return (
        in_parallel(function, places) if places and isinstance(places[0], Url) else [*map(function, places)]
    )


def sync_folder(folder: Place) -> None:
    if isinstance(folder, Url):
        return
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)
