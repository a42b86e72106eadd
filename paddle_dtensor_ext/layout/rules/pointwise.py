"""Operators that work element by element, optimizers' updates among them."""

import math
from typing import Any

from .rule import RULES, Operand, Rule, labels_of, operands_in, rule_for

POINTWISE = """
abs acos acosh angle asin asinh atan atan2 atanh bce_loss bitwise_and bitwise_left_shift bitwise_not bitwise_or
bitwise_right_shift bitwise_xor ceil celu clip complex conj copysign cos cosh digamma elementwise_pow elu empty_like
equal erf erfinv exp expm1 fill floor floor_divide fmax fmin full_like gammaincc gammaln gelu greater_equal
greater_than hardshrink hardsigmoid hardswish hardtanh heaviside huber_loss i0 i0e i1 i1e imag increment isclose
isfinite isinf isnan leaky_relu lerp less_equal less_than lgamma log log10 log1p log2 log_loss logical_and
logical_not logical_or logical_xor logit logsigmoid masked_fill maximum minimum mish nextafter not_equal ones_like
polygamma pow real reciprocal relu relu6 remainder rint round rsqrt selu sigmoid sign silu sin sinh softplus
softshrink softsign sqrt square stanh swish tan tanh tanh_shrink thresholded_relu trunc trunc_divide where zeros_like
__eq__ __floordiv__ __ge__ __gt__ __le__ __lt__ __mod__ __ne__ __pow__ __rdiv__ __rfloordiv__ __rmod__ __rpow__
__rtruediv__
"""


@rule_for(POINTWISE)
def pointwise(*args: Any, **kwargs: Any) -> Rule | None:
    # An array or a list of numbers is broadcast against the whole tensor, and cannot be cut here.
    if any(
        isinstance(value, list | tuple) or getattr(value, "size", 1) != 1
        for value in (*args, *kwargs.values())
    ):
        return None
    return aligned(operands_in(*args, *kwargs.values()))


def aligned(operands: list[Operand]) -> Rule:
    return Rule({x: labels_of(x) for x in operands}, [range(-max(x.ndim for x in operands), 0)], filler=1)


def _linear_in(rule: Rule | None, *groups: list[Operand]) -> Rule | None:
    return rule and rule._replace(linear=groups)


@rule_for("add subtract __add__ __radd__ __sub__ __rsub__")
def _add(x: Any, y: Any) -> Rule | None:
    is_linear = isinstance(x, Operand) and isinstance(y, Operand) and x.dtype == y.dtype
    return _linear_in(pointwise(x, y), *([[x, y]] if is_linear else []))


@rule_for("add_n")
def _add_n(inputs: list[Operand]) -> Rule:
    return aligned(inputs)._replace(linear=[inputs], takes_replicas=True)


def _is_scalar(value: Any) -> bool:
    return not isinstance(value, Operand) or math.prod(value.shape) == 1


@rule_for("multiply __mul__ __rmul__")
def _multiply(x: Any, y: Any) -> Rule | None:
    """Linear in either, but a Partial that passed a product with a tensor would only be reduced twice."""
    pairs = ((x, y), (y, x))
    return _linear_in(pointwise(x, y), *([a] for a, b in pairs if isinstance(a, Operand) and _is_scalar(b)))


@rule_for("divide __div__ __truediv__")
def _divide(x: Any, y: Any) -> Rule | None:
    is_linear = isinstance(x, Operand) and x.dtype.kind not in "biu" and _is_scalar(y)
    return _linear_in(pointwise(x, y), *([[x]] if is_linear else []))


@rule_for("scale")
def _scale(x: Operand, scale: Any, bias: Any = 0.0, *_: Any) -> Rule:
    is_linear = x.dtype.kind not in "biu" and isinstance(bias, int | float) and not bias
    return Rule({x: labels_of(x)}, [labels_of(x)], [[x]] if is_linear else [])


@rule_for("assign clone _copy_to copy_to memcpy_d2h memcpy_h2d share_data")
def _copy(x: Operand, *_: Any) -> Rule:
    return Rule({x: labels_of(x)}, [labels_of(x)], [[x]])


