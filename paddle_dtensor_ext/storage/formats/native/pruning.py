"""Which checkpoints `keep` removes. In doubt it keeps them."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ....errors import CheckpointError
from ...files import UnreadableError
from .folder import Claim, locks_in
from .manifest import MANIFEST_NAME
from .reading import NativeCheckpoint
from .series import fault_of, namesakes, stamp_or_none

_STEP_WORD = r"(?<![a-z])(?:global)?(?:step|iter|iteration|epoch|checkpoint|ckpt)"
# A number with a unit or a fraction, as in ckpt-7b or ckpt-1.5, is no count.
_NAMED_STEP = re.compile(rf"(.*{_STEP_WORD}[-_=. ]?)([0-9]+)(?![0-9a-z]|\.[0-9])(.*)", re.IGNORECASE)
_STEP_KEY = re.compile(rf"{_STEP_WORD}$", re.IGNORECASE)


class StepName(NamedTuple):
    """A folder's name: the text around the step, which names the run, and the step."""

    run: tuple[str, str]
    step: int


def step_name(folder: Path) -> StepName | None:
    """None unless the folder certainly is a step: any other number may be a seed, a size or a job's id."""
    if match := _NAMED_STEP.fullmatch(folder.name):
        return StepName((match[1], match[3]), int(match[2]))
    if re.fullmatch("[0-9]+", folder.name):
        with contextlib.suppress(CheckpointError):
            values, step = NativeCheckpoint(folder).plain_values, int(folder.name)
            if any(_STEP_KEY.search(key) and value == step for key, value in values.items()):
                return StepName(("", ""), step)
    return None


def prune(folder: Path, own: StepName, keep: int) -> None:
    """Of the earlier steps of the run, leave the `keep - 1` newest complete ones, and no debris."""
    earlier = [
        other
        for other in namesakes(folder)
        if (name := step_name(other)) and name.run == own.run and name.step < own.step
    ]
    stamped = [(stamp, other) for other in earlier if (stamp := stamp_or_none(other))]
    kept, doomed = 1, []
    for _, other in sorted(stamped, reverse=True):
        if kept >= keep:
            doomed.append(other)
        else:
            with contextlib.suppress(UnreadableError):
                kept += fault_of(other) is None
    doomed += [other for other in earlier if not os.path.lexists(other / MANIFEST_NAME) and _has_lock(other)]
    linked = _linked_from_near(folder.parent) if doomed else set()
    for other in reversed(doomed):
        if other.resolve() not in linked:
            claim = Claim(other)
            try:
                claim.take()
                claim.remove_checkpoint()
            finally:
                claim.release()


def _linked_from_near(root: Path) -> set[Path]:
    """What links lead to or into, from `root`, its subfolders and the folders above it."""
    subfolders = [Path(entry) for entry in _entries(root) if entry.is_dir(follow_symlinks=False)]
    targets = [
        Path(os.path.realpath(entry))
        for folder in {root, *subfolders, *root.parents, *root.resolve().parents}
        for entry in _entries(folder)
        if entry.is_symlink()
    ]
    return {*targets, *(target.parent for target in targets)}


def _entries(folder: Path) -> Iterator[os.DirEntry[str]]:
    with contextlib.suppress(PermissionError, FileNotFoundError), os.scandir(folder) as entries:
        yield from entries


def _has_lock(folder: Path) -> bool:
    try:
        return bool(locks_in(folder))
    except OSError:
        return False
