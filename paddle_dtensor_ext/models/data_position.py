"""How far a `shard_dataloader` has come, and going on from there on any number of ranks.

An epoch is one order of samples, of which the global batches take a prefix. Paddle pads that order to a multiple of
the ranks with repeated samples. On other ranks, the rest of the epoch is served without them.
"""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel import api
from paddle.distributed.auto_parallel.static.engine import Engine
from paddle.io import BatchSampler, DistributedBatchSampler, RandomSampler, SequenceSampler

from ..errors import CheckpointError, UnsupportedError
from ..runtime import convert, hooks, tensors
from ..runtime.patcher import Patcher

_PROGRESS = "_dtx_progress"
_LOADER = getattr(api, "ShardDataloader", None)


@dataclasses.dataclass
class Position:
    """`samples` of the epoch's order are used up. That order is for `ranks`, and has its repeats if `is_padded`.

    `draw` is the state of NumPy's generator from which a RandomSampler made it.
    """

    dataset: int
    shuffle: bool
    ranks: int
    epoch: int = 0
    samples: int = 0
    is_padded: bool = True
    draw: Any = None


@dataclasses.dataclass
class _Progress:
    """Kept on the sampler. `position` is None between epochs, and `length` is that of the epoch's order."""

    position: Position | None = None
    is_resuming: bool = False
    length: int = 0


def is_loader(item: Any) -> bool:
    return _LOADER is not None and isinstance(item, _LOADER)


def position_of(loader: Any) -> Position:
    sampler = _sampler_of(loader)
    if sampler is None:
        raise UnsupportedError(
            "the order of this shard_dataloader cannot be told: it has a sampler of its own, an IterableDataset, or "
            "a dataset for each rank. Use a DistributedBatchSampler, or save the data's own state with per_rank."
        )
    if _PROGRESS not in vars(sampler) and getattr(loader, "iter", None) is not None:
        raise CheckpointError(
            "this shard_dataloader began its epoch before any call of this package, so its batches were not "
            "counted. Call install() before the loop."
        )
    return _progress(sampler).position or _start(sampler)


def check(loader: Any, position: Position) -> None:
    own = position_of(loader)
    if (own.dataset, own.shuffle) != (position.dataset, position.shuffle):
        raise CheckpointError(
            f"the loader was saved with {position.dataset:,} samples and shuffle={position.shuffle}, but now has "
            f"{own.dataset:,} and shuffle={own.shuffle}. To start the data again, leave it out of the state."
        )


def move_to(loader: Any, position: Position) -> None:
    sampler = _sampler_of(loader)
    vars(sampler)[_PROGRESS] = _Progress(position, is_resuming=True)
    loader.iter = None
    if isinstance(sampler, DistributedBatchSampler):
        sampler.set_epoch(position.epoch)


@hooks.DATA_LOADER.implement
def _apply(patcher: Patcher) -> None:
    patcher.wrap(dist.ProcessMesh, "get_rank_by_dim_and_process_id", _coordinate)
    if _LOADER is None:
        return
    for sampler in (BatchSampler, DistributedBatchSampler):
        patcher.wrap(sampler, "__iter__", _begin_epoch)
    for name in ("__iter__", "__call__"):
        patcher.wrap(_LOADER, name, _restart)
    patcher.wrap(_LOADER, "__next__", _next)
    patcher.wrap(_LOADER, "_get_mesh_and_placement", _placement)
    patcher.wrap(_LOADER, "_get_meshes_and_placements_for_list_input", _placements)
    patcher.wrap(Engine, "_prepare_data_spec_from_dataloader", _peek)


def _coordinate(stock: Any, mesh: Any, dim: Any, process_id: int) -> int:
    """Paddle's raises with NumPy 2.4, and so does a shard_dataloader that shards."""
    grid = convert.as_mesh(mesh)
    if process_id not in grid or not (isinstance(dim, int) or dim in grid.names):
        return stock(mesh, dim, process_id)
    return grid.coordinates(process_id)[dim if isinstance(dim, int) else grid.names.index(dim)]


def _on_axis(mesh: Any, placements: list[Any], dim: int | str | None) -> list[Any]:
    """Paddle marks the mesh's first axis as the one that splits the batch, whichever does."""
    placements = list(placements)
    placements.insert(mesh.dim_names.index(dim) if isinstance(dim, str) else dim or 0, placements.pop(0))
    return placements


def _placement(stock: Callable[..., Any], loader: Any, index: int) -> Any:
    mesh, placements = stock(loader, index)
    return mesh, _on_axis(
        mesh, placements, loader._shard_dims[0 if loader._all_inputs_in_one_mesh else index]
    )


def _placements(stock: Callable[..., Any], loader: Any, index: int, length: int) -> Any:
    meshes, placements = stock(loader, index, length)
    dims = loader._shard_dims[0 if loader._all_inputs_in_one_mesh else index]
    return meshes, list(
        map(_on_axis, meshes, placements, dims if isinstance(dims, list | tuple) else [dims] * length)
    )


def _sampler_of(loader: Any) -> Any:
    """None unless the order of its samples is known."""
    sampler = loader._dataloader.batch_sampler
    if type(sampler) is DistributedBatchSampler:
        return sampler
    dims = itertools.chain(
        *(each if isinstance(each, list | tuple) else [each] for each in loader._shard_dims)
    )
    is_plain = type(sampler) is BatchSampler and type(sampler.sampler) in (SequenceSampler, RandomSampler)
    is_whole = all(dim is None for dim in dims)
    return sampler if is_plain and is_whole and getattr(sampler.sampler, "generator", None) is None else None


