"""Creating an optimizer's state shard by shard.

The optimizer's own code still decides which tensors it needs, with which dtypes, values and names. Only the
two methods through which it allocates them are replaced.
"""

import contextlib
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import paddle
from paddle.base import core, unique_name
from paddle.base.layer_helper import LayerHelper
from paddle.optimizer import SGD, Adam, Momentum

from ..errors import LayoutError
from ..fill import formulas, kernels, scalars
from ..params import lazy, optimizers
from ..runtime import convert, devices, memory, tensors, version

# Copies a value in any layout into a tensor. That may communicate, so it comes from the layer above.
Assign = Callable[[paddle.Tensor, Any], None]
_WITHOUT_RULE = (Momentum,) if version.NUMBERS >= (3,) else (Momentum, SGD, Adam)
_METHODS = ("_add_accumulator", "_create_master_weight")


def create(optimizer: Any, parameters: Sequence[paddle.Tensor], assign: Assign) -> None:
    """Create the state that these parameters lack."""
    inner = optimizers.inner_of(optimizer)
    if inner.helper is None:
        inner.helper = LayerHelper(type(inner).__name__)
    block = paddle.base.framework.default_main_program().global_block()
    groups = {
        id(p): group for group in inner._param_groups if isinstance(group, dict) for p in group["params"]
    }
    with paddle.no_grad():
        for parameter in parameters:
            maker = _Maker(optimizer, parameter, assign)
            attributes = vars(inner)
            own = {name: attributes[name] for name in _METHODS if name in attributes}
            attributes.update(zip(_METHODS, (maker.accumulator, maker.master), strict=True))
            try:
                # A group may have betas of its own, with which their powers start.
                group = groups.get(id(parameter))
                inner._create_accumulators(block, group | {"params": [parameter]} if group else [parameter])
            finally:
                for name in _METHODS:
                    del attributes[name]
                attributes.update(own)


def update_shards_locally(optimizer: Any, shard_for: Callable[[paddle.Tensor, paddle.Tensor], Any]) -> None:
    """For optimizers whose operator has no sharding rule: it would gather its inputs whole, or mislabel them.

    `shard_for(parameter, gradient)` gives the part of a gradient that belongs to this rank's shard.
    """
    inner = optimizers.inner_of(optimizer)
    has_rule = all(type(inner)._append_optimize_op is not kind._append_optimize_op for kind in _WITHOUT_RULE)
    if has_rule and not any(map(_is_partial, optimizers.parameters_of(inner))):
        return

    def update(self: Any, block: Any, given: Any) -> Any:
        parameter, gradient = given["params"] if isinstance(given, dict) else given
        if _is_partial(parameter):
            # Some operators reduce it themselves. In the others every addend would take the whole step.
            gradient_spec = tensors.spec_of(parameter).of_gradient
            reduced = gradient_spec.unallocated(memory.dtype_of(parameter))
            local = shard_for(reduced, parameter)
            parameter._set_impl(reduced if local is None else gradient_spec.wrap(local))
        held = (
            [parameter, *optimizers.state_of(self, parameter).values()] if tensors.is_dist(parameter) else []
        )
        if has_rule or not held or not all(map(tensors.is_dist, (gradient, *held))) or not _alike(held):
            return type(self)._append_optimize_op(self, block, given)
        pair = parameter, shard_for(parameter, gradient)
        if pair[1] is None or (0 in memory.shape_of(parameter) and not isinstance(self, Adam)):
            return None
        with _as_local(held):
            return type(self)._append_optimize_op(
                self, block, given | {"params": pair} if isinstance(given, dict) else pair
            )

    vars(inner).setdefault("_append_optimize_op", types.MethodType(update, inner))


def _is_partial(parameter: Any) -> bool:
    return tensors.is_dist(parameter) and any(placement.is_partial() for placement in parameter.placements)


def _alike(held: Sequence[paddle.Tensor]) -> bool:
    """Whether each has the first's layout, or is a replicated scalar such as a power of beta."""
    layouts = list(map(tensors.layout_of, held))
    return all(
        each.matches(layouts[0].reduced) or (each.shape == (1,) and not each.shard_axes) for each in layouts
    )


@contextlib.contextmanager
def _as_local(held: Sequence[paddle.Tensor]) -> Iterator[None]:
    """Inside, each of these DistTensors is its own shard."""
    originals = [paddle.Tensor() for _ in held]
    for original, tensor in zip(originals, held, strict=True):
        original._set_impl(tensor)
        tensor._set_impl(tensors.local_of(original))
    try:
        yield
    finally:
        for original, tensor in zip(originals, held, strict=True):
            tensor._set_impl(original)


class _Maker:
    """Allocates the state of one parameter."""

    def __init__(self, optimizer: Any, parameter: paddle.Tensor, assign: Assign) -> None:
        self.optimizer, self.parameter, self.assign = optimizer, parameter, assign
        self.inner = optimizers.inner_of(optimizer)
        self.stock_accumulator, self.stock_master = (getattr(self.inner, name) for name in _METHODS)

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
        held = tensors.spec_for(optimizers.state_layout(self.optimizer, tensors.layout_of(parameter)))
        # That of a lazy parameter gets its memory and its values when the parameter does.
        master = held.unallocated(np.dtype(np.float32))
        if given is not None or not lazy.is_lazy(parameter):
            self.assign(master, parameter if given is None else given)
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
            layout = convert.as_layout(shape, layout.mesh, [])
        on_host = place == "cpu" or isinstance(place, core.CPUPlace)
        held = tensors.spec_for(layout)
        tensor = held.allocate(dtype, devices.HOST if on_host else devices.device_of(self.parameter))
        if held.box is not None:
            kernels.fill(
                held.unwrap(tensor), layout, formulas.Constant(scalars.as_element(float(value), dtype))
            )
        return tensor

    def _restore(self, tensor: paddle.Tensor, name: str) -> None:
        """Take the value that `set_state_dict` left for a tensor that did not exist yet."""
        waiting = self.inner._accumulators_holder
        if waiting:
            if name not in waiting:
                raise LayoutError(
                    f"the state given to the optimizer's set_state_dict has no {name!r}. Paddle keys it by "
                    "internal names, which depend on the order of creation; checkpoint.load does not."
                )
            self.assign(tensor, waiting.pop(name))
