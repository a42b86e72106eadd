"""Norms across a split dim, and calls that are another spelling of simpler ones."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import _C_ops

from ...eager import views
from ...eager.gradients import needs_gradient
from ...eager.resharding import reshard
from ...layout import Shard
from ...layout.rules import Operand
from ...layout.rules.reductions import channel_of, learns_statistics
from ...layout.rules.rule import operands_in
from ...runtime import convert, devices, hooks, memory, native, tensors
from ...runtime.patcher import Patcher
from ..gate import decomposes
from ..writing import leaf_error
from .summaries import widened


def _splits_inner_dim(x: Operand, weight: Operand, bias: Any, transposed: bool = False) -> bool:
    return x.splits(-1) or weight.splits(-1 if transposed else 0)


@decomposes("linear linear_v2", _splits_inner_dim)
def _linear(
    op: Any, x: paddle.Tensor, weight: paddle.Tensor, bias: Any, transposed: bool = False
) -> paddle.Tensor:
    product = _C_ops.matmul(x, weight, False, transposed)
    return product if bias is None else product + bias.astype(product.dtype)


@decomposes("addmm baddbmm", lambda term, x, y, *rest: len(rest) == 2)
def _add_product(
    op: Any, term: paddle.Tensor, x: paddle.Tensor, y: paddle.Tensor, beta: float, alpha: float
) -> Any:
    return paddle.matmul(x, y) * alpha + term * beta


@decomposes("expand_as", lambda x, y, *_: y is not None)
def _expand_as(op: Any, x: paddle.Tensor, y: paddle.Tensor, *_: Any) -> paddle.Tensor:
    return _C_ops.expand(x, list(y.shape))


@decomposes("flatten_ reshape_ squeeze_ transpose_ unsqueeze_")
def _rearrange(op: Any, x: paddle.Tensor, *args: Any) -> paddle.Tensor:
    """The tensor becomes a view of what it was, so that writes still reach its base and its views."""
    if needs_gradient(x) and x.is_leaf:
        raise leaf_error(op.__name__)
    module, was_linked = native.load(), views.is_linked(x)
    result = getattr(_C_ops, op.__name__.removesuffix("_"))(x, *args)
    if was_linked:
        views.leave_memory(x)
        views.hand_over(result, x)
    else:
        views.forget(x)
    module.adopt(x, result)
    if needs_gradient(result):
        module.take_place_in_graph(x, result)
    return x


@decomposes("view_shape")
def _view(op: Any, x: paddle.Tensor, shape: Sequence[int]) -> paddle.Tensor:
    return paddle.reshape(x, shape)


@decomposes("expand reshape tile", lambda x, sizes: operands_in(sizes))
def _with_plain_sizes(op: Any, x: paddle.Tensor, sizes: Any) -> paddle.Tensor:
    """A rule needs numbers, where `paddle.shape` gave tensors."""
    return op(
        x,
        [
            int(np.asarray(size).item())
            for size in (sizes.numpy() if isinstance(sizes, paddle.Tensor) else sizes)
        ],
    )


@decomposes("is_empty numel shape shape64")
def _describe(op: Any, x: paddle.Tensor) -> paddle.Tensor:
    size, spec = math.prod(x.shape), tensors.spec_of(x)
    facts = {"is_empty": np.bool_(not size), "numel": np.int64(size), "shape": np.array(x.shape, np.int32)}
    # On the host, as Paddle's are: reading a size must not wait for the device.
    fact = memory.from_array(np.asarray(facts.get(op.__name__, np.array(x.shape, np.int64))), devices.HOST)
    # Dense outside the mesh, since the sizes of later calls may come from it.
    return (
        fact
        if spec.box is None
        else tensors.wrap(fact, convert.layout_from(tuple(fact.shape), spec.layout.mesh, ()))
    )


@decomposes("empty_like full_like ones_like zeros_like", lambda x, *_, **__: x.layout.partials)
def _like(op: Any, x: paddle.Tensor, *args: Any, **kwargs: Any) -> paddle.Tensor:
    """The values are not read, so they need no sum."""
    spec = tensors.spec_of(x)
    return op(spec.of_gradient.wrap(spec.unwrap(x)), *args, **kwargs)


@decomposes("fill_", lambda x, value: x.layout.partials)
def _fill(op: Any, x: paddle.Tensor, value: Any) -> paddle.Tensor:
    if not x.stop_gradient and not x.is_leaf:
        x.scale_(0.0)  # for the old values' gradient
    x.copy_(_C_ops.fill(_like(paddle.zeros_like, x), value), False)
    return x


@decomposes("allclose")
def _allclose(op: Any, x: paddle.Tensor, y: paddle.Tensor, *args: Any, **kwargs: Any) -> paddle.Tensor:
    return paddle.all(_C_ops.isclose(x, y, *args, **kwargs))


@decomposes("equal_all", lambda x, y: x.shape == y.shape and x.dtype == y.dtype and x.dtype.kind in "biu")
def _equal_all(op: Any, x: paddle.Tensor, y: paddle.Tensor) -> paddle.Tensor:
    return paddle.all(x == y)


def _normalized(x: paddle.Tensor, dims: Sequence[int], epsilon: float) -> tuple[paddle.Tensor, ...]:
    mean = x.mean(dims, keepdim=True)
    centered = x - mean
    variance = centered.square().mean(dims, keepdim=True)
    return centered * (variance + epsilon).rsqrt(), mean, variance


def _affine(x: paddle.Tensor, scale: Any, bias: Any, shape: Sequence[int]) -> paddle.Tensor:
    x = x if scale is None else x * scale.reshape(shape).astype(x.dtype)
    return x if bias is None else x + bias.reshape(shape).astype(x.dtype)


@decomposes("layer_norm", lambda x, scale, bias, epsilon, first: x.splits(*range(first, x.ndim)))
def _layer_norm(
    op: Any, x: paddle.Tensor, scale: Any, bias: Any, epsilon: float, first: int
) -> paddle.Tensor:
    normalized, _, _ = _normalized(widened(x), list(range(first, x.ndim)), epsilon)
    return _affine(normalized, scale, bias, x.shape[first:]).astype(x.dtype)


@decomposes("rms_norm", lambda x, scale, shape, epsilon: x.splits(*range(-len(shape), 0)))
def _rms_norm(op: Any, x: paddle.Tensor, scale: Any, shape: Sequence[int], epsilon: float) -> tuple[Any, Any]:
    wide, first = widened(x), x.ndim - len(shape)
    factor = (wide.square().mean(list(range(first, x.ndim)), keepdim=True) + epsilon).rsqrt()
    return _affine(wide * factor, scale, None, shape).astype(x.dtype), factor.detach().reshape(
        x.shape[:first]
    )


def _has_split_batch(
    x: Operand, mean: Any, variance: Any, scale: Any, bias: Any, is_test: bool, *options: Any
) -> bool:
    others = (dim for dim in range(x.ndim) if dim != channel_of(x, options[2]))
    return learns_statistics(is_test, *options) and x.splits(*others)


@decomposes("batch_norm sync_batch_norm_", _has_split_batch)
def _batch_norm(op: Any, x: paddle.Tensor, *args: Any) -> tuple[Any, ...]:
    running_mean, running_variance, scale, bias, _, momentum, epsilon, data_format = args[:8]
    channel = x.ndim - 1 if data_format.endswith("C") else 1
    normalized, *statistics = _normalized(
        widened(x), [dim for dim in range(x.ndim) if dim != channel], epsilon
    )
    with paddle.no_grad():
        for running, found in zip((running_mean, running_variance), statistics, strict=True):
            running.copy_(running * momentum + found.flatten().astype(running.dtype) * (1 - momentum), False)
    result = _affine(normalized, scale, bias, statistics[0].shape).astype(x.dtype)
    return result, running_mean, running_variance, None, None, None


@hooks.CONVOLUTION.implement
def _apply(patcher: Patcher) -> None:
    if ring := getattr(paddle.distributed.auto_parallel, "ring_conv", None):
        patcher.set(ring.RingConv2d, "apply", staticmethod(_convolve))


def _convolve(x: paddle.Tensor, weight: paddle.Tensor, **options: Any) -> paddle.Tensor:
    """The width stays split, as it does in Paddle."""
    result, width = F.conv._conv_nd(x, weight, **options), Shard(3 if options["data_format"] == "NCHW" else 2)
    before, after = tensors.layout_of(x), tensors.layout_of(result)
    axes = [axis for axis, placement in enumerate(before.placements) if placement == width]
    return reshard(result, after.mesh, after.replacing(axes, width).placements)
