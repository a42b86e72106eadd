"""What Paddle calls an optimizer's tensors in its files, and the state that belongs to no parameter."""

import contextlib
import copy
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import paddle
from paddle.base import unique_name

from ..errors import kind_of
from ..runtime import convert, memory, tensors, version
from . import optimizers

_FULLY_SHARD_FUSION = "paddle.distributed.auto_parallel.fully_shard_fusion"
_STATE_TABLES = (
    "_accumulators",
    "_accumulators_holder",
    "_master_weights",
    "_opti_name_list",
    "_already_create_accumulator",
    "_already_create_accumulater",
)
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
                layout = convert.layout_from(tuple(tensor.shape), tensors.layout_of(parameter).mesh, ())
                tensor._set_impl(tensors.wrap(memory.detached(tensor), layout))


@contextlib.contextmanager
def undoable(optimizer: Any, undo: contextlib.ExitStack) -> Iterator[None]:
    """Put on `undo` what takes away the state that the block creates, and frees its automatic names."""
    inner = optimizers.inner_of(optimizer)
    attributes, counts = vars(inner), unique_name.generator.ids
    before = {name: copy.copy(attributes[name]) for name in _STATE_TABLES if name in attributes}
    before["_accumulators"].update((kind, dict(held)) for kind, held in inner._accumulators.items())
    undo.callback(attributes.update, before)
    counts_before = dict(counts)
    try:
        yield
    finally:
        # Paddle's set_state_dict looks for `..._moment1_0`, and would not find a second `..._moment1_1`.
        taken = {key: counts_before.get(key, 0) for key, n in counts.items() if n != counts_before.get(key)}
        undo.callback(counts.update, taken)


def finish_restoring(stateful: Any) -> None:
    """The state of CosineAnnealingWarmRestarts lacks its place in the cycle, which follows from the epoch."""
    scheduler = stateful
    restarts = getattr(paddle.optimizer.lr, "CosineAnnealingWarmRestarts", ())
    if isinstance(stateful, restarts) and "T_cur" not in scheduler.state_dict():
        place, length = scheduler.last_epoch, scheduler.T_0
        while place >= length:
            place, length = place - length, length * scheduler.T_mult
        scheduler.T_cur, scheduler.T_i = place, length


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
        return f"{kind_of(inner)} has a state_dict of its own, not keyed by parameter. {remedy}"
    owners = {
        tensor.name
        for p in optimizers.parameters_of(inner)
        for tensor in (p, optimizers.master_of(inner, p))
        if tensor is not None
    }
    if strays := [name for held in inner._accumulators.values() for name in held if name not in owners]:
        return f"it has state for {strays[0]!r}, a fused buffer or else not one of its parameters. {remedy}"
    return None
