"""The ranks share out the reads of remote tensors, so that the job fetches each byte once.

Ranks that want the same bytes form a team. Each of its readers takes one stretch of the files, a window at a time, and
hands every other the part of the window that lies in its box.
"""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ...comm.transport import host_bytes
from ...comm.transport.links import in_pair_order
from ...layout import Box, Layout
from ...layout.runs import Runs, from_runs
from ...runtime import memory, tensors, world
from ...runtime.tensors import ShardSpec
from ...storage import StoredTensor
from ...storage.tensors.ranges import read_in_range
from ...storage.tensors.regions import REGION_BYTES, Region, fetching_boxes, regions, stretches_of
from .read_teams import Roles, Shares, roles_in

_ALIGNMENT = 16


class Read(NamedTuple):
    key: str
    target: Any
    stored: StoredTensor
    spec: ShardSpec | None  # None for a dense tensor or an array
    dtype: np.dtype

    @property
    def is_shared(self) -> bool:
        spec = self.spec
        return self.stored.is_remote and (spec is None or (spec.box is not None and spec.identity is None))

    @property
    def box(self) -> Box:
        return self.spec.box if self.spec and self.spec.box is not None else Box.whole(self.stored.shape)


class _Task(NamedTuple):
    """The team reads `box`. Each member wants its shard of `layout`, or all of the box if that is None."""

    read: Read
    box: Box
    layout: Layout | None


class SharedReads:
    """`batches` has this rank's tasks, under names that are equal on the ranks that have the same."""

    def __init__(self, reads: list[Read], own_keys: Container[str]) -> None:
        batches: dict[Any, list[_Task]] = collections.defaultdict(list)
        shares = Shares(world.rank())
        for read in sorted(reads, key=lambda read: read.key):
            layout = read.spec.layout if read.spec else None
            if layout is None or layout.partials:
                batches[layout, read.key in own_keys].append(_Task(read, read.box, None))
            else:
                box, is_one_shard, team = shares.of(read.stored, layout)
                batches[team].append(_Task(read, box, None if is_one_shard else layout))
        self.batches = {_name(tasks): tasks for tasks in batches.values()}

    def run(self, teams: dict[str, Runs], verify: bool, advance: Callable[[int], object]) -> None:
        by_team: dict[tuple[int, ...], list[_Task]] = collections.defaultdict(list)
        for name in sorted(self.batches):
            by_team[tuple(from_runs(teams[name]))] += self.batches[name]
        handover = _Handover(verify, advance)
        # One order on all ranks, so that no teams wait for each other in a circle.
        for team in sorted(by_team):
            handover.run(team, by_team[team])
        if handover.fault is not None:
            raise handover.fault


def _name(tasks: list[_Task]) -> str:
    state = xxhash.xxh3_128()
    in_words = functools.cache(ascii)  # a layout's text has every rank
    for read, box, layout in tasks:
        state.update(ascii((read.key, read.stored.signature(), read.dtype.name, box)).encode())
        state.update(in_words(layout).encode())
    return state.hexdigest()


