"""Which ranks read a remote tensor together: those whose shards meet the same stored bytes."""

import bisect
import collections
import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from ...layout import Box, Layout
from ...layout.runs import Runs, to_runs
from ...storage import StoredTensor

# Those who read are connected in pairs. The other replicas of a shard get it through a tree.
MAX_READERS = 32
# A small mesh reads smaller tensors as one team, since the requests for them must be joined.
_MIN_DIVIDED_BYTES = 1 << 20
# A large one also divides a stored piece, into runs of bytes so long that a hashed block at each end does not count.
_MIN_RUN_BYTES = 8 << 20


class Share(NamedTuple):
    """A box of a tensor that a team reads. `team` is equal for the tensors that the same ranks read."""

    box: Box
    is_one_shard: bool
    team: Hashable


class Shares:
    """For one rank, which asks about many tensors that are cut alike."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._last: dict[Layout, tuple[object, Share]] = {}

    def of(self, stored: StoredTensor, layout: Layout) -> Share:
        form = stored.cuts(), stored.storage_order(), stored.dtype
        if layout not in self._last or self._last[layout][0] != form:
            self._last[layout] = form, self._share(stored, layout)
        return self._last[layout][1]

    def _share(self, stored: StoredTensor, layout: Layout) -> Share:
        mesh, coordinates = layout.mesh, layout.mesh.coordinates(self._rank)
        box, is_one_shard, team = Box.whole(layout.shape), True, set()
        for dim, axes in enumerate(layout.dim_axes):
            edges, own = [0, *itertools.accumulate(layout.sizes(dim))], 0
            for axis in axes:
                own = own * mesh.shape[axis] + coordinates[axis]
            # With a split factor, the shards take turns in the stored bytes.
            is_dealt = layout.dealing is not None and layout.dealing.dim == dim
            bounds = [0, *([] if is_dealt else _bounds(stored, len(mesh.ranks), dim, edges)), len(edges) - 1]
            first, last = bounds[bisect.bisect_right(bounds, own) - 1 :][:2]
            box, is_one_shard = (
                box.with_range(dim, edges[first], edges[last]),
                is_one_shard and last - first == 1,
            )
            if len(bounds) > 2:
                team.add((axes, first, last))
        return Share(box, is_one_shard, (mesh, frozenset(team)))


def _bounds(stored: StoredTensor, ranks: int, dim: int, edges: list[int]) -> list[int]:
    """The shards along `dim` at which another team begins."""
    if not stored.size or (ranks <= MAX_READERS and stored.nbytes < _MIN_DIVIDED_BYTES):
        return []
    cuts = [{*along} - {0, size} for along, size in zip(stored.cuts(), stored.shape, strict=True)]
    step = math.inf
    if ranks > MAX_READERS and dim == stored.storage_order()[0]:
        across = math.prod(len(along) + 1 for other, along in enumerate(cuts) if other != dim)
        step = _MIN_RUN_BYTES * across * edges[-1] / stored.nbytes
    bounds = [0]
    for shard, edge in enumerate(edges):
        if edge in cuts[dim] or edges[bounds[-1]] + step <= edge <= edges[-1] - step:
            bounds.append(shard)
    return bounds[1:]


def teams_by_rank(names_by_rank: Sequence[Iterable[str]]) -> list[dict[str, Runs]]:
    """For each rank: by each of its names, the ranks that gave that name."""
    teams = collections.defaultdict(list)
    for rank, names in enumerate(names_by_rank):
        for name in names:
            teams[name].append(rank)
    runs = {name: to_runs(ranks) for name, ranks in teams.items()}
    return [{name: runs[name] for name in names} for names in names_by_rank]


class Roles(NamedTuple):
    """A rank that is not among the `readers` gets its boxes from its `parent`."""

    readers: list[int]
    parent: int | None
    children: list[int]


def roles_in(team: Sequence[int], layouts: Iterable[Layout], rank: int) -> Roles:
    """Every shard of `layouts` has a reader. The readers are spread over the team, and so over its machines."""
    if len(team) <= MAX_READERS:
        return Roles(list(team), None, [])
    replicas = collections.defaultdict(list)
    split = {(layout.mesh, layout.shard_axes) for layout in layouts}
    for member in team:
        replicas[tuple(mesh.coordinates(member)[axis] for mesh, axes in split for axis in axes)].append(
            member
        )
    readers, parent, children = [], None, []
    for alike in replicas.values():
        length = -(-len(alike) // max(MAX_READERS // len(replicas), 1))
        readers += alike[::length]
        if rank in alike:
            start = alike.index(rank) // length * length
            tree = alike[start : start + length]
            place = tree.index(rank)
            parent, children = tree[(place - 1) // 2] if place else None, tree[2 * place + 1 : 2 * place + 3]
    return Roles(sorted(readers), parent, children)
