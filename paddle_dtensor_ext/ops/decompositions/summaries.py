"""Reductions across a split dim: each rank sums up its piece, and only those summaries travel."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import _C_ops

from ...eager.gradients import needs_gradient
from ...layout.rules import Operand, Rule
from ...layout.rules.reductions import is_even
from ...layout.rules.rule import dim_of, dims_of, labels_of
from ...runtime import tensors
from ..gate import decomposes, operator
from ..routes import Site


def _summary_rule(
    x: Operand, dim: int, size: int, width: int, summarize: Any, uses_start: bool = True
) -> Rule:
    return Rule({x: labels_of(x)}, [labels_of(x, [dim])], reduces_at_once=True, needs_runs=uses_start)


@operator(_summary_rule)
def summaries(
    site: Site, x: paddle.Tensor, dim: int, size: int, width: int, summarize: Callable[..., Any], *_: bool
) -> Any:
    """What `summarize(piece, start, count)` gives for each piece of `dim`, side by side along that dim.

    It gives `count` entries: `width`, or fewer for a smaller piece. A rank fills its own places, and adds zeros.
    """
    start, sizes, index = site.span(dim - x.ndim, size)
    counts = [min(each, width) for each in sizes]
    # A rank with an empty piece runs on filler, which has no place of its own.
    index = index if sizes[index] else 0
    count = min(counts[index], x.shape[dim])

    def placed(own: paddle.Tensor) -> paddle.Tensor:
        before = sum(counts[:index])
        widths = before, sum(counts) - before - count
        zeros = [
            paddle.zeros([*own.shape[:dim], n, *own.shape[dim + 1 :]], own.dtype) if n else None
            for n in widths
        ]
        return paddle.concat([part for part in (zeros[0], own, zeros[1]) if part is not None], dim)

    return [placed(own) for own in summarize(x, start, count)]


def _split_dims(x: paddle.Tensor, dims: Sequence[int]) -> list[int]:
    return [dim for dim in dims if tensors.layout_of(x).dim_axes[dim]]


def _crosses_split(x: Operand, axis: Any = None, *_: Any, **__: Any) -> bool:
    return 0 not in x.shape and x.splits(*dims_of(axis, x.ndim))


def in_stages(
    x: paddle.Tensor, axis: Any, keepdim: bool, reduce: Callable[..., paddle.Tensor]
) -> paddle.Tensor:
    """For a `reduce(x, dims)` that keeps its dims, and whose result is that of its own partial results."""
    dims = dims_of(axis, x.ndim)
    split = _split_dims(x, dims)
    if whole := [dim for dim in dims if dim not in split]:
        x = reduce(x, whole)
    for dim in split:
        (found,) = summaries(
            x, dim, x.shape[dim], 1, lambda piece, *_, dim=dim: [reduce(piece, [dim])], False
        )
        x = reduce(found, [dim])
    return x if keepdim else _without(x, dims)


def _without(x: paddle.Tensor, dims: Sequence[int]) -> paddle.Tensor:
    return x.reshape([size for dim, size in enumerate(x.shape) if dim not in dims])


def _extreme(op: Any, x: paddle.Tensor, axis: Any, keepdim: bool) -> paddle.Tensor:
    return in_stages(x, axis, keepdim, lambda piece, dims: op(piece, dims, True))


@functools.cache
def _shares_gradient(op: Any) -> bool:
    """Whether ties share it. For `max` and `min` that depends on the release."""
    tied = paddle.ones([2], "float32")
    tied.stop_gradient = False
    return paddle.grad(op(tied, [0], False), tied)[0].tolist() == [0.5, 0.5]


@decomposes("amax amin max min", _crosses_split)
def _shared_extreme(op: Any, x: paddle.Tensor, axis: Any = None, keepdim: bool = False) -> paddle.Tensor:
    """Where ties share the gradient, they do so equally, however many of them each rank holds."""
    if not needs_gradient(x) or not _shares_gradient(op):
        return _extreme(op, x, axis, keepdim)
    dims, value = dims_of(axis, x.ndim), _extreme(op, x.detach(), axis, True)
    is_tied = (x == value) & paddle.isfinite(value)
    # It adds zeros, through which the gradient goes.
    zeros = paddle.where(is_tied, x - value, paddle.zeros_like(x)).sum(dims, keepdim=True)
    result = value + zeros / is_tied.astype(x.dtype).sum(dims, keepdim=True).clip(min=1)
    return result if keepdim else _without(result, dims)


@decomposes("all any", _crosses_split)
def _truth(op: Any, x: paddle.Tensor, axis: Any = None, keepdim: bool = False) -> paddle.Tensor:
    reduce = _C_ops.min if op.__name__ == "all" else _C_ops.max
    return reduce(x.astype("bool").astype("int32"), dims_of(axis, x.ndim), keepdim).astype("bool")


@decomposes("frobenius_norm prod", _crosses_split)
def _of_its_own_results(op: Any, x: paddle.Tensor, axis: Any, keepdim: bool, _: bool) -> paddle.Tensor:
    if op.__name__ == "frobenius_norm":
        return in_stages(x, axis, keepdim, lambda piece, dims: _norm_over(piece, dims, 2.0, 1e-12))
    return in_stages(x, axis, keepdim, lambda piece, dims: op(piece, dims, True, False))


def _norm_over(x: paddle.Tensor, dims: Sequence[int], order: float, epsilon: float) -> paddle.Tensor:
    for dim in dims:
        x = _C_ops.p_norm(x, order, dim, epsilon, True, False)
    return x


def _is_split_norm(
    x: Operand, order: float, axis: int, epsilon: float, keepdim: bool, as_vector: bool
) -> bool:
    return _crosses_split(x, None if as_vector else axis)


@decomposes("p_norm", _is_split_norm)
def _norm(
    op: Any, x: paddle.Tensor, order: float, axis: int, epsilon: float, keepdim: bool, as_vector: bool
) -> Any:
    dims = dims_of(None if as_vector else axis, x.ndim)
    if order == 0:
        return (x != 0).astype(x.dtype).sum(dims, keepdim=keepdim)
    norm = in_stages(widened(x), dims, keepdim, lambda piece, each: _norm_over(piece, each, order, epsilon))
    return norm.astype(x.dtype)


def widened(x: paddle.Tensor) -> paddle.Tensor:
    """Paddle's kernels add half types up in float32."""
    return x.astype("float32") if x.dtype in (paddle.float16, paddle.bfloat16) else x


