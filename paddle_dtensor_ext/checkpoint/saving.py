"""`save`, `latest` and `best`."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable
from typing import Any

from ..errors import ArgumentError, CheckpointError
from ..runtime.modes import eager_entry_point
from ..storage.formats.native import folder, series
from ..storage.formats.native.manifest import MANIFEST_NAME
from ..storage.formats.native.metric import Metric
from ..storage.limits import listed
from ..storage.paths import Options, PathLike, Place, place_of, place_to_write
from . import async_save, coordinator
from .async_save import SaveHandle
from .save_job import SaveJob


@eager_entry_point
def save(
    state: Any,
    path: PathLike,
    *,
    blocking: bool = True,
    keep: int | None = None,
    keep_best: tuple[str, str] | None = None,
    storage_options: Options = None,
) -> SaveHandle | None:
    """Write `state` into the folder `path`, so that a crash leaves the old checkpoint there or the new one.

    Every rank of the job calls it, and writes its own shards. With `blocking=False` it returns a handle as
    soon as the state is copied aside; `handle.wait()` raises if the save failed. `keep=n` then removes all
    but the newest n of this step and the earlier ones, whose names differ from it in the step alone;
    `keep_best=("val_loss", "min")` also spares the best. `path` may be an fsspec URL, with `storage_options`.

    - A Partial is written as its value, and replicas once. If replicas differ, it commits and then raises. A tensor
      with a `split_factor` is resharded first, which takes room for about three of its shards.
    - It creates optimizer state that does not exist yet, without a step. It raises if the ranks are at different
      optimizer steps, or inside another checkpoint call.
    - On a file system without locks, the first of two jobs to commit to one folder stops the other, which raises.
    - `save`, `load`, `latest` and the process's exit all wait for a save in flight.
    - For `keep`, a name that is only a number is a step if the state holds that number as one. A checkpoint whose
      state has counted further stays, as does one that is linked to from the run's folder, or from one in, above or
      beside it. Unfinished saves of earlier steps are cleared. No file is removed that `save` did not write.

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
        place = place_to_write(path, storage_options).absolute()
        metric = None if keep_best is None else Metric.of(keep_best, "keep_best")
        if metric and keep is None:
            raise ArgumentError(
                "keep_best spares a step from keep, and without keep none is removed. Pass keep too."
            )
        return job.begin(state, place, _as_count(keep), metric, bool(blocking))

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
def latest(root: PathLike, *, storage_options: Options = None) -> Place | None:
    """The newest complete checkpoint among `root` and its subfolders, or None when there is none.

    Every rank of the job calls it, and gets the same answer. The time of the commit decides, not the name.
    Raises if there are checkpoints but all are damaged. The answer for a URL carries its `storage_options`.

    It looks at the files' sizes, not at their data, and raises for a checkpoint that it may not read.

    >>> dtx.checkpoint.latest("run") is None
    True
    >>> dtx.checkpoint.save({"step": 100}, "run/step-100")
    >>> dtx.checkpoint.latest("run").name
    'step-100'
    """
    return _find("latest", root, storage_options, series.newest_complete)


@eager_entry_point
def best(root: PathLike, metric: tuple[str, str], *, storage_options: Options = None) -> Place | None:
    """As `latest`, but the checkpoint whose number under a key is lowest or highest. None if none has one.

    Of equals it takes the earliest. None and NaN count as not measured.

    >>> for step, loss in enumerate([0.9, 0.2, 0.5]):
    ...     dtx.checkpoint.save({"loss": loss}, f"run/step-{step}", keep=1, keep_best=("loss", "min"))
    >>> dtx.checkpoint.best("run", ("loss", "min")).name
    'step-1'
    """

    def search(base: Place) -> tuple[Place | None, list[str]]:
        folders, faults = series.committed(base)
        return Metric.of(metric, "metric").best_of(folders), faults

    return _find("best", root, storage_options, search)


def _find(
    function: str, root: PathLike, options: Options, search: Callable[[Place], tuple[Place | None, list[str]]]
) -> Place | None:
    async_save.wait()

    def ask() -> Any:
        base = place_of(root, options).absolute()
        found, faults = search(base) if coordinator.is_coordinator() else (None, [])
        return found and ("." if found == base else found.name), faults

    name, faults = coordinator.exchange(function, ask, operator.itemgetter(0))
    if faults and coordinator.is_coordinator():
        warnings.warn(f"{function}: passed over what cannot be loaded." + listed(faults), stacklevel=4)
    if name is None:
        return None
    found = place_of(root, options) / name

    def confirm() -> None:
        if not folder.appears(found / MANIFEST_NAME):
            raise CheckpointError(
                f"rank 0 found {found}, which is not there for every rank. Keep checkpoints on a file system "
                "that all machines share."
            )

    coordinator.exchange(function, confirm)
    return found


def _as_count(keep: Any) -> int | None:
    if keep is not None and (isinstance(keep, bool) or not hasattr(keep, "__index__") or keep < 1):
        raise ArgumentError(
            f"keep is {keep!r}. Pass how many checkpoints to keep, 1 or more, or None for all."
        )
    return None if keep is None else operator.index(keep)
