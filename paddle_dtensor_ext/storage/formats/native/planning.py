"""Who writes which piece of a save. Every rank works out the same plan, and the manifest follows from it."""

import collections
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ....errors import CheckpointError
from ....layout import Box, Layout, SplitRule
from ...hashing import BLOCK_BYTES, MAX_BLOCK_BYTES
from ...limits import MAX_TENSORS
from .grid import Grid

# A replicated shard is cut up among its holders as long as each slab has this size.
MIN_SLAB_BYTES = 8 << 20
# Beyond this many, blocks grow instead, which keeps the manifest of terabytes small.
_MAX_BLOCKS = 1 << 20


class WriteItem(NamedTuple):
    """A box of the global tensor `key`."""

    key: str
    dtype: np.dtype
    box: Box


class Receipt(NamedTuple):
    """One rank's data file: its entry in the manifest, and its pieces' offsets and hashes, in order."""

    file: dict[str, Any]
    offsets: list[int]
    hashes: list[str]


def number_type(dtype: np.dtype) -> np.dtype:
    """The type in a data file's header. Few readers know complex numbers, so each is two real ones there."""
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


class SavePlan:
    """`tensors` gives each key's dtype and its layout, which has no Partial. In `grids`, a file is a rank.

    `order` lists the keys as every data file holds them: widest type first, which keeps all aligned.
    """

    def __init__(self, tensors: Mapping[str, tuple[np.dtype, Layout]]) -> None:
        if len(tensors) > MAX_TENSORS:
            raise CheckpointError(f"{len(tensors):,} tensors are too many for one checkpoint. Split them up.")
        self._tensors = tensors
        self.order = sorted(tensors, key=lambda key: -number_type(tensors[key][0]).itemsize)
        sizes = {key: math.prod(layout.shape) * dtype.itemsize for key, (dtype, layout) in tensors.items()}
        self.block_bytes, total = BLOCK_BYTES, sum(sizes.values())
        while self.block_bytes < MAX_BLOCK_BYTES and total > self.block_bytes * _MAX_BLOCKS:
            self.block_bytes *= 2
        self.grids: dict[str, Grid] = {}
        shared: dict[tuple[Layout, tuple[int, ...]], Grid] = {}
        loads: dict[Any, np.ndarray] = {}
        for key in sorted(tensors, key=lambda key: -sizes[key]):
            layout = tensors[key][1]
            choice = layout, _choose_replicas(layout, sizes[key], loads)
            if choice not in shared:
                shared[choice] = _grid(*choice)
            self.grids[key] = shared[choice]

    def pieces_of(self, rank: int) -> list[WriteItem]:
        grids = {grid for grid in set(self.grids.values()) if rank in grid.files}
        boxes = {grid: grid.box(grid.files.index(rank)) for grid in grids}
        return [
            WriteItem(key, self._tensors[key][0], boxes[self.grids[key]])
            for key in self.order
            if self.grids[key] in boxes
        ]

    def manifest_body(
        self, receipts: Mapping[int, Receipt], ties: Mapping[str, str], values: Mapping[str, Any]
    ) -> dict[str, Any]:
        """`ties` maps a key to that of the same tensor; `values` holds entries in the manifest's form."""
        file_numbers = {rank: number for number, rank in enumerate(receipts)}
        offsets = {rank: iter(receipt.offsets) for rank, receipt in receipts.items()}
        hashes = {rank: iter(receipt.hashes) for rank, receipt in receipts.items()}
        grid_numbers: dict[Grid, int] = collections.defaultdict(itertools.count().__next__)
        entries = {}
        for key in self.order:
            grid = self.grids[key]
            entries[key] = {
                "dtype": self._tensors[key][0].name,
                "shape": grid.shape,
                "grid": grid_numbers[grid],
                "offsets": [next(offsets[rank]) for rank in grid.files],
                "hashes": "".join([next(hashes[rank]) for rank in grid.files]),
            }
        return {
            "block_bytes": self.block_bytes,
            "files": [receipt.file for receipt in receipts.values()],
            "grids": [
                {"edges": grid.edges, "files": [file_numbers[rank] for rank in grid.files]}
                for grid in grid_numbers
            ],
            "tensors": {key: entries[key] for key in self._tensors}
            | {key: {"same_as": other} for key, other in ties.items()},
            "values": values,
        }


def _choose_replicas(layout: Layout, nbytes: int, loads: dict[Any, np.ndarray]) -> tuple[int, ...]:
    """The replicas that have the least to write so far, one for each slab."""
    mesh, axes = layout.mesh, layout.replica_axes
    replicas = mesh.size(axes)
    if replicas == 1:
        return (0,)
    load = loads.setdefault((mesh, axes), np.zeros(replicas, np.int64))
    slabs = max(min(nbytes // mesh.size(layout.shard_axes) // MIN_SLAB_BYTES, replicas), 1)
    chosen = np.sort(load.argsort(kind="stable")[:slabs])
    load[chosen] += nbytes // slabs
    return tuple(chosen.tolist())


def _grid(layout: Layout, replicas: Sequence[int]) -> Grid:
    """The shards with elements, each cut into one slab for each of `replicas`."""
    mesh, ndim = layout.mesh, len(layout.shape)
    sizes = [layout.sizes(dim) for dim in range(ndim)]
    axes = [*itertools.chain(*layout.dim_axes), *layout.replica_axes]
    holders = np.reshape(mesh.ranks, mesh.shape).transpose(axes).reshape(*map(len, sizes), -1)
    longest = [max(along) for along in sizes]
    cut = max(range(ndim), key=lambda dim: min(longest[dim], len(replicas)), default=None)
    edges, shards = [], []
    writers: Any = replicas[0]
    for dim, along in enumerate(sizes):
        cells = [
            (size, shard, replica)
            for shard, length in enumerate(along)
            for size, replica in zip(
                SplitRule.BALANCED.sizes(length, [len(replicas)]) if dim == cut else [length],
                replicas,
                strict=False,
            )
            if size
        ]
        lengths, cell_shards, cell_replicas = np.array(cells, np.int64).reshape(-1, 3).T
        edges.append([0, *lengths.cumsum().tolist()])
        shards.append(cell_shards)
        if dim == cut:
            writers = cell_replicas.reshape(-1, *[1] * (ndim - dim - 1))
    return Grid(edges, holders[(*np.ix_(*shards), writers)].ravel().tolist())