def _is_uneven_mean(x: Operand, axis: Any = None, *_: Any, **__: Any) -> bool:
    return 0 not in x.shape and x.dtype.kind not in "biu" and not is_even(x, dims_of(axis, x.ndim))


@decomposes("mean mean_all", _is_uneven_mean)
def _mean(op: Any, x: paddle.Tensor, axis: Any = None, keepdim: bool = False) -> paddle.Tensor:
    dims = dims_of(axis, x.ndim)
    total = widened(x).sum(dims, keepdim=keepdim)
    # Before Paddle 3.3, dividing by a number multiplies by its rounded reciprocal.
    return (total / paddle.full([], math.prod(x.shape[dim] for dim in dims), total.dtype)).astype(x.dtype)


@decomposes("std var", _crosses_split)
def _spread(
    op: Any, x: paddle.Tensor, axis: Any, keepdim: bool, unbiased: bool, correction: float
) -> paddle.Tensor:
    dims, wide = dims_of(axis, x.ndim), widened(x)
    count = math.prod(x.shape[dim] for dim in dims) - correction
    variance = (wide - wide.mean(dims, keepdim=True)).square().sum(dims, keepdim=keepdim) / max(count, 0)
    return (variance.sqrt() if op.__name__ == "std" else variance).astype(x.dtype)


def shifted_exponentials(x: paddle.Tensor, dims: Sequence[int]) -> tuple[paddle.Tensor, ...]:
    """The largest value, x less it, the exponentials of that, and their sum."""
    top = _C_ops.max(x.detach(), dims, True)
    top = paddle.where(paddle.isinf(top), paddle.zeros_like(top), top)
    shifted = x - top
    powers = shifted.exp()
    return top, shifted, powers, powers.sum(dims, keepdim=True)


@decomposes("logsumexp", _crosses_split)
def _logsumexp(op: Any, x: paddle.Tensor, axis: Any = None, keepdim: bool = False, *_: Any) -> paddle.Tensor:
    dims = dims_of(axis, x.ndim)
    top, _shifted, _powers, total = shifted_exponentials(widened(x), dims)
    result = (total.log() + top).astype(x.dtype)
    return result if keepdim else _without(result, dims)


@decomposes("log_softmax softmax", _crosses_split)
def _softmax(op: Any, x: paddle.Tensor, axis: int = -1) -> paddle.Tensor:
    _, shifted, powers, total = shifted_exponentials(widened(x), dims_of(axis, x.ndim))
    return (powers / total if op.__name__ == "softmax" else shifted - total.log()).astype(x.dtype)


def _is_split_position(
    x: Operand, axis: Any = None, keepdim: bool = False, flatten: bool = False, *_: Any, **__: Any
) -> bool:
    return not flatten and axis is not None and _crosses_split(x, axis)


@decomposes("argmax argmin", _is_split_position)
def _position(
    op: Any, x: paddle.Tensor, axis: int, keepdim: bool = False, flatten: bool = False, dtype: Any = "int64"
) -> Any:
    """Of equal values the first wins, within a piece and then among the pieces."""
    dim, find = dim_of(axis, x.ndim), getattr(paddle, op.__name__)

    def best(piece: paddle.Tensor, start: int, _: int) -> list[paddle.Tensor]:
        position = find(piece, dim, keepdim=True)
        return [paddle.take_along_axis(piece, position, dim), position + start]

    values, positions = summaries(x.detach(), dim, x.shape[dim], 1, best)
    result = paddle.take_along_axis(positions, find(values, dim, keepdim=True), dim).astype(dtype)
    return result if keepdim else _without(result, [dim])


@decomposes(
    "topk", lambda x, k, axis, *_: type(k) is int and 0 < k <= x.shape[axis] and _crosses_split(x, axis)
)
def _topk(op: Any, x: paddle.Tensor, k: int, axis: int, largest: bool, is_sorted: bool) -> tuple[Any, Any]:
    dim = dim_of(axis, x.ndim)

    def best(piece: paddle.Tensor, start: int, count: int) -> list[paddle.Tensor]:
        values, positions = op(piece, count, dim, largest, True)
        return [values, positions + start]

    values, positions = summaries(x, dim, x.shape[dim], k, best)
    values, chosen = op(values, k, dim, largest, is_sorted)
    return values, paddle.take_along_axis(positions, chosen, dim)
