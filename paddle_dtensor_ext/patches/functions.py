"""The functions of paddle.distributed. Each adapter takes Paddle's function, or None if it has none, first."""

import os
from typing import Any

import paddle
import paddle.distributed as dist
from paddle.base import core
from paddle.base.framework import EagerParamBase
from paddle.distributed.auto_parallel import api

from .. import api as ours
from ..api import mapping
from ..errors import UnsupportedError
from ..layout import Shape
from ..layout.pieces import even_shape
from ..params import stale_optimizers
from ..runtime import convert, hooks, memory, tensors, world
from ..runtime.modes import eager_entry_point
from ..runtime.patcher import Patcher
from ..runtime.rebinding import wrap_everywhere
from ..runtime.tensors import supported_spec
from ..static.values import refuse_factor
from .arguments import can_place, trimmed


@hooks.FUNCTIONS.implement
def _apply(patcher: Patcher) -> None:
    for adapter in (
        shard_tensor,
        reshard,
        dtensor_from_fn,
        dtensor_from_local,
        dtensor_to_local,
        unshard_dtensor,
        local_map,
    ):
        wrap_everywhere(patcher, (api, dist), adapter.__name__, adapter)


def shard_tensor(
    stock: Any,
    data: Any,
    mesh: Any,
    placements: Any,
    dtype: Any = None,
    place: Any = None,
    stop_gradient: bool | None = None,
) -> Any:
    _refuse_static_factor(placements)
    is_foreign = isinstance(data, paddle.Tensor) and not (tensors.is_dense(data) or supported_spec(data))
    if not paddle.in_dynamic_mode() or is_foreign or not can_place(placements):
        given = {} if stop_gradient is None else {"stop_gradient": stop_gradient}
        return stock(data, mesh, placements, dtype, place, **given)
    if place is None:
        place = (
            paddle.framework._current_expected_place()
        )  # as in Paddle, which moves batches and parameters there
    if isinstance(data, paddle.Tensor) and data.is_leaf and not tensors.is_parameter(data):
        # As in Paddle, a leaf gives a new leaf.
        data, stop_gradient = data.detach(), data.stop_gradient if stop_gradient is None else stop_gradient
    return ours.shard_tensor(data, mesh, trimmed(placements, mesh), dtype, place, stop_gradient)


def reshard(stock: Any, dist_tensor: Any, mesh: Any, placements: Any) -> Any:
    _refuse_static_factor(placements)
    # With that flag Paddle reads a change of mesh as a reshape of it.
    is_ours = paddle.in_dynamic_mode() and os.getenv("FLAGS_enable_moe_utils") != "true"  # noqa: SIM112
    if not (is_ours and supported_spec(dist_tensor) and can_place(placements)):
        return stock(dist_tensor, mesh, placements)
    return ours.reshard(dist_tensor, mesh, trimmed(placements, mesh))


def _refuse_static_factor(placements: Any) -> None:
    """Paddle would drop it from the label without a word."""
    if not paddle.in_dynamic_mode() and isinstance(placements, list | tuple):
        refuse_factor(convert.as_placements([p for p in placements if isinstance(p, core.Shard)]))


def dtensor_from_fn(stock: Any, fn: Any, *args: Any, **kwargs: Any) -> Any:
    leading = dict(zip(("mesh", "placements"), args, strict=False))
    rest = leading | kwargs
    mesh, placements = rest.pop("mesh", None), rest.pop("placements", None)
    if not isinstance(mesh, core.ProcessMesh) or placements is None:
        return ours.dtensor_from_fn(fn, *args, **kwargs)
    if not can_place(placements):
        return stock(fn, *args, **kwargs)
    return ours.dtensor_from_fn(fn, mesh, trimmed(placements, mesh), *args[2:], **rest)


def dtensor_from_local(stock: Any, local_tensor: Any, mesh: Any, placements: Any, **options: Any) -> Any:
    """The DistTensor of which `local_tensor` is this rank's piece."""
    # A pipeline's other stages pass on the DistTensor without data that their operators gave them.
    passes_on = tensors.is_dist(local_tensor) and not local_tensor._is_initialized()
    if stock and not options and (passes_on or not can_place(placements)):
        return stock(local_tensor, mesh, placements)
    placements = trimmed(placements, mesh)
    if tensors.is_dense(local_tensor) and world.rank() not in convert.as_mesh(mesh):
        options.setdefault("shape", _shape_if_even(local_tensor, mesh, placements))
    return ours.dtensor_from_local(local_tensor, mesh, placements, **options)


def _shape_if_even(local: paddle.Tensor, mesh: Any, placements: Any) -> Shape | None:
    """Paddle's operators need a shape outside the mesh too, where nobody tells the real one."""
    shape = memory.shape_of(local)
    is_known = min(shape, default=0) >= 0
    return even_shape(shape, convert.as_mesh(mesh), convert.as_placements(placements)) if is_known else None


def dtensor_to_local(stock: Any, dist_tensor: Any, mesh: Any = None, placements: Any = None) -> Any:
    """This rank's piece of `dist_tensor`. `placements` are those of its gradient."""
    if stock and tensors.is_dist(dist_tensor) and not (supported_spec(dist_tensor) and can_place(placements)):
        return stock(dist_tensor, mesh, placements)
    return ours.dtensor_to_local(dist_tensor, mesh, trimmed(placements, mesh))


def unshard_dtensor(stock: Any, dist_tensor: Any) -> Any:
    """The whole value as a dense tensor, or as a dense parameter for a parameter."""
    if stock and not (paddle.in_dynamic_mode() and supported_spec(dist_tensor)):
        return stock(dist_tensor)
    if not tensors.is_parameter(dist_tensor):
        return ours.full_tensor(dist_tensor)
    with paddle.no_grad():
        whole = ours.full_tensor(dist_tensor)
    parameter = EagerParamBase(
        list(dist_tensor.shape), dist_tensor.dtype, **stale_optimizers.own_attributes(dist_tensor)
    )
    parameter._set_impl(whole)
    parameter.stop_gradient = dist_tensor.stop_gradient
    return parameter


@eager_entry_point
def local_map(
    stock: Any,
    func: Any = None,
    out_placements: Any = None,
    in_placements: Any = None,
    process_mesh: Any = None,
    reshard_inputs: bool = False,
    *,
    in_grad_placements: Any = None,
    out_shapes: Any = None,
    check: bool | None = None,
) -> Any:
    """A function that runs `func` on this rank's pieces of its DistTensor arguments, and wraps the results."""
    stated = (out_placements, in_placements, in_grad_placements)
    try:
        return mapping.map_with(func, stated, process_mesh, reshard_inputs, out_shapes, check, True)
    except UnsupportedError:
        if stock is None or (in_grad_placements, out_shapes, check) != (None, None, None):
            raise
        return stock(func, out_placements, in_placements, process_mesh, reshard_inputs)
