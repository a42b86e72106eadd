"""A grid of ranks."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import LayoutError
from .box import Shape


@dataclass(frozen=True)
class Mesh:
    """`ranks` lists the grid in row-major order; `names` has one name per axis."""

    shape: Shape
    ranks: tuple[int, ...]
    names: tuple[str, ...]

    def __post_init__(self) -> None:
        fits = self.ranks and math.prod(self.shape) == len(self.ranks) and len(self.names) == len(self.shape)
        if not fits or min(self.shape, default=0) < 1:
            raise LayoutError(
                f"a mesh of shape {list(self.shape)} cannot have {len(self.ranks)} ranks and the axis names "
                f"{list(self.names)}. Give it at least one axis, one rank per cell and one name per axis."
            )
        if len(self._positions) != len(self.ranks) or min(self.ranks) < 0:
            raise LayoutError(
                f"{self} has a repeated or negative rank. Name each rank once, counting from 0."
            )

    @classmethod
    def of(
        cls, shape: Sequence[int], ranks: Sequence[int] | None = None, names: Sequence[str] | None = None
    ) -> Mesh:
        """A mesh with Paddle's defaults: ranks in order, axes named d0, d1, ..."""
        return cls(
            tuple(shape),
            tuple(range(math.prod(shape)) if ranks is None else ranks),
            tuple(names or (f"d{axis}" for axis in range(len(shape)))),
        )

    @functools.cached_property
    def _positions(self) -> dict[int, int]:
        return {rank: position for position, rank in enumerate(self.ranks)}

    @functools.cached_property
    def _strides(self) -> Shape:
        return tuple(math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.shape, self.ranks))

    @functools.cached_property
    def highest_rank(self) -> int:
        return max(self.ranks)

    def __hash__(self) -> int:
        return self._hash

    def __contains__(self, rank: int) -> bool:
        return rank in self._positions

    def same_grid(self, other: Mesh) -> bool:
        """Equality as Paddle has it, which ignores the names."""
        return self is other or (self.shape == other.shape and self.ranks == other.ranks)

    def position(self, rank: int) -> int:
        return self._positions[rank]

    def coordinates(self, rank: int) -> Shape:
        position = self._positions[rank]
        return tuple(
            position // stride % size for stride, size in zip(self._strides, self.shape, strict=True)
        )

    def rank_at(self, coordinates: Sequence[int]) -> int:
        return self.ranks[sum(map(operator.mul, coordinates, self._strides))]

    def size(self, axes: Sequence[int]) -> int:
        return math.prod(self.shape[axis] for axis in axes)

    def ranks_along(self, rank: int, axes: Sequence[int]) -> tuple[int, ...]:
        """The ranks that differ from `rank` along `axes` only, with the first axis varying slowest."""
        coordinates = self.coordinates(rank)
        corner = self._positions[rank] - sum(coordinates[axis] * self._strides[axis] for axis in axes)
        steps = (range(0, self.shape[axis] * self._strides[axis], self._strides[axis]) for axis in axes)
        return tuple(self.ranks[corner + sum(offsets)] for offsets in itertools.product(*steps))

    def axes(self, axis: int | str | Sequence[int | str]) -> tuple[int, ...]:
        """The indices of one axis or several, each given by name or by index."""
        found = tuple(map(self._axis, axis if isinstance(axis, list | tuple) else [axis]))
        if len(set(found)) != len(found):
            raise LayoutError(f"{axis!r} names a mesh axis twice. Name each axis once.")
        return found

    def _axis(self, axis: object) -> int:
        if isinstance(axis, str) and axis in self.names:
            return self.names.index(axis)
        if type(axis) is int and -len(self.shape) <= axis < len(self.shape):
            return axis % len(self.shape)
        raise LayoutError(f"the mesh has no axis {axis!r}. Use one of {list(self.names)}, or its index.")

    def describe_axes(self, axes: Sequence[int]) -> str:
        names = ", ".join(repr(self.names[axis]) for axis in axes)
        return f"mesh {'axis' if len(axes) == 1 else 'axes'} {names}"

    def __str__(self) -> str:
        axes = ", ".join(f"{name}={size}" for name, size in zip(self.names, self.shape, strict=True))
        ranks = ", ".join(map(str, self.ranks[:16])) + (", ..." if len(self.ranks) > 16 else "")
        return f"mesh({axes}) of ranks [{ranks}]"
