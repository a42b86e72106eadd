"""Finding the plan of a call by its operator's name, and the operators that are no matter for a rule."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...errors import DTensorError
from .fused_dims import plan_taking_apart
from .planner import Plan, plan_call
from .rule import RULES, Operand, Rule


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These are about layouts, or communicate by themselves, so no dense kernel stands for them.
ABOUT_LAYOUTS = names("""
all_gather all_reduce all_to_all barrier broadcast c_allreduce_sum c_concat c_embedding c_identity
c_softmax_with_cross_entropy c_split dist_reshape dtensor_from_local dtensor_to_local moe_global_mesh_tensor
moe_sub_mesh_tensors mp_allreduce_sum reduce reduce_scatter reshard reshard_v2 shard_tensor
""")
# Kernels that only a GPU has, and for which Paddle has a rule. Those that lack one of ours keep it on even shards
# without a Partial. In a program the others keep it too, once their operands lie as ours asks.
FUSED = names("""
cal_aux_loss flash_attn flashmask_attention fused_gemm_epilogue fused_linear_param_grad_add fused_rms_norm_ext
fused_rotary_position_embedding moe_combine moe_combine_auto moe_gate_dispatch moe_gate_dispatch_auto
moe_gate_dispatch_permute
""")
# These draw from Paddle's generator, unless a formula of ours stands in. A rule says whether its call does.
RANDOM = names("""
bernoulli binomial class_center_sample dirichlet dropout exponential_ flash_attn flash_attn_qkvpacked
flash_attn_unpadded flash_attn_varlen_qkvpacked flashmask_attention fractional_max_pool2d fractional_max_pool3d
fused_attention fused_bias_dropout_residual_layer_norm fused_dot_product_attention fused_dropout_add
fused_feedforward gaussian_inplace gaussian_inplace_ gumbel_softmax memory_efficient_attention multinomial poisson
random_ rnn rrelu shuffle_batch standard_gamma top_p_sampling uniform_inplace uniform_inplace_
""")
# What a rule raises for arguments that it does not know. The dense operator judges those.
UNKNOWN_ARGUMENTS = (ArithmeticError, AttributeError, LookupError, StopIteration, TypeError, ValueError)
CUSTOM_OP_RULES: dict[str, Callable[..., Rule | None]] = {}

_KEYWORDS = {"dim": "axis", "dims": "axis", "input": "x", "keepdims": "keepdim", "mat2": "y", "other": "y"}


def plain_keywords(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Without PyTorch's spellings, which Paddle also takes."""
    return {_KEYWORDS.get(key, key): value for key, value in kwargs.items() if key not in ("name", "out")}


def plan_by_name(
    name: str, operands: Sequence[Operand], args: Sequence[Any], kwargs: Mapping[str, Any], can_nest: bool
) -> Plan | None:
    if name == "_run_custom_op":
        return plan_by_rule(CUSTOM_OP_RULES.get(args[0]), operands, args[1:], kwargs, can_nest)
    with contextlib.suppress(*UNKNOWN_ARGUMENTS):
        if plan := plan_taking_apart(name, operands, args, plain_keywords(kwargs), can_nest):
            return plan
    rule = RULES.get(name) or RULES.get(name.removesuffix("_"))
    return plan_by_rule(rule, operands, args, plain_keywords(kwargs), can_nest)


def plan_by_rule(
    rule: Any, operands: Sequence[Operand], args: Sequence[Any], kwargs: Mapping[str, Any], can_nest: bool
) -> Plan | None:
    """None where the operands must be gathered."""
    try:
        found = rule and rule(*args, **kwargs)
        return found and plan_call(found, operands, can_nest=can_nest)
    except DTensorError:
        raise
    except UNKNOWN_ARGUMENTS:
        return None


def is_even(x: Operand) -> bool:
    return all(len(set(x.layout.sizes(dim))) == 1 for dim in range(x.ndim))


def suits_fused_kernel(name: str, operands: Sequence[Operand]) -> bool:
    are_plain = all(is_even(x) and not (x.layout.partials or x.layout.dealing) for x in operands)
    return name in FUSED and name not in RULES and are_plain
