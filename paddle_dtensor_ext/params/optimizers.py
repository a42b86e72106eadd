"""Paddle's optimizers from outside: which are alive, what state they hold, and in which layouts.

Every function takes a plain optimizer or a wrapper such as `dist.shard_optimizer`'s. None takes a step.
"""

import weakref
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel import api
from paddle.optimizer import Optimizer

from ..errors import LayoutError
from ..layout import Layout
from ..runtime import convert, hooks, introspection, version
from ..runtime.patcher import Patcher

MASTER = "master_weight"


def inner_of(optimizer: Any) -> Any:
    """The optimizer that holds the state."""
    while "_inner_opt" in getattr(optimizer, "__dict__", ()):
        optimizer = vars(optimizer)["_inner_opt"]
    return optimizer


def is_optimizer(value: Any) -> bool:
    return isinstance(inner_of(value), Optimizer)


def parameters_of(optimizer: Any) -> list[paddle.Tensor]:
    """Those of all its groups, frozen ones included."""
    groups = vars(inner_of(optimizer)).get("_param_groups") or ()
    return [p for group in groups for p in (group["params"] if isinstance(group, dict) else [group])]


def group_of(optimizer: Any, params_grads: Any, last: int) -> int:
    """The number of the group that Paddle passes on after group `last`. AdamW does not tell it."""
    if not isinstance(params_grads, dict):
        return 0
    groups, pairs = inner_of(optimizer)._param_groups, params_grads["params"]
    numbers = [(last + ahead) % len(groups) for ahead in range(1, len(groups) + 1)]
    holding = (n for n in numbers if pairs and any(p is pairs[0][0] for p in groups[n]["params"]))
    return next(holding, numbers[0])


def master_of(optimizer: Any, parameter: paddle.Tensor) -> paddle.Tensor | None:
    return vars(inner_of(optimizer)).get("_master_weights", {}).get(parameter.name)


def state_of(optimizer: Any, parameter: paddle.Tensor) -> dict[str, paddle.Tensor]:
    """The tensors that exist for `parameter` now, by kind: MASTER, "moment1", "beta1_pow_acc", "velocity"..."""
    inner, master = inner_of(optimizer), master_of(optimizer, parameter)
    owner = parameter.name if master is None else master.name
    prefix = "" if inner._name is None else f"{inner._name}_"
    state = {
        kind.removeprefix(prefix): held[owner] for kind, held in inner._accumulators.items() if owner in held
    }
    return state if master is None else {MASTER: master, **state}


def names_with_state(optimizer: Any) -> set[str]:
    """The optimizer's own record of the parameters whose state it has created."""
    spelling = "_already_create_accumulator" if version.NUMBERS >= (3,) else "_already_create_accumulater"
    return vars(inner_of(optimizer)).get(spelling, set())


def scheduler_of(optimizer: Any) -> Any:
    """Its LRScheduler, or None for a fixed rate."""
    rate = inner_of(optimizer)._learning_rate
    return rate if isinstance(rate, paddle.optimizer.lr.LRScheduler) else None


def holders_of(parameters: Iterable[paddle.Tensor]) -> list[Any]:
    """The live optimizers, unwrapped, that hold any of these very parameters."""
    wanted = set(map(id, parameters))
    return [each for each in _live() if not wanted.isdisjoint(map(id, parameters_of(each)))]


def masters_of(parameter: paddle.Tensor) -> list[paddle.Tensor]:
    """Its master weight in each live optimizer that has one."""
    masters = []
    for optimizer in _live():
        master = master_of(optimizer, parameter)
        if isinstance(master, paddle.Tensor) and any(held is parameter for held in parameters_of(optimizer)):
            masters.append(master)
    return masters


_optimizers: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def _live() -> list[Any]:
    hooks.LIVE_OPTIMIZERS.enable()
    return [each for each in _optimizers.values() if inner_of(each) is each]


