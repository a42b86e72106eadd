"""One save on one rank: agree on the state, write this rank's pieces, and commit together."""

import collections
import contextlib
import math
import numbers
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from ..comm import control, replicas
from ..comm.agreement import Piece, check_replicas
from ..comm.replicas import Replica
from ..comm.transfer import reduce_over
from ..errors import ArgumentError, CheckpointError, LayoutError
from ..layout import Box
from ..runtime import memory, tensors, world
from ..storage.folders import exists, for_each
from ..storage.formats.native import pruning, series
from ..storage.formats.native.folder import Claim, SaveFiles, appears, claim_of
from ..storage.formats.native.manifest import Stamp, encode_manifest
from ..storage.formats.native.metric import Metric
from ..storage.formats.native.planning import SavePlan, WriteItem
from ..storage.formats.native.writing import write_pieces
from ..storage.paths import Place
from . import coordinator, inventory
from .state.entries import Entries
from .state.handlers import HANDLERS

_REDUCED_BYTES = 4 << 20
_SHARE = "Every rank must pass the same folder, in a bucket or on a file system that all machines share."


class SaveJob:
    """Call `agree`, then `copy_aside` if the state may change meanwhile, then `finish`; or else `release`."""

    def __init__(self) -> None:
        self._claim: Claim | None = None
        self._drift: LayoutError | None = None

    def begin(
        self, state: Any, path: Place, keep: int | None, metric: Metric | None, blocking: bool
    ) -> dict[str, Any]:
        """This rank's first message. It runs inside `agree`, so that a bad argument is raised on every rank."""
        self.path, self._keep, self._metric = path, keep, metric
        entries = Entries(state, HANDLERS, contextlib.ExitStack())
        self._tensors = entries.tensors
        if metric is not None and coordinator.is_coordinator():
            _require_number(entries, metric.key)
        self._optimizer_starts = tuple(entries.optimizers.values())
        self._shared, self._own = inventory.describe(entries)
        self._own_values = {
            key: inventory.value_entry(key, entry)
            for key, entry in entries.values.items()
            if key in entries.own
        }
        message: dict[str, Any] = {"inventory": inventory.fingerprint(self._shared), "blocking": blocking}
        if coordinator.is_coordinator():
            self._claim = claim_of(path)
            self._claim.take()
            message.update(save_id=self._claim.save_id, path=str(path))
        return message

    def agree(self, begin: Callable[[], dict[str, Any]]) -> None:
        rank, first = world.rank(), coordinator.exchange("save", begin, _group_alike)
        self._files = SaveFiles(self.path, first["save_id"])

        def tell() -> Any:
            if not appears(self._files.lock):
                if coordinator.is_coordinator():
                    raise self._files.overtaken()
                raise CheckpointError(
                    f"the ranks do not share the folder: a file that rank 0 made in {first['path']} is not in "
                    f"{self.path}. {_SHARE} Nothing was saved."
                )
            return first["like"], self._shared if first["like"] == rank else None, self._own

        self._merged = coordinator.exchange("save", tell, _merge)
        inventory.restore_views(self._tensors)
        self._plan = SavePlan(inventory.tensors_of(self._merged))
        if world.checks_replicas(None):
            coordinator.exchange("save", self._compare_bits)
        self._pieces = self._plan.pieces_of(rank)
        self._runs: Iterator[np.ndarray] = self._live_runs()

    def copy_aside(self) -> None:
        """Copy this rank's pieces into host memory. Partials are reduced here, on the caller's thread."""
        copies: collections.deque[np.ndarray] = collections.deque()

        def copy() -> None:
            with _drained(self._runs):
                copies.extend(run.copy() for run in self._runs)

        coordinator.exchange("save", copy)
        self._find_drift()
        self._tensors = {}
        self._runs = (copies.popleft() for _ in range(len(copies)))

    def finish(self) -> None:
        try:
            coordinator.exchange("save", self._write, self._write_draft, commit=True)
            coordinator.exchange("save", self._commit, commit=True)
        finally:
            self.release()
        if self._tensors:
            self._find_drift()
        if self._drift is not None:
            raise self._drift

    def release(self) -> None:
        claim, self._claim = self._claim, None
        if claim is not None:
            claim.release()

    def _replicas(self) -> Iterator[Replica]:
        cause = (
            f"{self.path} was saved all the same, with one value for each element. Look for code that changes "
            "the tensor on some ranks alone; a load makes the replicas equal again."
        )
        for key in self._plan.order:
            spec = tensors.spec_or_none(self._tensors.get(key))
            if spec is not None and spec.box is not None:
                tensor, is_state = self._tensors[key], key.startswith(self._optimizer_starts)
                # Moments are far smaller than weights, so each sort is measured against its own.
                kind = key.rpartition(".")[2] if is_state else ""
                # A buffer, such as a mask, says nothing about the size of a weight's rounding.
                sets_scale = is_state or not getattr(tensor, "stop_gradient", True)
                yield Replica(repr(key), spec.unwrap(tensor), spec.layout, cause, kind, sets_scale=sets_scale)

    def _compare_bits(self) -> None:
        for name, local, layout, *_ in self._replicas():
            piece = Piece(name, local, layout.placements)
            check_replicas(
                layout.mesh, [piece], "checkpoint.save", "Only one of them would be saved.", "saved"
            )

    def _find_drift(self) -> None:
        """The error waits for the commit, since a state that has drifted is better than none."""

        def compare() -> None:
            # On a channel of its own, since a signal's handler may save in the middle of a step's check.
            replicas.check(list(self._replicas()), "checkpoint.save", channel="saved")

        try:
            coordinator.exchange("save", compare)
        except LayoutError as error:
            self._drift = error

    def _live_runs(self) -> Iterator[np.ndarray]:
        """The values of this rank's pieces. Every rank must exhaust it, since Partials are reduced on the way."""
        pieces: dict[str, WriteItem] = {piece.key: piece for piece in self._pieces}
        for key in self._plan.order:
            tensor, piece = inventory.as_written(self._tensors.get(key)), pieces.get(key)
            spec = tensors.spec_or_none(tensor)
            if spec is None:
                yield from memory.runs_of(tensor, piece.box) if piece else ()
            elif spec.box is not None:
                wanted = piece and piece.box.relative_to(spec.box)
                if spec.layout.partials:
                    yield from _reduced_runs(spec.unwrap(tensor), spec, wanted)
                elif wanted:
                    yield from memory.runs_of(tensor, wanted)

    def _write(self) -> Any:
        size = 0
        with _drained(self._runs):
            if self._pieces:
                path = self._files.data(world.rank())
                size = write_pieces(path, self._pieces, self._runs, self._plan.block_bytes)
        return size, self._own_values

    def _write_draft(self, told: list[Any]) -> None:
        """Runs on whichever rank was the last to finish. Only the coordinator can make the draft count."""
        sizes = {self._files.data(rank): size for rank, (size, _) in enumerate(told) if size}

        def require(path: Place) -> None:
            if not appears(path, sizes[path]):
                if not exists(self._files.lock):
                    raise self._files.overtaken()
                raise CheckpointError(
                    f"{path} was written, but rank {world.rank()} does not find all of it. {_SHARE}"
                )

        for_each(require, sizes)
        values = self._merged["values"] | {key: entry for _, own in told for key, entry in own.items()}
        body = self._plan.manifest_body(self._merged["ties"], values)
        body["types"] = self._merged["types"]
        self._files.write_draft(
            encode_manifest(Stamp(series.commit_time(self.path), self._files.save_id), body)
        )

    def _commit(self) -> None:
        if self._claim is None:
            return
        self._claim.commit()
        try:
            self._claim.remove_stale()
            if self._keep is not None:
                self._prune(self._keep)
        except (OSError, CheckpointError) as error:
            warnings.warn(
                f"save: {self.path} is complete, but old files were not removed: {error}", stacklevel=1
            )
        self.release()

    def _prune(self, keep: int) -> None:
        if name := pruning.step_name(self.path):
            pruning.prune(self.path, name, keep, self._metric)
        elif sum(map(bool, for_each(series.stamp_or_none, series.namesakes(self.path)))) >= keep:
            warnings.warn(
                f"save: keep={keep} removed nothing, since the name {self.path.name!r} does not tell a step "
                "from a run. To have earlier steps removed, put the step in it, as in 'step-100'.",
                stacklevel=1,
            )


