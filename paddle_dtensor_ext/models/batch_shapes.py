"""The global shapes of a `shard_dataloader`'s batches, with no exchange while the pieces keep their shapes.

A rank whose pieces change shape asks the others. If theirs did not, it waits and then raises, and meanwhile no
collective with it can end. So pieces that do not fit together never give a value.
"""

import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import paddle
from paddle.distributed.auto_parallel import api
from paddle.io import BatchSampler, DistributedBatchSampler, IterableDataset

from ..comm import control, replicas
from ..comm.agreement import Piece, even_shapes, global_shapes
from ..eager import boundary
from ..layout import Mesh, Shape
from ..layout.placement import is_sharded
from ..runtime import convert, hooks, memory, tensors
from ..runtime.patcher import Patcher

_SEEN = "_dtx_shapes"
_PURPOSE = "a batch of a shard_dataloader"
_HINT = (
    "The ranks compare shapes at the first batch, and whenever one's batch changes shape. Have every rank take "
    "each batch, and pad them all to the same length."
)
_CAUSE = (
    "If each rank is meant to take other samples, name that axis in shard_dims. Otherwise give those ranks one seed "
    "for shuffling and augmenting."
)


@dataclasses.dataclass
class _Pending:
    mesh: Mesh
    piece: Piece


class _Agreed(NamedTuple):
    """The ranks' pieces had these shapes and dtypes. From batch `until` on, one's may be shorter on its own."""

    forms: list[tuple[Shape, object]]
    shapes: list[Shape]
    until: float


@dataclasses.dataclass
class _Epoch:
    iterator: object
    batches: int = 0
    agreed: dict[Mesh, _Agreed] = dataclasses.field(default_factory=dict)


@hooks.BATCH_SHAPES.implement
def _apply(patcher: Patcher) -> None:
    if (loader := getattr(api, "ShardDataloader", None)) is None:
        return
    for name in ("_get_batch", "_dtensors_from_list_input"):
        stock = getattr(loader, name)
        # Paddle's own walk over a batch, with one name changed for it alone.
        scope = {**stock.__globals__, "dtensor_from_local": _pending}
        patcher.set(loader, name, types.FunctionType(stock.__code__, scope, name, stock.__defaults__))
    patcher.wrap(loader, "_get_batch", _get_batch)


def _pending(local: paddle.Tensor, mesh: Any, placements: Any) -> _Pending:
    return _Pending(convert.as_mesh(mesh), Piece("", local, convert.as_placements(placements)))


def _get_batch(stock: Callable[..., Any], loader: Any, data: Any) -> Any:
    found: list[_Pending] = []
    batch = stock(loader, data)
    _replaced(batch, found.append)
    epoch = vars(loader).get(_SEEN)
    if epoch is None or epoch.iterator is not loader.iter:
        epoch = vars(loader)[_SEEN] = _Epoch(loader.iter)
    made = {}
    for mesh in dict.fromkeys(each.mesh for each in found):
        own = [each for each in found if each.mesh == mesh]
        for each, shape in zip(own, _shapes(loader, epoch, mesh, [each.piece for each in own]), strict=True):
            made[id(each)] = boundary.from_local(each.piece.local, mesh, each.piece.placements, shape, False)
    if not epoch.batches:
        replicas.check([_replica(each.piece.local, made[id(each)]) for each in found], _PURPOSE, _HINT)
    epoch.batches += 1
    return _replaced(batch, lambda each: made[id(each)])


def _replica(local: paddle.Tensor, tensor: paddle.Tensor) -> replicas.Replica:
    return replicas.Replica(
        _PURPOSE, local, tensors.layout_of(tensor), _CAUSE, rounding=replicas.Rounding.SUMS
    )


def _replaced(item: Any, replace: Callable[[_Pending], Any]) -> Any:
    """Paddle makes plain lists and dicts. What else is in them is the user's."""
    if type(item) is list:
        return [_replaced(each, replace) for each in item]
    if type(item) is dict:
        return {key: _replaced(each, replace) for key, each in item.items()}
    return replace(item) if isinstance(item, _Pending) else item


def _shapes(loader: Any, epoch: _Epoch, mesh: Mesh, pieces: list[Piece]) -> list[Shape]:
    if len(control.peers_in(mesh)) == 1 or not any(is_sharded(piece.placements) for piece in pieces):
        return even_shapes(mesh, pieces)
    forms: list[tuple[Shape, object]] = [
        (memory.shape_of(piece.local), memory.dtype_of(piece.local)) for piece in pieces
    ]
    agreed = epoch.agreed.get(mesh)
    if agreed is None or agreed.forms != forms or epoch.batches >= agreed.until:
        # With the number, or a rank that has run ahead would answer with the shapes of a later batch.
        shapes = global_shapes(mesh, lambda: pieces, f"batch {epoch.batches} of a shard_dataloader", _HINT)
        until = agreed.until if agreed else _least(mesh, _batches_of_one_size(loader._dataloader))
        # An uneven split shows that the ranks' samplers are not alike.
        is_even = all(map(functools.partial(_is_even, mesh), pieces, shapes))
        agreed = epoch.agreed[mesh] = _Agreed(forms, shapes, until if is_even else 0)
    return agreed.shapes


def _is_even(mesh: Mesh, piece: Piece, shape: Shape) -> bool:
    layout = convert.layout_from(shape, mesh, piece.placements)
    return not any(size % mesh.size(axes) for size, axes in zip(shape, layout.dim_axes, strict=True))


def _batches_of_one_size(dataloader: Any) -> float:
    """How many come before one that may be short on this rank alone."""
    sampler = dataloader.batch_sampler
    if type(sampler) not in (BatchSampler, DistributedBatchSampler) and not isinstance(
        dataloader.dataset, IterableDataset
    ):
        return 0
    if isinstance(sampler, DistributedBatchSampler) or getattr(sampler, "drop_last", dataloader.drop_last):
        return float("inf")
    try:
        return len(dataloader) - 1
    except (TypeError, ValueError, NotImplementedError):  # an IterableDataset
        return 0


def _least(mesh: Mesh, count: float) -> float:
    return control.exchange("tensors", mesh.ranks, count, purpose=_PURPOSE, combine=min)
