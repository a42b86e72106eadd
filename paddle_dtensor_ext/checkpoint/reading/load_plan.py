"""One rank's part of a load: which box of which stored tensor fills which target, and what does not fit."""

import functools
import math
from collections.abc import Callable, Container
from typing import Any

import numpy as np

from ... import dtypes
from ...eager import views
from ...errors import CheckpointError
from ...fill import shards
from ...layout import Box, Shape
from ...layout.parts import held_order
from ...layout.runs import Runs
from ...params import masters, optimizers
from ...runtime import memory, native, tensors, world
from ...storage import StoredTensor, can_cast, near_keys
from ...storage.files import DataFile
from ...storage.key_patterns import Ignored
from ...storage.limits import MAX_LISTED, brief
from ...storage.progress import progress
from ...storage.tensors.base import ArrayTensor
from ...storage.tensors.ranges import may_overflow, require_in_range
from ...storage.tensors.reordered import Reordered
from ...storage.tensors.scaled import ScaledTensor
from ...storage.weight_map import stored_names
from ..rank_local import RANK_SEGMENT
from ..source import DRAWS, Source, prefix_of
from ..state.entries import Entries, Value
from . import rebuilding
from .shared_reads import Read, SharedReads
from .unused import left_behind

_COMPARED_BYTES = 4 << 20


