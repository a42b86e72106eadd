"""What every transport offers, and the collectives that follow from moving boxes."""

import abc
from collections.abc import Sequence

import paddle

from ...layout import Box, Move
from ...runtime import memory, world

Ranks = Sequence[int]


class Transport(abc.ABC):
    """Collectives on dense local tensors, outside any graph.

    `ranks` lists the callers, this rank among them, in the order of their pieces. Inputs may be strided or
    empty, and are left unchanged. Results are new, contiguous tensors. `op` is one of a Partial's reductions.
    """

    name: str

    @abc.abstractmethod
    def move(
        self,
        source: paddle.Tensor,
        sends: Sequence[Move],
        target: paddle.Tensor,
        receives: Sequence[Move],
        ranks: Ranks,
    ) -> None:
        """Send boxes of `source` and receive boxes of `target`; a move to this rank is a copy."""

    @abc.abstractmethod
    def all_reduce(self, local: paddle.Tensor, ranks: Ranks, op: str) -> paddle.Tensor:
        """The reduction, with the same bits on every rank."""

    @abc.abstractmethod
    def reduce_scatter(
        self, local: paddle.Tensor, ranks: Ranks, op: str, dim: int, sizes: Sequence[int]
    ) -> paddle.Tensor:
        """This rank's piece of the reduction, when `dim` is split into `sizes`."""

    @abc.abstractmethod
    def share_integers(self, values: Sequence[int], ranks: Ranks) -> list[list[int]]:
        """Every rank's `values`, which are equally many: the sizes that go ahead of uneven pieces."""

    def all_gather(self, local: paddle.Tensor, ranks: Ranks, dim: int, sizes: Sequence[int]) -> paddle.Tensor:
        """The pieces, which have `sizes` along `dim`, joined."""
        piece = Box.whole(memory.shape_of(local))
        whole = piece.with_range(dim, 0, sum(sizes))
        result = memory.allocate_like(local, whole.shape)
        self.move(
            local, _moves(ranks, [piece] * len(ranks)), result, _moves(ranks, whole.split(dim, sizes)), ranks
        )
        return result

    def all_to_all(
        self,
        local: paddle.Tensor,
        ranks: Ranks,
        split_dim: int,
        send_sizes: Sequence[int],
        concat_dim: int,
        receive_sizes: Sequence[int],
    ) -> paddle.Tensor:
        """Split `split_dim` into `send_sizes`, send piece i to rank i, and join what arrives along `concat_dim`."""
        pieces = Box.whole(memory.shape_of(local)).split(split_dim, send_sizes)
        whole = Box.whole(pieces[ranks.index(world.rank())].shape).with_range(
            concat_dim, 0, sum(receive_sizes)
        )
        result, places = memory.allocate_like(local, whole.shape), whole.split(concat_dim, receive_sizes)
        sends, receives = _moves(ranks, pieces), _moves(ranks, places)
        self._move_all_to_all(local, sends, result, receives, ranks, by_rows=not (split_dim or concat_dim))
        return result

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
        """`move`, when every rank of `ranks` is known to call, which lets a transport use a collective."""
        self.move(local, sends, result, receives, ranks)


def _moves(ranks: Ranks, boxes: Sequence[Box]) -> list[Move]:
    return [Move(rank, box) for rank, box in zip(ranks, boxes, strict=True) if box.size]
