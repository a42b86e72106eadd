"""dist.to_static: on CPU ranks, with uneven shards, and with state that arrives in another layout."""

import os
import warnings
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import paddle
from paddle.base import framework
from paddle.base.libpaddle import pir
from paddle.distributed.auto_parallel import api

from ..eager.assigning import set_value
from ..eager.boundary import full_tensor
from ..eager.sharding import shard_tensor
from ..errors import ArgumentTypeError, LayoutError, UnsupportedError
from ..fill import shards
from ..params import drift, optimizers, updates
from ..runtime import convert, devices, hooks, memory, modes, native, tensors, version, world
from ..runtime.modes import eager_entry_point
from ..runtime.patcher import Patcher
from ..runtime.rebinding import wrap_everywhere
from ..storage.limits import listed
from . import dist_model, steps, values
from .lowering import operands, passes
from .operators import control_flow, draws, gate

# Where a DistModel keeps its optimizer's dygraph state until the program exists.
_CARRIED = "_state_from_dygraph"


@hooks.TO_STATIC.implement
def _apply(patcher: Patcher) -> None:
    if not version.HAS_DISTRIBUTED_PIR:
        return
    from paddle.distributed.auto_parallel.static import engine, helper, pir_pass, process_group, utils

    passes.reshard_by_steps(patcher, lambda: not devices.current().is_host)
    patcher.wrap(pir, "apply_dist2dense_pass", lambda stock, program: passes.make_dense(program, stock))
    native.load().route_programs(pir.Value, values.is_dist, framework.global_var, gate.append)
    patcher.set(pir.Value, "_is_initialized", lambda value: True)  # `item` asks it of a distributed value
    wrap_everywhere(patcher, (utils,), "_complete_op_dist_attr", passes.complete_meshes)
    patcher.wrap(paddle.static.nn.control_flow, "cf_yield", control_flow.yield_alike)
    patcher.wrap(engine.Engine, "_parallel_pir", _run_passes)
    patcher.wrap(engine, "apply_partition_pass", _partition)
    patcher.wrap(engine, "remove_unuseful_comm_op_pass", passes.with_erasable_ops)
    patcher.wrap(pir_pass.RemovePasses, "remove_other_rank_op_pass", _remove_other_ranks_ops)
    patcher.wrap(process_group.ProcessGroup, "instantiate", _instantiate)
    patcher.wrap(helper, "get_world_process_group", _world_group)
    patcher.wrap(helper.ProgramHelper, "init_pir", _hand_over_parameters)
    patcher.wrap(api.DistModel, "__init__", _create)
    patcher.wrap(api.DistModel, "train", _train)
    patcher.wrap(api.DistModel, "eval", _after_train)
    patcher.wrap(api.DistModel, "predict", _after_train)
    patcher.wrap(api.DistModel, "__call__", _call)
    patcher.wrap(api.DistModel, "set_state_dict", _set_state_dict)
    patcher.wrap(api.DistModel, "_build_distributed_state_dict", _label_state)


def _needs_no_groups() -> bool:
    """On CPUs every collective of a PIR program becomes a step."""
    return devices.current().is_host and bool(paddle.framework.use_pir_api())


def _instantiate(stock: Any, self: Any) -> None:
    if not _needs_no_groups():
        stock(self)


def _world_group(stock: Any) -> Any:
    # Its caller only decides whether to run a barrier, which has no CPU kernel.
    return SimpleNamespace(nranks=1) if _needs_no_groups() else stock()


def _run_passes(stock: Any, self: Any, mode: str) -> None:
    draws.draw_keys_first(self._fwd_main_progs[mode])
    with gate.standing_aside():
        stock(self, mode)


def _partition(stock: Any, program: Any) -> None:
    operands.gather_where_rules_err(program)
    stock(program)


def _remove_other_ranks_ops(stock: Any, program: Any) -> None:
    passes.mark_other_ranks_ops(program)
    stock(program)


def _hand_over_parameters(stock: Any, self: Any, *args: Any) -> None:
    """A parameter that the forward does not use stays with the layer. Paddle raises a KeyError, or frees it."""
    eager, symbolic = self.concrete_program.parameters
    used = [pair for pair in zip(eager, symbolic, strict=True) if not pair[1].use_empty()]
    eager[:], symbolic[:] = [pair[0] for pair in used], [pair[1] for pair in used]
    stock(self, *args)


