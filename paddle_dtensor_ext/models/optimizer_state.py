"""Creating an optimizer's state shard by shard.

The optimizer's own code still decides which tensors it needs, with which dtypes, values and names. Only the
two methods through which it allocates them are replaced.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle.base import core, unique_name
from paddle.base.layer_helper import LayerHelper

from ..errors import LayoutError, UnsupportedError
from ..fill import formulas, scalars, shards
from ..params import lazy, optimizers
from ..runtime import convert, devices, hooks, tensors
from ..runtime.patcher import Patcher


def create_state(optimizer: Any, parameters: Sequence[paddle.Tensor] | None = None) -> None:
    """Create the state that is missing, without a step; by default, of all the parameters that it trains."""
    if optimizers.fuses_tensors(optimizer):
        raise UnsupportedError(
            "this optimizer fuses its tensors, and only its first step lays their state out. "
            "Switch tensor fusion off, or take a step first."
        )
    if parameters is None:
        parameters = [p for p in optimizers.parameters_of(optimizer) if not p.stop_gradient]
    inner = optimizers.inner_of(optimizer)
    if inner.helper is None:
        inner.helper = LayerHelper(type(inner).__name__)
    block = paddle.base.framework.default_main_program().global_block()
    groups = {
        id(p): group for group in inner._param_groups if isinstance(group, dict) for p in group["params"]
    }
    for parameter in parameters:
        with paddle.no_grad(), Patcher() as patcher:
            _allocate_shards(patcher, _Allocator(optimizer, parameter))
            # A group may have betas of its own, with which their powers start.
            group = groups.get(id(parameter))
            inner._create_accumulators(block, group | {"params": [parameter]} if group else [parameter])


@hooks.STATE_CREATION.implement
def _allocate_shards(patcher: Patcher, allocator: "_Allocator") -> None:
    patcher.set(allocator.inner, "_add_accumulator", allocator.accumulator)
    patcher.set(allocator.inner, "_create_master_weight", allocator.master)


def _assign(target: paddle.Tensor, value: Any) -> None:
    """`set_value`, but it casts."""
    spec, value = tensors.spec_of(target), value if tensors.is_dist(value) else shards.as_whole(value)
    if tuple(value.shape) != spec.layout.shape:
        raise LayoutError(
            f"the optimizer was given state of shape {list(value.shape)} where it needs {list(spec.layout.shape)}. "
            "Give set_state_dict the whole state of this model."
        )
    shards.overwrite(target, spec, value)


class _Allocator:
    """Allocates the state of one parameter."""

    def __init__(self, optimizer: Any, parameter: paddle.Tensor) -> None:
        self.optimizer, self.parameter = optimizer, parameter
        self.inner = optimizers.inner_of(optimizer)
        self.stock_accumulator, self.stock_master = (
            self.inner._add_accumulator,
            self.inner._create_master_weight,
        )

    def master(self, parameter: paddle.Tensor) -> paddle.Tensor:
        masters = self.inner._master_weights
        if not tensors.is_dist(parameter):
            if lazy.is_lazy(parameter) and parameter.name not in masters:
                masters[parameter.name] = master = paddle.Tensor()
                master._set_impl(paddle.base.framework.EagerParamBase(parameter.shape, paddle.float32))
                master.name = self.inner._gen_master_weight_var_name(parameter)
            return self.stock_master(parameter)
        given = masters.get(parameter.name)
        if tensors.is_dist(given):
            return given
        spec = tensors.spec_for(optimizers.state_layout(self.optimizer, tensors.layout_of(parameter)))
        # That of a lazy parameter gets its memory and its values when the parameter does.
        master = spec.unallocated(np.dtype(np.float32))
        if given is not None or not lazy.is_lazy(parameter):
            _assign(master, parameter if given is None else given)
        master.name = getattr(given, "name", None) or self.inner._gen_master_weight_var_name(parameter)
        masters[parameter.name] = master
        return master

    def accumulator(
        self,
        name: str,
        param: paddle.Tensor,
        dtype: Any = None,
        fill_value: float = 0.0,
        shape: Sequence[int] | None = None,
        type: Any = None,
        device: Any = None,
    ) -> paddle.Tensor:
        """Paddle's signature. `param` is the parameter or its master weight."""
        inner = self.inner
        kind = name if inner._name is None else f"{inner._name}_{name}"
        if param.name in inner._accumulators.get(kind, ()):
            return inner._accumulators[kind][param.name]
        function = optimizers.shard_function_of(self.optimizer)
        if not tensors.is_dist(param) or optimizers.stage_of(function) is None:
            tensor = self.stock_accumulator(name, param, dtype, fill_value, shape, type, device)
            if optimizers.stage_of(function) is not None:
                return tensor
            # Only running the user's function tells which layout it wants.
            tensor_name, tensor = tensor.name, function(kind, self.parameter, tensor)
        else:
            tensor_name = unique_name.generate(f"{param.name}_{kind}")
            tensor = self._filled(shape, convert.as_dtype(dtype or param.dtype), fill_value, device)
            self._restore(tensor, tensor_name)
            inner._opti_name_list.append(tensor_name)
            if hasattr(inner, "need_refuse"):
                inner.need_refuse()
        tensor.name, tensor.persistable = tensor_name, True
        inner._accumulators[kind][param.name] = tensor
        return tensor

    def _filled(
        self, shape: Sequence[int] | None, dtype: np.dtype, value: float, place: Any
    ) -> paddle.Tensor:
        layout = tensors.layout_of(self.parameter)
        if shape is None:
            layout = optimizers.state_layout(self.optimizer, layout)
        else:
            layout = convert.layout_from(tuple(shape), layout.mesh, ())
        on_host = place == "cpu" or isinstance(place, core.CPUPlace)
        device = devices.HOST if on_host else devices.device_of(self.parameter)
        return shards.create(
            layout, dtype, device, formulas.Constant(scalars.as_element(float(value), dtype))
        )

    def _restore(self, tensor: paddle.Tensor, name: str) -> None:
        """Take the value that `set_state_dict` left for a tensor that did not exist yet."""
        waiting = self.inner._accumulators_holder
        if waiting:
            if name not in waiting:
                raise LayoutError(
                    f"the state given to the optimizer's set_state_dict has no {name!r}. Paddle keys it by "
                    "internal names, which depend on the order of creation; checkpoint.load does not."
                )
            _assign(tensor, waiting.pop(name))