class LoadPlan:
    """Nothing changes before `read`."""

    def __init__(self, entries: Entries, source: Source, ignored: Ignored) -> None:
        self.source, self._ignored = source, ignored
        self.problems: list[str] = []
        self.missing: list[str] = []
        self.used: set[str] = set()
        self._entries = entries
        self._reads: list[Read] = []
        self._assignments: list[tuple[Any, Any]] = []
        self._narrowed: list[tuple[str, StoredTensor, np.dtype]] = []
        self._files: set[DataFile] = set()
        self._nbytes = 0
        self._rank = world.rank()
        names_by_target: dict[int, tuple[Any, list[str]]] = {}
        for key, target in entries.tensors.items():
            names_by_target.setdefault(id(target), (target, []))[1].append(entries.stored_as.get(key, key))
        for target, names in names_by_target.values():
            try:
                self._plan_tensor(names, target)
            except CheckpointError as error:
                self.problems.append(str(error))
        for key, entry in entries.values.items():
            self._plan_value(entries.stored_as.get(key, key), entry)

    def complete(self, used: Container[str], strict: bool) -> None:
        """Once it is known which keys any rank uses: regrow containers, and find the remaining problems."""

        def is_spare(key: str) -> bool:
            return not (key in self.used or key in used or key == DRAWS or key in self._ignored)

        self._regrow(is_spare)
        for file in sorted(self._files, key=lambda file: file.path):
            try:
                file.check()
            except CheckpointError as error:
                self.problems.append(str(error))
        if strict:
            self._explain_missing([key for key in self.missing if key not in self._ignored])
            self.problems += [
                f"{brief(key)} is stored, but {owner} does not take it."
                for key, owner in left_behind(self._entries, self.source, is_spare).items()
            ]

    def check_ranges(self, verify: bool) -> None:
        """Read ahead what is cast to a narrower range, so that an overflow is found before anything changes."""
        for key, stored, dtype in self._narrowed:
            try:
                require_in_range(key, stored, dtype, verify)
            except CheckpointError as error:
                self.problems.append(str(error))

    @functools.cached_property
    def shared(self) -> SharedReads:
        return SharedReads(self._by_sharing[True], self._entries.own)

    @functools.cached_property
    def _by_sharing(self) -> dict[bool, list[Read]]:
        reads: dict[bool, list[Read]] = {True: [], False: []}
        for read in self._reads:
            reads[read.is_shared].append(read)
        return reads

    def read(self, verify: bool, teams: dict[str, Runs]) -> None:
        with progress("load", 0 if self._rank else self._nbytes) as advance:

            def read_box(stored: StoredTensor, box: Box, out: np.ndarray) -> None:
                stored.read_unchecked(box, out, verify)
                advance(out.nbytes)

            self.shared.run(teams, verify, advance)
            for _, target, stored, spec, dtype in self._by_sharing[False]:
                if isinstance(target, np.ndarray):
                    stored.read_into(Box.whole(target.shape), target, verify)
                    continue
                found = shards.bytes_to_overwrite(target, spec) if verify and stored.dtype == dtype else None
                if found and stored.read_block(*found):
                    advance(len(found[1]))
                else:
                    shards.overwrite(target, spec, functools.partial(read_box, stored))

    def finish(self) -> None:
        """What follows once every rank has read its tensors. Setters and master weights may communicate."""
        self._follow_views()
        for assign, value in self._assignments:
            assign(value)
        for finish in self._entries.after_load:
            finish()
        narrow = set(filter(dtypes.is_narrow_float, {read.dtype for read in self._reads}))
        loaded = {id(read.target) for read in self._reads} if narrow else set()
        for target in (read.target for read in self._reads if read.dtype in narrow):
            if tensors.is_parameter(target) and loaded.isdisjoint(map(id, optimizers.masters_of(target))):
                masters.sync(target)

    def _follow_views(self) -> None:
        """By key, since this may communicate and each rank's dict has an order of its own."""
        held = (read.target for read in self._reads if read.spec and read.spec.box is not None)
        if linked := set(map(id, filter(native.load().is_linked, held))):
            targets = self._entries.tensors
            views.follow_writes(targets[key] for key in sorted(targets) if id(targets[key]) in linked)

    @functools.cached_property
    def _own_keys(self) -> set[str]:
        entries = self._entries
        return {entries.stored_as.get(key, key) for key in (*entries.tensors, *entries.values)}

    def _explain_missing(self, missing: list[str]) -> None:
        spare = [key for key in self.source.keys if key not in self.used] if missing else []
        # Searching for near names takes far longer than anything else in a failing load.
        self.problems += [
            f"{brief(key)} is missing." + (self._advice(key, spare) if number < MAX_LISTED else "")
            for number, key in enumerate(missing)
        ]

    def _advice(self, key: str, spare: list[str]) -> str:
        if key in self._entries.advice:
            return f" {self._entries.advice[key]}"
        if key in self.source.skipped:
            return f" It is stored as {self.source.skipped[key]}, which is not read."
        if segment := RANK_SEGMENT.search(key):
            others = self.source.under(key[: segment.start()] + "rank")
            counts = {match[1] for other in others if (match := RANK_SEGMENT.search(other))} - {segment[1]}
            if counts:
                return f" It is per_rank, and was saved by {min(counts)} ranks."
        advice, stored_keys = "", self.source.unmapped_keys
        if self.source.mapping and (sought := stored_names(self.source.mapping, key)):
            key = next((name for name in sought if name not in stored_keys), sought[0])
            advice, spare = f" The mapping looks for it under {key!r}.", stored_keys
        near = near_keys(key, spare)
        return advice + (f" Near names: {', '.join(map(repr, near))}." if near else "")

    def _plan_tensor(self, names: list[str], target: Any) -> None:
        """`names` are all the keys of one target; any of them may be the stored one."""
        is_only = len(names) == 1 and names[0] in self.source.tensors
        found = names if is_only else list(filter(self.source.__contains__, names))
        if not found or (self._ignored and self._is_excused(names, found[0], target)):
            self.missing += names
            return
        self.used.update(found)
        if scales := self.source.scale_keys:
            self.used.update(filter(None, map(scales.get, found)))
        spec = None
        if isinstance(target, np.ndarray):
            shape, dtype, box = target.shape, target.dtype, Box.whole(target.shape)
            if not target.flags.writeable:
                self.problems.append(f"{names[0]!r} is a read-only array. Pass a copy.")
        elif spec := tensors.spec_or_none(target):
            shape, dtype = spec.layout.shape, memory.dtype_of(target)
            if spec.box is None:
                if spec.is_placeholder or self._all_fit(found, shape, dtype):
                    self._reads.append(Read(found[0], target, self.source.tensors[found[0]], spec, dtype))
                return
            box = spec.box
        elif tensors.is_dense(target):
            shape, dtype = memory.shape_of(target), memory.dtype_of(target)
            box = Box.whole(shape)
        else:
            self.problems.append(f"{names[0]!r} is {tensors.describe(target)}. Use a dense one.")
            return
        stored = self._stored(found[0], dtype)
        is_exact = len(found) == 1 and stored is not None and stored.shape == shape and stored.dtype == dtype
        if not (is_exact or self._all_fit(found, shape, dtype)) or stored is None:
            return
        is_product = scales and isinstance(stored, ScaledTensor) and dtype != stored.unscaled.dtype
        if is_product and (scale := scales.get(found[0])) in self._own_keys:
            self.problems.append(
                f"{found[0]!r} is multiplied by its scale, so a state that takes {scale!r} too would apply it "
                "twice. Leave the scale out, or pass the weight's .unscaled from checkpoint.open."
            )
        for other in found[1:]:
            if _differ(stored, self._stored(other, dtype) or stored, box, dtype):
                self.problems.append(
                    f"{found[0]!r} and {other!r} are one tensor in the state, but are stored with different "
                    "values. Untie them, or leave one out of the source."
                )
        if spec and (dealing := spec.layout.dealing):
            # In the order in which the ranks hold it, each shard is one box again.
            stored = Reordered(stored, dealing.dim, held_order(spec.layout, dealing.dim))
        if spec is None or spec.identity is None:
            size = math.prod((spec and spec.local_shape) or shape)
            self._files.update(stored.files_unchecked(box) if size else ())
            self._nbytes += size * dtype.itemsize
            if size and may_overflow(stored.dtype, dtype) and not stored.is_remote:
                self._narrowed.append((found[0], stored[box.slices], dtype))
        self._reads.append(Read(found[0], target, stored, spec, dtype))

    def _is_excused(self, names: list[str], key: str, target: Any) -> bool:
        """For being stored in another shape."""
        if not all(map(self._ignored.spells_out, names)):
            return False
        stored, shape = self.source.tensors.get(key), tuple(target.shape)
        return stored is not None and stored.shape != shape and min(shape, default=0) >= 0

    def _stored(self, key: str, dtype: np.dtype) -> StoredTensor | None:
        """The tensor at `key`, in the form that a target of `dtype` takes."""
        stored = self.source.tensors.get(key)
        if stored is None or stored.dtype == dtype:
            return stored
        if isinstance(stored, ScaledTensor) and stored.unscaled.dtype == dtype:
            return stored.unscaled if self.source.scale_keys.get(key) in self._own_keys else stored
        # That is what numpy() gives for such a target.
        is_bits = isinstance(stored, ArrayTensor) and (stored.dtype, dtype) == (np.uint16, dtypes.BFLOAT16)
        return stored.view(dtype) if is_bits else stored

    def _all_fit(self, keys: list[str], shape: Shape, dtype: np.dtype) -> bool:
        return all(self._fits(key, shape, dtype) for key in keys)

    def _fits(self, key: str, shape: Shape, dtype: np.dtype) -> bool:
        stored = self._stored(key, dtype)
        if stored is None:
            kind = type(self.source.values[key]).__name__
            self.problems.append(f"{key!r} is a tensor, but a plain {kind} is stored.")
            return False
        count = len(self.problems)
        if stored.shape != shape:
            hint = " Its transpose would fit." if stored.shape[::-1] == shape else ""
            self.problems.append(
                f"{key!r} has shape {list(shape)}, but {list(stored.shape)} is stored.{hint}"
            )
        if not can_cast(stored.dtype, dtype):
            hint = " If it is bfloat16, pass its .view('bfloat16')." if stored.dtype == np.uint16 else ""
            self.problems.append(
                f"{key!r} is {dtype}, but {stored.dtype} is stored. Only floats are cast.{hint}"
            )
        return len(self.problems) == count

    def _plan_value(self, key: str, entry: Value) -> None:
        source = self.source
        if key in source.tensors and entry.value is not None:
            self.problems.append(
                f"{key!r} is a plain {type(entry.value).__name__}, but a tensor of shape "
                f"{list(source.tensors[key].shape)} is stored. Put a tensor or an array there."
            )
            return
        # A dict, or a list with tensors, is stored entry by entry, and may fill a place that is still empty.
        keys = [key] if key in source else source.inside((key,), self._own_keys)
        if (rebuilt := rebuilding.rebuild(source, (key,), keys)) is None:
            self.missing.append(key)
            if keys:
                self._entries.advice[key] = (
                    f"Put the tensors that are stored there in its place: {brief(keys)}."
                )
        elif entry.assign is None:
            self.problems.append(f"{key!r} lies in a container that cannot be changed. Use a dict or a list.")
        else:
            self._take(rebuilt)
            self._assignments.append((entry.assign, rebuilt.value))

    def _regrow(self, is_spare: Callable[[str], bool]) -> None:
        for container in self._entries.containers:
            if container.extend and any(map(is_spare, self.source.under(prefix_of(container.path)))):
                keys = filter(is_spare, self.source.inside(container.path))
                if new := rebuilding.new_entries(self.source, container, keys):
                    self._take(*new.values())
                    self._assignments.append((container.extend, {n: each.value for n, each in new.items()}))

    def _take(self, *rebuilt: rebuilding.Rebuilt) -> None:
        self.used.update(key for each in rebuilt for key in each.keys)
        made = {key: tensor for each in rebuilt for key, tensor in each.tensors.items()}
        self._own_keys.update(made)
        for key, tensor in made.items():
            self._plan_tensor([key], tensor)


def _differ(first: StoredTensor, second: StoredTensor, box: Box, dtype: np.dtype) -> bool:
    if first is second:
        return False
    for part in box.chunks(_COMPARED_BYTES // dtype.itemsize):
        values = np.empty((2, *part.shape), dtype)
        with np.errstate(over="ignore"):  # The check of ranges reports it.
            first.read_into(part, values[0, ...])
            second.read_into(part, values[1, ...])
        if values[0].tobytes() != values[1].tobytes():
            return True
    return False
