"""Host memory over gloo, and through it the memory of devices that have no transport of their own.

Paddle's gloo groups have no all-to-all or reduce-scatter, mishandle several dtypes and empty tensors, and connect
only when all their members call. So data travels as bytes, in bounded chunks, over a group per pair of
ranks, and NumPy does the arithmetic. Only what gloo gets right goes to its own collectives.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import paddle

from ... import dtypes
from ...layout import Box, Move, SplitRule
from ...runtime import devices, memory, world
from .base import Ranks, Transport
from .groups import failures_explained
from .links import Link, gloo_group, in_pair_order, kept_in_sync, tag_of

# Small enough to stay in the cache between packing and sending.
_CHUNK_BYTES = 1 << 20
# How many chunks travel at once, so that no rank waits for its peer to wake up between two.
_LANES = 3
_BYTE = np.dtype(np.uint8)
_SUMMED_BY_GLOO = tuple(map(np.dtype, ("float32", "float64", "int32", "int64")))
_COMBINE: dict[str, np.ufunc] = {
    "sum": np.add,
    "avg": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "any": np.logical_or,
    "all": np.logical_and,
}


class GlooTransport(Transport):
    name = "gloo"

    def move(
        self,
        source: paddle.Tensor,
        sends: Sequence[Move],
        target: paddle.Tensor,
        receives: Sequence[Move],
        ranks: Ranks,
    ) -> None:
        rank, outgoing, incoming = world.rank(), dict(sends), dict(receives)
        peers = in_pair_order({*outgoing, *incoming})
        if peers:
            world.require_running(peers)
        if rank in incoming:
            memory.copy_box(target, incoming[rank], source, outgoing[rank])
        lanes = collections.deque(_Lane(source, target) for _ in range(_LANES if peers else 0))
        with kept_in_sync(peers):
            for peer in peers:
                link = Link(
                    peer,
                    tag_of("move", source, outgoing.get(peer)),
                    tag_of("move", target, incoming.get(peer)),
                )
                for sent, received in itertools.zip_longest(
                    _chunks(source, outgoing.get(peer)), _chunks(target, incoming.get(peer))
                ):
                    lanes[0].finish()
                    lanes[0].start(link, sent, received)
                    lanes.rotate(-1)
            for lane in lanes:
                lane.finish()

    def all_reduce(self, local: paddle.Tensor, ranks: Ranks, op: str) -> paddle.Tensor:
        dtype, size = memory.dtype_of(local), Box.whole(memory.shape_of(local)).size
        if len(ranks) == 1 or not size:
            return memory.copy_of(local)
        if op == "sum" and dtype in _SUMMED_BY_GLOO and devices.current().is_host:
            total = _sum(memory.contiguous(memory.on_device(local, devices.HOST)), sorted(ranks), dtype, size)
            return memory.on_device(total, devices.device_of(local))
        result = memory.copy_of(local)
        flat = memory.reinterpret(result, 0, [size], dtype)
        sizes = SplitRule.BALANCED.sizes(size, [len(ranks)])
        piece = self.reduce_scatter(flat, ranks, op, 0, sizes)
        own = Box.whole(memory.shape_of(piece))
        receives = list(map(Move, ranks, Box.whole([size]).split(0, sizes)))
        self.move(piece, [Move(rank, own) for rank in ranks], flat, receives, ranks)
        return result

    def reduce_scatter(
        self, local: paddle.Tensor, ranks: Ranks, op: str, dim: int, sizes: Sequence[int]
    ) -> paddle.Tensor:
        world.require_running(ranks)
        pieces = dict(zip(ranks, Box.whole(memory.shape_of(local)).split(dim, sizes), strict=True))
        own = pieces[world.rank()]
        result = memory.allocate_like(local, own.shape)
        sender, arrivals, dtype = _endpoint(local), _endpoint(result), memory.dtype_of(local)
        links = [
            Link(peer, tag_of(op, local, pieces[peer]), tag_of(op, local, own))
            for peer in in_pair_order(ranks)
        ]
        chunks = [_chunks(local, own), *(_chunks(local, pieces[link.peer]) for link in links)]
        with kept_in_sync([link.peer for link in links]):
            # One chunk of every piece per round, so that the wide accumulator stays small.
            for kept, *outgoing in itertools.zip_longest(*chunks):
                total = sender.values(kept).astype(_accumulator_dtype(dtype, op)) if kept else None
                for link, sent in zip(links, outgoing, strict=True):
                    finish = link.start(sent and sender.packed(sent), kept and arrivals.staging(kept))
                    finish()
                    if total is not None:
                        _COMBINE[op](
                            total, arrivals.staged_array(kept).astype(total.dtype, copy=False), out=total
                        )
                if total is not None:
                    value = _mean(total, len(ranks)) if op == "avg" else total
                    arrivals.store(kept.relative_to(own), value)
        return result

    def share_integers(self, values: Sequence[int], ranks: Ranks) -> list[list[int]]:
        if len(ranks) == 1:
            return [list(values)]
        members, int64 = sorted(ranks), np.dtype(np.int64)
        own = memory.allocate([len(values)], int64, devices.HOST)
        table = memory.allocate([len(members), len(values)], int64, devices.HOST)
        memory.host_array(own)[:] = values
        group = gloo_group(members)
        with failures_explained(members):
            group.all_gather(table, own)
        rows = dict(zip(members, memory.host_array(table).tolist(), strict=True))
        return [rows[rank] for rank in ranks]


def _sum(local: paddle.Tensor, members: Ranks, dtype: np.dtype, size: int) -> paddle.Tensor:
    result, tag = memory.allocate_like(local), tag_of("all_reduce", local, Box.whole(memory.shape_of(local)))
    if len(members) > 2:
        group = gloo_group(members)
        with failures_explained(members):
            group.sum(result, local, tag)
        return result
    # Two ranks swap their addends: the bytes of a ring, in one round.
    (peer,), step = in_pair_order(members), _CHUNK_BYTES // dtype.itemsize
    link, started = Link(peer, tag, tag), []
    with kept_in_sync([peer]), np.errstate(all="ignore"):
        for start in range(0, size, step):
            own, total = (
                memory.reinterpret(each, start * dtype.itemsize, [min(step, size - start)], dtype)
                for each in (local, result)
            )
            started.append((link.start(own, total), memory.host_array(own), memory.host_array(total)))
        for finish, addend, received in started:
            finish()
            np.add(received, addend, out=received)
    return result


class _Lane:
    """Carries one chunk in each direction at a time, through buffers of its own."""

    def __init__(self, source: paddle.Tensor, target: paddle.Tensor) -> None:
        self._sender, self._receiver = _endpoint(source), _endpoint(target)
        self._under_way: tuple[Callable[[], None], Box | None] | None = None

    def start(self, link: Link, sent: Box | None, received: Box | None) -> None:
        outgoing, incoming = sent and self._sender.packed(sent), received and self._receiver.landing(received)
        self._under_way = link.start(outgoing, incoming), received

    def finish(self) -> None:
        if self._under_way is not None:
            (wait, received), self._under_way = self._under_way, None
            wait()
            if received:
                self._receiver.unpack(received)


class _Endpoint:
    """A tensor whose boxes travel as bytes: in place where they are contiguous, else through one buffer."""

    def __init__(self, tensor: paddle.Tensor) -> None:
        self._tensor = tensor
        self._buffer: paddle.Tensor | None = None
        self._array: np.ndarray | None = None

    @functools.cached_property
    def dtype(self) -> np.dtype:
        return memory.dtype_of(self._tensor)

    @property
    def array(self) -> np.ndarray:
        # On demand, since a rank that only sends or only receives has no data at the other end.
        if self._array is None:
            self._array = memory.host_array(self._tensor)
        return self._array

    def values(self, box: Box) -> np.ndarray:
        return self.array[box.view_index]

    def store(self, box: Box, values: np.ndarray) -> None:
        np.copyto(self.array[box.view_index], values, casting="unsafe")

    def packed(self, box: Box) -> paddle.Tensor:
        view = self.array[box.view_index]
        if not view.flags.c_contiguous:
            np.copyto(self.staged_array(box), view)
        return self.landing(box)

    def landing(self, box: Box) -> paddle.Tensor:
        view = self.array[box.view_index]
        if not view.flags.c_contiguous:
            return self.staging(box)
        start = sum(index * stride for index, stride in zip(box.start, self.array.strides, strict=True))
        return memory.reinterpret(self._tensor, start, [view.nbytes], _BYTE)

    def unpack(self, box: Box) -> None:
        view = self.array[box.view_index]
        if not view.flags.c_contiguous:
            np.copyto(view, self.staged_array(box))

    def staging(self, box: Box) -> paddle.Tensor:
        if self._buffer is None:
            size = math.prod(memory.shape_of(self._tensor)) * self.dtype.itemsize
            self._buffer = memory.allocate([min(size, _CHUNK_BYTES)], _BYTE, devices.HOST)
        return memory.reinterpret(self._buffer, 0, [box.size * self.dtype.itemsize], _BYTE)

    def staged_array(self, box: Box) -> np.ndarray:
        return memory.host_array(self.staging(box)).view(self.dtype).reshape(box.shape)


class _DeviceEndpoint(_Endpoint):
    """Every box goes through the buffer."""

    def values(self, box: Box) -> np.ndarray:
        self.packed(box)
        return self.staged_array(box)

    def store(self, box: Box, values: np.ndarray) -> None:
        np.copyto(self.staged_array(box), values, casting="unsafe")
        self.unpack(box)

    def packed(self, box: Box) -> paddle.Tensor:
        memory.copy_box(self._staged_tensor(box), Box.whole(box.shape), self._tensor, box)
        return self.staging(box)

    def landing(self, box: Box) -> paddle.Tensor:
        return self.staging(box)

    def unpack(self, box: Box) -> None:
        memory.copy_box(self._tensor, box, self._staged_tensor(box), Box.whole(box.shape))

    def _staged_tensor(self, box: Box) -> paddle.Tensor:
        return memory.reinterpret(self.staging(box), 0, box.shape, self.dtype)


def _endpoint(tensor: paddle.Tensor) -> _Endpoint:
    return _Endpoint(tensor) if memory.on_host(tensor) else _DeviceEndpoint(tensor)


def _chunks(tensor: paddle.Tensor, box: Box | None) -> Iterable[Box]:
    return box.chunks(_CHUNK_BYTES // memory.dtype_of(tensor).itemsize) if box else ()


def _accumulator_dtype(dtype: np.dtype, op: str) -> np.dtype:
    if dtypes.is_narrow_float(dtype):
        return np.dtype(np.float32)
    return np.dtype(np.int64) if op == "avg" and dtype.kind in "biu" and dtype.itemsize < 8 else dtype


def _mean(total: np.ndarray, count: int) -> np.ndarray:
    """Integers are rounded toward zero, as NCCL rounds them."""
    return np.sign(total) * (np.abs(total) // count) if total.dtype.kind in "iu" else total / count
