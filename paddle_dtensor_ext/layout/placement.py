"""What one mesh axis does to a tensor. These mirror Paddle's classes as plain, hashable values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import LayoutError
from .mesh import Mesh


@dataclass(frozen=True)
class Shard:
    """The axis splits tensor dim `dim`. Of several axes on one dim, the lowest `order` splits first.

    With a `factor` of k it cuts k chunks for each rank, and deals them out in turn. See `parts.py`.
    """

    dim: int
    order: int = 0
    factor: int = 1

    def __repr__(self) -> str:
        order = f", shard_order={self.order}" if self.order else ""
        factor = f", split_factor={self.factor}" if self.factor != 1 else ""
        return f"Shard({self.dim}{order}{factor})"


@dataclass(frozen=True)
class Replicate:
    """Every rank along the axis holds the same values."""

    def __repr__(self) -> str:
        return "Replicate()"


@dataclass(frozen=True)
class Partial:
    """The value is the reduction of the ranks' values by `op`: sum, avg, max, min, prod, any or all."""

    op: str = "sum"

    @property
    def is_linear(self) -> bool:
        return self.op in ("sum", "avg")

    @property
    def identity(self) -> int | None:
        """What the other ranks hold when one holds the value, or None when all can hold the value."""
        return {"sum": 0, "prod": 1}.get(self.op)

    def __repr__(self) -> str:
        return f"Partial({self.op})"


REPLICATE = Replicate()
Placement = Shard | Replicate | Partial
Placements = tuple[Placement, ...]


def splitting_axes(placements: Sequence[Placement], dim: int) -> tuple[int, ...]:
    """The mesh axes that split tensor dim `dim`, outermost first."""
    ordered = sorted(
        (p.order, axis) for axis, p in enumerate(placements) if isinstance(p, Shard) and p.dim == dim
    )
    return tuple(axis for _, axis in ordered)


def varying_axes(placements: Sequence[Placement]) -> set[int]:
    """The mesh axes along which the ranks hold different values."""
    return {axis for axis, placement in enumerate(placements) if not isinstance(placement, Replicate)}


def is_sharded(placements: Sequence[Placement]) -> bool:
    return any(isinstance(placement, Shard) for placement in placements)


def factor_of(placement: Placement) -> int:
    return placement.factor if isinstance(placement, Shard) else 1


def without_partials(placements: Sequence[Placement]) -> Placements:
    return tuple(REPLICATE if isinstance(placement, Partial) else placement for placement in placements)


def normalize(placements: Sequence[Placement], mesh: Mesh, ndim: int) -> Placements:
    """One placement per mesh axis, spelled so that equal layouts have equal placements."""
    if len(placements) > len(mesh.shape):
        raise LayoutError(
            f"{list(placements)} has {len(placements)} placements, but {mesh} has {len(mesh.shape)} "
            f"{'axis' if len(mesh.shape) == 1 else 'axes'}. "
            "Give one placement per mesh axis, not per tensor dim."
        )
    result = [*placements, *[REPLICATE] * (len(mesh.shape) - len(placements))]
    for axis, placement in enumerate(result):
        if isinstance(placement, Shard):
            if not -ndim <= placement.dim < ndim:
                remedy = f"Shard a dim from {-ndim} to {ndim - 1}" if ndim else "Use Replicate()"
                raise LayoutError(
                    f"{placement} on {mesh.describe_axes([axis])} names a dim that a {ndim}-d tensor lacks. "
                    f"{remedy}."
                )
            result[axis] = Shard(placement.dim % ndim, placement.order, placement.factor)
    for dim in {placement.dim for placement in result if isinstance(placement, Shard)}:
        axes = splitting_axes(result, dim)
        in_mesh_order = list(axes) == sorted(axes)
        for order, axis in enumerate(axes):
            result[axis] = Shard(dim, 0 if in_mesh_order else order, factor_of(result[axis]))
            if factor_of(result[axis]) > 1 and not in_mesh_order:
                raise LayoutError(
                    f"{list(placements)} has a split_factor and a shard_order on one dim, which Paddle cannot "
                    "label. Leave the order out, and arrange the mesh's axes in that order."
                )
    if sum(factor_of(placement) > 1 for placement in result) > 1:
        raise LayoutError(
            f"{list(placements)} has a split_factor on several mesh axes, and Paddle can label only one. "
            "Keep it on the axis that splits the fused dim."
        )
    partials = {placement for placement in result if isinstance(placement, Partial)}
    if len(partials) > 1 and not all(partial.is_linear for partial in partials):
        raise LayoutError(
            f"{list(placements)} mixes reductions whose result depends on their order. "
            "Reduce one of the axes first."
        )
    return tuple(result)
