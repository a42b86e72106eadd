"""Methods and operators of tensors. For a dense tensor each adapter calls Paddle's at once."""

import copy
import math
from typing import Any

import paddle
from paddle.base import core, unique_name
from paddle.base.framework import EagerParamBase

from .. import api, dtypes
from ..eager import boundary, resharding
from ..fill import lazy_parameters
from ..layout import Partial, Placement, Shard
from ..layout.placement import without_partials
from ..params import lazy, parameters, stale_optimizers
from ..runtime import convert, hooks, memory, tensors, version, world
from ..runtime.patcher import Patcher
from .arguments import supported_spec


@hooks.TENSOR_METHODS.implement
def _apply(patcher: Patcher) -> None:
    patcher.wrap(paddle.Tensor, "set_value", _set_value)
    patcher.wrap(paddle.Tensor, "get_tensor", _get_tensor)
    patcher.wrap(paddle.Tensor, "__deepcopy__", _deepcopy)
    patcher.wrap(EagerParamBase, "__deepcopy__", _deepcopy)
    # Below paddle.mean, so that the losses, which call these directly, are covered too.
    patcher.wrap(paddle._C_ops, "mean", _mean)
    patcher.wrap(paddle._C_ops, "mean_all", _mean)


def _set_value(stock: Any, self: paddle.Tensor, value: Any) -> None:
    if not supported_spec(self) or (tensors.is_dist(value) and not supported_spec(value)):
        stock(self, value)
    elif value is not self:
        api.set_value(self, value)


def _get_tensor(stock: Any, self: paddle.Tensor) -> Any:
    return _Handle(self, stock) if supported_spec(self) else stock(self)


class _Handle:
    """Paddle's handle of a DistTensor, with our `set` and `_share_data_with`. It keeps its tensor alive."""

    def __init__(self, tensor: paddle.Tensor, get_stock_handle: Any) -> None:
        self._tensor, self._get_stock_handle = tensor, get_stock_handle

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return core.DistTensor

    def set(self, source: Any) -> None:
        self._alias("set", source)

    def _share_data_with(self, source: Any) -> "_Handle":
        self._alias("_share_data_with", source)
        return self

    def _is_initialized(self) -> bool:
        """paddle.save asks this of every handle, and Paddle's has no answer."""
        return memory.has_data(self._tensor)

    def _alias(self, method: str, source: Any) -> None:
        if type(source) is core.DistTensor:  # one of Paddle's, which does not tell whose it is
            self.__getattr__(method)(source)
        else:
            source = api.get_tensor(source._tensor) if type(source) is _Handle else source
            getattr(api.get_tensor(self._tensor), method)(source)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        method = getattr(self._get_stock_handle(self._tensor), name)

        def call(*args: Any, **kwargs: Any) -> Any:
            unwrapped = (a._get_stock_handle(a._tensor) if type(a) is _Handle else a for a in args)
            return method(*unwrapped, **kwargs)

        return call


def _deepcopy(stock: Any, self: paddle.Tensor, memo: dict[int, Any]) -> paddle.Tensor:
    spec = supported_spec(self)
    if spec is None:
        return stock(self, memo)
    is_filled = memory.has_data(self) and spec.box is not None
    value = (
        spec.wrap(memory.copy_of(spec.unwrap(self))) if is_filled else spec.unallocated(memory.dtype_of(self))
    )
    name = parameters.stem(self.name) + unique_name.generate("_deepcopy")
    if not tensors.is_parameter(self):
        value.name, value.stop_gradient, value.persistable = name, self.stop_gradient, self.persistable
        memo[id(self)] = value
        return value
    result = memo[id(self)] = parameters.parameter_like(self, value, name)
    settings = {
        key: item for key, item in stale_optimizers.own_attributes(result).items() if key != "_init_func"
    }
    vars(result).update(copy.deepcopy(settings, memo))
    if lazy.is_lazy(self):
        lazy.defer(result, lazy_parameters.initialize)
    return result


def _mean(stock: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    """Paddle averages the ranks' means, which is right only where their shards are of one size."""
    spec = supported_spec(x)
    if spec is None or spec.box is None or not (spec.layout.shard_axes or spec.layout.partials):
        return stock(x, *args, **kwargs)
    layout, (axis, keepdim) = spec.layout.reduced, args or (None, False)
    dims = _dims_of(axis, len(layout.shape))
    drops_partials = spec.layout.partials and version.NUMBERS < (3,)
    if not dims or (all(len(set(layout.sizes(dim))) == 1 for dim in dims) and not drops_partials):
        return stock(x, *args, **kwargs)

    def reduced(placement: Placement) -> Placement:
        if not isinstance(placement, Shard):
            return placement
        dropped = 0 if keepdim else sum(dim < placement.dim for dim in dims)
        return Partial() if placement.dim in dims else Shard(placement.dim - dropped, placement.order)

    local = boundary.to_local(resharding.reshard(x, layout.mesh, layout.placements))
    dtype = memory.dtype_of(x)
    wide = "float32" if dtypes.is_narrow_float(dtype) else "float64" if dtype.kind in "biu" else None
    total = paddle.sum(local.astype(wide) if wide else local, dims, keepdim=keepdim)
    shape = tuple(
        1 if dim in dims else size for dim, size in enumerate(layout.shape) if keepdim or dim not in dims
    )
    placements, check = tuple(map(reduced, layout.placements)), world.checks_replicas(None)
    summed = without_partials(placements)
    total = boundary.from_local(total, layout.mesh, placements, shape, check)
    total = boundary.to_local(resharding.reshard(total, layout.mesh, summed))
    mean = total / math.prod(layout.shape[dim] for dim in dims)
    result = boundary.from_local(mean.astype(x.dtype) if wide else mean, layout.mesh, summed, shape, check)
    out = kwargs.get("out")
    return result if out is None else paddle.assign(result, out)


def _dims_of(axis: Any, ndim: int) -> list[int]:
    """The dims that are averaged; none for an axis out of range, which Paddle then refuses."""
    listed = axis.tolist() if isinstance(axis, paddle.Tensor) else axis
    dims = convert.as_shape(
        listed if isinstance(listed, list | tuple) else [] if listed is None else [listed]
    )
    if not all(-ndim <= dim < ndim for dim in dims):
        return []
    return sorted({dim % ndim for dim in dims}) or list(range(ndim))
