"""Making a DistTensor from a value that every rank has whole."""

import weakref
from typing import Any

import numpy as np
import paddle

from .. import dtypes
from ..fill import shards
from ..fill.lazy_parameters import initialize
from ..layout import Layout, Mesh, Placements
from ..params import lazy, parameters, stale_optimizers
from ..runtime import convert, devices, introspection, memory, tensors, world
from ..runtime.autograd import Node
from ..runtime.devices import Device
from .boundary import full_tensor
from .gradients import LocalMeta, needs_gradient
from .resharding import reshard


def shard_tensor(
    data: Any,
    mesh: Mesh,
    placements: Placements,
    dtype: np.dtype | None = None,
    device: Device | None = None,
    stop_gradient: bool | None = None,
) -> paddle.Tensor:
    is_tensor = isinstance(data, paddle.Tensor)
    device = device or (devices.device_of(data) if is_tensor else devices.current())
    if stop_gradient is None:
        stop_gradient = data.stop_gradient if is_tensor else True
    if tensors.is_parameter(data):
        result = _shard_parameter(data, mesh, placements, dtype, device)
    elif is_tensor and needs_gradient(data) and not stop_gradient:
        return _with_own_gradient(_shard(data, mesh, placements, dtype, device))
    else:
        with paddle.no_grad():
            result = _shard(data, mesh, placements, dtype, device)
    result.stop_gradient = bool(stop_gradient)
    return result


def sharded_copy(tensor: paddle.Tensor, mesh: Mesh, placements: Placements) -> paddle.Tensor:
    """The tensor's value in that layout, within its graph."""
    return _shard(tensor, mesh, placements, None, devices.device_of(tensor))


def _shard(
    data: Any, mesh: Mesh, placements: Placements, dtype: np.dtype | None, device: Device
) -> paddle.Tensor:
    if tensors.is_dist(data):
        result = reshard(data, mesh, placements, copy=True)
        if dtype in (None, memory.dtype_of(result)) and device == devices.device_of(data):
            return result
        return _Convert.record(result, memory.dtype_of(result) if dtype is None else dtype, device)
    if isinstance(data, np.ndarray | np.generic) and data.dtype == np.uint16 and dtype is not None:
        # As in Paddle, whose word for bfloat16 this is unless another dtype is asked for.
        data = data if dtype == dtypes.BFLOAT16 else data.astype(np.int32)
    whole = shards.as_whole(data)
    layout = convert.layout_from(tuple(whole.shape), mesh, placements)
    if dtype is None:
        dtype = memory.dtype_of_values(whole)
        if dtype.kind in "fc" and not isinstance(data, paddle.Tensor | np.ndarray | np.generic):
            # Python's floats take the default dtype, as in paddle.to_tensor.
            default = convert.as_dtype(paddle.get_default_dtype())
            dtype = default if dtype.kind == "f" else np.result_type(default, np.complex64)
    if isinstance(whole, paddle.Tensor) and needs_gradient(whole):
        return _Shard.record(whole, layout, dtype, device)
    return _keep_box(whole, layout, dtype, device)


def _keep_box(whole: Any, layout: Layout, dtype: np.dtype, device: Device) -> paddle.Tensor:
    if isinstance(whole, paddle.Tensor) and world.rank() in layout.mesh:
        tensors.check_has_data(whole)
    return shards.create(layout, dtype, device, whole)


def _shard_parameter(
    parameter: paddle.Tensor, mesh: Mesh, placements: Placements, dtype: np.dtype | None, device: Device
) -> paddle.Tensor:
    sharded = parameters.parameter_like(parameter, sharded_value(parameter, mesh, placements, dtype, device))
    if lazy.is_lazy(parameter):
        lazy.defer(sharded, initialize)
    stale_optimizers.watch(parameter, sharded)
    return sharded


def sharded_value(
    tensor: paddle.Tensor,
    mesh: Mesh,
    placements: Placements,
    dtype: np.dtype | None = None,
    device: Device | None = None,
) -> paddle.Tensor:
    """The tensor's value in that layout, outside any graph. A lazy parameter's has no data."""
    device = device or devices.device_of(tensor)
    if lazy.is_lazy(tensor):
        spec = tensors.spec_for(convert.layout_from(tuple(tensor.shape), mesh, placements))
        return spec.unallocated(memory.dtype_of(tensor) if dtype is None else dtype, device)
    with paddle.no_grad():
        return _shard(tensor, mesh, placements, dtype, device)


def _with_own_gradient(tensor: paddle.Tensor) -> paddle.Tensor:
    """Let `tensor.grad` fill and accumulate as a leaf's does, which is what Paddle's shard_tensor returns."""
    reference, passing = weakref.ref(tensor), []

    def add_earlier(gradient: paddle.Tensor) -> paddle.Tensor:
        passing.append(gradient)
        spec, earlier = tensors.spec_or_none(gradient), getattr(reference(), "grad", None)
        if spec is None or spec.box is None:
            return gradient
        has_earlier = earlier is not None and memory.has_data(earlier)
        if introspection.is_in_paddle_grad():
            return earlier if has_earlier else spec.wrap(LocalMeta.of(gradient).or_zeros(None))
        if not has_earlier:
            return gradient
        layout = spec.layout
        earlier = reshard(earlier, layout.mesh, layout.placements)
        return spec.wrap(spec.unwrap(gradient) + tensors.local_of(earlier))

    # Hooks run in order: retain_grads stores the running total, and the graph goes on with the new addend.
    tensor.register_hook(add_earlier)
    tensor.retain_grads()
    tensor.register_hook(lambda _: passing.pop())
    return tensor


class _Shard(Node):
    @staticmethod
    def forward(
        ctx: Any, whole: paddle.Tensor, layout: Layout, dtype: np.dtype, device: Device
    ) -> paddle.Tensor:
        ctx.set_materialize_grads(False)
        ctx.meta, ctx.is_member = LocalMeta.of(whole), tensors.spec_for(layout).box is not None
        return _keep_box(whole, layout, dtype, device)

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor | None) -> paddle.Tensor:
        if gradient is None or not ctx.is_member:
            return ctx.meta.or_zeros(None)
        whole = full_tensor(gradient) if tensors.is_dist(gradient) else gradient
        if needs_gradient(whole):
            return whole.astype(convert.to_paddle_dtype(ctx.meta.dtype))
        is_alike = LocalMeta.of(whole) == ctx.meta
        return whole if is_alike else memory.converted(whole, ctx.meta.dtype, ctx.meta.device)


class _Convert(Node):
    """A DistTensor in another dtype or on another device. Stock `cast` would gather an uneven one first."""

    @staticmethod
    def forward(ctx: Any, tensor: paddle.Tensor, dtype: np.dtype, device: Device) -> paddle.Tensor:
        ctx.original = memory.dtype_of(tensor), devices.device_of(tensor)
        spec = tensors.spec_of(tensor)
        if spec.box is None:
            return spec.unallocated(dtype, device)
        return spec.wrap(memory.converted(spec.unwrap(tensor), dtype, device))

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor) -> paddle.Tensor:
        return _Convert.record(gradient, *ctx.original)