class _Handover:
    """A rank that fails goes on with the rounds, and marks its messages as void, so that nobody waits for it."""

    def __init__(self, verify: bool, advance: Callable[[int], object]) -> None:
        self._verify, self._advance = verify, advance
        self._is_sound = True
        self.fault: Exception | None = None

    def run(self, team: tuple[int, ...], tasks: list[_Task]) -> None:
        self._tasks, rank = tasks, world.rank()
        self._locals = self._attempt(lambda: [_writable(task.read.target) for task in tasks])
        roles = roles_in(team, filter(None, (task.layout for task in tasks)), rank)
        if roles.parent is None:
            self._read_together(roles.readers)
        if roles.parent is not None or roles.children:
            self._relay(roles)

    def _read_together(self, team: list[int]) -> None:
        tasks, rank = self._tasks, world.rank()
        found = (
            region
            for number, (read, box, _) in enumerate(tasks)
            for region in regions(
                number, read.stored, box, max(read.dtype.itemsize, read.stored.dtype.itemsize)
            )
        )
        stretches = dict(zip(team, stretches_of(found, len(team)), strict=True))
        own = ((tasks[region.number].read.stored, region.box) for region in stretches[rank])
        peers = in_pair_order(team)
        with fetching_boxes(own, self._verify):
            for round_ in itertools.zip_longest(*map(self._windows, stretches.values()), fillvalue=()):
                windows = dict(zip(team, round_, strict=True))
                values = self._attempt(self._read, windows[rank]) or {}
                for region, part in self._parts(windows[rank], rank):
                    self._attempt(self._write, region, part, values.get(region), region.box)
                for peer in peers:
                    self._swap(
                        peer, self._parts(windows[rank], peer), values, self._parts(windows[peer], rank)
                    )

    def _relay(self, roles: Roles) -> None:
        """This rank's boxes come from its parent, if it has one, and go on to its children."""
        parts = [
            Region("", 0, 0, number, part)
            for number, (read, _, _) in enumerate(self._tasks)
            for part in read.box.chunks(REGION_BYTES // read.dtype.itemsize)
        ]
        for window in self._windows(parts):
            whole = [(region, region.box) for region in window]
            if roles.parent is not None:
                self._swap(roles.parent, [], {}, whole)
            values = roles.children and self._attempt(self._held, window)
            for child in roles.children:
                self._swap(child, whole, values or {}, [])

    def _held(self, window: Iterable[Region]) -> dict[Region, np.ndarray]:
        values = {}
        for region in window:
            box = region.box.relative_to(self._tasks[region.number].read.box)
            runs = [run.reshape(-1).copy() for run in memory.runs_of(self._locals[region.number], box)]
            values[region] = np.concatenate(runs).reshape(box.shape)
        return values

    def _attempt(self, step: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return step(*arguments) if self._is_sound else None
        except Exception as error:
            self.fault, self._is_sound = error, False
            return None

    def _nbytes(self, region: Region, part: Box) -> int:
        nbytes = part.size * self._tasks[region.number].read.dtype.itemsize
        return nbytes + -nbytes % _ALIGNMENT

    def _windows(self, stretch: list[Region]) -> Iterator[list[Region]]:
        window: list[Region] = []
        filled = 0
        for region in stretch:
            nbytes = self._nbytes(region, region.box)
            if window and filled + nbytes > REGION_BYTES:
                yield window
                window, filled = [], 0
            window.append(region)
            filled += nbytes
        yield window

    def _parts(self, window: Iterable[Region], rank: int) -> list[tuple[Region, Box]]:
        """What `rank` wants of a window."""
        layouts = ((region, self._tasks[region.number].layout) for region in window)
        parts = ((region, region.box.overlap(of.box(rank)) if of else region.box) for region, of in layouts)
        return [(region, part) for region, part in parts if part is not None]

    def _read(self, window: Iterable[Region]) -> dict[Region, np.ndarray]:
        values = {}
        for region in window:
            read = self._tasks[region.number].read
            values[region] = np.empty(region.box.shape, read.dtype)
            read_in_range(read.key, read.stored, region.box, values[region], self._verify)
        return values

    def _write(self, region: Region, part: Box, values: np.ndarray, held: Box) -> None:
        """`values` are those of the box `held`."""
        local, box = self._locals[region.number], part.relative_to(self._tasks[region.number].read.box)
        values = values[part.relative_to(held).view_index]
        if isinstance(local, np.ndarray):
            local[box.view_index] = values
        else:
            memory.write_box(local, box, values)
        self._advance(values.nbytes)

    def _swap(
        self,
        peer: int,
        sent: list[tuple[Region, Box]],
        values: dict[Region, np.ndarray],
        received: list[tuple[Region, Box]],
    ) -> None:
        if not sent and not received:
            return
        (outgoing, flag, slots), (incoming, is_sound, arrivals) = self._message(sent), self._message(received)
        flag[:] = self._is_sound
        for (region, part), slot in zip(sent, slots, strict=True) if self._is_sound else ():
            slot[...] = values[region][part.relative_to(region.box).view_index]
        host_bytes.swap(peer, outgoing if sent else None, incoming if received else None)
        self._is_sound &= not received or bool(is_sound[0])
        for (region, part), slot in zip(received, arrivals, strict=True):
            self._attempt(self._write, region, part, slot, part)

    def _message(self, parts: list[tuple[Region, Box]]) -> tuple[Any, np.ndarray, list[np.ndarray]]:
        """A buffer, its flag, and its place for each part."""
        starts = list(itertools.accumulate(itertools.starmap(self._nbytes, parts), initial=_ALIGNMENT))
        tensor, array = host_bytes.buffer(starts.pop())
        slots = [
            np.ndarray(part.shape, self._tasks[region.number].read.dtype, array, start)
            for (region, part), start in zip(parts, starts, strict=True)
        ]
        return tensor, array[:_ALIGNMENT], slots


def _writable(target: Any) -> Any:
    return target if isinstance(target, np.ndarray) else tensors.writable_local(target)
