"""Operators whose sharding rules give wrong values without a word. Each gets an input on which it is right."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import paddle

from ... import dtypes
from ...eager.gradients import needs_gradient
from ...layout import REPLICATE, Layout
from ...runtime import convert, memory, tensors, version
from ...runtime.patcher import Patcher
from .operands import (
    axes_of,
    axes_with_empty_shards,
    is_uneven,
    layout_of,
    replicated_on,
    split_input,
    uneven_axes,
    wrap_operators,
)

_IS_PADDLE_2 = version.NUMBERS < (3,)
# The mesh axes over which an operand must be gathered, given its layout, its position and all arguments.
_Rule = Callable[[Layout, int, tuple[Any, ...]], Iterable[int]]


def apply(patcher: Patcher) -> None:
    wrap_operators(patcher, "transpose softmax log_softmax", _keep_uneven_pieces_apart)
    wrap_operators(patcher, "flatten", _flatten)
    wrap_operators(patcher, "p_norm", _p_norm)
    wrap_operators(patcher, "logsumexp", _reduce_whole_dims)
    wrap_operators(patcher, "max min amax amin all any", _finish_reduction)
    wrap_operators(patcher, "cast", _cast)
    wrap_operators(patcher, "cumsum", _cumsum)
    wrap_operators(patcher, "squeeze", _squeeze)
    wrap_operators(patcher, "unsqueeze", _unsqueeze)
    wrap_operators(patcher, "view_shape", _view)
    rules: dict[str, _Rule] = {
        "concat unbind layer_norm embedding put_along_axis": _no_axes,
        "expand": lambda layout, *_: uneven_axes(layout),
        "stack": _stacked_axes,
        "label_smooth": lambda layout, *_: axes_of(layout, [-1]),
        "swiglu": lambda layout, _, args: axes_of(layout, [-1]) if args[1] is None else (),
        "take_along_axis": lambda layout, _, args: axes_of(layout, _valid_dims(layout, [args[2]])),
        "pad": _padded_axes,
        "scatter scatter_ scatter_nd_add": _scattered_axes,
        "conv2d conv3d depthwise_conv2d conv2d_transpose conv3d_transpose": _convolved_axes,
    }
    if _IS_PADDLE_2:
        rules["sum max slice strided_slice split split_with_num"] = _no_axes
    elif version.NUMBERS < (3, 2):
        wrap_operators(patcher, "expand", _expand)
    for names, rule in rules.items():
        for name in names.split():
            patcher.wrap(paddle._C_ops, name, functools.partial(_by_rule, rule, name.endswith("_")))
    patcher.wrap(paddle.Tensor, "__getitem__", _getitem)


def _by_rule(rule: _Rule, in_place: bool, stock: Any, *args: Any, **kwargs: Any) -> Any:
    """Partial operands are reduced too: each of these operators takes an addend for the sum in some case."""

    def mended(value: Any, position: int) -> Any:
        layout = layout_of(value)
        if layout is None or (in_place and position == 0):
            return value
        return replicated_on(
            value, {*layout.partials, *(rule(layout, position, args) if layout.shape else ())}
        )

    first = args[0]
    first = [mended(each, 0) for each in first] if isinstance(first, list | tuple) else mended(first, 0)
    # No operator here has more than three tensor arguments.
    return stock(first, *(mended(each, i) for i, each in enumerate(args[1:3], 1)), *args[3:], **kwargs)


def _no_axes(layout: Layout, position: int, args: tuple[Any, ...]) -> list[int]:
    return []


def _stacked_axes(layout: Layout, position: int, args: tuple[Any, ...]) -> Iterable[int]:
    """A rank with an empty shard would get no gradient, and Paddle 2.6 misplaces a negative dim."""
    return layout.shard_axes if _IS_PADDLE_2 and args[1] < 0 else axes_with_empty_shards(layout)


def _padded_axes(layout: Layout, position: int, args: tuple[Any, ...]) -> list[int]:
    return axes_of(layout, (dim for dim in range(len(layout.shape)) if any(args[1][2 * dim : 2 * dim + 2])))


def _scattered_axes(layout: Layout, position: int, args: tuple[Any, ...]) -> Iterable[int]:
    """Paddle would have each rank apply only its own rows of the updates."""
    if position == 2:
        return axes_of(layout, _valid_dims(layout, range(max(1, args[1].ndim - 1))))
    return layout.shard_axes if position == 1 else ()


def _convolved_axes(layout: Layout, position: int, args: tuple[Any, ...]) -> list[int]:
    """Paddle convolves each piece as if it were a whole image, with all the groups."""
    ndim = len(layout.shape)
    if next(each for each in args[2:] if isinstance(each, int | np.integer)) > 1:
        return axes_of(layout, range(0 if position else 1, ndim))
    channels_last = not position and any(isinstance(a, str) and a.endswith("WC") for a in args)
    return axes_of(layout, range(1, ndim - 1) if channels_last else range(2, ndim))


def _valid_dims(layout: Layout, dims: Iterable[int]) -> list[int]:
    """Paddle is left to refuse the others."""
    return [dim % len(layout.shape) for dim in dims if -len(layout.shape) <= dim < len(layout.shape)]


def _keep_uneven_pieces_apart(stock: Any, *args: Any, **kwargs: Any) -> Any:
    """Paddle 3.3 computes on an uneven piece, and labels the result replicated."""
    result = stock(*args, **kwargs)
    if (found := layout_of(result)) is None:
        return result
    x, rest, options = split_input(args, kwargs)
    uneven = uneven_axes(layout) if (layout := layout_of(x)) else []
    if any(found.placements[axis] == REPLICATE for axis in uneven):
        return stock(replicated_on(x, uneven), *rest, **options)
    return result


def _flatten(stock: Any, x: Any, start: int, stop: int, *args: Any, **kwargs: Any) -> Any:
    """Only even pieces of the first merged dim stay pieces. For others, Paddle's result or gradient is wrong."""
    layout = layout_of(x)
    merged = range(len(layout.shape))[start : stop + 1 or None] if layout else range(0)
    if layout is not None and len(merged) > 1:
        x = replicated_on(x, axes_of(layout, (d for d in merged if d != merged[0] or is_uneven(layout, d))))
    return stock(x, start, stop, *args, **kwargs)


