"""Where a shard lies in its tensor. With `Shard(dim, split_factor=k)` that is k boxes, and otherwise one.

Paddle cuts such a dim into k chunks for each rank, deals them out in turn, and joins a rank's chunks in order. One
turn is a part of the tensor, such as the keys of a fused QKV weight, and by itself a layout of one box a rank.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from .box import Box
from .layout import Layout
from .placement import factor_of
from .split import chunk_size
from .transfer import Move, TransferPlan, plan_transfer


class Chunk(NamedTuple):
    """The same elements, by the tensor's indices and by the shard's."""

    in_tensor: Box
    in_shard: Box


def chunks_of(layout: Layout, rank: int) -> list[Chunk]:
    """One for each part, in order. Some may be empty."""
    box = layout.box(rank)
    shard = Box.whole(box.shape)
    if layout.dealing is None:
        return [Chunk(box, shard)]
    dim, coordinates = layout.dealing.dim, layout.mesh.coordinates(rank)
    start, stop = 0, layout.shape[dim]
    for axis in layout.dim_axes[dim]:
        if (factor := factor_of(layout.placements[axis])) > 1:
            break
        start, stop = layout.cut(start, stop, axis, coordinates[axis])
    ranks, index = layout.mesh.shape[axis], coordinates[axis]
    size = chunk_size(stop - start, ranks, factor)
    # Axes that come after the factor's split the joined chunks, and leave this rank a stretch of them.
    skipped, length = box.start[dim] - layout.cut(start, stop, axis, index)[0], box.shape[dim]
    chunks = []
    for turn in range(factor):
        low, high = (min(max(at * size - skipped, 0), length) for at in (turn, turn + 1))
        first = start + size * (index + turn * (ranks - 1)) + skipped + low if low < high else 0
        chunks.append(Chunk(box.with_range(dim, first, first + high - low), shard.with_range(dim, low, high)))
    return chunks


def holders_of(layout: Layout, box: Box) -> Iterator[tuple[int, Chunk]]:
    """The chunks' overlaps with a box of the tensor, each with the first rank that holds it."""
    for part in _parts(layout):
        for overlap, rank in part.overlaps(box):
            own = _chunk(part, rank)
            yield rank, Chunk(overlap, overlap.relative_to(own.in_tensor).placed_in(own.in_shard))


@functools.lru_cache(maxsize=1024)
def held_order(layout: Layout, dim: int) -> tuple[range, ...]:
    """The indices of `dim`, in the order in which `layout.box` counts them."""
    mesh = layout.mesh
    ranks = mesh.ranks_along(mesh.ranks[0], layout.dim_axes[dim])
    boxes = (chunk.in_tensor for rank in ranks for chunk in chunks_of(layout, rank))
    return tuple(filter(None, (range(box.start[dim], box.stop[dim]) for box in boxes)))


@functools.lru_cache(maxsize=1024)
def plan_rounds(source: Layout, target: Layout, rank: int) -> tuple[TransferPlan, ...]:
    """`plan_transfer` for any two layouts. Every rank gets as many rounds: one for each pair of parts."""
    if source.dealing == target.dealing:
        return (plan_transfer(source, target, rank),)
    rounds = []
    for before in _parts(source):
        for after in _parts(target):
            sends, receives, fill = plan_transfer(before, after, rank)
            rounds.append(
                TransferPlan(_in_shard(sends, before, rank), _in_shard(receives, after, rank), fill)
            )
    return tuple(rounds)


@dataclass(frozen=True)
class _Part(Layout):
    """One turn of `whole`. Its boxes have the tensor's own indices."""

    whole: Layout
    turn: int

    def box(self, rank: int) -> Box:
        return _chunk(self, rank).in_tensor

    def overlaps(self, box: Box) -> Iterator[tuple[Box, int]]:
        assert self.dealing is not None
        across = box.with_range(self.dealing.dim, 0, self.shape[self.dealing.dim])
        for _, rank in self.whole.overlaps(across):
            if overlap := self.box(rank).overlap(box):
                yield overlap, rank


def _parts(layout: Layout) -> list[Layout]:
    if layout.dealing is None:
        return [layout]
    turns = range(max(map(factor_of, layout.placements)))
    return [_Part(layout.shape, layout.mesh, layout.placements, layout.rule, layout, turn) for turn in turns]


_remembered_chunks = functools.lru_cache(maxsize=4096)(chunks_of)


def _chunk(part: Layout, rank: int) -> Chunk:
    if isinstance(part, _Part):
        return _remembered_chunks(part.whole, rank)[part.turn]
    return chunks_of(part, rank)[0]


def _in_shard(moves: tuple[Move, ...], part: Layout, rank: int) -> tuple[Move, ...]:
    return tuple(Move(peer, box.placed_in(_chunk(part, rank).in_shard)) for peer, box in moves)
