"""The public collectives: each checks its arguments, then runs one of `mapping.collectives`."""

from collections.abc import Sequence
from typing import Any

import paddle

from ..errors import ArgumentError, UnsupportedError
from ..layout import Box
from ..mapping import collectives, scope
from ..mapping.axis_group import NO_TENSOR, Axis, AxisGroup
from ..runtime import convert, tensors, version
from ..runtime.modes import entry_point
from ..static import values
from ..static.collectives import TracedAxisGroup
from .dispatch import by_mode

__all__ = [
    "all_gather",
    "all_reduce",
    "all_to_all",
    "axis_index",
    "axis_size",
    "local_box",
    "permute",
    "reduce_scatter",
]

_REDUCTIONS = ("sum", "avg", "max", "min")


@entry_point
def all_reduce(x: paddle.Tensor, axis: Axis, op: str = "sum", *, mesh: Any = None) -> paddle.Tensor:
    """The sum, avg, max or min of `x` over the ranks of `axis`, as a new tensor on each.

    Ranks that tie for a max or min share its gradient equally.

    An avg of integers is rounded toward zero.

    >>> mesh = dist.ProcessMesh([0], dim_names=["x"])
    >>> total = dtx.local_map(lambda x: dtx.collectives.all_reduce(x.sum(), "x"), [[dist.Replicate()]])
    >>> dtx.full_tensor(total(dtx.shard_tensor([1, 2], mesh, [dist.Shard(0)]))).item()
    3
    """
    group = _group(axis, mesh, x)
    _require_reduction(op)
    group.check_alike(x, f"all_reduce({op})")
    return group.run(x, collectives.AllReduce(group.ranks, op))


@entry_point
def all_gather(x: paddle.Tensor, axis: Axis, *, dim: int = 0, mesh: Any = None) -> paddle.Tensor:
    """The ranks' tensors joined along `dim`, as a new tensor on each. Their sizes there may differ.

    >>> mesh = dist.ProcessMesh([0], dim_names=["x"])
    >>> dtx.collectives.all_gather(paddle.arange(2), "x", mesh=mesh).tolist()
    [0, 1]
    """
    group = _group(axis, mesh, x)
    dim = _as_dim(dim, x)
    sizes = group.sizes_to_join(group.share_shapes(x, [dim]), dim)
    return group.run(x, collectives.AllGather(group.ranks, dim, sizes))


@entry_point
def reduce_scatter(
    x: paddle.Tensor, axis: Axis, *, dim: int = 0, op: str = "sum", mesh: Any = None
) -> paddle.Tensor:
    """This rank's piece of the reduction of `x`, split along `dim` as `Shard(dim)` splits it.

    >>> mesh = dist.ProcessMesh([0], dim_names=["x"])
    >>> dtx.collectives.reduce_scatter(paddle.arange(2), "x", mesh=mesh).tolist()
    [0, 1]
    """
    group = _group(axis, mesh, x)
    dim = _as_dim(dim, x)
    _require_reduction(op)
    group.check_alike(x, f"reduce_scatter({op}, dim {dim})")
    sizes = version.SPLIT_RULE.sizes(x.shape[dim], group.shape)
    return group.run(x, collectives.ReduceScatter(group.ranks, op, dim, sizes))


@entry_point
def all_to_all(
    x: paddle.Tensor,
    axis: Axis,
    *,
    split_dim: int = 0,
    concat_dim: int = 0,
    send_sizes: Sequence[int] | None = None,
    mesh: Any = None,
) -> paddle.Tensor:
    """Split `x` along `split_dim`, send piece i to index i of `axis`, and join what arrives along `concat_dim`.

    The pieces have `send_sizes`, which may differ by rank, or else those of `Shard(split_dim)`.

    >>> mesh = dist.ProcessMesh([0], dim_names=["x"])
    >>> dtx.collectives.all_to_all(paddle.arange(3), "x", send_sizes=[3], mesh=mesh).tolist()
    [0, 1, 2]
    """
    group = _group(axis, mesh, x)
    split_dim, concat_dim = _as_dim(split_dim, x), _as_dim(concat_dim, x)
    count, length = len(group.ranks), x.shape[split_dim]
    sizes = (
        version.SPLIT_RULE.sizes(length, group.shape)
        if send_sizes is None
        else list(convert.as_shape(send_sizes))
    )
    # Faulty sizes are shared too, so that every rank raises.
    shapes, table = group.share(x, [split_dim, concat_dim], sizes if len(sizes) == count else [-1] * count)
    for rank, shape, row in zip(group.ranks, shapes, table, strict=True):
        if min(row) < 0 or sum(row) != shape[split_dim]:
            raise ArgumentError(
                f"the send_sizes of rank {rank} do not split its {shape[split_dim]} slices of dim {split_dim} over "
                f"{count} ranks. Give {count} sizes, none negative, with that sum."
            )
    arriving = [
        [
            Box.whole(shape).with_range(split_dim, 0, row[index]).shape
            for shape, row in zip(shapes, table, strict=True)
        ]
        for index in range(count)
    ]
    receive_sizes = [group.sizes_to_join(pieces, concat_dim) for pieces in arriving][group.index]
    return group.run(x, collectives.AllToAll(group.ranks, split_dim, sizes, concat_dim, receive_sizes))


