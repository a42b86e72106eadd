"""What Paddle calls an optimizer's tensors in its files, and the state that belongs to no parameter."""

import re
import sys
from collections.abc import Iterable
from typing import Any

import paddle

from . import convert, memory, optimizers, parameters, tensors, version

_FULLY_SHARD_FUSION = "paddle.distributed.auto_parallel.fully_shard_fusion"
_STATE_ELSEWHERE = ("LookAhead", "ModelAverage", "DistributedFusedLamb", "DygraphShardingOptimizerV2")


def stock_name_pattern(optimizer: Any, kinds: Iterable[str]) -> re.Pattern[str]:
    """Matches a name such as `linear_0.w_0_fp32_master_0_moment1_0`; its groups are the owner and the kind."""
    label = optimizers.inner_of(optimizer)._name
    labelled = "" if label is None else f"(?:{re.escape(label)}_)?"
    return re.compile(rf"(.+?)(?:_fp32_master_[0-9]+)?_{labelled}({'|'.join(map(re.escape, kinds))})_[0-9]+")


def is_in_fused_buffer(parameter: paddle.Tensor) -> bool:
    """Whether its values live in a flat slice that a hook gathers, and the parameter is only a view for a pass."""
    attributes = vars(parameter)
    return "_fusion_buffer" in attributes or "fw_storage" in attributes


def restore_meshes(optimizer: Any) -> None:
    """A step of Paddle 2.6 leaves replicated state whole, but on a mesh without ranks."""
    if version.NUMBERS >= (3,):
        return
    for parameter in filter(tensors.is_dist, optimizers.parameters_of(optimizer)):
        for tensor in optimizers.state_of(optimizer, parameter).values():
            if tensor.is_dist() and not tensor.process_mesh.process_ids:
                layout = convert.as_layout(tensor.shape, tensors.layout_of(parameter).mesh, [])
                parameters.replace_value(tensor, tensors.wrap(memory.detached(tensor), layout))


def obstacle(optimizer: Any) -> str | None:
    """Why this optimizer's state cannot be told apart by parameter, if it cannot."""
    inner, wrapper = optimizers.inner_of(optimizer), optimizer
    fusion = sys.modules.get(_FULLY_SHARD_FUSION)
    if fusion is not None and fusion.get_fsdp_context() is not None:
        return "fully_shard fuses its state into flat buffers. Pass it enable_tensor_fusion_and_overlap=False"
    if optimizers.fuses_tensors(optimizer):
        return "tensor fusion puts its state into flat buffers. Switch enable_tensor_fusion off"
    remedy = "Leave it out, and use paddle.save on its state_dict"
    while wrapper is not None:
        if (name := type(wrapper).__name__) in _STATE_ELSEWHERE:
            return f"a {name} holds state beside that of its parameters. {remedy}"
        wrapper = vars(wrapper).get("_inner_opt")
    if type(inner).state_dict is not paddle.optimizer.Optimizer.state_dict:
        return f"a {type(inner).__name__} has a state_dict of its own, not keyed by parameter. {remedy}"
    owners = {
        tensor.name
        for p in optimizers.parameters_of(inner)
        for tensor in (p, optimizers.master_of(inner, p))
        if tensor is not None
    }
    if strays := [name for held in inner._accumulators.values() for name in held if name not in owners]:
        return f"it has state for {strays[0]!r}, a fused buffer or else not one of its parameters. {remedy}"
    return None
