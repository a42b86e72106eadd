"""Several checkpoints in one folder: which is the newest, and which may go."""

import contextlib
import os
import re
import time
from pathlib import Path

from ....errors import CheckpointError
from ...files import FileError, UnreadableError, unreadable
from .folder import Claim, locks_in
from .manifest import MANIFEST_NAME, NewerFormatError, Stamp, read_stamp
from .reading import NativeCheckpoint

_NUMBER = re.compile(r"([0-9]+)")
_BEFORE_A_STEP = re.compile(r"(step|iter|iteration)s?[-_=. ]?$", re.IGNORECASE)


def newest_complete(root: Path) -> tuple[Path | None, list[str]]:
    """The last one committed of `root` and its subfolders, and the fault of each that was passed over."""
    try:
        names = sorted(os.listdir(root))
    except FileNotFoundError:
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
        except (NewerFormatError, UnreadableError):
            # It may be the newest and whole, and passing it over would quietly lose its progress.
            raise
        except CheckpointError as error:
            faults.append(str(error))
    for _, _, folder in sorted(stamped, reverse=True):
        if (fault := _fault_of(folder)) is None:
            return folder, faults
        faults.append(fault)
    return None, faults


def commit_time(folder: Path) -> int:
    """Now, or just after the saves that this one follows, if they came from a clock that ran ahead."""
    stamps = filter(None, map(_stamp_or_none, (folder, *_series(folder))))
    return max([time.time_ns() // 1000, *(stamp.committed_us + 1 for stamp in stamps)])


def prune(folder: Path, keep: int) -> None:
    """Leave `folder` and the `keep - 1` complete checkpoints before it in its series, and no debris."""
    series, own = _series(folder), _stamp_or_none(folder)
    stamped = [(stamp, other) for other in series if (stamp := _stamp_or_none(other)) and own and stamp < own]
    kept, doomed = 1, []
    for _, other in sorted(stamped, reverse=True):
        if kept >= keep:
            doomed.append(other)
        else:
            with contextlib.suppress(UnreadableError):
                kept += _fault_of(other) is None
    unfinished = [
        other for other in series if not os.path.lexists(other / MANIFEST_NAME) and _has_lock(other)
    ]
    for other in (*reversed(doomed), *unfinished):
        claim = Claim(other)
        try:
            claim.take()
            claim.remove_checkpoint()
        finally:
            claim.release()


def _series(folder: Path) -> list[Path]:
    """The folders beside `folder` whose names differ from its name in one number alone.

    That is the last number that varies, so `run2-step-100` has `run2-step-50` and never `run1-step-100`.
    A number before the step's is never taken, even while the step has yet to vary: it may name another run.
    """
    parts = _NUMBER.split(folder.name)
    alike = {}
    if len(parts) > 1:
        with contextlib.suppress(OSError), os.scandir(folder.parent) as entries:
            for entry in entries:
                others = _NUMBER.split(entry.name)
                if others[::2] == parts[::2] and entry.is_dir(follow_symlinks=False):
                    alike[entry.name] = [n for n in range(1, len(parts), 2) if others[n] != parts[n]]
    steps = [n for n in range(1, len(parts), 2) if _BEFORE_A_STEP.search(parts[n - 1])]
    counter = max([*steps[:1], *(n for differing in alike.values() for n in differing)], default=None)
    return [folder.with_name(name) for name, differing in alike.items() if differing == [counter]]


def _has_lock(folder: Path) -> bool:
    try:
        return bool(locks_in(folder))
    except OSError:
        return False


def _stamp_or_none(folder: Path) -> Stamp | None:
    try:
        return read_stamp(folder)
    except CheckpointError:
        return None


def _fault_of(folder: Path) -> str | None:
    try:
        for file in NativeCheckpoint(folder).files:
            file.check()
    except UnreadableError:
        raise
    except CheckpointError as error:
        return str(error)
    return None
