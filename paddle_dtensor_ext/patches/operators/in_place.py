"""In-place operators, after which Paddle can leave a tensor with a label that its piece does not fit."""

import functools
from collections.abc import Collection
from typing import Any

import paddle

from ... import api
from ...comm.transfer import redistribute
from ...eager import resharding
from ...eager.gradients import needs_gradient
from ...errors import GradientError
from ...layout import REPLICATE, Layout
from ...runtime import memory, tensors
from ...runtime.autograd import Node
from ...runtime.patcher import Patcher
from .operands import layout_of, replicated_on, split_input, uneven_axes

_RESHAPING = ("transpose", "reshape", "flatten", "squeeze", "unsqueeze")
# Paddle applies these rightly to addends, so accumulating and scaling a Partial gradient needs no communication.
_LINEAR = ("add_", "subtract_", "scale_", "multiply_", "divide_")
# Those that no method of Tensor is named after.
_OTHERS = "elu_ gaussian_inplace_ hardtanh_ leaky_relu_ relu_ silu_ thresholded_relu_ uniform_inplace_"


def apply(patcher: Patcher) -> None:
    reshaping = {f"{name}_" for name in _RESHAPING}
    for name in _RESHAPING:
        patcher.wrap(paddle._C_ops, f"{name}_", functools.partial(_by_replacing, name))
    methods = {name for name in dir(paddle.Tensor) if name.endswith("_") and not name.startswith("_")}
    for name in (methods | set(_OTHERS.split())) - reshaping - {*_LINEAR, "fill_", "softmax_"}:
        patcher.wrap(paddle._C_ops, name, _on_the_sum)
    patcher.wrap(paddle._C_ops, "fill_", _fill)
    patcher.wrap(paddle._C_ops, "softmax_", _softmax)
    patcher.wrap(paddle._C_ops, "assign_out_", _assign)
    patcher.wrap(paddle.Tensor, "__setitem__", _setitem)


def _on_the_sum(stock: Any, *args: Any, **kwargs: Any) -> Any:
    """Paddle writes the whole result into each addend of a Partial tensor."""
    x = split_input(args, kwargs)[0]
    layout = layout_of(x)
    if layout is None or not layout.partials:
        return stock(*args, **kwargs)
    return _while_replicated(x, layout.partials, lambda: stock(*args, **kwargs))


def _fill(stock: Any, x: Any, value: Any) -> Any:
    return stock(x, value) if isinstance(value, int | float) and value == 0 else _on_the_sum(stock, x, value)


def _softmax(stock: Any, x: Any, dim: int) -> Any:
    layout = layout_of(x)
    axes = [*layout.partials, *uneven_axes(layout)] if layout else []
    return _while_replicated(x, axes, lambda: stock(x, dim))


def _assign(stock: Any, source: Any, target: Any) -> Any:
    layout = layout_of(target)
    return _while_replicated(target, layout.partials if layout else (), lambda: stock(source, target))


def _setitem(stock: Any, x: paddle.Tensor, index: Any, value: Any) -> Any:
    if (layout := layout_of(value)) and needs_gradient(value):
        value = replicated_on(value, layout.shard_axes)  # or its gradient is wrong
    return _on_the_sum(stock, x, index, value)


def _while_replicated(x: paddle.Tensor, axes: Collection[int], operate: Any) -> Any:
    """Call `operate` while `x` is replicated on these axes.

    The layout is then restored, since Paddle adds later gradients to a `.grad` whatever its label.
    """
    if not axes or tensors.spec_of(x).box is None:
        return operate()
    layout = tensors.layout_of(x)
    _move_in_place(x, layout.replacing(list(axes), REPLICATE))
    try:
        return operate()
    finally:
        _move_in_place(x, layout)


def _move_in_place(x: paddle.Tensor, layout: Layout) -> None:
    """The value stays, so the graph need not know."""
    _alias(x, redistribute(x, tensors.layout_of(x), layout, memory.dtype_of(x)))


def _alias(x: paddle.Tensor, source: paddle.Tensor) -> None:
    api.get_tensor(x)._share_data_with(api.get_tensor(source))


def _by_replacing(name: str, stock: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    """Paddle changes the shape and keeps the placements. So compute a new tensor, and make `x` that one."""
    layout = layout_of(x)
    if layout is None:
        return stock(x, *args, **kwargs)
    operate = getattr(paddle._C_ops, name)
    if not needs_gradient(x):
        _alias(x, operate(x, *args, **kwargs))
        memory.mark_written(x)
        return x
    if x.is_leaf:
        raise GradientError(
            f"{name}_: a leaf that needs a gradient cannot change in place. Use {name}, or paddle.no_grad()."
        )
    # On a copy, as the operator's backward reads the old shape from the tensor that it was given.
    return _Replace.record(x, operate(resharding.reshard(x, layout.mesh, layout.placements), *args, **kwargs))


class _Replace(Node):
    @staticmethod
    def forward(ctx: Any, x: paddle.Tensor, result: paddle.Tensor) -> paddle.Tensor:
        _alias(x, result)
        return x

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor) -> tuple[None, paddle.Tensor]:
        return None, gradient