@rule_for("cast")
def _cast(x: Operand, dtype: Any) -> Rule:
    """A narrower type would round each addend, and not the sum."""
    widths = {"FLOAT32": 4, "FP32": 4, "FLOAT64": 8, "FP64": 8}
    widens = x.dtype.kind not in "biuc" and widths.get(getattr(dtype, "name", ""), 0) >= x.dtype.itemsize
    return _copy(x) if widens else aligned([x])


@rule_for("copy_")
def _copy_into(target: Operand, source: Operand, *_: Any) -> Rule | None:
    return aligned([target, source])._replace(writes=[target]) if target.shape == source.shape else None


@rule_for("assign_out_")
def _assign_to(source: Operand, target: Operand) -> Rule | None:
    return aligned([source, target])._replace(writes=[target]) if target.shape == source.shape else None


@rule_for("swiglu")
def _swiglu(x: Operand, y: Operand | None = None) -> Rule:
    halves = labels_of(x, [x.ndim - 1])
    return aligned([x, y]) if y else Rule({x: halves}, [halves])


@rule_for("sigmoid_cross_entropy_with_logits")
def _logistic_loss(x: Operand, label: Operand, weight: Any, normalize: bool, *_: Any) -> Rule | None:
    return None if normalize else pointwise(x, label, weight)


@rule_for("kldiv_loss")
def _kl_divergence(x: Operand, label: Operand, reduction: str, *_: Any) -> Rule | None:
    return pointwise(x, label) if reduction == "none" else None


@rule_for("prelu")
def _prelu(x: Operand, alpha: Operand, data_format: str, mode: str) -> Rule | None:
    channel = (
        [-1 if data_format.endswith("C") and x.ndim > 2 else 1 - x.ndim] if mode == "channel" else [None]
    )
    return (
        None if mode == "element" else Rule({x: labels_of(x), alpha: channel[: alpha.ndim]}, [labels_of(x)])
    )


@rule_for("as_real")
def _as_real(x: Operand) -> Rule:
    return Rule({x: labels_of(x)}, [[*labels_of(x), None]])


@rule_for("as_complex")
def _as_complex(x: Operand) -> Rule:
    return Rule({x: labels_of(x, [x.ndim - 1])}, [labels_of(x)[:-1]])


@rule_for("one_hot")
def _one_hot(x: Operand, _: Any) -> Rule:
    return _as_real(x)


def _only(argument: Any) -> Any:
    """The merged forms take lists, and get here with one parameter at a time."""
    return argument[0] if isinstance(argument, list) and argument else argument


def _update(gradient_at: int, rate_at: int) -> Any:
    def rule(*args: Any) -> Rule:
        """All but the gradient and the learning rate is state, which the kernel overwrites."""
        state = [
            x for at, x in enumerate(args) if isinstance(x, Operand) and at not in (gradient_at, rate_at)
        ]
        # A parameter of one element has the shape of the powers of beta, which are never split.
        is_single = math.prod(args[0].shape) == 1
        like = [
            x
            for x in operands_in(*args)
            if x.shape == args[0].shape and (x.layout.shard_axes or not is_single)
        ]
        return Rule({x: labels_of(x) for x in like}, [labels_of(args[0])], writes=state)

    return rule


UPDATES = dict.fromkeys(["adam_", "adamax_", "adamw_", "asgd_", "nadam_", "radam_"], _update(1, 2))
UPDATES.update(sgd_=_update(2, 1), momentum_=_update(1, 3), adagrad_=_update(1, 3))
UPDATES.update(adadelta_=_update(1, 4), rmsprop_=_update(2, 4))
UPDATES.update(merged_adam_=lambda *args: _update(1, 2)(*map(_only, args)))
UPDATES.update(fused_adam_=UPDATES["merged_adam_"])
UPDATES.update(merged_momentum_=lambda *args: _update(1, 3)(*map(_only, args)))
RULES.update(UPDATES)