def _require_number(entries: Entries, key: str) -> None:
    if key in entries.values:
        fits = isinstance(entries.values[key].value, numbers.Real | None)
    else:
        fits = key in entries.tensors and math.prod(entries.tensors[key].shape) == 1
    if not fits:
        raise ArgumentError(
            f"keep_best names {key!r}, but the state has no number there. Put it in, as None until it is measured."
        )


def _group_alike(told: list[dict[str, Any]]) -> control.ByRank:
    """Each rank learns the save's id, and the first rank whose inventory is like its own."""
    if len({message["blocking"] for message in told}) > 1:
        ranks = control.name_ranks([rank for rank, message in enumerate(told) if not message["blocking"]])
        raise ArgumentError(f"blocking is False only on {ranks}. Pass the same on every rank.")
    common = {name: told[coordinator.COORDINATOR][name] for name in ("save_id", "path")}
    firsts = inventory.first_alike(message["inventory"] for message in told)
    return control.ByRank(({"like": first} for first in firsts), common)


def _merge(told: list[Any]) -> inventory.Inventory:
    return inventory.merge(inventory.grouped(told) + [([rank], own) for rank, (*_, own) in enumerate(told)])


@contextlib.contextmanager
def _drained(runs: Iterable[np.ndarray]) -> Iterator[None]:
    """Even after a failure here, take part in the reductions that the other ranks are waiting in."""
    try:
        yield
    except Exception:
        collections.deque(runs, maxlen=0)
        raise
    collections.deque(runs, maxlen=0)


def _reduced_runs(local: Any, spec: tensors.ShardSpec, wanted: Box | None) -> Iterator[np.ndarray]:
    reductions = {axis: partial.op for axis, partial in spec.layout.partials.items()}
    for part in Box.whole(memory.shape_of(local)).chunks(_REDUCED_BYTES // memory.dtype_of(local).itemsize):
        value = reduce_over(memory.copy_of(local, part), spec.layout.mesh, reductions)
        if wanted and (shared := part.overlap(wanted)):
            yield from memory.runs_of(value, shared.relative_to(part))
