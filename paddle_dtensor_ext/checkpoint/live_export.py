"""Export tensors that the ranks hold. Rank 0 sees them as lazy tensors, and asks the holders for one tile at a time."""

import contextlib
import functools
import json
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .. import api  # noqa: F401 (it brings the code of the hooks that a first call turns on)
from ..comm import control
from ..comm.transfer import reduce_over
from ..comm.transport import host_bytes
from ..errors import ArgumentError
from ..layout import Box, Layout
from ..layout.parts import holders_of
from ..runtime import memory, tensors, world
from ..runtime.modes import eager_entry_point
from ..storage import StoredTensor, flat_key
from ..storage.limits import MAX_NESTING
from ..storage.tensors.base import ArrayTensor, copy_cast
from ..storage.tensors.tiles import TILE_BYTES
from . import coordinator, inventory
from .state import dist_models
from .state.entries import Entries
from .state.handlers import HANDLERS

_HINT = "A source with DistTensors is exported by all ranks together."


@eager_entry_point
def export(source: Any, write: Callable[[Mapping[str, StoredTensor]], None]) -> None:
    stored: dict[str, StoredTensor] = {}
    entries = Entries(
        _without_stored(source, (), stored), (dist_models.WEIGHTS_ALONE, *HANDLERS), contextlib.ExitStack()
    )
    if not any(map(tensors.is_dist, entries.tensors.values())):
        inventory.describe(entries)  # It refuses what has no data.
        alone = {id(each): _Local(key, each) for key, each in entries.tensors.items()}
        write({key: alone[id(each)] for key, each in entries.tensors.items()} | stored)
        return

    def exchange(compute: Callable[[], Any], combine: Callable[[list[Any]], Any]) -> Any:
        ranks = range(world.size())
        return control.exchange_outcome(
            "checkpoint", ranks, compute, purpose="checkpoint.export", combine=combine, hint=_HINT
        )

    @functools.cache
    def held() -> inventory.Inventory:
        shared, own = inventory.describe(entries)
        for key in own["tensors"]:
            raise ArgumentError(
                f"{key!r} is per_rank, and an export is one model. Leave it out, or use save."
            )
        return shared

    like = exchange(
        lambda: inventory.fingerprint(held()), lambda told: control.ByRank(inventory.first_alike(told))
    )
    merged = exchange(
        lambda: (like, held() if like == world.rank() else None),
        lambda told: inventory.merge(inventory.grouped(told)),
    )
    inventory.restore_views(entries.tensors)
    described = inventory.held_tensors_of(merged)
    pieces = _Pieces({key: _held(key, entries.tensors[key]) for key in described if key in entries.tensors})

    def run() -> None:
        if not coordinator.is_coordinator():
            pieces.serve()
            return
        found: dict[str, StoredTensor] = {
            key: _Sharded(key, *each, pieces) for key, each in described.items()
        }
        try:
            write(found | {key: found[other] for key, other in merged["ties"].items()} | stored)
        finally:
            pieces.tell_all(None)

    coordinator.exchange("export", run)


def _without_stored(item: Any, path: tuple[Any, ...], stored: dict[str, StoredTensor]) -> Any:
    """Moves the lazy views that stand among the live tensors to `stored`."""
    if not isinstance(item, Mapping) or len(path) > MAX_NESTING:
        return item
    stored.update(
        (flat_key((*path, key)), each) for key, each in item.items() if isinstance(each, StoredTensor)
    )
    rest = ((key, each) for key, each in item.items() if not isinstance(each, StoredTensor))
    return {key: _without_stored(each, (*path, key), stored) for key, each in rest}


class _Local(StoredTensor):
    """An array, a dense tensor, or a shard."""

    __slots__ = ("_key", "_values")

    def __init__(self, key: str, values: Any) -> None:
        shape = values.shape if isinstance(values, np.ndarray) else memory.shape_of(values)
        super().__init__(shape, memory.dtype_of_values(values))
        self._key, self._values = key, values

    def _form(self) -> object:
        return self._key

    def _read(self, box: Box, out: np.ndarray, verify: bool) -> None:
        if isinstance(self._values, np.ndarray):
            ArrayTensor(self._values)._read(box, out, verify)
            return
        for part, values in memory.read(self._values, box):
            copy_cast(out[part.relative_to(box).view_index], values)


def _held(key: str, tensor: Any) -> _Local | None:
    spec = tensors.spec_or_none(tensor)
    if spec is None or spec.box is None:
        return None if spec else _Local(key, tensor)
    reductions = {axis: partial.op for axis, partial in spec.layout.partials.items()}
    local = spec.unwrap(tensor)
    return _Local(key, reduce_over(local, spec.layout.mesh, reductions) if reductions else local)


class _Pieces:
    """This rank's pieces by key, and the two ends of a request for a box of another rank's."""

    def __init__(self, held: dict[str, _Local | None]) -> None:
        self._held = held
        self._told = time.monotonic()

    def read(self, rank: int, key: str, box: Box, out: np.ndarray) -> None:
        # A rank whose pieces are not asked for must not take the silence for rank 0's death.
        if time.monotonic() - self._told > world.timeout() / 4:
            self.tell_all([])
        if rank == world.rank():
            self._read_own(key, box, out)
            return
        host_bytes.send(rank, json.dumps([key, *box]).encode())
        tensor, array = host_bytes.buffer(out.nbytes)
        host_bytes.swap(rank, None, tensor)
        out[...] = np.ndarray(out.shape, out.dtype, array)

    def tell_all(self, message: Any) -> None:
        for rank in range(1, world.size()):
            host_bytes.send(rank, json.dumps(message).encode())
        self._told = time.monotonic()

    def serve(self) -> None:
        while (request := json.loads(host_bytes.receive(coordinator.COORDINATOR))) is not None:
            if request:
                key, box = request[0], Box(*map(tuple, request[1:]))
                piece = self._held[key]
                assert piece is not None
                tensor, array = host_bytes.buffer(box.size * piece.dtype.itemsize)
                self._read_own(key, box, np.ndarray(box.shape, piece.dtype, array))
                host_bytes.swap(coordinator.COORDINATOR, tensor, None)

    def _read_own(self, key: str, box: Box, out: np.ndarray) -> None:
        piece = self._held[key]
        assert piece is not None
        piece.read_into(box, out)


class _Sharded(StoredTensor):
    __slots__ = ("_key", "_layout", "_pieces")

    def __init__(self, key: str, dtype: np.dtype, layout: Layout, pieces: _Pieces) -> None:
        super().__init__(layout.shape, dtype)
        self._key, self._layout, self._pieces = key, layout, pieces

    def _form(self) -> object:
        return self._key

    def _read(self, box: Box, out: np.ndarray, verify: bool) -> None:
        for rank, (overlap, in_shard) in holders_of(self._layout, box):
            for part in overlap.chunks(TILE_BYTES // self.dtype.itemsize):
                values = np.empty(part.shape, self.dtype)
                self._pieces.read(rank, self._key, part.relative_to(overlap).placed_in(in_shard), values)
                copy_cast(out[part.relative_to(box).view_index], values)
