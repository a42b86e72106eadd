"""`save` and `latest`."""

from __future__ import annotations

import operator
import os
import warnings
from pathlib import Path
from typing import Any

from ..errors import ArgumentError, CheckpointError
from ..runtime.modes import eager_entry_point
from ..storage.formats.native import folder, series
from ..storage.formats.native.manifest import MANIFEST_NAME
from ..storage.limits import listed
from ..storage.paths import local_path
from . import async_save, coordinator
from .async_save import SaveHandle
from .save_job import SaveJob


@eager_entry_point
def save(
    state: Any, path: str | os.PathLike[str], *, blocking: bool = True, keep: int | None = None
) -> SaveHandle | None:
    """Write `state` into the folder `path`, so that a crash leaves the old checkpoint there or the new one.

    Every rank of the job calls it, and writes its own shards. With `blocking=False` it returns a handle as
    soon as the state is copied aside; `handle.wait()` raises if the save failed. `keep=n` then removes all
    but the newest n of this step and the earlier ones, whose names differ from it in the step alone.

    >>> dtx.checkpoint.save({"w": paddle.ones([2]), "step": 100}, "run/step-100", keep=3)
    >>> state = {"w": paddle.zeros([2]), "step": 0}
    >>> _ = dtx.checkpoint.load(state, "run/step-100")
    >>> state["w"].tolist(), state["step"]
    ([1.0, 1.0], 100)
    """
    job = SaveJob()

    def begin() -> Any:
        async_save.raise_unseen_failure()
        # Absolute, since the working folder may change while a save is pending.
        return job.begin(state, local_path(path).absolute(), _as_count(keep), bool(blocking))

    try:
        job.agree(begin)
        if not blocking:
            job.copy_aside()
            return async_save.start(job.finish, job.path)
    except BaseException:
        job.release()
        raise
    job.finish()
    return None


@eager_entry_point
def latest(root: str | os.PathLike[str]) -> Path | None:
    """The newest complete checkpoint among `root` and its subfolders, or None when there is none.

    Every rank of the job calls it, and gets the same answer. The time of the commit decides, not the name.
    Raises if there are checkpoints but all are damaged.

    >>> dtx.checkpoint.latest("run") is None
    True
    >>> dtx.checkpoint.save({"step": 100}, "run/step-100")
    >>> dtx.checkpoint.latest("run").name
    'step-100'
    """
    async_save.wait()

    def search() -> Any:
        base = local_path(root).absolute()
        if not coordinator.is_coordinator():
            return None
        found, faults = series.newest_complete(base)
        return found and str(found.relative_to(base)), faults

    name, faults = coordinator.exchange("latest", search, operator.itemgetter(0))
    if faults and coordinator.is_coordinator():
        warnings.warn("latest: passed over what cannot be loaded." + listed(faults), stacklevel=3)
    if name is None:
        return None
    found = local_path(root) / name

    def confirm() -> None:
        if not folder.appears(found / MANIFEST_NAME):
            raise CheckpointError(
                f"rank 0 found {found}, which is not there for every rank. Keep checkpoints on a file system "
                "that all machines share."
            )

    coordinator.exchange("latest", confirm)
    return found


def _as_count(keep: Any) -> int | None:
    if keep is not None and (isinstance(keep, bool) or not hasattr(keep, "__index__") or keep < 1):
        raise ArgumentError(
            f"keep is {keep!r}. Pass how many checkpoints to keep, 1 or more, or None for all."
        )
    return None if keep is None else operator.index(keep)
