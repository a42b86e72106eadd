"""shard_tensor, dtensor_from_fn and dtensor_from_callback in a program."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle.distributed.auto_parallel import interface

from ..eager import from_callback as eager
from ..eager import sharding
from ..eager.boundary import gradient_rule
from ..eager.from_fn import shard_result_of
from ..errors import UnsupportedError
from ..fill.factories import FactoryCall, read_factory_call
from ..layout import Layout, Mesh, Placements, Sharding
from ..runtime import convert, hooks, modes, tensors
from ..runtime.devices import Device
from . import constants, crossing, parameters, programs, values
from .boundary import reshard
from .values import Value


def shard_tensor(
    data: Any,
    mesh: Mesh,
    placements: Placements,
    dtype: np.dtype | None = None,
    device: Device | None = None,
    stop_gradient: bool | None = None,
) -> Value:
    if programs.is_legacy():
        programs.refuse_plain_to_static()
        result = _annotate(_as_variable(data, None if dtype is None else dtype.name), mesh, placements)
    else:
        programs.require_distributed_pir()
        data = values.captured(data)
        if values.is_value(data):
            result = _shard_value(data, mesh, placements, dtype)
        else:
            with modes.dygraph(), paddle.no_grad():
                constant = sharding.shard_tensor(data, mesh, placements, dtype, device)
            result = constants.from_tensor(constant, "shard_tensor")
    if stop_gradient is not None:
        result.stop_gradient = bool(stop_gradient)
    return result


def _shard_value(value: Value, mesh: Mesh, placements: Placements, dtype: np.dtype | None) -> Value:
    hooks.STEPS.enable()
    if not value.is_dist():
        values.require_dense(value)
    layout = values.static_layout(value.shape, mesh, placements)
    dtype = values.dtype_of(value) if dtype is None else dtype
    # Under to_static the parameters and feeds are dygraph's, whose layouts are not the program's to change.
    owns_leaves = not programs.is_converting()
    if owns_leaves and values.made_by(value, "builtin.parameter") and not value.is_dist():
        value = parameters.shard(value, layout)
    elif owns_leaves and values.made_by(value, "pd_op.data") and value.use_empty() and not value.is_dist():
        values.distribute_leaf(value, layout)
    elif values.layout_or_none(values.replicated_if_parameter(value, mesh)):
        value = reshard(value, mesh, placements, "shard_tensor")
    else:
        value = crossing.moved(value, values.static_layout(value.shape, mesh, ()), layout, "shard_tensor")
    return value if dtype == values.dtype_of(value) else _cast(value, layout, dtype.name)


def _cast(value: Value, layout: Layout, dtype: str) -> Value:
    """Piece by piece, since Paddle's cast would reduce a Partial."""
    piece = crossing.to_piece(value, "data", layout.mesh, lambda: gradient_rule(layout, None), "shard_tensor")
    return crossing.from_piece(piece.value.astype(dtype), "data", layout, "shard_tensor")


def from_callback(
    callback: Callable[[tuple[slice, ...]], Any], layout: Layout, dtype: np.dtype | None
) -> Value:
    programs.require_distributed_pir()
    with modes.dygraph():
        constant = eager.from_callback(callback, layout, dtype)
    return constants.from_tensor(constant, "dtensor_from_callback")


def from_fn(fn: Callable[..., Any], target: Sharding, args: Sequence[Any], kwargs: dict[str, Any]) -> Value:
    if programs.is_legacy():
        programs.refuse_plain_to_static()
        variable = _as_variable(fn(*args, **kwargs))
        return _annotate(
            variable, target.mesh, values.static_layout(*target.with_shape(variable.shape)).placements
        )
    programs.require_distributed_pir()
    call = _factory_call(fn, args, kwargs)
    if call is None:
        return _shard_result(values.captured(programs.converted(fn)(*args, **kwargs)), target)
    layout = values.static_layout(*target.with_shape(call.shape))
    result = constants.from_formula(call.formula, layout, call.dtype, "dtensor_from_fn", call.seed)
    result.stop_gradient = not call.requires_grad
    return result


def _factory_call(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> FactoryCall | None:
    """None if the result depends on a value of the program, other than on the known shape of one."""
    if isinstance(fn, functools.partial):
        return _factory_call(fn.func, (*fn.args, *args), {**fn.keywords, **kwargs})

    def model(item: Any) -> Any:
        return values.stand_in(item) if values.is_value(item) and -1 not in item.shape else item

    with modes.dygraph():
        if getattr(fn, "__name__", "").endswith("_like"):
            args = [*map(model, args[:1]), *args[1:]]
            kwargs = {key: model(item) if key in ("x", "input") else item for key, item in kwargs.items()}
        if any(map(values.is_value, paddle.utils.flatten([list(args), kwargs]))):
            return None
        return read_factory_call(fn, args, kwargs)


def _shard_result(whole: Any, target: Sharding) -> Value:
    if not values.is_value(whole):
        with modes.dygraph():
            constant = shard_result_of(lambda: whole, target)
        return constants.from_tensor(constant, "dtensor_from_fn")
    layout = values.static_layout(*target.with_shape(whole.shape))
    if whole.is_dist() or values.made_by(whole, "builtin.parameter"):
        return _shard_value(whole, layout.mesh, layout.placements, None)

    # A random factory differs between ranks, and the lowest rank's result is the one that counts.
    def agreed(local: paddle.Tensor, _: paddle.Tensor) -> paddle.Tensor:
        return tensors.local_of(shard_result_of(lambda: local, target))

    source = values.static_layout(whole.shape, layout.mesh, ())
    return crossing.moved(whole, source, layout, "dtensor_from_fn", run=agreed)


def _as_variable(data: Any, dtype: Any = None) -> Any:
    if isinstance(data, paddle.static.Variable):
        return data if dtype is None else data.astype(dtype)
    return paddle.to_tensor(convert.as_array(data) if isinstance(data, paddle.Tensor) else data, dtype)


def _annotate(variable: Any, mesh: Mesh, placements: Placements) -> Any:
    """In the IR before PIR, a layout is an annotation of the Variable, which Paddle's planner reads."""
    layout = values.static_layout(variable.shape, mesh, placements)
    if layout.partials:
        raise UnsupportedError(
            f"a legacy static program has no {next(iter(layout.partials.values()))}. "
            "Use Shard or Replicate, or set FLAGS_enable_pir_api=1 on Paddle 3."
        )
    if values.uneven_axes(layout):
        raise UnsupportedError(
            f"a legacy static program cannot split {layout} unevenly. "
            "Pad the dim, or set FLAGS_enable_pir_api=1 on Paddle 3."
        )
    specs = [mesh.names[axes[0]] if axes else None for axes in layout.dim_axes]
    return interface.shard_tensor(variable, convert.to_paddle_mesh(mesh), specs)
