"""A stand-in for Paddle's ProcessGroupNCCL that raises wherever the real one would fail, hang or give garbage.

Real ranks are underneath: call signatures meet in the store, and bytes go over gloo. It takes the narrowest rules
of Paddle 2.6 and 3. Like NCCL's ring, it adds one rank at a time in the buffer's own dtype.
"""

import collections
import ctypes
import functools
import math
import zlib
from unittest import mock

import numpy as np
from paddle.base import core

from paddle_dtensor_ext import dtypes
from paddle_dtensor_ext.comm import control
from paddle_dtensor_ext.comm.transport import communicator, links
from paddle_dtensor_ext.runtime import devices, memory, tensors, world
from paddle_dtensor_ext.runtime.memory import (
    allocate,
)  # by name, so that tests which count allocations miss ours

from . import free_bytes, library, path

NCCL_TYPES = {"int8", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64"}
COMBINE = {"SUM": np.add, "PRODUCT": np.multiply, "MAX": np.fmax, "MIN": np.fmin}
BUFFER_BYTES = 300 << 20
calls = collections.Counter()


class BrokenRule(BaseException):
    """No Exception, so that nothing in the package can catch it."""


def require(condition, rule):
    if not condition:
        raise BrokenRule(rule)


def install(reaches):
    """Send this process's collectives through the NCCL transport, on devices for which `reaches` is true."""
    mock.patch.multiple(
        communicator, reaches=reaches, _create_group=StrictGroup, _CUDA_DRIVER=str(path())
    ).start()


def flat(tensor):
    """The buffer as NCCL sees it, once all that was enqueued before has run."""
    require(tensors.is_dense(tensor) and memory.has_data(tensor), "a buffer is a dense tensor")
    require(memory.is_contiguous(tensor), "a buffer is contiguous")
    require(devices.device_of(tensor) == devices.current(), "a buffer is on the rank's device")
    dtype, size = memory.dtype_of(tensor), math.prod(memory.shape_of(tensor))
    require(size > 0, "no buffer is empty")
    require(dtype.name in NCCL_TYPES, f"NCCL has no {dtype}")
    address = tensor.data_ptr() if memory.on_host(tensor) else library().reach(tensor.data_ptr())
    return np.frombuffer((ctypes.c_char * (size * dtype.itemsize)).from_address(address), dtype)


def swap(peer, outgoing, incoming):
    """Exchange two arrays, either of which may be None, with a rank of the job."""
    sent, received = (
        None if array is None else allocate([array.nbytes], dtypes.BY_NAME["uint8"], devices.HOST)
        for array in (outgoing, incoming)
    )
    if sent is not None:
        memory.host_array(sent)[:] = outgoing.view(np.uint8)
    links.Link(peer).start(sent, received)()
    if received is not None:
        incoming.view(np.uint8)[:] = memory.host_array(received)


class StrictGroup:
    def __init__(self, store, index, size, group_id):
        require(isinstance(store, core.Store), "a group needs Paddle's store")
        require(0 <= index < size and 0 < group_id < 2**31, "the index and the id are in range")
        require(free_bytes().value >= BUFFER_BYTES, "the card has room for a new group's buffers")
        store.set(f"strict_nccl/{group_id}/{index}", str(world.rank()))
        self.ranks = [int(store.get(f"strict_nccl/{group_id}/{member}")) for member in range(size)]
        require(self.ranks[index] == world.rank(), "no two groups share an id")
        self.index, self.connected, self.batch = index, False, None

    def all_reduce_on_calc_stream(self, tensor, op):
        values = flat(tensor)
        self._agree("all_reduce", values, op.name)
        values[:] = functools.reduce(COMBINE[op.name], self._gathered([values] * len(self.ranks)))

    def all_gather_into_tensor_on_calc_stream(self, out, in_):
        piece, slots = self._piece_and_slots(in_, out)
        self._agree("all_gather", piece)
        slots[:] = self._gathered([piece] * len(self.ranks))

    def reduce_scatter_tensor_on_calc_stream(self, out, in_, op):
        piece, slots = self._piece_and_slots(out, in_)
        self._agree("reduce_scatter", piece, op.name)
        with np.errstate(all="ignore"):  # padding is never set
            piece[:] = functools.reduce(COMBINE[op.name], self._gathered(slots))

    def all_to_all_single_on_calc_stream(self, out, in_, out_sizes, in_sizes):
        calls["all_to_all"] += 1
        self.group_start()
        for tensor, sizes, messages in ((in_, in_sizes, self.batch[0]), (out, out_sizes, self.batch[1])):
            require(len(sizes) == len(self.ranks) and min(sizes) > 0, "there is a piece for every member")
            require(sum(sizes) == tensor.shape[0] < 2**31, "the sizes add up to dim 0, in an int32")
            pieces = np.split(flat(tensor).reshape(tensor.shape), np.cumsum(sizes)[:-1])
            messages.update(zip(self.ranks, (piece.reshape(-1) for piece in pieces), strict=True))
        self.group_end()

    def send_on_calc_stream(self, tensor, dst):
        calls["send"] += 1
        self._post(0, tensor, dst)

    def recv_on_calc_stream(self, tensor, src):
        self._post(1, tensor, src)

    def group_start(self):
        require(self.batch is None, "batches do not nest")
        self.batch, self.held = ({}, {}), []

    def group_end(self):
        (sends, receives), self.batch = self.batch, None
        require(self.connected, "the first call on a group is one that all members make")
        for index, into in enumerate(receives.values()):
            others = [*sends.values(), *list(receives.values())[:index]]
            require(
                not any(np.shares_memory(into, other) for other in others), "a receive overlaps no buffer"
            )
        if world.rank() in {*sends, *receives}:
            receives[world.rank()][:] = sends[world.rank()]
        for peer in links.in_pair_order({*sends, *receives}):
            ours = np.array([_signature(messages.get(peer)) for messages in (sends, receives)], np.int64)
            theirs = np.empty_like(ours)
            swap(peer, ours, theirs)
            require(
                (ours == theirs[::-1]).all(), "a send meets a receive of its count and dtype in one batch"
            )
            swap(peer, sends.get(peer), receives.get(peer))
        self.held = []

    def _post(self, side, tensor, member):
        require(self.batch is not None, "sends and receives are batched")
        require(0 <= member < len(self.ranks) and member != self.index, "the peer is another member")
        require(self.ranks[member] not in self.batch[side], "a batch has one message each way for a peer")
        self.batch[side][self.ranks[member]] = flat(tensor)
        self.held.append(tensor)

    def _piece_and_slots(self, piece, whole):
        piece, whole = flat(piece), flat(whole)
        require(piece.dtype == whole.dtype, "input and output have one dtype")
        require(piece.size * len(self.ranks) == whole.size, "the whole is one piece for each member")
        slots = whole.reshape(len(self.ranks), -1)
        in_place = piece.ctypes.data == slots[self.index].ctypes.data
        require(in_place or not np.shares_memory(piece, whole), "in place, the piece is the rank's own slot")
        return piece, slots

    def _agree(self, name, values, op=""):
        calls[name] += 1
        require(self.batch is None, "no collective is inside a batch")
        ours = [name, values.size, values.dtype.name, op]
        made = control.exchange("strict_nccl", self.ranks, ours, purpose="an NCCL call")
        require(all(call == ours for call in made), f"all members make the same call, but these are {made}")
        self.connected = True

    def _gathered(self, outgoing):
        """What each member has for this one."""
        arrived = [outgoing[self.index].copy() for _ in self.ranks]
        for peer in links.in_pair_order(self.ranks):
            swap(peer, outgoing[self.ranks.index(peer)], arrived[self.ranks.index(peer)])
        return arrived


def _signature(message):
    return 0 if message is None else zlib.crc32(f"{message.size} {message.dtype}".encode())