def _reduce_whole_dims(stock: Any, *args: Any, **kwargs: Any) -> Any:
    """Paddle adds up the ranks' results, as if this were a sum."""
    result = stock(*args, **kwargs)
    if (found := layout_of(result)) is None or not found.partials:
        return result
    x, rest, options = split_input(args, kwargs)
    return stock(replicated_on(x, found.partials), *rest, **options) if layout_of(x) else result


def _p_norm(stock: Any, x: Any, order: Any, *args: Any, **kwargs: Any) -> Any:
    if order in (0, 1):  # these are sums
        return stock(x, order, *args, **kwargs)
    return _reduce_whole_dims(stock, x, order, *args, **kwargs)


def _finish_reduction(stock: Any, *args: Any, **kwargs: Any) -> Any:
    """Paddle leaves each rank its own maximum, which later operators take for an addend of a sum."""
    result = stock(*args, **kwargs)
    layout = layout_of(result)
    if layout is None or all(partial.is_linear for partial in layout.partials.values()):
        return result
    return replicated_on(result, layout.partials)


def _cast(stock: Any, x: Any, dtype: Any, *args: Any, **kwargs: Any) -> Any:
    """Paddle truncates each addend."""
    result, layout = stock(x, dtype, *args, **kwargs), layout_of(x)
    if layout is None or not layout.partials:
        return result
    kind = memory.dtype_of(result).kind
    if kind == "b" or (kind in "iu" and dtypes.is_float(memory.dtype_of(x))):
        return stock(replicated_on(x, layout.partials), dtype, *args, **kwargs)
    return result


def _expand(stock: Any, x: Any, shape: Any) -> Any:
    """Paddle 3.0's backward takes the gradient of the first copy for the sum of all."""
    if layout_of(x) is None or not needs_gradient(x):
        return stock(x, shape)
    with paddle.no_grad():
        shape = stock(x, shape).shape
    before = [1] * (len(shape) - x.ndim) + list(x.shape)
    return x * paddle.ones(
        [1 if old == new else new for old, new in zip(before, shape, strict=True)], x.dtype
    )


def _cumsum(stock: Any, x: Any, dim: Any, flatten: bool, *args: Any, **kwargs: Any) -> Any:
    """Paddle's rule crashes on a negative dim."""
    if layout_of(x) and not flatten:
        (dim,) = _as_dims(dim)
        dim += x.ndim if -x.ndim <= dim < 0 else 0
    return stock(x, dim, flatten, *args, **kwargs)


def _squeeze(stock: Any, x: Any, dims: Any, *args: Any, **kwargs: Any) -> Any:
    """Paddle also drops a dim of which this rank holds one row."""
    if (layout := layout_of(x)) and layout.shape:
        named = _valid_dims(layout, _as_dims(dims)) or range(len(layout.shape))
        x = replicated_on(x, axes_of(layout, (dim for dim in named if 1 in layout.sizes(dim))))
    return stock(x, dims, *args, **kwargs)


def _unsqueeze(stock: Any, x: Any, dims: Any, *args: Any, **kwargs: Any) -> Any:
    """Given several dims, Paddle's rule and its kernel put them in different places."""
    if layout_of(x) is None or len(listed := _as_dims(dims)) < 2:
        return stock(x, dims, *args, **kwargs)
    for dim in listed[:-1]:
        x = stock(x, [dim])
    return stock(x, listed[-1:], *args, **kwargs)


def _as_dims(dims: Any) -> list[int]:
    listed = dims.tolist() if isinstance(dims, paddle.Tensor) else dims
    return list(convert.as_shape(listed if isinstance(listed, list | tuple) else [listed]))


def _view(stock: Any, x: Any, shape: Any) -> Any:
    """Paddle gives the result another shape than its piece has."""
    return paddle.reshape(x, shape) if layout_of(x) else stock(x, shape)


def _getitem(stock: Any, x: paddle.Tensor, index: Any) -> Any:
    """With an array among the indices, Paddle reads a piece with the strides of the whole."""
    if tensors.is_dist(x) and (layout := layout_of(x)):
        parts = index if isinstance(index, tuple) else (index,)
        if any(isinstance(part, list | tuple | range) or getattr(part, "ndim", 0) for part in parts):
            x = replicated_on(x, layout.shard_axes)
        elif _IS_PADDLE_2:  # it takes an addend for the sum, and mislabels a result that loses a dim
            drops_dim = any(isinstance(part, int | np.integer | paddle.Tensor) for part in parts)
            x = replicated_on(x, [*layout.partials, *(layout.shard_axes if drops_dim else ())])
    return stock(x, index)
