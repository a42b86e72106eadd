"""The check that is on by default: that replicas agree, but for rounding.

The ranks exchange one digest of their bits. Only if those differ do they sum each tensor up in a sketch: its size and
a few random projections, whose distance estimates that of the tensors.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import paddle
import xxhash

from .. import dtypes
from ..errors import LayoutError
from ..layout import Layout, Mesh
from ..runtime import memory, world
from . import control
from .agreement import digest

_ROW, _PROJECTIONS, _ROWS_AT_ONCE = 1024, 8, 256
# Relative distances that are no alarm: for wide types on a CPU, and where half types or GPU kernels may have rounded.
_CLOSE, _ROUGH = 1e-3, 5e-2


class Replica(NamedTuple):
    """`cause` is the likely one of a difference. Each of a `kind` may differ by a share of the largest of that kind."""

    name: str
    local: paddle.Tensor
    layout: Layout
    cause: str
    kind: str = ""
    may_have_drifted: bool = False


class Sketch(NamedTuple):
    """`exact` stands for what must be equal: the shape, integers, and how many values are not finite."""

    exact: str
    size: float
    projections: Sequence[float]
    tolerance: float


def has_replicas(layout: Layout) -> bool:
    return world.rank() in layout.mesh and layout.mesh.size(layout.replica_axes) > 1


def check(replicas: Sequence[Replica], purpose: str, hint: str = "") -> None:
    """Raise on all ranks of a mesh if its replicas differ. Each rank passes those of all its meshes, in one order."""
    if world.is_single_process():
        return
    by_mesh: dict[Mesh, list[Replica]] = {}
    for replica in replicas:
        if has_replicas(replica.layout):
            by_mesh.setdefault(replica.layout.mesh, []).append(replica)
    for mesh in sorted(by_mesh, key=lambda mesh: (mesh.ranks, mesh.shape, mesh.names)):
        _check_on(mesh, by_mesh[mesh], purpose, hint)


def _check_on(mesh: Mesh, replicas: Sequence[Replica], purpose: str, hint: str) -> None:
    bits = [digest(each.local) if math.prod(memory.shape_of(each.local)) else "" for each in replicas]
    by_axis = [
        [own for own, each in zip(bits, replicas, strict=True) if axis in each.layout.replica_axes]
        for axis in range(len(mesh.shape))
    ]
    digests = [xxhash.xxh3_64_hexdigest(repr(each).encode()) for each in by_axis]

    def are_equal(found: list[list[str]]) -> bool:
        by_rank = dict(zip(mesh.ranks, found, strict=True))
        return all(
            by_rank[rank][axis] == by_rank[_first(mesh, rank, axis)][axis]
            for rank in mesh.ranks
            for axis in range(len(mesh.shape))
        )

    if not control.exchange("replicas", mesh.ranks, digests, purpose=purpose, combine=are_equal, hint=hint):
        compare = functools.partial(_compare, mesh, replicas)
        control.exchange(
            "replicas", mesh.ranks, list(map(sketch, replicas)), purpose=purpose, combine=compare
        )


def _first(mesh: Mesh, rank: int, axis: int) -> int:
    return mesh.ranks_along(rank, [axis])[0]


def _compare(mesh: Mesh, replicas: Sequence[Replica], found: list[list[list[object]]]) -> None:
    if len(set(map(len, found))) > 1:
        raise LayoutError(
            "the ranks hold different numbers of replicated tensors. Make the same calls on each."
        )
    by_rank = {rank: list(map(Sketch._make, own)) for rank, own in zip(mesh.ranks, found, strict=True)}
    # A value that is zero but for rounding differs by all of its own size, so its kind sets a floor.
    floors: dict[str, float] = {}
    for replica, own in zip(replicas, by_rank[mesh.ranks[0]], strict=True):
        floors[replica.kind] = max(floors.get(replica.kind, 0), own.size / 10)
    for index, replica in enumerate(replicas):
        for axis in replica.layout.replica_axes:
            pairs = [(_first(mesh, rank, axis), rank) for rank in mesh.ranks]
            differing = [
                (first, rank)
                for first, rank in pairs
                if _differ(by_rank[first][index], by_rank[rank][index], floors[replica.kind])
            ]
            if differing:
                first = differing[0][0]
                others = control.name_ranks([rank for each, rank in differing if each == first])
                raise LayoutError(
                    f"{replica.name} is placed Replicate on {mesh.describe_axes([axis])}, but differs between "
                    f"rank {first} and {others}. {replica.cause}"
                )


def _differ(a: Sketch, b: Sketch, floor: float) -> bool:
    distance = math.dist(a.projections, b.projections) / math.sqrt(_PROJECTIONS)
    return a.exact != b.exact or distance > max(a.tolerance, b.tolerance) * (max(a.size, b.size) + floor)


@functools.cache
def _directions() -> np.ndarray:
    return np.random.default_rng(0).standard_normal((_ROW, _PROJECTIONS))


def sketch(replica: Replica) -> Sketch:
    """Sizes are root mean squares."""
    shape, dtype = memory.shape_of(replica.local), memory.dtype_of(replica.local)
    if not dtypes.is_differentiable(dtype) or not math.prod(shape):
        return Sketch(digest(replica.local) if math.prod(shape) else "", 0, [0] * _PROJECTIONS, 0)
    signs, projections, squares, not_finite = np.random.default_rng(0), np.zeros(_PROJECTIONS), 0.0, 0
    for run in memory.runs_of(replica.local):
        flat = run.reshape(-1).view(run.real.dtype)
        for start in range(0, flat.size, _ROW * _ROWS_AT_ONCE):
            values = flat[start : start + _ROW * _ROWS_AT_ONCE]
            rows = np.zeros((-(-values.size // _ROW), _ROW))
            rows.reshape(-1)[: values.size] = values
            # Beyond this a square would overflow.
            is_odd = ~(np.abs(rows) < 1e140)
            rows[is_odd] = 0
            not_finite += int(np.count_nonzero(is_odd))
            squares += float(np.vdot(rows, rows))
            projections += (
                rows @ _directions() * np.sign(signs.random((len(rows), _PROJECTIONS)) - 0.5)
            ).sum(0)
    scale = 1 / math.sqrt(math.prod(shape))
    is_rough = replica.may_have_drifted or dtypes.is_narrow_float(dtype) or not memory.on_host(replica.local)
    exact = f"{shape} {dtype} {not_finite}"
    return Sketch(
        exact, math.sqrt(squares) * scale, (projections * scale).tolist(), _ROUGH if is_rough else _CLOSE
    )