@entry_point
def permute(
    x: paddle.Tensor, axis: Axis, pairs: Sequence[tuple[int, int]], *, mesh: Any = None
) -> paddle.Tensor:
    """Send `x` along each `(source, destination)` pair of indices. A rank that is sent nothing gets zeros.

    Shapes may differ by rank: each gets its source's.

    >>> mesh = dist.ProcessMesh([0], dim_names=["x"])
    >>> dtx.collectives.permute(paddle.ones([2]), "x", [], mesh=mesh).tolist()
    [0.0, 0.0]
    """
    group = _group(axis, mesh, x)
    count, pairs = len(group.ranks), [convert.as_shape(pair) for pair in pairs]  # type: ignore[misc]
    is_valid = all(len(pair) == 2 and min(pair) >= 0 and max(pair) < count for pair in pairs)
    if not is_valid or any(len({pair[end] for pair in pairs}) != len(pairs) for end in (0, 1)):
        raise ArgumentError(
            f"the pairs are {pairs}. Give (source, destination) indices from 0 to {count - 1}, "
            "with no source and no destination twice."
        )
    shapes = group.share_shapes(x, [hash(tuple(sorted(pairs))) % 2**62])
    source = next((start for start, end in pairs if end == group.index), None)
    destination = next((end for start, end in pairs if start == group.index), None)
    shape = tuple(x.shape) if source is None else shapes[source]
    return group.run(x, collectives.Permute(group.ranks, source, destination, shape))


@entry_point
def axis_index(axis: Axis, *, mesh: Any = None) -> int:
    """This rank's position along `axis`. Use it, not `get_rank()`: it tells local_map that the ranks differ.

    >>> dtx.collectives.axis_index("x", mesh=dist.ProcessMesh([1, 0], dim_names=["x"]))
    1
    """
    return _group(axis, mesh).index


@entry_point
def axis_size(axis: Axis, *, mesh: Any = None) -> int:
    """The number of ranks along `axis`.

    >>> dtx.collectives.axis_size(["x", "y"], mesh=dist.ProcessMesh([[0, 1], [2, 3]], dim_names=["x", "y"]))
    4
    """
    return len(_group(axis, mesh, varies=False).ranks)


@entry_point
def local_box(local_input: paddle.Tensor) -> tuple[slice, ...]:
    """The slices of the global tensor that this argument of the running mapped function holds.

    >>> rows = dtx.shard_tensor(np.ones((5, 2)), dist.ProcessMesh([0, 1], dim_names=["x"]), [dist.Shard(0)])
    >>> dtx.local_map(lambda x: str(dtx.collectives.local_box(x)), [None])(rows)
    '(slice(0, 3, None), slice(0, 2, None))'
    """
    running = scope.current.get()
    is_dense = tensors.is_dense(local_input) or values.is_dense(local_input)
    if running is not None and running.mesh is None and is_dense:
        return tuple(slice(0, None if size < 0 else size) for size in local_input.shape)
    for piece, spec in zip(*running.inputs, strict=True) if running and running.inputs else ():
        if piece is local_input and spec is not None:
            return values.slices_of(spec.layout)
    raise ArgumentError(
        "only a mapped function's own arguments have boxes, and only those passed as DistTensors. "
        "Call it inside the function, on the argument as it arrived."
    )


def _group(axis: Axis, mesh: Any, x: Any = NO_TENSOR, *, varies: bool = True) -> AxisGroup:
    mesh = None if mesh is None else convert.as_mesh(mesh)
    return by_mode(AxisGroup, TracedAxisGroup).along(axis, mesh, x, varies=varies)


def _require_reduction(op: str) -> None:
    if not isinstance(op, str) or op not in _REDUCTIONS:
        raise ArgumentError(f"op is {op!r}. Use one of {list(_REDUCTIONS)}.")


def _as_dim(dim: int, x: paddle.Tensor) -> int:
    if not isinstance(dim, int) or not -x.ndim <= dim < x.ndim:
        remedy = f"Use one from {-x.ndim} to {x.ndim - 1}" if x.ndim else "Add one with unsqueeze(0)"
        raise ArgumentError(f"a {x.ndim}-d tensor has no dim {dim!r}. {remedy}.")
    if x.shape[dim] < 0:
        raise UnsupportedError(
            f"dim {dim} of a value of shape {list(x.shape)} is dynamic, so its pieces cannot be planned when the "
            "program is built. Give that dim a size, or use reshard outside the function."
        )
    return dim % x.ndim
