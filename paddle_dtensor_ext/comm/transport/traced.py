"""A transport that tells the trace what it sends."""

import math
from collections.abc import Sequence

import paddle

from ...layout import Move
from ...runtime import memory, world
from .. import trace
from .base import Ranks, Transport


def _bytes_of(local: paddle.Tensor) -> int:
    return math.prod(memory.shape_of(local)) * memory.dtype_of(local).itemsize


def _record(collective: str, sent: float, ranks: Ranks) -> None:
    if len(ranks) > 1:
        trace.record(collective, round(sent), ranks)


def _for_others(local: paddle.Tensor, sizes: Sequence[int], ranks: Ranks) -> float:
    return _bytes_of(local) * (1 - sizes[ranks.index(world.rank())] / max(sum(sizes), 1))


class TracedTransport(Transport):
    def __init__(self, inner: Transport) -> None:
        self._inner, self.name = inner, inner.name

    def move(
        self,
        source: paddle.Tensor,
        sends: Sequence[Move],
        target: paddle.Tensor,
        receives: Sequence[Move],
        ranks: Ranks,
    ) -> None:
        size = sum(box.size for peer, box in sends if peer != world.rank())
        peers = sorted({world.rank(), *(peer for peer, _ in (*sends, *receives))})
        _record("send_recv", size and size * memory.dtype_of(source).itemsize, peers)
        self._inner.move(source, sends, target, receives, ranks)

    def all_reduce(self, local: paddle.Tensor, ranks: Ranks, op: str) -> paddle.Tensor:
        _record("all_reduce", 2 * _bytes_of(local) * (1 - 1 / len(ranks)), ranks)
        return self._inner.all_reduce(local, ranks, op)

    def reduce_scatter(
        self, local: paddle.Tensor, ranks: Ranks, op: str, dim: int, sizes: Sequence[int]
    ) -> paddle.Tensor:
        _record("reduce_scatter", _for_others(local, sizes, ranks), ranks)
        return self._inner.reduce_scatter(local, ranks, op, dim, sizes)

    def share_integers(self, values: Sequence[int], ranks: Ranks) -> list[list[int]]:
        return self._inner.share_integers(values, ranks)

    def all_gather(self, local: paddle.Tensor, ranks: Ranks, dim: int, sizes: Sequence[int]) -> paddle.Tensor:
        _record("all_gather", _bytes_of(local) * (len(ranks) - 1), ranks)
        return self._inner.all_gather(local, ranks, dim, sizes)

    def all_to_all(
        self,
        local: paddle.Tensor,
        ranks: Ranks,
        split_dim: int,
        send_sizes: Sequence[int],
        concat_dim: int,
        receive_sizes: Sequence[int],
    ) -> paddle.Tensor:
        _record("all_to_all", _for_others(local, send_sizes, ranks), ranks)
        return self._inner.all_to_all(local, ranks, split_dim, send_sizes, concat_dim, receive_sizes)