def _create(
    stock: Any,
    self: Any,
    layer: Any,
    loader: Any,
    loss: Any = None,
    optimizer: Any = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    values.refuse_fused_tensors([*layer.parameters(), *layer.buffers()])
    if not paddle.framework.use_pir_api():
        stock(self, layer, loader, loss, optimizer, *args, **kwargs)
        return
    carried = dist_model.take_dygraph_state(optimizer) if optimizers.is_optimizer(optimizer) else {}
    # Under the launcher Paddle starts fleet, whose gloo groups no step needs, and which fail on some versions.
    pod = os.environ.pop("POD_NAME", None) if _needs_no_groups() and world.size() > 1 else None
    try:
        stock(self, layer, loader, loss, optimizer, *args, **kwargs)
    finally:
        if pod is not None:
            os.environ["POD_NAME"] = pod
    vars(self)[_CARRIED] = carried


def _train(stock: Any, self: Any) -> None:
    if self._engine._has_prepared["train"] or not self._in_pir_mode:
        stock(self)
        return
    pipeline = self._engine._strategy.pipeline
    if pipeline.enable and pipeline.schedule_mode != "FThenB" and _needs_no_groups() and world.size() > 1:
        raise UnsupportedError(
            f"DistModel.train: the {pipeline.schedule_mode} schedule sends both ways at once, and a send on CPU "
            "ranks waits for its receiver. Rehearse with schedule_mode='FThenB', which gives the same numbers."
        )
    layer = dist_model.layer_of(self)
    stock(self)
    for parameter in layer.parameters():
        tensors.cancel_initializer(parameter)  # or one that has given its memory away would look lazy
    if carried := vars(self).pop(_CARRIED, None):
        state = dist_model.state_of(self)
        for key, own in layer.state_dict().items():
            for kind, value in carried.pop(own.name, {}).items():
                if kind in state.optimizer.get(key, ()):
                    _assign(state.optimizer[key][kind], value)


def _after_train(stock: Any, self: Any) -> None:
    """Only the training program gets the parameters and an executor, which the other two then use."""
    engine = self._engine
    can_train = engine._optimizer is not None and engine._loss is not None
    if engine._in_pir_mode and can_train and not engine._has_prepared["train"]:
        self.train()
    # Paddle would build these programs with dropout on, and with each batch's own statistics.
    layers = dist_model.layer_of(self).sublayers(include_self=True) if engine._in_pir_mode else []
    with Patcher() as patcher:
        for layer in layers:
            patcher.callback(setattr, layer, "training", layer.training)
            layer.training = False
        stock(self)


def _call(stock: Any, self: Any, *batch: Any) -> Any:
    if self._in_pir_mode and self._mode is not None and self._engine._executor is None:
        raise UnsupportedError(
            "DistModel: Paddle runs a PIR program only after it has built the one for training. "
            "Pass a loss and an optimizer to to_static, even to evaluate."
        )
    if self._in_pir_mode and self._mode == "predict":
        raise UnsupportedError(
            "DistModel: Paddle's PIR programs fetch only a loss, and so cannot predict. Save the DistModel, and load "
            "that into a Layer."
        )
    trained = [self] if self._mode == "train" else []
    updates.begin(trained)
    with steps.own_errors():
        result = stock(self, *batch)
    updates.end(trained)
    if self._in_pir_mode and self._mode == "train" and (step := drift.is_due(self)):
        with modes.dygraph():
            held = dist_model.persistent_tensors(self.dist_main_program("train"))
            drift.check([(held[name], None) for name in sorted(held)], step)
    return result


def _label_state(stock: Any, self: Any, pieces: dict[str, Any]) -> dict[str, paddle.Tensor]:
    """Paddle takes every piece for an even one, and so gives an uneven shard a wrong global shape."""
    if not self._in_pir_mode:
        return stock(self, pieces)
    with modes.dygraph():
        held = dist_model.persistent_tensors(self.dist_main_program(self._engine._mode))
        own = {name: held[name] for name in pieces if tensors.is_dist(held.get(name))}
        others = stock(self, {name: piece for name, piece in pieces.items() if name not in own})
    return {name: own[name] if name in own else others[name] for name in pieces}


def _set_state_dict(stock: Any, self: Any, state_dict: Any) -> None:
    if dist_model.obstacle(self):
        stock(self, state_dict)
    else:
        set_state_dict(self, state_dict)


@eager_entry_point
def set_state_dict(model: Any, state_dict: Any) -> None:
    if not isinstance(state_dict, Mapping):
        raise ArgumentTypeError(f"the state is {tensors.describe(state_dict)}. Pass a dict of tensors.")
    state = dist_model.state_of(model)
    targets = state.by_name | state.parameters
    # Sorted, so that ranks whose dicts are ordered differently still reshard in step.
    given = {key: state_dict[key] for key in sorted(state_dict.keys() & targets.keys())}
    given = {key: value if tensors.is_dist(value) else shards.as_whole(value) for key, value in given.items()}
    for key, value in given.items():
        _require_like(key, targets[key], value)
    assigned = {id(targets[key]) for key in given}
    for key, value in given.items():
        _assign(targets[key], value)
    for key, kinds in state.optimizer.items():
        master, parameter = kinds.get(optimizers.MASTER), state.parameters[key]
        if master is not None and id(parameter) in assigned and id(master) not in assigned:
            layout = tensors.layout_of(master)
            _assign(master, shard_tensor(parameter, layout.mesh, layout.placements, memory.dtype_of(master)))
    if unknown := [key for key, value in state_dict.items() if key not in given and _is_here(value)]:
        warnings.warn(f"set_state_dict: the DistModel has no tensors named:{listed(unknown)}", stacklevel=2)


def _is_here(value: Any) -> bool:
    return not tensors.is_dist(value) or tensors.has_values(value)


def _require_like(key: str, target: paddle.Tensor, value: Any) -> None:
    found, wanted = (
        f"{convert.as_dtype(each.dtype)} of shape {list(each.shape)}" for each in (value, target)
    )
    if found != wanted and _is_here(value):
        raise LayoutError(f"{key!r} is {found}, but the model's is {wanted}. Nothing was changed.")


def _assign(target: paddle.Tensor, value: Any) -> None:
    if tensors.is_dist(target):
        set_value(target, value)
    else:
        shards.overwrite(target, None, full_tensor(value) if tensors.is_dist(value) else value)