@hooks.LIVE_OPTIMIZERS.implement
def _register_optimizers(patcher: Patcher) -> None:
    """Not in `__init__`, which AdamW and copies skip, nor in `__new__`, which Python cannot take off again."""

    def set_attribute(optimizer: Any, name: str, value: Any) -> None:
        _optimizers[id(optimizer)] = optimizer
        super(Optimizer, optimizer).__setattr__(name, value)

    def set_state(optimizer: Any, state: Any) -> None:
        _optimizers[id(optimizer)] = optimizer
        if inherited := getattr(super(Optimizer, optimizer), "__setstate__", None):
            inherited(state)
            return
        for part in state if isinstance(state, tuple) else [state]:  # the second holds slots
            for name, value in (part or {}).items():
                object.__setattr__(optimizer, name, value)

    _optimizers.update(introspection.instances_of(Optimizer))
    patcher.set(Optimizer, "__setattr__", set_attribute)
    patcher.set(Optimizer, "__setstate__", set_state)


def rename(optimizer: Any, old: str, new: str) -> None:
    """Follow a parameter that was renamed. Its state gets the names that it would be created with now."""
    inner, owners = inner_of(optimizer), {old: new}
    masters = vars(inner).get("_master_weights", {})
    if old in masters:
        master = masters[new] = masters.pop(old)
        owners = {master.name: new + master.name.removeprefix(old)}
        master.name = owners[master.name]
    for before, after in owners.items():
        for held in inner._accumulators.values():
            if before in held:
                tensor = held[after] = held.pop(before)
                tensor.name = after + tensor.name.removeprefix(before)
    for key in [key for key in inner._accumulators_holder if key.startswith(f"{old}_")]:
        inner._accumulators_holder[new + key.removeprefix(old)] = inner._accumulators_holder.pop(key)
    created = names_with_state(inner)
    if old in created:
        created.remove(old)
        created.add(new)


def shard_function_of(optimizer: Any) -> Any:
    """The `shard_fn` that `dist.shard_optimizer` was given, or None."""
    function = getattr(optimizer, "_shard_fn", None) or vars(inner_of(optimizer)).get("_shard_fn")
    return None if type(function).__name__ == "_ShardingStage0" else function


def stage_of(shard_function: Any) -> int | None:
    """1 to 3 for Paddle's sharding stages, 0 for no function, and None for one of the user's."""
    for stage in (1, 2, 3):
        kind = getattr(dist, f"ShardingStage{stage}", None)
        if kind and isinstance(shard_function, kind) and type(shard_function).__call__ is kind.__call__:
            return stage
    return 0 if shard_function is None else None


def fuses_tensors(optimizer: Any) -> bool:
    """Whether its state belongs to slices of fused buffers, which the first step lays out."""
    return bool(getattr(shard_function_of(optimizer), "enable_tensor_fusion", False))


def state_layout(optimizer: Any, layout: Layout) -> Layout:
    """The layout of the moments and the master weight of a parameter that has `layout`."""
    return sharded_by_stage(layout.reduced, shard_function_of(optimizer))


def sharded_by_stage(layout: Layout, function: Any) -> Layout:
    stage = stage_of(function)
    if not stage or (stage == 3 and layout.shard_axes):
        return layout
    leaves_single_rows = version.NUMBERS >= (3, 2)
    return layout if leaves_single_rows and layout.shape[:1] == (1,) else sharded_further(layout, function)


def sharded_further(layout: Layout, stage: Any) -> Layout:
    """`layout`, also split over the mesh axis of a sharding stage, by Paddle's own rule."""
    if len(layout.shard_axes) > 1:
        raise LayoutError(
            f"Paddle's sharding stages cannot split {layout} further. Shard a parameter on one mesh axis at most."
        )
    stand_in = SimpleNamespace(
        placements=convert.to_paddle_placements(layout.placements), ndim=len(layout.shape)
    )
    placements = api.get_placement_with_sharding(stand_in, stage._sharding_axis)
    return convert.layout_from(layout.shape, layout.mesh, convert.as_placements(placements))
