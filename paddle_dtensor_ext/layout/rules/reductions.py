"""Operators that work along some dims, and treat the others as a batch."""

from collections.abc import Sequence
from typing import Any

from . import fused
from .rule import Labels, Operand, Rule, dim_of, dims_of, labels_of, operands_in, rule_for


def reduced(x: Operand, dims: Sequence[int], keepdim: Any) -> Labels:
    return [label for label in labels_of(x, dims) if keepdim or label is not None]


@rule_for("sum")
def _sum(x: Operand, axis: Any = None, dtype: Any = None, keepdim: bool = False) -> Rule | None:
    result = reduced(x, dims_of(axis, x.ndim), keepdim)
    if (
        isinstance(dtype, bool) or "bool" in str(dtype).lower()
    ):  # keepdim in its place, or a sum that saturates
        return None
    return Rule({x: labels_of(x)}, [result], [[x]] if dtype is None and x.dtype.kind != "b" else [])


@rule_for("nansum")
def _nansum(x: Operand, axis: Any = None, dtype: Any = None, keepdim: bool = False) -> Rule:
    return Rule({x: labels_of(x)}, [reduced(x, dims_of(axis, x.ndim), keepdim)])


def is_even(x: Operand, dims: Sequence[int]) -> bool:
    return all(len(set(x.layout.sizes(dim))) == 1 for dim in dims)


@rule_for("mean mean_all")
def _mean(x: Operand, axis: Any = None, keepdim: bool = False) -> Rule:
    """The mean of the ranks' means is the mean only where their pieces are equal in size."""
    dims = dims_of(axis, x.ndim)
    is_exact = x.dtype.kind not in "biu"
    labels = labels_of(x, () if is_exact and is_even(x, dims) else dims)
    return Rule({x: labels}, [reduced(x, dims, keepdim)], [[x]] if is_exact else [], reduction="avg")


@rule_for("squared_l2_norm")
def _sum_of_squares(x: Operand) -> Rule:
    return Rule({x: labels_of(x)}, [[None]])


@rule_for("all amax amin any frobenius_norm logsumexp max min prod std var variance")
def _reduction(x: Operand, axis: Any = None, keepdim: bool = False, *_: Any) -> Rule:
    dims = dims_of(axis, x.ndim)
    return Rule({x: labels_of(x, dims)}, [reduced(x, dims, keepdim)])


@rule_for("argmax argmin max_with_index min_with_index mode")
def _position(
    x: Operand, axis: Any = None, keepdim: bool = False, flatten: Any = False, *_: Any, **__: Any
) -> Rule:
    return _reduction(x, None if flatten is True else axis, keepdim)


@rule_for("kthvalue")
def _kth(x: Operand, k: Any, axis: int, keepdim: bool) -> Rule:
    return _reduction(x, axis, keepdim)


@rule_for("p_norm")
def _norm(x: Operand, order: float, axis: int, epsilon: float, keepdim: bool, as_vector: bool) -> Rule:
    return _reduction(x, None if as_vector else axis, keepdim)


def along(x: Operand, axis: Any) -> Rule:
    labels = labels_of(x, dims_of(axis, x.ndim))
    return Rule({x: labels}, [labels])


@rule_for("argsort cummax cummin cumprod flip log_softmax reverse softmax")
def _along(x: Operand, axis: Any = -1, *_: Any) -> Rule:
    return along(x, axis)


@rule_for("cumsum logcumsumexp")
def _running(x: Operand, axis: Any, flatten: bool, *_: Any) -> Rule | None:
    return None if flatten else along(x, axis)


@rule_for("topk")
def _topk(x: Operand, k: Any, axis: int, *_: Any) -> Rule:
    return along(x, axis)


@rule_for("roll")
def _roll(x: Operand, shifts: Any, axis: Any = None) -> Rule:
    return along(x, axis)


@rule_for("fused_softmax_mask_upper_triangle tril triu")
def _on_matrices(x: Operand, *_: Any, **__: Any) -> Rule:
    return along(x, [-2, -1])


