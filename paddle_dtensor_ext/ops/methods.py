"""Methods of tensors that handle storage, and so pass no operator. A dense tensor gets Paddle's at once."""

import copy
import functools
import math
from typing import Any

import paddle
from paddle.base import core, unique_name
from paddle.base.framework import EagerParamBase
from paddle.tensor import to_string

from ..comm.agreement import meet_to_read
from ..eager import assigning, views
from ..eager.boundary import whole_gradient
from ..eager.sharding import sharded_value
from ..errors import ArgumentTypeError
from ..fill import lazy_parameters
from ..layout import Layout
from ..mapping import scope
from ..params import lazy, parameters, stale_optimizers
from ..runtime import devices, hooks, memory, native, tensors
from ..runtime.modes import eager_entry_point
from ..runtime.patcher import Patcher
from ..runtime.tensors import supported_spec

# Its name differs by release.
_DENSE_TENSOR = 7


@hooks.TENSOR_METHODS.implement
def _apply(patcher: Patcher) -> None:
    patcher.wrap(paddle.Tensor, "set_value", _set_value)
    patcher.wrap(paddle.Tensor, "get_tensor", _get_tensor)
    patcher.wrap(paddle.Tensor, "__deepcopy__", _deepcopy)
    patcher.wrap(EagerParamBase, "__deepcopy__", _deepcopy)
    patcher.wrap(paddle.Tensor, "_is_initialized", _is_initialized)
    patcher.wrap(paddle.Tensor, "clear_gradient", _clear_gradient)
    patcher.wrap(paddle.Tensor, "_zero_grads", _zero_grads)
    patcher.wrap(paddle.Tensor, "_local_value", _restored)
    for name in ("copy_", "set_value"):
        patcher.wrap(paddle.Tensor, name, _counted)
    patcher.wrap(to_string, "dist_tensor_to_string", _to_string)
    for name, setter in (("data", _set_data), ("grad", _set_grad)):
        own = vars(paddle.Tensor)[name]
        patcher.set(
            paddle.Tensor,
            name,
            property(own.__get__, functools.partial(setter, own.__set__), doc=own.__doc__),
        )
    patcher.wrap(paddle.Tensor, "_use_gpudnn", _use_gpudnn)
    for name in ("get_strides", "stride"):
        patcher.wrap(paddle.Tensor, name, _strides)
    stock = vars(paddle.Tensor)["strides"]
    patcher.set(
        paddle.Tensor, "strides", property(functools.partial(_strides, stock.__get__), doc=stock.__doc__)
    )


def _is_initialized(stock: Any, self: paddle.Tensor) -> bool:
    """An empty shard is too. Or an optimizer would skip it on this rank alone, whose peers then wait for it."""
    return bool(stock(self)) or (tensors.is_dist(self) and tensors.has_values(self))


def _to_string(stock: Any, tensor: paddle.Tensor, *args: Any) -> str:
    if (spec := supported_spec(tensor)) and spec.box is not None and tensors.has_values(tensor):
        meet_to_read(spec.layout)
        tensors.restore(tensor)
    return stock(tensor, *args)


def _clear_gradient(stock: Any, self: paddle.Tensor, set_to_zero: bool = True) -> None:
    """Paddle frees a distributed gradient, but leaves `.grad` a tensor, which an optimizer then takes."""
    is_ours = tensors.is_dist(self) and tensors.is_dist(gradient := self.grad)
    if is_ours:
        (views.expire_views_of if set_to_zero else views.leave_memory)(gradient)
    stock(self, set_to_zero)
    if is_ours and not set_to_zero:
        self._set_grad_type(core.VarDesc.VarType(_DENSE_TENSOR))


def _set_data(stock: Any, self: paddle.Tensor, value: Any) -> None:
    """A dense value of the same shape takes the tensor's layout."""
    if (spec := supported_spec(self)) and tensors.is_dense(value) and tuple(value.shape) == spec.layout.shape:
        value = sharded_value(value, spec.layout.mesh, spec.layout.placements)
    stock(self, value)


