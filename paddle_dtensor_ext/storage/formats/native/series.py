"""Several checkpoints in one folder: which is the newest."""

import contextlib
import re
import time

from ....errors import CheckpointError
from ...files import FileError, UnreadableError, unreadable
from ...folders import for_each, is_file, is_link, listing, snapshot_of
from ...limits import listed
from ...paths import Place
from ...remote.url import Url
from .folder import has_lost_manifest
from .manifest import MANIFEST_NAME, NewerFormatError, Stamp, read_stamp
from .reading import NativeCheckpoint

_NUMBER = re.compile(r"[0-9]+")


def committed(root: Place) -> tuple[list[Place], list[str]]:
    """Of `root` and its subfolders, those with a manifest, oldest first; and the faults that were seen."""
    try:
        found = listing(root)
        if isinstance(root, Url) and not found:
            root.store.require_bucket()
            if is_file(root):
                raise NotADirectoryError
    except FileNotFoundError as error:
        if is_link(root):
            raise unreadable(root, error) from None
        return [], []
    except NotADirectoryError:
        raise FileError(f"{root} is not a folder. Pass the folder that holds the checkpoints.") from None
    except OSError as error:
        raise unreadable(root, error) from error
    folders = [root, *(root / name for name in sorted(found) if found[name] or is_link(root / name))]
    outcomes = for_each(_stamp_or_fault, folders)
    stamped = [
        (stamp, not is_link(folder), str(folder), folder)
        for stamp, folder in zip(outcomes, folders, strict=True)
        if isinstance(stamp, Stamp)
    ]
    return [folder for *_, folder in sorted(stamped)], [each for each in outcomes if isinstance(each, str)]


def _stamp_or_fault(folder: Place) -> Stamp | str | None:
    try:
        if (stamp := read_stamp(folder)) is None and has_lost_manifest(folder):
            return f"{folder} has data files, but its {MANIFEST_NAME} is missing."
    except (NewerFormatError, UnreadableError):
        # It may be the newest and whole, and passing it over would quietly lose its progress.
        raise
    except CheckpointError as error:
        return str(error)
    return stamp


def newest_complete(root: Place) -> tuple[Place | None, list[str]]:
    """The last one committed of `root` and its subfolders, and the fault of each that was passed over.

    Raises if all are damaged: a job that is told of none starts again, and then saves over them.
    """
    folders, faults = committed(root)
    for folder in reversed(folders):
        if (fault := fault_of(folder)) is None:
            return folder, faults
        faults.append(fault)
    if faults:
        raise FileError(
            f"every checkpoint in {root} is damaged. Restore one, or move them away to start again."
            + listed(faults)
        )
    return None, []


def commit_time(folder: Place) -> int:
    """Now, or just after the saves that this one follows, if they came from a clock that ran ahead."""
    stamps = filter(None, for_each(stamp_or_none, (folder, *namesakes(folder))))
    return max([time.time_ns() // 1000, *(stamp.committed_us + 1 for stamp in stamps)])


def namesakes(folder: Place) -> list[Place]:
    """The folders beside `folder` whose names differ from its name in numbers alone. Links are left out."""
    words = _NUMBER.split(folder.name)
    with contextlib.suppress(OSError):
        return [
            folder.with_name(name)
            for name, is_folder in (listing(folder.parent) if len(words) > 1 else {}).items()
            if is_folder and name != folder.name and _NUMBER.split(name) == words
        ]
    return []


def stamp_or_none(folder: Place) -> Stamp | None:
    try:
        return read_stamp(folder)
    except CheckpointError:
        return None


def fault_of(folder: Place) -> str | None:
    try:
        for file in NativeCheckpoint(snapshot_of(folder)).files:
            file.check()
    except UnreadableError:
        raise
    except CheckpointError as error:
        return str(error)
    return None