def _progress(sampler: Any) -> _Progress:
    return vars(sampler).setdefault(_PROGRESS, _Progress())


def _start(sampler: Any) -> Position:
    if isinstance(sampler, DistributedBatchSampler):
        return Position(len(sampler.dataset), sampler.shuffle, sampler.nranks, sampler.epoch)
    return Position(len(sampler.sampler), isinstance(sampler.sampler, RandomSampler), 1)


def _global_batch(sampler: Any) -> int:
    return sampler.batch_size * getattr(sampler, "_acc_steps", 1) * getattr(sampler, "nranks", 1)


def _restart(stock: Callable[..., Any], loader: Any) -> Any:
    """Paddle 3.0 begins an epoch at once when the loader is called, and `iter` leaves that one running."""
    sampler = _sampler_of(loader)
    progress = _Progress() if sampler is None else _progress(sampler)
    result = stock(loader)
    if getattr(loader, "iter", None) is None and not progress.is_resuming:
        progress.position = None
    return result


def _peek(stock: Callable[..., Any], engine: Any, loader: Any) -> Any:
    """`dist.to_static` takes a batch to see its shapes, and sets the epoch back to 0."""
    sampler = _sampler_of(loader) if is_loader(loader) else None
    loaded = (
        copy.copy(_progress(sampler).position)
        if sampler is not None and _progress(sampler).is_resuming
        else None
    )
    specs = stock(engine, loader)
    if sampler is not None:
        move_to(loader, loaded or _start(sampler))
    return specs


def _begin_epoch(stock: Callable[..., Any], sampler: Any) -> Iterator[list[int]]:
    if (progress := vars(sampler).get(_PROGRESS)) is None:
        return stock(sampler)
    start = _start(sampler)
    # After set_epoch with a later number, the rest of the saved one is not wanted.
    position = progress.position if progress.is_resuming and progress.position.epoch == start.epoch else start
    position = position if position.samples or position.draw else start
    progress.position, progress.is_resuming = position, False
    if not isinstance(sampler, DistributedBatchSampler):
        order = _drawn_order(sampler, position)
    elif position.samples:
        order = _distributed_order(stock, sampler, position)
    else:
        progress.length = sampler.total_size
        return stock(sampler)
    progress.length = len(order)
    return _batches(order[position.samples :], sampler, position.is_padded)


def _drawn_order(sampler: Any, position: Position) -> list[int]:
    if position.draw is None:
        if position.shuffle:
            name, words, *rest = np.random.get_state()
            position.draw = (name, np.asarray(words).tolist(), *rest)
        return list(sampler.sampler)
    now = np.random.get_state()
    np.random.set_state(position.draw)
    order = list(sampler.sampler)
    np.random.set_state(now)
    return order


def _distributed_order(stock: Callable[..., Any], sampler: Any, position: Position) -> list[int]:
    """Paddle's own sampler gives it, when it is told that one rank takes all."""
    whole = copy.copy(sampler)
    whole.total_size = whole.num_samples = position.dataset + -position.dataset % position.ranks
    whole.nranks, whole.local_rank, whole.drop_last = 1, 0, False
    order = list(itertools.chain.from_iterable(stock(whole)))
    sampler.set_epoch(whole.epoch)
    if position.is_padded and position.ranks != sampler.nranks:
        position.samples, position.is_padded = len(set(order[: position.samples])), False
    return order if position.is_padded else list(dict.fromkeys(order))


def _batches(order: list[int], sampler: Any, is_padded: bool) -> Iterator[list[int]]:
    """This rank's. The last is filled up to a multiple of the ranks, and `_next` cuts that off again."""
    ranks, rank, size = (
        getattr(sampler, "nranks", 1),
        getattr(sampler, "local_rank", 0),
        _global_batch(sampler),
    )
    step = sampler.batch_size * ranks if is_padded else size
    for start in range(0, len(order) - (size - 1 if sampler.drop_last else 0), size):
        batch = order[start : start + size]
        batch += batch[-1:] * (-len(batch) % ranks)
        parts = (batch[at : at + step] for at in range(0, len(batch), step))
        yield [index for part in parts for index in part[rank * len(part) // ranks :][: len(part) // ranks]]


def _next(stock: Callable[..., Any], loader: Any) -> Any:
    sampler = _sampler_of(loader)
    if sampler is None or (getattr(loader, "iter", None) is not None and _PROGRESS not in vars(sampler)):
        return stock(loader)
    progress = _progress(sampler)
    if progress.is_resuming:
        loader.iter = iter(loader._dataloader)
    try:
        batch = stock(loader)
    except StopIteration:
        progress.position = None
        raise
    if progress.position is None:
        return batch
    count = min(_global_batch(sampler), progress.length - progress.position.samples)
    progress.position.samples += count
    if not (filled := -count % getattr(sampler, "nranks", 1)):
        return batch

    def cut(item: Any) -> Any:
        return item[:count] if tensors.is_dist(item) and item.shape[:1] == [count + filled] else item

    return paddle.utils.map_structure(cut, batch)
