"""GPU memory over NCCL. Once a group is open, no call here waits for the device.

NCCL wants contiguous, equal, non-empty buffers of a few dtypes; communicator.py has its rules. A tensor that is so
already is passed as it is. Any other goes in rounds, through device buffers of a fraction of its size.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import paddle

from ... import dtypes
from ...layout import Box, Move
from ...runtime import devices, memory, world
from .. import control
from .base import Ranks, Transport
from .communicator import DTYPES, Communicator
from .groups import gloo_connects
from .room import suits_nccl

# A round takes an eighth of the data, within these limits.
_ROUNDS = 8
_MIN_ROUND_BYTES = 1 << 20
_MAX_ROUND_BYTES = 256 << 20
_BYTE, _BOOL, _INT32, _INT64, _FLOAT32 = map(np.dtype, ("uint8", "bool", "int32", "int64", "float32"))
# By peer.
_Boxes = dict[int, Box]


def _on_current_device(collective: Callable[..., paddle.Tensor]) -> Callable[..., paddle.Tensor]:
    """A tensor that is elsewhere, such as on the CPU, is copied over, and the result is copied back."""

    def run(self: Transport, local: paddle.Tensor, *args: Any) -> paddle.Tensor:
        result = collective(self, memory.on_device(local, devices.current()), *args)
        return memory.on_device(result, devices.device_of(local))

    return run


class NcclTransport(Transport):
    name = "NCCL"

    def __init__(self, through_host: Transport) -> None:
        """`through_host` carries sizes, the reductions that NCCL cannot express, and calls that it has no room for."""
        self._through_host = through_host

    def move(
        self,
        source: paddle.Tensor,
        sends: Sequence[Move],
        target: paddle.Tensor,
        receives: Sequence[Move],
        ranks: Ranks,
    ) -> None:
        rank, outgoing, incoming = world.rank(), dict(sends), dict(receives)
        if peers := [peer for peer in (*outgoing, *incoming) if peer != rank]:
            world.require_running(peers)
        if not suits_nccl("exchange of pieces", ranks):
            self._through_host.move(source, sends, target, receives, ranks)
            return
        if rank in incoming:
            memory.copy_box(target, incoming.pop(rank), source, outgoing.pop(rank))
        running = [member for member in ranks if member < world.size()]
        if len(running) == 1:
            return
        # Also without messages, since the others cannot open the group without this rank.
        group = Communicator(running)
        for sent, received in _rounds(
            memory.dtype_of(source if outgoing else target), outgoing, incoming, group
        ):
            _swap(group, source, sent, target, received)

    @_on_current_device
    def all_reduce(self, local: paddle.Tensor, ranks: Ranks, op: str) -> paddle.Tensor:
        whole, reduction = Box.whole(memory.shape_of(local)), _Reduction.of(local, op, len(ranks))
        if reduction is None or (whole.size and not suits_nccl("all_reduce", ranks)):
            return self._through_host.all_reduce(local, ranks, op)
        if len(ranks) == 1 or not whole.size:
            return memory.copy_of(local)
        group = Communicator(ranks)
        if reduction.is_direct:
            result = memory.copy_of(local)
            group.all_reduce(reduction.on_wire(result), reduction.op)
            return result
        result = memory.allocate_like(local)
        for part in whole.chunks(_round_size(whole.size, reduction.dtype)):
            values, inner = reduction.buffer(part.shape), Box.whole(part.shape)
            memory.copy_box(values, inner, local, part)
            group.all_reduce(reduction.on_wire(values), reduction.op)
            memory.copy_box(result, part, reduction.finished(values), inner)
        return result

    @_on_current_device
    def reduce_scatter(
        self, local: paddle.Tensor, ranks: Ranks, op: str, dim: int, sizes: Sequence[int]
    ) -> paddle.Tensor:
        whole, reduction = Box.whole(memory.shape_of(local)), _Reduction.of(local, op, len(ranks))
        if reduction is None or (whole.size and not suits_nccl("reduce_scatter", ranks)):
            return self._through_host.reduce_scatter(local, ranks, op, dim, sizes)
        pieces = dict(zip(ranks, whole.split(dim, sizes), strict=True))
        own = Box.whole(pieces[world.rank()].shape)
        if len(ranks) == 1 or not whole.size:
            return memory.copy_of(local, pieces[world.rank()])
        group, result = Communicator(ranks), memory.allocate_like(local, own.shape)
        # Every rank must choose alike, so the choice cannot depend on this rank's strides.
        if reduction.is_direct and len(set(sizes)) == 1 and _is_concatenation(whole, dim, ranks):
            values = memory.contiguous(local)
            group.reduce_scatter(reduction.on_wire(result), reduction.on_wire(values), reduction.op)
            return result
        # Smaller pieces are padded to the largest. The padding is never set, and its sums are dropped.
        padded = own.with_range(dim, 0, max(sizes))
        for part in padded.chunks(_round_size(whole.size, reduction.dtype) // len(ranks)):
            values = reduction.buffer([len(ranks) * part.size])
            slots = _slots(values, part.shape, len(ranks))
            for member, slot in zip(group.members, slots, strict=True):
                if filled := part.overlap(Box.whole(pieces[member].shape)):
                    memory.copy_box(slot, filled.relative_to(part), local, filled.placed_in(pieces[member]))
            slot = slots[group.index]
            group.reduce_scatter(reduction.on_wire(slot), reduction.on_wire(values), reduction.op)
            if kept := part.overlap(own):
                memory.copy_box(result, kept, reduction.finished(slot), kept.relative_to(part))
        return result

    @_on_current_device
    def all_gather(self, local: paddle.Tensor, ranks: Ranks, dim: int, sizes: Sequence[int]) -> paddle.Tensor:
        if len(ranks) == 1 or len(set(sizes)) > 1:
            return super().all_gather(local, ranks, dim, sizes)
        piece = Box.whole(memory.shape_of(local))
        whole = piece.with_range(dim, 0, sum(sizes))
        if whole.size and not suits_nccl("all_gather", ranks):
            return self._through_host.all_gather(local, ranks, dim, sizes)
        result = memory.allocate_like(local, whole.shape)
        if not whole.size:
            return result
        group = Communicator(ranks)
        if _is_concatenation(whole, dim, ranks):
            group.all_gather(_as_bytes(result), _as_bytes(memory.contiguous(local)))
            return result
        places = dict(zip(ranks, whole.split(dim, sizes), strict=True))
        for part in piece.chunks(_round_size(whole.size, memory.dtype_of(local)) // len(ranks)):
            values = memory.allocate_like(local, [len(ranks) * part.size])
            slots = _slots(values, part.shape, len(ranks))
            memory.copy_box(slots[group.index], Box.whole(part.shape), local, part)
            group.all_gather(_as_bytes(values), _as_bytes(slots[group.index]))
            for member, slot in zip(group.members, slots, strict=True):
                memory.copy_box(result, part.placed_in(places[member]), slot, Box.whole(part.shape))
        return result

    all_to_all = _on_current_device(Transport.all_to_all)

    def _move_all_to_all(
        self,
        local: paddle.Tensor,
        sends: Sequence[Move],
        result: paddle.Tensor,
        receives: Sequence[Move],
        ranks: Ranks,
        *,
        by_rows: bool,
    ) -> None:
        if len(ranks) == 1:
            memory.copy_into(result, local)
            return
        if not suits_nccl("all_to_all", ranks):
            self._through_host.move(local, sends, result, receives, ranks)
            return
        group, outgoing, incoming = Communicator(ranks), dict(sorted(sends)), dict(sorted(receives))
        # Rows need no buffers at either end, so they go whole.
        rounds = (
            [(outgoing, incoming)] if by_rows else _rounds(memory.dtype_of(local), outgoing, incoming, group)
        )
        for sent, received in rounds:
            _all_to_all(group, local, sent, result, received)

    def share_integers(self, values: Sequence[int], ranks: Ranks) -> list[list[int]]:
        # Not over NCCL, whose answer could be read only after a device sync.
        if gloo_connects(tuple(sorted(ranks))):
            return self._through_host.share_integers(values, ranks)
        return control.exchange(
            "sizes", ranks, list(map(int, values)), purpose="exchanging the sizes of pieces"
        )


class _Reduction:
    """A reduction as NCCL runs it: `op` over buffers of `dtype`, which may be wider than the tensor's."""

    def __init__(self, tensor: paddle.Tensor, op: str, dtype: np.dtype, divisor: int) -> None:
        self.op, self.dtype, self._divisor = op, dtype, divisor
        self.is_direct = dtype == memory.dtype_of(tensor) and divisor == 1
        self._device = devices.device_of(tensor)

    @classmethod
    def of(cls, tensor: paddle.Tensor, op: str, count: int) -> "_Reduction | None":
        """With the host's results, apart from the order of additions. None where NCCL has no way."""
        dtype = memory.dtype_of(tensor)
        if dtype not in {*DTYPES, _BOOL, np.dtype(np.int16)} and not (
            dtype.kind == "c" and op in ("sum", "avg")
        ):
            return None
        if op in ("any", "all") or dtype == _BOOL:
            return cls(tensor, "max" if op in ("any", "sum", "max") else "min", _BOOL, 1)
        # NCCL rounds to a half type after every hop. Between two ranks there is only one.
        if dtypes.is_narrow_float(dtype) and (op == "avg" or (op in ("sum", "prod") and count > 2)):
            dtype = _FLOAT32
        elif op == "avg" and dtype.kind in "iu":
            dtype = _INT64
        elif dtype == np.int16:
            dtype = _INT32
        return cls(tensor, "sum", dtype, count) if op == "avg" else cls(tensor, op, dtype, 1)

    def buffer(self, shape: Sequence[int]) -> paddle.Tensor:
        return memory.allocate(shape, self.dtype, self._device)

    def on_wire(self, values: paddle.Tensor) -> paddle.Tensor:
        """Flat; bools as bytes, and complex numbers as pairs of floats."""
        wire = (
            np.finfo(self.dtype).dtype
            if self.dtype.kind == "c"
            else _BYTE
            if self.dtype == _BOOL
            else self.dtype
        )
        return memory.reinterpret(values, 0, [_byte_count(values) // wire.itemsize], wire)

    def finished(self, values: paddle.Tensor) -> paddle.Tensor:
        return memory.scaled(values, 1, self._divisor)


def _round_size(size: int, dtype: np.dtype, messages: int = 1) -> int:
    """How many of `size` elements go in one round, when it has up to `messages` like this one."""
    wanted = max(math.ceil(size / _ROUNDS), _MIN_ROUND_BYTES // dtype.itemsize)
    return min(wanted, _MAX_ROUND_BYTES // messages // dtype.itemsize)


def _rounds(
    dtype: np.dtype, outgoing: _Boxes, incoming: _Boxes, group: Communicator
) -> Iterable[tuple[_Boxes, _Boxes]]:
    """The parts that are due in each round. Both ends cut a box alike, so a send meets its receive there."""

    def cut(boxes: _Boxes) -> Iterable[_Boxes]:
        parts = [box.chunks(_round_size(box.size, dtype, len(group.members))) for box in boxes.values()]
        for due in itertools.zip_longest(*parts):
            yield {peer: part for peer, part in zip(boxes, due, strict=True) if part}

    return (
        (sent or {}, received or {}) for sent, received in itertools.zip_longest(cut(outgoing), cut(incoming))
    )


def _swap(
    group: Communicator, source: paddle.Tensor, sent: _Boxes, target: paddle.Tensor, received: _Boxes
) -> None:
    """One round as a batch of sends and receives, in place where a box is on the device and has no gaps."""
    rank = world.rank()
    if rank in received:
        memory.copy_box(target, received.pop(rank), source, sent.pop(rank))
    device = devices.current()
    packed = {
        box: _as_bytes(memory.on_device(memory.packed(source, box), device)) for box in set(sent.values())
    }
    runs = {
        peer: memory.run_of(target, box) if devices.device_of(target) == device else None
        for peer, box in received.items()
    }
    buffers = {
        peer: memory.allocate(received[peer].shape, memory.dtype_of(target), device)
        for peer, run in runs.items()
        if run is None
    }
    group.swap(
        [(peer, packed[box]) for peer, box in sent.items()],
        [(peer, _as_bytes(buffers.get(peer, run))) for peer, run in runs.items()],
    )
    for peer, buffer in buffers.items():
        memory.copy_box(target, received[peer], buffer, Box.whole(received[peer].shape))


def _all_to_all(
    group: Communicator, source: paddle.Tensor, sent: _Boxes, target: paddle.Tensor, received: _Boxes
) -> None:
    """One round as the native all-to-all, if that can take it."""
    width = memory.dtype_of(source).itemsize
    out_sizes, in_sizes = ([box.size * width for box in boxes.values()] for boxes in (sent, received))
    if min(len(sent), len(received)) < len(group.members) or max(sum(out_sizes), sum(in_sizes)) >= 2**31:
        _swap(group, source, sent, target, received)
        return
    outgoing, incoming = _joined(source, list(sent.values())), _joined(target, list(received.values()))
    if outgoing is None:
        outgoing = memory.allocate([sum(out_sizes)], _BYTE, devices.device_of(source))
        for box, slot in _laid_out(outgoing, sent.values(), memory.dtype_of(source)):
            memory.copy_box(slot, Box.whole(box.shape), source, box)
    if incoming is not None:
        group.all_to_all(incoming, outgoing, in_sizes, out_sizes)
        return
    incoming = memory.allocate([sum(in_sizes)], _BYTE, devices.device_of(target))
    group.all_to_all(incoming, outgoing, in_sizes, out_sizes)
    for box, slot in _laid_out(incoming, received.values(), memory.dtype_of(target)):
        memory.copy_box(target, box, slot, Box.whole(box.shape))


def _joined(tensor: paddle.Tensor, boxes: list[Box]) -> paddle.Tensor | None:
    """The tensor's bytes, if they are just these boxes, one after another."""
    whole = Box.whole(memory.shape_of(tensor))
    if memory.is_contiguous(tensor) and sum(box.size for box in boxes) == whole.size:
        in_order = boxes == sorted(boxes) and all(memory.run_of(tensor, box) is not None for box in boxes)
        return _as_bytes(tensor) if in_order else None
    return None


def _laid_out(
    buffer: paddle.Tensor, boxes: Iterable[Box], dtype: np.dtype
) -> Iterable[tuple[Box, paddle.Tensor]]:
    start = 0
    for box in boxes:
        yield box, memory.reinterpret(buffer, start, box.shape, dtype)
        start += box.size * dtype.itemsize


def _slots(buffer: paddle.Tensor, shape: Sequence[int], count: int) -> list[paddle.Tensor]:
    return [slot for _, slot in _laid_out(buffer, [Box.whole(shape)] * count, memory.dtype_of(buffer))]


def _is_concatenation(whole: Box, dim: int, ranks: Ranks) -> bool:
    """Whether the pieces along `dim` follow each other in memory, in the order of the group's members."""
    return math.prod(whole.shape[:dim]) == 1 and list(ranks) == sorted(ranks)


def _byte_count(tensor: paddle.Tensor) -> int:
    return math.prod(memory.shape_of(tensor)) * memory.dtype_of(tensor).itemsize


def _as_bytes(tensor: paddle.Tensor) -> paddle.Tensor:
    """Data that is only moved goes as bytes, so that every dtype can."""
    return memory.reinterpret(tensor, 0, [_byte_count(tensor)], _BYTE)
