"""Which checkpoints `keep` removes. In doubt it keeps them."""

import contextlib
import itertools
import numbers
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ....errors import CheckpointError
from ...files import UnreadableError
from ...folders import exists, for_each, snapshot_of
from ...paths import Place
from .folder import claim_of, locks_in
from .manifest import MANIFEST_NAME
from .metric import Metric
from .reading import NativeCheckpoint
from .series import fault_of, namesakes, stamp_or_none

_STEP_WORD = r"(?<![a-z0-9])(?:global)?(?:step|iter|iteration|epoch|checkpoint|ckpt)"
# A number with a unit or a fraction, as in ckpt-7b or ckpt-1.5, is no count.
_NAMED_STEP = re.compile(rf"(.*?)({_STEP_WORD}[-_=. ]?)([0-9]+)(?![0-9a-z]|\.[0-9])", re.IGNORECASE)
# These make a setting of the number, as in max_epoch=5, or a run's result of the folder.
_SETTING = re.compile(
    r"(?<![a-z])(max|min|n|num|total|warmup|decay|accum|every|per|save|eval|log|start|end|stop)[-_. ]?$",
    re.IGNORECASE,
)
_RESULT = re.compile(r"(?<![a-z])(final|best|last)(?![a-z])", re.IGNORECASE)
_MEASUREMENT = re.compile(r"(loss|acc|accuracy|ppl|f1|bleu|score)[-_=. ]?-?[0-9]+\.[0-9]+", re.IGNORECASE)
# A folder of data, which is no place for links to checkpoints, may have millions.
_MAX_ENTRIES_OF_A_NEIGHBOUR = 1000
_STEP_KEY = re.compile(rf"{_STEP_WORD}$", re.IGNORECASE)


class StepName(NamedTuple):
    """A folder's name: the text around the step, which names the run, and the step, after its epoch if it has one."""

    run: tuple[str, ...]
    step: tuple[int, ...]


def step_name(folder: Place) -> StepName | None:
    """None unless the folder certainly is a step: any other number may be a seed, a size or a job's id."""
    name = folder.name
    counts = [match for match in _NAMED_STEP.finditer(name) if not _SETTING.search(match[1])]
    if counts and not _RESULT.search(name):
        # An earlier number may name the run, unless it counts epochs.
        counts = [match for match in counts[-2:-1] if match[2].lower().startswith("epoch")] + counts[-1:]
        edges = [0, *(edge for match in counts for edge in match.span(3))]
        texts = [name[start:stop] for start, stop in zip(edges[::2], edges[1::2], strict=False)]
        rest = _MEASUREMENT.sub(r"\1", name[edges[-1] :])
        return StepName((*texts, rest), tuple(int(match[3]) for match in counts))
    if re.fullmatch("[0-9]+", name) and int(name) in _counters(folder).values():
        return StepName((), (int(name),))
    return None


def _counters(folder: Place) -> dict[str, Any]:
    """The steps and epochs in a checkpoint's state."""
    with contextlib.suppress(CheckpointError):
        values = NativeCheckpoint(snapshot_of(folder)).plain_values
        return {
            key: value
            for key, value in values.items()
            if _STEP_KEY.search(key) and isinstance(value, numbers.Real)
        }
    return {}


def _is_ahead(counters: dict[str, Any], own: dict[str, Any]) -> bool:
    """Whether its state has come further than ours, whatever its name says."""
    leads = [counters[key] - own[key] for key in counters.keys() & own.keys()]
    return bool(leads) and min(leads) >= 0 and max(leads) > 0


def prune(folder: Place, own: StepName, keep: int, metric: Metric | None) -> None:
    """Of the earlier steps of the run, leave the `keep - 1` newest complete ones, the best, and no debris."""
    earlier = [
        other
        for other in namesakes(folder)
        if (name := step_name(other)) and name.run == own.run and name.step < own.step
    ]
    stamps = dict(zip(earlier, for_each(stamp_or_none, earlier), strict=True))
    stamped = sorted(filter(stamps.get, earlier), key=lambda other: (stamps[other], other.name))
    kept, doomed = 1, []
    for other in reversed(stamped):
        if kept >= keep:
            doomed.append(other)
        else:
            with contextlib.suppress(UnreadableError):
                kept += fault_of(other) is None
    reached = _counters(folder) if doomed else {}
    doomed = [other for other in doomed if not (reached and _is_ahead(_counters(other), reached))]
    spared = {best.resolve()} if doomed and metric and (best := metric.best_of([*stamped, folder])) else set()
    doomed += [
        other
        for other in earlier
        if not (stamps[other] or exists(other / MANIFEST_NAME)) and _has_lock(other)
    ]
    if doomed and isinstance(folder, Path):
        spared |= _linked_from_near(folder.parent)
    for other in reversed(doomed):
        if other.resolve() not in spared:
            claim = claim_of(other)
            try:
                claim.take()
                claim.remove_checkpoint()
            finally:
                claim.release()


def _linked_from_near(root: Path) -> set[Path]:
    """What links lead to or into, from `root`, its subfolders, the folders above it and those beside it."""
    subfolders = [Path(entry) for entry in _entries(root) if entry.is_dir(follow_symlinks=False)]
    near = {root, *subfolders, *root.parents, *root.resolve().parents}
    beside = itertools.islice(_entries(root.parent), _MAX_ENTRIES_OF_A_NEIGHBOUR)
    entries = itertools.chain(
        *map(_entries, near),
        *(
            itertools.islice(_entries(Path(each)), _MAX_ENTRIES_OF_A_NEIGHBOUR)
            for each in beside
            if each.is_dir()
        ),
    )
    targets = [Path(os.path.realpath(entry)) for entry in entries if entry.is_symlink()]
    return {*targets, *(target.parent for target in targets)}


def _entries(folder: Path) -> Iterator[os.DirEntry[str]]:
    with contextlib.suppress(PermissionError, FileNotFoundError), os.scandir(folder) as entries:
        yield from entries


def _has_lock(folder: Place) -> bool:
    try:
        return bool(locks_in(folder))
    except OSError:
        return False
