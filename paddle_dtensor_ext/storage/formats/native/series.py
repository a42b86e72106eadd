"""Several checkpoints in one folder: which is the newest."""

import contextlib
import os
import re
import time
from pathlib import Path

from ....errors import CheckpointError
from ...files import FileError, UnreadableError, unreadable
from ...limits import listed
from .folder import has_lost_manifest
from .manifest import MANIFEST_NAME, NewerFormatError, Stamp, read_stamp
from .reading import NativeCheckpoint

_NUMBER = re.compile(r"[0-9]+")


def newest_complete(root: Path) -> tuple[Path | None, list[str]]:
    """The last one committed of `root` and its subfolders, and the fault of each that was passed over.

    Raises if all are damaged: a job that is told of none starts again, and then saves over them.
    """
    try:
        names = sorted(os.listdir(root))
    except FileNotFoundError as error:
        if os.path.islink(root):
            raise unreadable(root, error) from None
        return None, []
    except NotADirectoryError:
        raise FileError(f"{root} is not a folder. Pass the folder that holds the checkpoints.") from None
    except OSError as error:
        raise unreadable(root, error) from error
    stamped, faults = [], []
    for folder in (root, *(root / name for name in names)):
        try:
            if stamp := read_stamp(folder):
                stamped.append((stamp, not os.path.islink(folder), folder))
            elif has_lost_manifest(folder):
                faults.append(f"{folder} has data files, but its {MANIFEST_NAME} is missing.")
        except (NewerFormatError, UnreadableError):
            # It may be the newest and whole, and passing it over would quietly lose its progress.
            raise
        except CheckpointError as error:
            faults.append(str(error))
    for _, _, folder in sorted(stamped, reverse=True):
        if (fault := fault_of(folder)) is None:
            return folder, faults
        faults.append(fault)
    if faults:
        raise FileError(
            f"every checkpoint in {root} is damaged. Restore one, or move them away to start again."
            + listed(faults)
        )
    return None, []


def commit_time(folder: Path) -> int:
    """Now, or just after the saves that this one follows, if they came from a clock that ran ahead."""
    stamps = filter(None, map(stamp_or_none, (folder, *namesakes(folder))))
    return max([time.time_ns() // 1000, *(stamp.committed_us + 1 for stamp in stamps)])


def namesakes(folder: Path) -> list[Path]:
    """The folders beside `folder` whose names differ from its name in numbers alone. Links are left out."""
    words = _NUMBER.split(folder.name)
    with contextlib.suppress(OSError), os.scandir(folder.parent) as entries:
        return [
            Path(entry)
            for entry in entries
            if entry.name != folder.name
            and _NUMBER.split(entry.name) == words
            and entry.is_dir(follow_symlinks=False)
        ]
    return []


def stamp_or_none(folder: Path) -> Stamp | None:
    try:
        return read_stamp(folder)
    except CheckpointError:
        return None


def fault_of(folder: Path) -> str | None:
    try:
        for file in NativeCheckpoint(folder).files:
            file.check()
    except UnreadableError:
        raise
    except CheckpointError as error:
        return str(error)
    return None
