"""Which boxes a rank sends and receives to turn one layout into another."""

from __future__ import annotations

import functools
from typing import NamedTuple

from ..errors import LayoutError
from .box import Box
from .layout import Layout


class Move(NamedTuple):
    """A box of this rank's local tensor, and the rank at the other end, which may be this one."""

    peer: int
    box: Box


class TransferPlan(NamedTuple):
    """At most one move per peer and direction. `fill` is the value of whatever is not received."""

    sends: tuple[Move, ...]
    receives: tuple[Move, ...]
    fill: int | None = None


def kept_partial_axes(source: Layout, target: Layout) -> tuple[int, ...]:
    """The Partial axes that need no reduction, because the target has them too."""
    if not source.mesh.same_grid(target.mesh):
        return ()
    return tuple(axis for axis, partial in source.partials.items() if target.placements[axis] == partial)


@functools.lru_cache(maxsize=1024)
def plan_transfer(source: Layout, target: Layout, rank: int) -> TransferPlan:
    """The part of `rank` in a transfer. Nothing that a rank already holds is sent to it.

    Every Partial axis of `source` must be one that `target` keeps; reduce the others first.
    """
    router = _Router(source, target)
    sends, receives = [], []
    if rank in source.mesh:
        held = source.box(rank)
        unsharded_axes = [axis for axis in range(len(target.mesh.shape)) if axis not in target.shard_axes]
        for piece, first_receiver in target.overlaps(held):
            for receiver in target.mesh.ranks_along(first_receiver, unsharded_axes):
                if router.sender(rank, receiver) == rank:
                    sends.append(Move(receiver, piece.relative_to(held)))
    if rank in target.mesh:
        wanted = target.box(rank)
        for piece, holder in source.overlaps(wanted):
            sender = router.sender(holder, rank)
            if sender is not None:
                receives.append(Move(sender, piece.relative_to(wanted)))
    return TransferPlan(tuple(sends), tuple(receives), router.fill)


class _Router:
    """Chooses among a shard's replicas, by a rule that both ends can work out alone."""

    def __init__(self, source: Layout, target: Layout) -> None:
        kept = kept_partial_axes(source, target)
        if source.shape != target.shape or len(kept) != len(source.partials):
            raise LayoutError(
                f"moving boxes cannot turn {source} into {target}. "
                "The shapes must be equal, and Partial axes reduced first."
            )
        self._source, self._target = source, target
        # Along a new Partial(sum) or Partial(prod) axis, one rank takes a piece and the others stay neutral.
        identities = {
            axis: p.identity
            for axis, p in target.partials.items()
            if axis not in kept and p.identity is not None
        }
        self._addend_axes = tuple(identities)
        self.fill = next(iter(identities.values()), None)
        self._takers: dict[int, dict[tuple[int, ...] | None, int]] = {}

    def sender(self, holder: int, receiver: int) -> int | None:
        """The replica of the shard of `holder` that serves `receiver`, or None if it is not to get any."""
        source, mesh = self._source, self._source.mesh
        if self._addend_axes and self._taker(holder, receiver) != receiver:
            return None
        coordinates = list(mesh.coordinates(holder))
        if receiver in mesh:
            # The nearest replica is the receiver itself, when it holds the shard.
            for axis, index in enumerate(mesh.coordinates(receiver)):
                if axis not in source.shard_axes:
                    coordinates[axis] = index
        else:
            turn = self._target.mesh.position(receiver)
            for axis in source.replica_axes:
                turn, coordinates[axis] = divmod(turn, mesh.shape[axis])
        return mesh.rank_at(coordinates)

    def _taker(self, holder: int, receiver: int) -> int:
        """Among the addends of `receiver`, the first that holds this shard already, or else the first."""
        if receiver not in self._takers:
            mesh = self._target.mesh
            addends = mesh.ranks_along(receiver, self._addend_axes)
            # Replicas must hold equal addends, so they all follow the choice of the first.
            deciders = mesh.ranks_along(
                mesh.ranks_along(receiver, self._target.replica_axes)[0], self._addend_axes
            )
            pairs = reversed(list(zip(deciders, addends, strict=True)))
            by_shard = {self._shard_of(decider): addend for decider, addend in pairs} | {None: addends[0]}
            self._takers.update(dict.fromkeys(addends, by_shard))
        takers = self._takers[receiver]
        return takers.get(self._shard_of(holder), takers[None])

    def _shard_of(self, rank: int) -> tuple[int, ...] | None:
        if rank not in self._source.mesh:
            return None
        coordinates = self._source.mesh.coordinates(rank)
        return tuple(coordinates[axis] for axis in self._source.shard_axes)
