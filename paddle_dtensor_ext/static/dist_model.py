"""A DistModel's state, which lives in the executor's scope, as tensors that alias it."""

import re
from typing import Any, NamedTuple

import paddle
import paddle.distributed as dist

from ..errors import UnsupportedError
from ..params import lazy, optimizers
from ..runtime import memory, tensors, version
from . import values


class State(NamedTuple):
    """What this rank holds. Each tensor that is written changes the model."""

    # By key in the layer's state_dict.
    parameters: dict[str, paddle.Tensor]
    # The optimizer's tensors, by those keys and then by kind.
    optimizer: dict[str, dict[str, paddle.Tensor]]
    # All of them by their names in the program.
    by_name: dict[str, paddle.Tensor]


def is_dist_model(item: Any) -> bool:
    return isinstance(item, getattr(dist.auto_parallel.api, "DistModel", ()))


def layer_of(model: Any) -> paddle.nn.Layer:
    return model._engine._model


def optimizer_of(model: Any) -> Any:
    """The innermost optimizer, or None."""
    optimizer = model._engine._optimizer
    return optimizers.inner_of(getattr(optimizer, "__dict__", {}).get("_optimizer", optimizer))


def is_taken_over(item: Any) -> bool:
    """Whether `item` is an optimizer that was given to `to_static`, which drops its parameters."""
    return optimizers.is_optimizer(item) and optimizers.inner_of(item)._parameter_list is None


def has_moved(tensor: paddle.Tensor) -> bool:
    """Whether a layer's tensor has given its memory to a DistModel."""
    if memory.has_data(tensor) or lazy.init_function_of(tensor) is not None:
        return False
    spec, variable = tensors.spec_or_none(tensor), paddle.static.global_scope().find_var(tensor.name)
    is_own = spec is None or spec.box is not None
    return is_own and variable is not None


def obstacle(model: Any) -> str | None:
    """Why the model's state cannot be told apart by parameter, if so."""
    if not getattr(model, "_in_pir_mode", False):
        remedy = "Set FLAGS_enable_pir_api=1" if version.HAS_DISTRIBUTED_PIR else "Use Paddle 3.0 or newer"
        return f"it is a legacy static program of Paddle {version.NAME}. {remedy}"
    engine = model._engine
    if getattr(engine, "fused_ffn_qkv", None) or getattr(
        engine._strategy.sharding, "enable_tensor_fusion", False
    ):
        return "its parameters are fused. Turn the fusion off, or pass its state_dict()"
    return None


def state_of(model: Any) -> State:
    """Builds the training program first, if that is yet to happen. Every rank calls it."""
    engine = model._engine
    if not engine._has_prepared["train"] and engine._optimizer is not None and engine._loss is not None:
        mode = model._mode
        model.train()
        getattr(model, mode or "train")()
    if reason := obstacle(model):
        raise UnsupportedError(f"the state of this DistModel cannot be reached: {reason}.")
    program = engine._pir_dist_main_progs.get("train")
    by_name = {} if program is None else persistent_tensors(program)
    parameters, keys_by_name = {}, {}  # type: ignore[var-annotated]
    for key, own in layer_of(model).state_dict().items():
        spec = tensors.spec_or_none(own)
        # What the program does not use stays with the layer, and another mesh's tensor has no data in either.
        if own.name in by_name or program is None or memory.has_data(own) or (spec and spec.box is None):
            parameters[key] = by_name.setdefault(own.name, own)
            keys_by_name.setdefault(own.name, []).append(key)
    state: dict[str, dict[str, paddle.Tensor]] = {}
    for name, (owner, kind) in _optimizer_names(optimizer_of(model), list(by_name)).items():
        for key in keys_by_name.get(owner, ()):
            state.setdefault(key, {})[kind] = by_name[name]
    return State(parameters, state, by_name)


def persistent_tensors(program: Any) -> dict[str, paddle.Tensor]:
    found, scope = {}, paddle.static.global_scope()
    for op in program.global_block().ops:
        attribute = {"builtin.parameter": "parameter_name", "pd_op.data": "name"}.get(op.name())
        if attribute is None or not op.result(0).persistable:
            continue
        name, value = op.str_attr(attribute), op.result(0)
        layout, variable = values.layout_or_none(value), scope.find_var(name)
        if variable is not None and (variable.get_tensor()._is_initialized() or 0 in value._local_shape):
            local = values.tensor_over(variable.get_tensor(), values.dtype_of(value))
            found[name] = local if layout is None else tensors.wrap(local, layout)
            found[name].name = name
    return found


def _optimizer_names(optimizer: Any, names: list[str]) -> dict[str, tuple[str, str]]:
    """The parameter's name and the kind of each optimizer tensor. Its own handles died in Paddle's passes."""
    if optimizer is None:
        return {}
    prefix = "" if optimizer._name is None else f"{optimizer._name}_"
    kinds = "|".join(map(re.escape, optimizer._accumulators)) or "(?!)"
    pattern = re.compile(rf"(.+?)(_fp32_master_\d+)?(?:_({kinds})_\d+)?")
    matches = [match for match in map(pattern.fullmatch, names) if match and (match[2] or match[3])]
    return {match[0]: (match[1], (match[3] or optimizers.MASTER).removeprefix(prefix)) for match in matches}


def take_dygraph_state(optimizer: Any) -> dict[str, dict[str, paddle.Tensor]]:
    """Empty an optimizer that has stepped or was loaded, which a program cannot be built on. By parameter name."""
    state = {p.name: optimizers.state_of(optimizer, p) for p in optimizers.parameters_of(optimizer)}
    if any(state.values()):
        inner = vars(optimizers.inner_of(optimizer))
        for table in (
            "_accumulators",
            "_master_weights",
            "_already_create_accumulator",
            "_learning_rate_map",
        ):
            inner.get(table, {}).clear()
    return {name: kinds for name, kinds in state.items() if kinds}
