"""shard_tensor, dtensor_from_fn and dtensor_from_callback in a program."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import paddle

from .. import eager as eager_creation
from ..api.creation import Target, split_target
from ..eager import sharding
from ..eager.from_fn import shard_result_of
from ..errors import ArgumentTypeError
from ..fill.factories import FactoryCall, read_factory_call
from ..layout import Layout, Mesh, Placements
from ..runtime import convert, tensors
from . import constants, crossing, legacy, parameters, programs, steps, values
from .boundary import reshard_to
from .values import Value


def shard_tensor(
    data: Any,
    mesh: Any,
    placements: Sequence[Any],
    dtype: Any = None,
    place: Any = None,
    stop_gradient: bool | None = None,
) -> Value:
    mesh, placed = convert.as_mesh(mesh), convert.as_placements(placements)
    if programs.is_legacy():
        programs.refuse_plain_to_static()
        result = legacy.annotate(legacy.as_variable(data, dtype), mesh, placed)
    else:
        programs.require_distributed_pir()
        data = values.captured(data)
        if values.is_value(data):
            result = _shard_value(data, mesh, placed, dtype)
        else:
            with programs.dygraph(), paddle.no_grad():
                constant = sharding.shard_tensor(data, mesh, placed, dtype, place)
            result = constants.from_tensor(constant, "shard_tensor")
    if stop_gradient is not None:
        result.stop_gradient = bool(stop_gradient)
    return result


def _shard_value(value: Value, mesh: Mesh, placements: Placements, dtype: Any) -> Value:
    steps.hook_into_paddle()
    if not value.is_dist():
        values.require_dense(value)
    layout = values.static_layout(value.shape, mesh, placements)
    dtype = values.dtype_of(value) if dtype is None else convert.as_dtype(dtype)
    # Under to_static the parameters and feeds are dygraph's, whose layouts are not the program's to change.
    owns_leaves = not programs.is_converting()
    if owns_leaves and values.made_by(value, "builtin.parameter") and not value.is_dist():
        value = parameters.shard(value, layout)
    elif owns_leaves and values.made_by(value, "pd_op.data") and value.use_empty() and not value.is_dist():
        values.distribute_leaf(value, layout)
    elif values.layout_or_none(values.replicated_if_parameter(value, mesh)):
        value = reshard_to(value, mesh, placements, "shard_tensor")
    else:
        value = crossing.moved(value, values.static_layout(value.shape, mesh, ()), layout, "shard_tensor")
    return value if dtype == values.dtype_of(value) else _cast(value, layout, dtype.name)


def _cast(value: Value, layout: Layout, dtype: str) -> Value:
    """Piece by piece, since Paddle's cast would reduce a Partial."""
    placements, function = layout.placements, "shard_tensor"
    piece = crossing.to_piece(
        value, "data", layout.mesh, placements, lambda: placements, function, check=False
    )
    return crossing.from_piece(piece.value.astype(dtype), "data", layout, lambda: 1, function, check=False)


def dtensor_from_callback(*args: Any, **kwargs: Any) -> Value:
    programs.require_distributed_pir()
    with programs.dygraph():
        constant = eager_creation.dtensor_from_callback(*args, **kwargs)
    return constants.from_tensor(constant, "dtensor_from_callback")


def dtensor_from_fn(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Value:
    if not callable(fn):
        raise ArgumentTypeError(f"fn is {tensors.describe(fn)}. Pass a factory itself, such as paddle.zeros.")
    target, args, kwargs = split_target(args, kwargs)
    if programs.is_legacy():
        programs.refuse_plain_to_static()
        variable = legacy.as_variable(fn(*args, **kwargs))
        return legacy.annotate(variable, target.mesh, _layout(target, variable.shape).placements)
    programs.require_distributed_pir()
    call = _factory_call(fn, args, kwargs)
    if call is None:
        return _shard_result(values.captured(programs.converted(fn)(*args, **kwargs)), target)
    layout = _layout(target, call.shape)
    result = constants.from_formula(call.formula, layout, call.dtype, "dtensor_from_fn", call.seed)
    result.stop_gradient = not call.requires_grad
    return result


def _layout(target: Target, shape: Sequence[int]) -> Layout:
    if target.dist_attr is not None:
        target.dist_attr.require_ndim(shape)
    return values.static_layout(shape, target.mesh, target.placements)


def _factory_call(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> FactoryCall | None:
    """None if the result depends on a value of the program, other than on the known shape of one."""
    if isinstance(fn, functools.partial):
        return _factory_call(fn.func, (*fn.args, *args), {**fn.keywords, **kwargs})

    def model(item: Any) -> Any:
        return values.stand_in(item) if values.is_value(item) and -1 not in item.shape else item

    with programs.dygraph():
        if getattr(fn, "__name__", "").endswith("_like"):
            args = [*map(model, args[:1]), *args[1:]]
            kwargs = {key: model(item) if key in ("x", "input") else item for key, item in kwargs.items()}
        if any(map(values.is_value, paddle.utils.flatten([list(args), kwargs]))):
            return None
        return read_factory_call(fn, args, kwargs)


def _shard_result(whole: Any, target: Target) -> Value:
    if not values.is_value(whole):
        with programs.dygraph():
            constant = shard_result_of(lambda: whole, target.mesh, target.layout)
        return constants.from_tensor(constant, "dtensor_from_fn")
    layout = _layout(target, whole.shape)
    if whole.is_dist() or values.made_by(whole, "builtin.parameter"):
        return _shard_value(whole, layout.mesh, layout.placements, None)

    # A random factory differs between ranks, and the lowest rank's result is the one that counts.
    def agreed(local: paddle.Tensor, _: paddle.Tensor) -> paddle.Tensor:
        return tensors.local_of(shard_result_of(lambda: local, target.mesh, target.layout))

    source = values.static_layout(whole.shape, layout.mesh, ())
    return crossing.moved(whole, source, layout, "dtensor_from_fn", run=agreed)
