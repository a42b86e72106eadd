"""A global shape, a mesh and placements: all that decides each rank's box."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..errors import LayoutError
from .box import Box, Shape
from .mesh import Mesh
from .placement import (
    Partial,
    Placement,
    Placements,
    Replicate,
    Shard,
    factor_of,
    normalize,
    splitting_axes,
    without_partials,
)
from .split import SplitRule, dealt_before

# One stretch of a tensor dim: its start, its stop, and the coordinates of its holders on the splitting axes.
_Stretch = tuple[int, int, Shape]


class Dealing(NamedTuple):
    """The dim that has a split factor, with the size and the factor of each axis that splits it."""

    dim: int
    axes: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Layout:
    """Build one with `Layout.of`, which checks and normalizes its arguments.

    Along a dim with a split factor, boxes count the elements in the order in which the ranks hold them. So a
    rank has one box in any layout, and boxes of layouts with an equal `dealing` compare as usual. Whatever needs
    the tensor's own indices gets them from `parts.py`.
    """

    shape: Shape
    mesh: Mesh
    placements: Placements
    rule: SplitRule

    @classmethod
    def of(
        cls,
        shape: Sequence[int],
        mesh: Mesh,
        placements: Sequence[Placement],
        rule: SplitRule = SplitRule.CEIL,
    ) -> Layout:
        if min(shape, default=0) < 0:
            raise LayoutError(f"the shape {list(shape)} has a negative size. Give the size of every dim.")
        return cls(tuple(shape), mesh, normalize(placements, mesh, len(shape)), rule)

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.shape, self.mesh, self.placements))

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def dim_axes(self) -> tuple[tuple[int, ...], ...]:
        """For each tensor dim, the mesh axes that split it, outermost first."""
        return tuple(splitting_axes(self.placements, dim) for dim in range(len(self.shape)))

    @functools.cached_property
    def shard_axes(self) -> tuple[int, ...]:
        return tuple(sorted(itertools.chain(*self.dim_axes)))

    @functools.cached_property
    def replica_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, p in enumerate(self.placements) if isinstance(p, Replicate))

    @functools.cached_property
    def partials(self) -> dict[int, Partial]:
        return {axis: p for axis, p in enumerate(self.placements) if isinstance(p, Partial)}

    @functools.cached_property
    def dealing(self) -> Dealing | None:
        for placement in self.placements:
            if isinstance(placement, Shard) and placement.factor > 1:
                axes = self.dim_axes[placement.dim]
                return Dealing(
                    placement.dim, tuple((self.mesh.shape[a], factor_of(self.placements[a])) for a in axes)
                )
        return None

    @functools.cached_property
    def without_factor(self) -> Layout:
        if self.dealing is None:
            return self
        return self.with_placements(
            [Shard(p.dim, p.order) if isinstance(p, Shard) else p for p in self.placements]
        )

    @functools.cached_property
    def reduced(self) -> Layout:
        """This layout with Replicate for every Partial. A tensor's gradient has this layout."""
        placements = without_partials(self.placements)
        return Layout(self.shape, self.mesh, placements, self.rule) if self.partials else self

    @functools.cached_property
    def replicated(self) -> Layout:
        return self.with_placements(())

    def with_placements(self, placements: Sequence[Placement]) -> Layout:
        return Layout(self.shape, self.mesh, normalize(placements, self.mesh, len(self.shape)), self.rule)

    def replacing(self, axes: Sequence[int], placement: Placement) -> Layout:
        return self.with_placements(
            [placement if axis in axes else p for axis, p in enumerate(self.placements)]
        )

    def matches(self, other: Layout) -> bool:
        """Whether every rank holds the same in both; axis names do not matter."""
        return self is other or (
            self.shape == other.shape
            and self.placements == other.placements
            and self.mesh.same_grid(other.mesh)
        )

    def includes(self, other: Layout) -> bool:
        """Whether `other` only splits further what is whole here, so that every rank has its part of it."""
        return (
            (self.mesh, self.rule, self.dealing) == (other.mesh, other.rule, other.dealing)
            and not (self.partials or other.partials)
            and all(axes in ((), others) for axes, others in zip(self.dim_axes, other.dim_axes, strict=True))
        )

    def box(self, rank: int) -> Box:
        """The box of a rank of the mesh. It may be empty."""
        coordinates = self.mesh.coordinates(rank)
        starts, stops = [], []
        for length, axes in zip(self.shape, self.dim_axes, strict=True):
            start, stop = 0, length
            for axis in axes:
                start, stop = self.cut(start, stop, axis, coordinates[axis])
            starts.append(start)
            stops.append(stop)
        return Box(tuple(starts), tuple(stops))

    def dims_with_empty_shards(self) -> list[int]:
        return [dim for dim in range(len(self.shape)) if 0 in self.sizes(dim)]

    def sizes(self, dim: int) -> list[int]:
        """The sizes of the pieces of tensor dim `dim`, in order."""
        if self.dealing and self.dealing.dim == dim:
            parts = [(0, self.shape[dim])]
            for axis in self.dim_axes[dim]:
                parts = [self.cut(*part, axis, at) for part in parts for at in range(self.mesh.shape[axis])]
            return [stop - start for start, stop in parts]
        return self.rule.sizes(self.shape[dim], [self.mesh.shape[axis] for axis in self.dim_axes[dim]])

    def identity_held_by(self, rank: int) -> int | None:
        """The constant that `rank` holds when a whole value is spread over Partial axes.

        None means that it holds its box of the value, as every rank does when there is no Partial.
        """
        if not self.partials:
            return None
        coordinates = self.mesh.coordinates(rank)
        identities = (p.identity for axis, p in self.partials.items() if coordinates[axis])
        return next((identity for identity in identities if identity is not None), None)

    def overlaps(self, box: Box) -> Iterator[tuple[Box, int]]:
        """Each distinct shard's overlap with `box`, and the first rank that holds that shard."""
        if not box.size:
            return
        per_dim = [
            list(self._stretches(0, length, axes, start, stop))
            for length, axes, start, stop in zip(self.shape, self.dim_axes, box.start, box.stop, strict=True)
        ]
        coordinates = [0] * len(self.mesh.shape)
        for stretches in itertools.product(*per_dim):
            for axes, (_, _, indices) in zip(self.dim_axes, stretches, strict=True):
                for axis, index in zip(axes, indices, strict=True):
                    coordinates[axis] = index
            piece = Box(tuple(s[0] for s in stretches), tuple(s[1] for s in stretches))
            yield piece, self.mesh.rank_at(coordinates)

    def cut(self, start: int, stop: int, axis: int, index: int) -> tuple[int, int]:
        """What the rank at `index` on a splitting axis gets of [start, stop)."""
        length, parts = stop - start, self.mesh.shape[axis]
        if self.dealing and (factor := factor_of(self.placements[axis])) > 1:
            low, high = (dealt_before(length, parts, factor, at) for at in (index, index + 1))
            return start + low, start + high
        return start + self.rule.edge(length, parts, index), start + self.rule.edge(length, parts, index + 1)

    def _holder(self, start: int, stop: int, axis: int, position: int) -> int:
        """The inverse of `cut`."""
        parts = self.mesh.shape[axis]
        if factor_of(self.placements[axis]) == 1:
            return self.rule.part_at(stop - start, parts, position - start)
        return bisect.bisect_right(range(parts), position, key=lambda at: self.cut(start, stop, axis, at)[1])

    def _stretches(
        self, start: int, stop: int, axes: Sequence[int], low: int, high: int
    ) -> Iterator[_Stretch]:
        """Split [start, stop) over `axes`, and clip the parts to [low, high), which it overlaps."""
        low, high = max(start, low), min(stop, high)
        if not axes:
            yield low, high, ()
            return
        first, last = (self._holder(start, stop, axes[0], position) for position in (low, high - 1))
        for index in range(first, last + 1):
            part = self.cut(start, stop, axes[0], index)
            for inner_start, inner_stop, indices in self._stretches(*part, axes[1:], low, high):
                yield inner_start, inner_stop, (index, *indices)

    def __str__(self) -> str:
        return f"shape {list(self.shape)} as {list(self.placements)} on {self.mesh}"


class Sharding(NamedTuple):
    """A layout whose shape is not known yet. A dist_attr also fixes the number of dims."""

    mesh: Mesh
    placements: Placements
    ndim: int | None = None

    def with_shape(self, shape: Sequence[int]) -> tuple[Shape, Mesh, Placements]:
        if self.ndim not in (None, len(shape)):
            raise LayoutError(
                f"the dist_attr describes {self.ndim} dims, but the tensor has shape {list(shape)}. "
                "Give one sharding spec per tensor dim: a mesh axis, or None (-1 in a dims_mapping)."
            )
        return tuple(shape), self.mesh, self.placements
