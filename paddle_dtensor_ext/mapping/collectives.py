"""Each collective with all its sizes known, and its transpose."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np
import paddle

from .. import dtypes
from ..comm.transport import current_transport
from ..errors import GradientError
from ..layout import Box, Move, Shape
from ..runtime import memory

Transpose = Callable[[paddle.Tensor], paddle.Tensor]


class Collective(Protocol):
    name: ClassVar[str]

    def forward(self, x: paddle.Tensor) -> paddle.Tensor: ...

    def transpose(self, x: paddle.Tensor, result: paddle.Tensor) -> Transpose:
        """The function from the gradient of `result` to that of `x`."""


@dataclass(frozen=True)
class AllReduce:
    name: ClassVar[str] = "all_reduce"
    ranks: Sequence[int]
    op: str

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return current_transport().all_reduce(x, self.ranks, self.op)

    def transpose(self, x: paddle.Tensor, result: paddle.Tensor) -> Transpose:
        if self.op in ("sum", "avg"):
            return self.forward
        route = _to_winners(x, result, self.ranks)
        return lambda gradient: route(AllReduce(self.ranks, "sum").forward(gradient))


@dataclass(frozen=True)
class AllGather:
    name: ClassVar[str] = "all_gather"
    ranks: Sequence[int]
    dim: int
    sizes: Sequence[int]

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return current_transport().all_gather(x, self.ranks, self.dim, self.sizes)

    def transpose(self, x: paddle.Tensor, result: paddle.Tensor) -> Transpose:
        return ReduceScatter(self.ranks, "sum", self.dim, self.sizes).forward


@dataclass(frozen=True)
class ReduceScatter:
    name: ClassVar[str] = "reduce_scatter"
    ranks: Sequence[int]
    op: str
    dim: int
    sizes: Sequence[int]

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return current_transport().reduce_scatter(x, self.ranks, self.op, self.dim, self.sizes)

    def transpose(self, x: paddle.Tensor, result: paddle.Tensor) -> Transpose:
        gather = AllGather(self.ranks, self.dim, self.sizes).forward
        if self.op in ("sum", "avg"):
            count = len(self.ranks) if self.op == "avg" else 1
            return lambda gradient: gather(memory.scaled(gradient, 1, count))
        route = _to_winners(x, gather(result), self.ranks)
        return lambda gradient: route(gather(gradient))


@dataclass(frozen=True)
class AllToAll:
    name: ClassVar[str] = "all_to_all"
    ranks: Sequence[int]
    split_dim: int
    send_sizes: Sequence[int]
    concat_dim: int
    receive_sizes: Sequence[int]

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return current_transport().all_to_all(
            x, self.ranks, self.split_dim, self.send_sizes, self.concat_dim, self.receive_sizes
        )

    def transpose(self, x: paddle.Tensor, result: paddle.Tensor) -> Transpose:
        return AllToAll(
            self.ranks, self.concat_dim, self.receive_sizes, self.split_dim, self.send_sizes
        ).forward


@dataclass(frozen=True)
class Permute:
    """`source` and `destination` are indices into `ranks`; `shape` is the result's."""

    name: ClassVar[str] = "permute"
    ranks: Sequence[int]
    source: int | None
    destination: int | None
    shape: Shape

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        result = memory.allocate_like(x, self.shape)
        if self.source is None:
            memory.fill(result, 0)
        current_transport().move(
            x, self._moves(self.destination, x), result, self._moves(self.source, result), self.ranks
        )
        return result

    def transpose(self, x: paddle.Tensor, result: paddle.Tensor) -> Transpose:
        return Permute(self.ranks, self.destination, self.source, memory.shape_of(x)).forward

    def _moves(self, index: int | None, tensor: paddle.Tensor) -> list[Move]:
        box = Box.whole(memory.shape_of(tensor))
        return [Move(self.ranks[index], box)] if index is not None and box.size else []


def _to_winners(x: paddle.Tensor, extreme: paddle.Tensor, ranks: Sequence[int]) -> Transpose:
    """Split the gradient of a max or min equally among the ranks that hold it."""
    dtype = memory.dtype_of(x)
    if dtype.kind == "c":
        raise GradientError("a max or min of complex numbers has no gradient. Reduce their absolute values.")
    # Paddle's CPU kernels lack some half types.
    wide = np.dtype(np.float32) if dtypes.is_narrow_float(dtype) else dtype
    wins = (
        memory.as_dtype(paddle.equal(memory.as_dtype(x, wide), memory.as_dtype(extreme, wide)), wide)
        if x.size
        else memory.as_dtype(x, wide)
    )

    def route(gradient: paddle.Tensor) -> paddle.Tensor:
        if not wins.size:
            return gradient
        winners = current_transport().all_reduce(wins, ranks, "sum")
        return memory.as_dtype(memory.as_dtype(gradient, wide) * wins / winners, dtype)

    return route
