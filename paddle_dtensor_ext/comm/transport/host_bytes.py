"""Bytes in host memory, between pairs of ranks. Both ends know each message's size, or are told it first."""

from collections.abc import Sequence

import numpy as np
import paddle

from ...runtime import devices, memory, world
from .links import Link, kept_in_sync

BYTE = np.dtype(np.uint8)


def buffer(size: int) -> tuple[paddle.Tensor, np.ndarray]:
    """The same memory as a tensor to send or receive, and as an array."""
    tensor = memory.allocate([size], BYTE, devices.HOST)
    return tensor, memory.host_array(tensor)


def swap(peer: int, outgoing: paddle.Tensor | None, incoming: paddle.Tensor | None) -> None:
    with kept_in_sync([peer]):
        Link(peer).start(outgoing, incoming)()


def send(peer: int, data: bytes) -> None:
    for part in filter(None, (len(data).to_bytes(8, "little"), data)):
        tensor, array = buffer(len(part))
        array[:] = np.frombuffer(part, BYTE)
        swap(peer, tensor, None)


def receive(peer: int) -> bytes:
    def take(size: int) -> bytes:
        tensor, array = buffer(size)
        swap(peer, None, tensor if size else None)
        return array.tobytes()

    return take(int.from_bytes(take(8), "little"))


def broadcast(data: bytes, ranks: Sequence[int]) -> bytes:
    """The first rank's `data`, passed down a tree."""
    index = ranks.index(world.rank())
    if index:
        data = receive(ranks[(index - 1) // 2])
    for child in ranks[2 * index + 1 : 2 * index + 3]:
        send(child, data)
    return data
