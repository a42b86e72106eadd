"""Making a DistTensor from a value that every rank has whole."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from ..fill.lazy_parameters import initialize
from ..layout import Layout, Mesh, Placements
from ..params import lazy, parameters, stale_optimizers
from ..runtime import convert, devices, memory, tensors
from ..runtime.autograd import Node, is_in_paddle_grad
from ..runtime.devices import Device
from ..runtime.modes import public
from .assigning import as_whole, dtype_of_whole, fill_from_whole
from .boundary import full_tensor
from .gradients import LocalMeta, needs_gradient
from .resharding import reshard_to


@public
def shard_tensor(
    data: Any,
    mesh: Any,
    placements: Sequence[Any],
    dtype: Any = None,
    place: Any = None,
    stop_gradient: bool | None = None,
) -> paddle.Tensor:
    """A DistTensor whose global value is `data`. It copies this rank's box only, and communicates nothing.

    A parameter gives a new parameter named `<name>.dist`, and a lazy one stays lazy. Any other tensor that
    needs a gradient gets it, whole. A DistTensor is resharded, which does communicate.

    >>> mesh = dist.ProcessMesh([0, 1], dim_names=["x"])
    >>> rows = dtx.shard_tensor(np.arange(6).reshape(3, 2), mesh, [dist.Shard(0)])
    >>> dtx.dtensor_to_local(rows).tolist()
    [[0, 1], [2, 3]]
    """
    mesh, placements = convert.as_mesh(mesh), convert.as_placements(placements)
    dtype = None if dtype is None else convert.as_dtype(dtype)
    is_tensor = isinstance(data, paddle.Tensor)
    device = devices.device_of(data) if is_tensor and place is None else devices.as_device(place)
    if stop_gradient is None:
        stop_gradient = data.stop_gradient if is_tensor else True
    if tensors.is_parameter(data):
        result = _shard_parameter(data, mesh, tuple(placements), dtype, device)
    elif is_tensor and needs_gradient(data) and not stop_gradient:
        return _with_own_gradient(_shard(data, mesh, tuple(placements), dtype, device))
    else:
        with paddle.no_grad():
            result = _shard(data, mesh, tuple(placements), dtype, device)
    result.stop_gradient = bool(stop_gradient)
    return result


def _shard(
    data: Any, mesh: Mesh, placements: Placements, dtype: np.dtype | None, device: Device
) -> paddle.Tensor:
    if tensors.is_dist(data):
        result = reshard_to(data, mesh, placements, copy=True)
        if dtype in (None, memory.dtype_of(result)) and device == devices.device_of(data):
            return result
        return _Convert.record(result, memory.dtype_of(result) if dtype is None else dtype, device)
    whole = as_whole(data)
    layout = convert.layout_from(tuple(whole.shape), mesh, placements)
    if dtype is None:
        dtype = dtype_of_whole(whole)
        if dtype.kind in "fc" and not isinstance(data, paddle.Tensor | np.ndarray | np.generic):
            # Python's floats take the default dtype, as in paddle.to_tensor.
            default = convert.as_dtype(paddle.get_default_dtype())
            dtype = default if dtype.kind == "f" else np.result_type(default, np.complex64)
    if isinstance(whole, paddle.Tensor) and needs_gradient(whole):
        return _Shard.record(whole, layout, dtype, device)
    return _keep_box(whole, layout, dtype, device)


def _keep_box(whole: Any, layout: Layout, dtype: np.dtype, device: Device) -> paddle.Tensor:
    spec = tensors.spec_for(layout)
    result = spec.allocate(dtype, device)
    if spec.box is not None:
        if isinstance(whole, paddle.Tensor):
            tensors.check_has_data(whole)
        fill_from_whole(result, layout, whole)
    return result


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
        if is_in_paddle_grad():
            return earlier if has_earlier else spec.wrap(LocalMeta.of(gradient).or_zeros(None))
        if not has_earlier:
            return gradient
        layout = spec.layout
        earlier = reshard_to(earlier, layout.mesh, layout.placements)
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
        if LocalMeta.of(whole) == ctx.meta:
            return whole
        converted = memory.allocate(*ctx.meta)
        memory.copy_into(converted, whole)
        return converted


class _Convert(Node):
    """A DistTensor in another dtype or on another device. Stock `cast` would gather an uneven one first."""

    @staticmethod
    def forward(ctx: Any, tensor: paddle.Tensor, dtype: np.dtype, device: Device) -> paddle.Tensor:
        ctx.original = memory.dtype_of(tensor), devices.device_of(tensor)
        spec = tensors.spec_of(tensor)
        result = spec.allocate(dtype, device)
        if spec.box is not None:
            memory.copy_into(result, tensor)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor) -> paddle.Tensor:
        return _Convert.record(gradient, *ctx.original)
