"""Paddle's ProcessGroupNCCL, with the rules of Paddle and of NCCL that each call relies on.

For every call:
- Tensors are dense and contiguous. Paddle casts them to DenseTensor unchecked, and NCCL sees a pointer and a count.
- No tensor is empty: Paddle's shape check refuses that in a collective.
- Input and output have one dtype and one GPU, and the dtype is one of `DTYPES`.
- All members make the same collectives in the same order, with equal counts, dtypes and ops. NCCL does not check;
  it hangs or gives garbage.
- The `_on_calc_stream` forms enqueue on Paddle's current stream and return at once. So a call is ordered with the
  kernels around it and with our calls on other groups, and a buffer may be freed once it is enqueued, since
  Paddle's allocator reuses memory in that stream's order.
"""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import paddle
from paddle.base import core

from ... import dtypes
from ...runtime import devices, memory, native, streams, world
from ...runtime.devices import Device
from .. import control
from .groups import failures_explained, group_of

# What Paddle maps to an NCCL type in every version. It also sends bool as uint8, whose sums are no bools.
DTYPES = frozenset(
    dtypes.BY_NAME[name]
    for name in ("int8", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64")
)
# AVG is left out: it needs NCCL 2.10, and scales each addend first, which rounds otherwise than the host does.
_OPS = {"sum": "SUM", "prod": "PRODUCT", "max": "MAX", "min": "MIN"}
_CUDA_DRIVER = "libcuda.so.1"

Message = tuple[int, paddle.Tensor]


def reaches(device: Device) -> bool:
    return device.is_gpu and hasattr(core, "ProcessGroupNCCL")


def free_bytes() -> int | None:
    """What the driver could still give NCCL on the current GPU, which leaves out all that Paddle has cached."""
    memory.fill(
        memory.allocate([1], np.dtype(np.int32), devices.current()), 0
    )  # binds this thread to the GPU
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    failed = ctypes.CDLL(_CUDA_DRIVER).cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
    return None if failed else free.value


def release_cache() -> None:
    if devices.current().is_gpu:
        paddle.device.cuda.empty_cache()


class Communicator:
    """The ranks `members`, in ascending order, so that all orders of one set share NCCL's buffers."""

    def __init__(self, ranks: Sequence[int]) -> None:
        """All of `ranks` call this; the first time, they wait for each other."""
        self.members = sorted(ranks)
        self.index = self.members.index(world.rank())
        self._device = devices.current()
        self._group = group_of("nccl", self.members, self._connect)

    def all_reduce(self, values: paddle.Tensor, op: str) -> None:
        """In place, which is the only form that Paddle binds."""
        with self._watched():
            self._group.all_reduce_on_calc_stream(values, getattr(core.ReduceOp, _OPS[op]))

    def all_gather(self, whole: paddle.Tensor, piece: paddle.Tensor) -> None:
        """Pieces have one size, and land in the members' order. `piece` may be this rank's slot of `whole`."""
        with self._watched():
            self._group.all_gather_into_tensor_on_calc_stream(whole, piece)

    def reduce_scatter(self, piece: paddle.Tensor, whole: paddle.Tensor, op: str) -> None:
        """The same rules as for `all_gather`. Any other overlap of the two is undefined."""
        with self._watched():
            self._group.reduce_scatter_tensor_on_calc_stream(piece, whole, getattr(core.ReduceOp, _OPS[op]))

    def all_to_all(
        self, incoming: paddle.Tensor, outgoing: paddle.Tensor, in_sizes: list[int], out_sizes: list[int]
    ) -> None:
        """Rows of dim 0, by member. Paddle runs it as one batch of sends and receives, so a peer may `swap` instead.

        Paddle 2.6 slices out every piece, which fails for an empty one, and adds up the sizes in an int32.
        """
        with self._watched():
            self._group.all_to_all_single_on_calc_stream(incoming, outgoing, in_sizes, out_sizes)

    def swap(self, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        """Each send must meet a receive of the same count and dtype. Members without messages need not call.

        A send blocks its stream until it is received, so messages that depend on each other must share a batch.
        NCCL enqueues them at the batch's end: their buffers are filled before it, and read after it.
        """
        if not sends and not receives:
            return
        with self._watched(), self._batch():
            for rank, data in sends:
                self._group.send_on_calc_stream(data, self.members.index(rank))
            for rank, data in receives:
                self._group.recv_on_calc_stream(data, self.members.index(rank))

    @contextlib.contextmanager
    def _batch(self) -> Iterator[None]:
        """Outside a batch, Paddle would open a further communicator for each pair."""
        group = self._group
        coalesces = hasattr(group, "_start_coalescing")  # Paddle 3
        group._start_coalescing() if coalesces else group.group_start()
        try:
            yield
        finally:
            group._end_coalescing() if coalesces else group.group_end()

    def _connect(self, store: Any, index: int, size: int, group_id: int) -> Any:
        # Only the members take part, as the store key of NCCL's unique id is made of the group's id.
        group = _create_group(store, index, size, group_id)
        # Paddle connects in the first call, and waits there for all members; a batch may involve only some.
        probe = memory.fill(memory.allocate([1], np.dtype(np.int32), self._device), 0)
        with self._watched():
            group.all_reduce_on_calc_stream(probe, core.ReduceOp.SUM)
        return group

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        watchdog, seconds = _watchdog(), world.timeout()
        watchdog.begin(
            seconds,
            f"paddle_dtensor_ext: rank {world.rank()} waited {seconds:g} s for an NCCL call among "
            f"{control.name_ranks(self.members)}, and ends, as the call cannot be cancelled. A peer has died, raised "
            "an error or is in a different call; see its log. PADDLE_DTENSOR_TIMEOUT sets the wait, in seconds.",
        )
        try:
            with failures_explained(self.members):
                yield
        finally:
            watchdog.end(streams.handle(self._device))


def _create_group(store: Any, index: int, size: int, group_id: int) -> Any:
    return core.ProcessGroupNCCL.create(store, index, size, group_id)


@functools.cache
def _watchdog() -> Any:
    return native.load().Watchdog(_CUDA_DRIVER)


os.register_at_fork(after_in_child=_watchdog.cache_clear)
