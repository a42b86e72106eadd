"""The check that is on by default: that replicas agree, but for rounding.

The ranks exchange one digest of their bits. Only if those differ do they sum each tensor up in a sketch: its size and
a few random projections, whose distance estimates that of the tensors.
"""

import enum
import functools
import math
import os
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import ml_dtypes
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
# The share of its size by which a tensor may differ after many roundings: in half types, or added up over a run.
_ROUGH = 5e-2
# The meshes on which a step of training has left replicas unequal, by rounding.
_drifting: set[Mesh] = set()
os.register_at_fork(after_in_child=_drifting.clear)


class Rounding(enum.Enum):
    """What may have rounded differently on two ranks."""

    SUMS = "the order of a few sums"
    KERNELS = "that of many; on a device also the choice of kernels, which may work in half types"
    STEPS = "all the steps of a run"


class Replica(NamedTuple):
    """`cause` is the likely one of a difference. A value that is zero but for rounding differs by all of itself.

    So each of a `kind` may also differ by a share of those whose `sets_scale` is true (of all, if none is), and by
    `noise(its size)`.
    """

    name: str
    local: paddle.Tensor
    layout: Layout
    cause: str
    kind: str = ""
    rounding: Rounding = Rounding.KERNELS
    sets_scale: bool = True
    noise: Callable[[float], float] | None = None


class Sketch(NamedTuple):
    """`exact` stands for what must be equal: the shape, integers, and how many values are not finite."""

    exact: str
    size: float
    projections: Sequence[float]
    tolerance: float
    noise: float = 0


def has_replicas(layout: Layout) -> bool:
    return world.rank() in layout.mesh and layout.mesh.size(layout.replica_axes) > 1


def check(
    replicas: Sequence[Replica],
    purpose: str,
    hint: str = "",
    *,
    channel: str = "replicas",
    in_step: bool = False,
) -> None:
    """Raise on all ranks of a mesh if its replicas differ. Each rank passes those of all its meshes, in one order.

    Rounding that is found `in_step` gets into the weights, so all later checks allow for it.
    """
    if world.is_single_process():
        return
    by_mesh: dict[Mesh, list[Replica]] = {}
    for replica in replicas:
        if has_replicas(replica.layout):
            by_mesh.setdefault(replica.layout.mesh, []).append(replica)
    for mesh in sorted(by_mesh, key=lambda mesh: (mesh.ranks, mesh.shape, mesh.names)):
        if not _check_on(mesh, by_mesh[mesh], purpose, hint, channel) and in_step:
            _drifting.add(mesh)


def _check_on(mesh: Mesh, replicas: Sequence[Replica], purpose: str, hint: str, channel: str) -> bool:
    """Whether all bits are equal."""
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

    if control.exchange(channel, mesh.ranks, digests, purpose=purpose, combine=are_equal, hint=hint):
        return True
    compare = functools.partial(_compare, mesh, replicas)
    control.exchange(channel, mesh.ranks, list(map(sketch, replicas)), purpose=purpose, combine=compare)
    return False


def _first(mesh: Mesh, rank: int, axis: int) -> int:
    return mesh.rank_at([0 if each == axis else at for each, at in enumerate(mesh.coordinates(rank))])


def _compare(mesh: Mesh, replicas: Sequence[Replica], found: list[list[list[object]]]) -> None:
    if len(set(map(len, found))) > 1:
        raise LayoutError(
            "the ranks hold different numbers of replicated tensors. Make the same calls on each."
        )
    by_rank = {rank: list(map(Sketch._make, own)) for rank, own in zip(mesh.ranks, found, strict=True)}
    floors = _floors(replicas, by_rank[mesh.ranks[0]])
    for index, replica in enumerate(replicas):
        for axis in replica.layout.replica_axes:
            pairs = [(_first(mesh, rank, axis), rank) for rank in mesh.ranks]
            differing = [
                (first, rank)
                for first, rank in pairs
                if _differ(by_rank[first][index], by_rank[rank][index], floors.get(replica.kind, 0))
            ]
            if differing:
                first = differing[0][0]
                others = control.name_ranks([rank for each, rank in differing if each == first])
                raise LayoutError(
                    f"{replica.name} is placed Replicate on {mesh.describe_axes([axis])}, but differs between "
                    f"rank {first} and {others}. {replica.cause}"
                )


def _floors(replicas: Sequence[Replica], sketches: Sequence[Sketch]) -> dict[str, float]:
    """By kind. The median keeps one huge tensor from hiding the faults of all others."""
    sizes: dict[str, list[float]] = {}
    scaled = {replica.kind for replica in replicas if replica.sets_scale}
    for replica, own in zip(replicas, sketches, strict=True):
        if own.size and (replica.sets_scale or replica.kind not in scaled):
            sizes.setdefault(replica.kind, []).append(own.size)
    return {kind: min(max(own) / 10, 5 * statistics.median_high(own)) for kind, own in sizes.items()}


def _differ(a: Sketch, b: Sketch, floor: float) -> bool:
    distance = math.dist(a.projections, b.projections) / math.sqrt(_PROJECTIONS)
    allowed = max(a.tolerance, b.tolerance) * (max(a.size, b.size) + floor) + max(a.noise, b.noise)
    return a.exact != b.exact or distance > allowed


def _tolerance(replica: Replica, dtype: np.dtype) -> float:
    if replica.rounding is Rounding.STEPS or _drifting:
        return _ROUGH
    epsilon, is_narrow = float(ml_dtypes.finfo(dtype).eps), dtypes.is_narrow_float(dtype)
    if replica.rounding is Rounding.SUMS:
        # Half types are summed in float32, and rounded once.
        return (2 if is_narrow else 64) * epsilon
    return _ROUGH if is_narrow or not memory.on_host(replica.local) else 3 * math.sqrt(epsilon)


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
    size, exact = math.sqrt(squares) * scale, f"{shape} {dtype} {not_finite}"
    noise = replica.noise(size) if replica.noise else 0
    return Sketch(exact, size, (projections * scale).tolist(), _tolerance(replica, dtype), noise)
