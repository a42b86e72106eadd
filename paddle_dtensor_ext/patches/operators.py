"""Operators whose sharding rules give wrong values without a word. Each gets an input on which it is right."""

from collections.abc import Collection
from typing import Any

import paddle

from ..layout import REPLICATE, Layout
from ..runtime import tensors
from ..tensor import resharding
from .arguments import held_by_us
from .patcher import Patcher


def apply(patcher: Patcher) -> None:
    for name in ("transpose", "softmax", "log_softmax"):
        patcher.wrap(paddle._C_ops, name, _keep_uneven_pieces_apart)
    patcher.wrap(paddle._C_ops, "flatten", _flatten)
    patcher.wrap(paddle._C_ops, "p_norm", _p_norm)
    patcher.wrap(paddle._C_ops, "logsumexp", _reduce_whole_dims)
    # Newer versions bind this to the C++ function directly.
    patcher.wrap_everywhere((paddle,), "logsumexp", _reduce_whole_dims)
    patcher.wrap(paddle.Tensor, "logsumexp", _reduce_whole_dims)


def _keep_uneven_pieces_apart(stock: Any, *args: Any, **kwargs: Any) -> Any:
    """Paddle 3.3 computes on an uneven piece, and labels the result replicated."""
    result, layout = stock(*args, **kwargs), _input_layout(args, kwargs)
    if layout is None or not held_by_us(result):
        return result
    uneven = [
        axis for dim, axes in enumerate(layout.dim_axes) if len(set(layout.sizes(dim))) > 1 for axis in axes
    ]
    placements = tensors.layout_of(result).placements
    if any(placements[axis] == REPLICATE for axis in uneven):
        return _with_input_gathered(stock, args, kwargs, uneven)
    return result


def _flatten(stock: Any, x: Any, start: int, stop: int, *args: Any, **kwargs: Any) -> Any:
    """Only even pieces of the first merged dim stay pieces. For others, Paddle's result or gradient is wrong."""
    layout = _input_layout((x,), {})
    merged = range(len(layout.shape))[start : stop + 1 or None] if layout else range(0)
    if layout is not None and len(merged) > 1:
        lost = [dim for dim in merged if dim != merged[0] or len(set(layout.sizes(dim))) > 1]
        if axes := [axis for dim in lost for axis in layout.dim_axes[dim]]:
            return _with_input_gathered(stock, (x, start, stop, *args), kwargs, axes)
    return stock(x, start, stop, *args, **kwargs)


def _reduce_whole_dims(stock: Any, *args: Any, **kwargs: Any) -> Any:
    """Paddle adds up the ranks' results, as if this were a sum."""
    result, layout = stock(*args, **kwargs), _input_layout(args, kwargs)
    if layout is None or not held_by_us(result):
        return result
    summed = tensors.layout_of(result).partials
    return _with_input_gathered(stock, args, kwargs, summed) if summed else result


def _p_norm(stock: Any, x: Any, order: Any, *args: Any, **kwargs: Any) -> Any:
    if order in (0, 1):  # these are sums
        return stock(x, order, *args, **kwargs)
    return _reduce_whole_dims(stock, x, order, *args, **kwargs)


def _input_key(kwargs: dict[str, Any]) -> str:
    return "x" if "x" in kwargs else "input"


def _input_layout(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Layout | None:
    held = held_by_us(args[0] if args else kwargs.get(_input_key(kwargs)))
    return held.layout if held and held.layout.shard_axes and not held.is_placeholder else None


def _with_input_gathered(
    stock: Any, args: tuple[Any, ...], kwargs: dict[str, Any], axes: Collection[int]
) -> Any:
    x = args[0] if args else kwargs[_input_key(kwargs)]
    layout = tensors.layout_of(x)
    placements = tuple(REPLICATE if axis in axes else p for axis, p in enumerate(layout.placements))
    x = resharding.reshard_to(x, layout.mesh, placements)
    return stock(x, *args[1:], **kwargs) if args else stock(**kwargs | {_input_key(kwargs): x})
