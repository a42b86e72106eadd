"""Losses over classes that are split. Only a few numbers for each sample travel."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle import _C_ops

from ...errors import GradientError
from ...layout.rules import Operand, Rule
from ...layout.rules.rule import dim_of, labels_of
from ...runtime import devices, memory, tensors
from ...runtime.autograd import Node
from ..gate import decomposes, operator
from ..routes import Site
from .lookups import ROW, read_own
from .summaries import in_stages, shifted_exponentials, widened


def _has_split_classes(
    logits: Operand, label: Operand, is_soft: bool, takes_logits: bool, *options: Any
) -> bool:
    return takes_logits and label.ndim == logits.ndim and 0 not in logits.shape and logits.splits(options[-1])


@decomposes("cross_entropy_with_softmax", _has_split_classes)
def _cross_entropy(op: Any, logits: paddle.Tensor, label: paddle.Tensor, is_soft: bool, *options: Any) -> Any:
    ignored, dim = options[-2], dim_of(options[-1], logits.ndim)
    if is_soft:
        _, shifted, powers, total = shifted_exponentials(widened(logits), [dim])
        loss = ((total.log() - shifted) * label.detach().astype(shifted.dtype)).sum(dim, keepdim=True)
        return (powers / total).astype(logits.dtype), loss.astype(logits.dtype)
    # In place, so that beside the logits there is one buffer of their size, as in Paddle's kernel.
    top = widened(in_stages(logits.detach(), dim, True, functools.partial(_reduced, "max")))
    softmax = _powers(logits.detach(), top, dim)
    total = in_stages(softmax, dim, True, functools.partial(_reduced, "sum"))
    softmax, counts = softmax.multiply_(1 / total).astype(logits.dtype), label != ignored
    label = _own_classes(label, counts, logits.shape[dim])
    loss = _own_loss(logits, softmax, label, counts, total.log() + top, dim, logits.shape[dim])
    return softmax, loss.astype(logits.dtype)


def _suits_numpy(x: paddle.Tensor) -> bool:
    return tensors.is_dense(x) and memory.has_data(x) and memory.on_host(x)


def _reduced(kind: str, x: paddle.Tensor, dims: list[int]) -> paddle.Tensor:
    """Outside any graph. On a CPU, Paddle's reductions of a row take five times as long as NumPy's."""
    if not _suits_numpy(x):
        return getattr(paddle, kind)(x, dims, keepdim=True)
    with np.errstate(all="ignore"):
        values = getattr(np, kind)(memory.host_array(x), tuple(dims), keepdims=True)
    return memory.from_array(values, devices.device_of(x))


def _combined(kind: str, x: paddle.Tensor, per_sample: paddle.Tensor) -> paddle.Tensor:
    """Outside any graph. Paddle's CPU memory has small pages, whose faults take eight times the arithmetic."""
    if not _suits_numpy(x):
        return getattr(paddle, kind)(x, per_sample)
    result = memory.allocate_like(x)
    with np.errstate(all="ignore"):
        getattr(np, kind)(*map(memory.host_array, (x, per_sample, result)))
    return result


def _powers_rule(logits: Operand, top: Operand, dim: int) -> Rule:
    return Rule(
        {logits: labels_of(logits), top: labels_of(logits, [dim])}, [labels_of(logits)], needs_runs=False
    )


@operator(_powers_rule)
def _powers(site: Site, logits: paddle.Tensor, top: paddle.Tensor, dim: int) -> paddle.Tensor:
    return _combined("subtract", widened(logits), top).exp_()


def _own_loss_rule(logits: Operand, softmax: Operand, *rest: Any) -> Rule:
    *per_sample, dim, _ = rest
    samples = labels_of(logits, [dim])
    classes = [ROW if label is None else label for label in samples]
    return Rule(
        {logits: classes, softmax: classes} | dict.fromkeys(per_sample, samples),
        [samples],
        reduces_at_once=True,
    )


@operator(_own_loss_rule)
def _own_loss(site: Site, logits: paddle.Tensor, softmax: Any, label: Any, counts: Any, *rest: Any) -> Any:
    """The loss of the samples whose class this rank holds, and zero for the others."""
    log_total, dim, size = rest
    own = label - site.span(ROW, size)[0]
    is_own = counts & (own >= 0) & (own < logits.shape[dim])
    picked = read_own(
        site, logits.detach(), label, dim, size, lambda x, at, _: _C_ops.take_along_axis(x, at, dim), 0
    )
    loss = paddle.where(is_own, log_total - picked.astype(log_total.dtype), paddle.zeros_like(log_total))
    if logits.stop_gradient or not paddle.is_grad_enabled():
        return loss
    found = loss, softmax, own * is_own.astype(own.dtype), is_own, counts, dim
    return _SoftmaxGradient.record(logits, lambda: found)  # a PyLayer would take them for inputs


class _SoftmaxGradient(Node):
    @staticmethod
    def forward(ctx: Any, logits: paddle.Tensor, found: Callable[[], tuple[Any, ...]]) -> paddle.Tensor:
        loss, *ctx.retained = found()
        return loss

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor) -> paddle.Tensor:
        softmax, own, is_own, counts, dim = ctx.retained
        if paddle.is_grad_enabled():
            raise GradientError(
                "cross_entropy has no second derivative. Write it with log_softmax and nll_loss."
            )
        gradient = (gradient * counts.astype(gradient.dtype)).astype(softmax.dtype)
        return _combined("multiply", softmax, gradient).put_along_axis_(
            own, -gradient * is_own.astype(gradient.dtype), dim, "add"
        )


def _own_classes(label: paddle.Tensor, counts: paddle.Tensor, classes: int) -> paddle.Tensor:
    """A negative label is a fault, where an index would count from the end."""
    label = paddle.where(counts, label, paddle.zeros_like(label)).astype("int64")
    return paddle.where(label < 0, paddle.full_like(label, classes), label)


@decomposes(
    "nll_loss",
    lambda x, label, weight, ignored, reduction: x.splits(1) or (reduction != "none" and x.layout.shard_axes),
)
def _nll_loss(
    op: Any, x: paddle.Tensor, label: paddle.Tensor, weight: Any, ignored: int, reduction: str
) -> tuple[Any, Any]:
    counts = label != ignored
    label = _own_classes(label, counts, x.shape[1])
    weights = counts.astype(x.dtype) if weight is None else counts.astype(x.dtype) * weight.detach()[label]
    picked = _C_ops.take_along_axis(x, label.unsqueeze(1), 1).squeeze(1)
    loss, total = paddle.where(counts, -picked * weights, paddle.zeros_like(weights)), weights.sum()
    if reduction == "mean":
        return loss.sum() / paddle.where(total == 0, paddle.ones_like(total), total), total
    return loss if reduction == "none" else loss.sum(), total