def _set_grad(stock: Any, self: paddle.Tensor, value: Any) -> None:
    """Paddle copies into the old gradient. It refuses another layout, and mislabels the copy if that was freed."""
    spec = supported_spec(self)
    if spec and self.is_leaf and value is None:
        self.clear_gradient(False)
    elif spec and self.is_leaf and isinstance(value, paddle.Tensor) and value.shape == self.shape:
        _replace_gradient(self, spec.layout.reduced, value)
    elif supported_spec(value) and tensors.is_dense(self):
        with paddle.no_grad():
            stock(self, whole_gradient(value))
    else:
        stock(self, value)


def _replace_gradient(leaf: paddle.Tensor, own: Layout, value: paddle.Tensor) -> None:
    """The gradient keeps the value's layout, unless a rank would then hold more than its shard of the leaf."""
    old = leaf.grad
    if old is not None and value.dtype != old.dtype:
        raise ArgumentTypeError(
            f"grad: the value is {value.dtype}, but the gradient is {old.dtype}. Cast it first."
        )
    if given := tensors.spec_or_none(value):
        value = given.wrap(given.unwrap(value))  # it may be the old gradient, which gets other memory below
    spec = given if given and own.includes(given.layout.reduced) else tensors.spec_for(own)
    dtype, device = memory.dtype_of(value), devices.device_of(leaf)
    if not tensors.is_dist(old):
        leaf._copy_gradient_from(spec.allocate(memory.dtype_of(leaf), device))
    if tensors.layout_of(leaf.grad) != spec.layout or memory.dtype_of(leaf.grad) != dtype:
        native.load().adopt(leaf.grad, spec.allocate(dtype, device))
    assigning.set_value(leaf.grad, value)


def _zero_grads(stock: Any, self: paddle.Tensor) -> None:
    stock(self)
    if tensors.is_dist(self.grad):
        views.expire_views_of(self.grad)


def _restored(stock: Any, self: paddle.Tensor) -> Any:
    tensors.restore(self)
    return stock(self)


def _counted(stock: Any, self: paddle.Tensor, *args: Any, **kwargs: Any) -> Any:
    result = stock(self, *args, **kwargs)
    scope.count_write(self)
    return result


def _use_gpudnn(stock: Any, self: paddle.Tensor, *args: Any, **kwargs: Any) -> paddle.Tensor:
    """Adaptive pooling calls this, and Paddle's needs data, which a rank outside the mesh lacks."""
    return self if tensors.is_dist(self) and not memory.has_data(self) else stock(self, *args, **kwargs)


def _strides(stock: Any, self: paddle.Tensor, dim: int | None = None) -> Any:
    """Those of the whole tensor, since `as_strided` runs on that. Paddle gives the shard's."""
    if not tensors.is_dist(self):
        return stock(self) if dim is None else stock(self, dim)
    strides = [math.prod(self.shape[at + 1 :]) for at in range(self.ndim)]
    return strides if dim is None else strides[dim]


@eager_entry_point
def set_value(tensor: paddle.Tensor, value: Any) -> None:
    assigning.set_value(tensor, value)


def _set_value(stock: Any, self: paddle.Tensor, value: Any) -> None:
    if (
        supported_spec(value)
        and tensors.is_dense(self)
        and (value.shape, value.dtype) == (self.shape, self.dtype)
    ):
        with paddle.no_grad():
            paddle.assign(value, self)
    elif not supported_spec(self) or (tensors.is_dist(value) and not supported_spec(value)):
        stock(self, value)
    elif value is not self:
        set_value(self, value)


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
        return tensors.has_values(self._tensor)

    def _alias(self, method: str, source: Any) -> None:
        if type(source) is core.DistTensor:  # one of Paddle's, which does not tell whose it is
            self.__getattr__(method)(source)
        else:
            source = assigning.handle_of(source._tensor) if type(source) is _Handle else source
            getattr(assigning.handle_of(self._tensor), method)(source)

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
    is_filled = tensors.has_values(self) and spec.box is not None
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
