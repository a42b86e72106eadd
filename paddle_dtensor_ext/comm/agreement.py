"""Ranks comparing their pieces: global shapes, and values that should be replicas."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle
import xxhash

from ..errors import LayoutError, about
from ..layout import Layout, Mesh, Placements, Replicate, Shape
from ..layout.pieces import even_shape, joined_shape
from ..layout.placement import normalize
from ..runtime import convert, memory, version, world
from ..storage.tensors.file_tensor import row_major_bytes
from . import control


class Piece(NamedTuple):
    """A rank's part of a tensor. `name` is how a message refers to the tensor."""

    name: str
    local: paddle.Tensor
    placements: Placements


def even_shapes(mesh: Mesh, pieces: Sequence[Piece]) -> list[Shape]:
    """The global shapes if every rank's pieces are like this one's."""
    shapes = []
    for name, local, placements in pieces:
        with about(name):
            shapes.append(even_shape(memory.shape_of(local), mesh, placements))
    return shapes


def global_shapes(
    mesh: Mesh, pieces: Callable[[], Sequence[Piece]], purpose: str, hint: str = ""
) -> list[Shape]:
    """The global shape of each piece. Any rank's fault, in `pieces()` too, is raised on the whole mesh."""
    if world.is_single_process():
        return even_shapes(mesh, pieces())

    def describe() -> list[Any]:
        rows = []
        for name, local, placements in pieces():
            shape = memory.shape_of(local)
            with about(name):
                codes = convert.encode(normalize(placements, mesh, len(shape)))
            rows.append([name, shape, memory.dtype_of(local).name, codes])
        return rows

    def join(found: list[Any]) -> list[Shape]:
        _require_equal(
            "the tensors", [[row[0] for row in rows] for rows in found], mesh, "Pass the same on each"
        )
        shapes = []
        for rows in zip(*found, strict=True):
            names, sizes, dtypes, codes = zip(*rows, strict=True)
            with about(names[0]):
                placements = [list(convert.decode(code)) for code in codes]
                _require_equal("the dtypes", dtypes, mesh, "Cast the pieces to one dtype")
                _require_equal("the placements", placements, mesh, "Pass the same placements on every rank")
                shapes.append(joined_shape(sizes, mesh, tuple(placements[0]), version.SPLIT_RULE))
        return shapes

    shapes = control.exchange_outcome(
        "tensors", mesh.ranks, describe, purpose=purpose, combine=join, hint=hint
    )
    return list(map(tuple, shapes))


def check_replicas(
    mesh: Mesh, pieces: Sequence[Piece], purpose: str, remedy: str, channel: str = "tensors"
) -> None:
    """Raise on the whole mesh if ranks along a Replicate axis differ in any bit."""
    if world.is_single_process():
        return
    replica_axes = [
        [axis for axis in range(len(mesh.shape)) if axis >= len(p) or isinstance(p[axis], Replicate)]
        for _, _, p in pieces
    ]

    def compare(found: list[list[str]]) -> None:
        by_rank = dict(zip(mesh.ranks, found, strict=True))
        for index, (piece, axes) in enumerate(zip(pieces, replica_axes, strict=True)):
            for axis in axes:
                for first in (rank for rank in mesh.ranks if mesh.coordinates(rank)[axis] == 0):
                    line = mesh.ranks_along(first, [axis])
                    if others := [rank for rank in line if by_rank[rank][index] != by_rank[first][index]]:
                        raise LayoutError(
                            f"{piece.name} is placed Replicate on {mesh.describe_axes([axis])}, but differs "
                            f"between rank {first} and {control.name_ranks(others)}. {remedy}"
                        )

    digests = [digest(piece.local) if axes else "" for piece, axes in zip(pieces, replica_axes, strict=True)]
    control.exchange(channel, mesh.ranks, digests, purpose=purpose, combine=compare)


def digest(values: paddle.Tensor | np.ndarray) -> str:
    """Equal for equal shapes and bits. A DistTensor's is that of its shard."""
    shape = values.shape if isinstance(values, np.ndarray) else memory.shape_of(values)
    state = xxhash.xxh3_128(repr((shape, memory.dtype_of_values(values))).encode())
    for run in memory.runs_of(values):
        for chunk in row_major_bytes(run):
            state.update(chunk)
    return state.hexdigest()


def _require_equal(what: str, values: Sequence[object], mesh: Mesh, remedy: str) -> None:
    for rank, value in zip(mesh.ranks, values, strict=True):
        if value != values[0]:
            raise LayoutError(
                f"{what} differ: {values[0]} on rank {mesh.ranks[0]}, but {value} on rank {rank}. {remedy}."
            )


def meet_to_read(layout: Layout) -> None:
    """On one card, people print and save on rank 0 alone. NCCL would pair that gather with the others' next call."""
    ranks = sorted(layout.mesh.ranks_along(world.rank(), [*layout.shard_axes, *layout.partials]))
    if len(ranks) == 1 or 0 in layout.shape:
        return
    world.require_running(ranks)
    control.meet(
        "reads",
        ranks,
        purpose=f"reading a split tensor of shape {list(layout.shape)}",
        hint="print, numpy and paddle.save gather it, so every rank must call them. To read this rank's piece "
        "alone, use dtensor_to_local; to save, checkpoint.save.",
    )