@rule_for("fused_softmax_mask")
def _masked_softmax(x: Operand, mask: Operand) -> Rule:
    return Rule({y: labels_of(y, [y.ndim - 1]) for y in (x, mask)}, along(x, -1).results)


@rule_for("label_smooth")
def _smooth(x: Operand, *_: Any) -> Rule:
    return along(x, -1)


@rule_for("layer_norm")
def _layer_norm(x: Operand, scale: Any, bias: Any, epsilon: float, first: int) -> Rule:
    rule = along(x, list(range(first, x.ndim)))
    return rule._replace(results=[*rule.results, None])


@rule_for("rms_norm")
def _rms_norm(x: Operand, scale: Any, shape: Any, epsilon: Any, *rest: Any) -> Rule:
    if rest:  # before Paddle 3.3, this is the name of the fused form
        return fused.rms_norm(x, scale, shape, epsilon, *rest)
    first = x.ndim - len(shape)
    rule = along(x, list(range(first, x.ndim)))
    return rule._replace(results=[*rule.results, labels_of(x)[:first]])


def channel_of(x: Operand, data_format: str) -> int:
    return x.ndim - 1 if data_format.endswith("C") else 1


@rule_for("batch_norm")
def _batch_norm(
    x: Operand, mean: Operand, variance: Operand, scale: Any, bias: Any, is_test: bool, *options: Any
) -> Rule:
    channel = channel_of(x, options[2])
    learns = learns_statistics(is_test, *options)
    labels = labels_of(x, [dim for dim in range(x.ndim) if dim != channel] if learns else ())
    per_channel = dict.fromkeys(operands_in(mean, variance, scale, bias), (labels[channel],))
    # The batch's statistics and the workspace are the kernel's own business.
    return Rule({x: labels, **per_channel}, [labels, None], writes=[mean, variance] if learns else [])


def learns_statistics(
    is_test: bool, _: float, __: float, ___: str, use_global: bool, trainable: bool
) -> bool:
    return not (use_global or (is_test and not trainable))


@rule_for("instance_norm")
def _instance_norm(x: Operand, scale: Any, bias: Any, _: float) -> Rule:
    labels = labels_of(x, range(2, x.ndim))
    return Rule({x: labels, **dict.fromkeys(operands_in(scale, bias), (labels[1],))}, [labels, None])


@rule_for("cross_entropy_with_softmax")
def _cross_entropy(logits: Operand, label: Operand, *options: Any) -> Rule | None:
    classes = dim_of(options[-1], logits.ndim)
    if label.ndim != logits.ndim:
        return None
    labels = labels_of(logits, [classes])
    return Rule({logits: labels, label: labels}, [labels])


@rule_for("nll_loss")
def _nll_loss(x: Operand, label: Operand, weight: Any, _: int, reduction: str) -> Rule | None:
    labels = labels_of(x, [1])
    rows = [labels[0], *labels[2:]]
    return Rule({x: labels, label: rows}, [rows, None]) if reduction == "none" else None


@rule_for(
    "bicubic_interp bilinear_interp channel_shuffle group_norm linear_interp lp_pool2d maxout nearest_interp "
    "pixel_shuffle pixel_unshuffle trilinear_interp"
)
def _per_sample(x: Operand, *_: Any) -> Rule:
    return along(x, list(range(1, x.ndim)))


@rule_for("unfold")
def _patches(x: Operand, *_: Any) -> Rule:
    return Rule(_per_sample(x).operands, [[-4, None, None]])


@rule_for("fold")
def _from_patches(x: Operand, *_: Any) -> Rule:
    return Rule(_per_sample(x).operands, [[-3, None, None, None]])


@rule_for("max_pool2d_with_index max_pool3d_with_index pad3d pool2d pool3d")
def _per_channel(x: Operand, *options: Any) -> Rule:
    is_last = any(option in ("NHWC", "NDHWC") for option in options if isinstance(option, str))
    return along(x, list(range(1, x.ndim - 1) if is_last else range(2, x.ndim)))
