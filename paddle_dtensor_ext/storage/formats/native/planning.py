"""Who writes which piece of a save. Every rank works out the same plan, and the manifest follows from it."""

import functools
import itertools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ....errors import CheckpointError
from ....layout import Box, Layout, Mesh, SplitRule
from ...hashing import BLOCK_BYTES
from ...limits import MAX_TENSORS
from .grid import Grid, encode_grids, require_few_numbers
from .pieces import header_size_for

# A replicated shard is cut up among its holders as long as each slab has this size.
MIN_SLAB_BYTES = 8 << 20
# On AMD's CPUs, a read from the page cache that starts inside one takes half as long again.
_CACHE_LINE = 64
# A piece's entry in a header, without its key, its box, its shape and its offsets.
_ENTRY_TEXT = '"":{"dtype":"F8_E4M3","shape":[,2],"data_offsets":[,]},'


class WriteItem(NamedTuple):
    """A box of the global tensor `key`, and the room for its entry in the file's header."""

    key: str
    dtype: np.dtype
    box: Box
    entry_bytes: int


def printable(key: str) -> str:
    """Python's strings can hold lone surrogates, which safetensors readers refuse."""
    return key if key.isascii() else key.encode("utf-8", "backslashreplace").decode()


class SavePlan:
    """`tensors` gives each key's dtype and its layout, which has no Partial. In `grids`, a file is a rank.

    `order` lists the keys as every data file holds them: the roundest sizes first, which keeps all aligned.
    """

    def __init__(self, tensors: Mapping[str, tuple[np.dtype, Layout]]) -> None:
        if len(tensors) > MAX_TENSORS:
            raise CheckpointError(f"{len(tensors):,} tensors are too many for one checkpoint. Split them up.")
        self._tensors = tensors
        sizes = {key: math.prod(layout.shape) * dtype.itemsize for key, (dtype, layout) in tensors.items()}
        self.block_bytes = BLOCK_BYTES
        self._offset_digits = len(str(sum(sizes.values())))
        self.grids: dict[str, Grid] = {}
        shared: dict[tuple[Layout, tuple[int, ...]], Grid] = {}
        loads: dict[Any, np.ndarray] = {}
        for key in sorted(tensors, key=lambda key: -sizes[key]):
            layout = tensors[key][1]
            choice = layout, _choose_replicas(layout, sizes[key], loads)
            if choice not in shared:
                shared[choice] = _grid(*choice)
            self.grids[key] = shared[choice]
        require_few_numbers(sum(len(each) for grid in shared.values() for each in (*grid.edges, grid.files)))
        # For the longest box and shape that a piece can have.
        self._box_bytes = {
            grid: len(f"{Box(grid.shape, grid.shape)}{','.join(map(str, grid.shape))}")
            for grid in shared.values()
        }
        divisors = {grid: int(np.gcd.reduce(grid.piece_sizes())) for grid in shared.values()}
        self.order = sorted(
            tensors,
            key=lambda key: -math.gcd(_CACHE_LINE, divisors[self.grids[key]] * tensors[key][0].itemsize),
        )
        self._in_most_files = max(tensors, key=lambda key: len(self.grids[key].files), default=None)

    def pieces_of(self, rank: int) -> list[WriteItem]:
        boxes = {grid: grid.box(grid.files.index(rank)) for grid in self._box_bytes if rank in grid.files}
        return [
            WriteItem(key, self._tensors[key][0], boxes[self.grids[key]], self._entry_bytes(key))
            for key in self.order
            if self.grids[key] in boxes
        ]

    def manifest_body(self, ties: Mapping[str, str], values: Mapping[str, Any]) -> dict[str, Any]:
        """`ties` maps a key to that of the same tensor; `values` holds entries in the manifest's form."""
        numbers = {grid: number for number, grid in enumerate(self._box_bytes)}
        places = {key: place for place, key in enumerate(self.order)}
        entries = {
            key: {
                "dtype": dtype.name,
                "shape": layout.shape,
                "grid": numbers[self.grids[key]],
                "place": places[key],
                "entry_bytes": self._entry_bytes(key),
            }
            for key, (dtype, layout) in self._tensors.items()
        }
        return {
            "block_bytes": self.block_bytes,
            "grids": encode_grids(list(numbers)),
            "tensors": entries | {key: {"same_as": other} for key, other in ties.items()},
            "values": values,
        }

    def _entry_bytes(self, key: str) -> int:
        """Whole cache lines. One tensor's also rounds up the part that every header has."""
        fixed = len(_ENTRY_TEXT) + 2 * self._offset_digits + self._box_bytes[self.grids[key]]
        needed = fixed + len(json.dumps(printable(key))) - len('""')
        base = header_size_for(0) if key == self._in_most_files else 0
        return needed + -(base + needed) % _CACHE_LINE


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


@functools.lru_cache(16)
def _rank_grid(mesh: Mesh) -> np.ndarray:
    return np.reshape(mesh.ranks, mesh.shape)


def _grid(layout: Layout, replicas: Sequence[int]) -> Grid:
    """The shards with elements, each cut into one slab for each of `replicas`."""
    mesh, ndim = layout.mesh, len(layout.shape)
    sizes = [layout.sizes(dim) for dim in range(ndim)]
    axes = [*itertools.chain(*layout.dim_axes), *layout.replica_axes]
    holders = _rank_grid(mesh).transpose(axes).reshape(*map(len, sizes), -1)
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
