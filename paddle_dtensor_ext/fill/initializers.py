"""Reading Paddle's initializers as formulas, from which any box of a parameter can be filled alone."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle.base.framework import EagerParamBase
from paddle.nn import initializer as stock
from paddle.nn.initializer.lazy_init import lazy_init_helper

from ..errors import LayoutError
from ..layout import Shape
from ..params.lazy import InitFunction
from ..runtime import convert, memory, tensors
from . import draws, formulas, scalars
from .formulas import Formula


class Initial(NamedTuple):
    """Where a parameter's values come from: a formula, an array, or a function that fills a dense parameter."""

    values: Formula | np.ndarray | InitFunction
    seed: int = 0  # Any other is the key itself.


def is_initializer(value: Any) -> bool:
    return isinstance(value, stock.Initializer)


def read_initializer(function: InitFunction, shape: Shape, dtype: np.dtype) -> Initial:
    """`function` is an initializer, or what LazyGuard kept of one."""
    if isinstance(function, stock.Initializer) and type(function).__call__ is stock.Initializer.__call__:
        function = functools.partial(function.forward)
    method: Any = getattr(function, "func", None)
    # By the method, not the class: a subclass with a `forward` of its own may do anything.
    read = _READERS.get(getattr(method, "__func__", None))
    if read is None:
        return Initial(function)
    values = read(method.__self__, shape, dtype)
    if isinstance(values, Formula):
        values.check(dtype)
    return Initial(values, getattr(method.__self__, "_seed", 0))


def run_whole(function: InitFunction, like: paddle.Tensor, key: int) -> paddle.Tensor:
    """A dense tensor of the global shape, filled by `function` with Paddle's generators seeded by `key`."""
    whole = EagerParamBase(list(like.shape), like.dtype, name=like.name)
    # An initializer that Paddle calls eagerly gets no memory either, but one that only assigns needs some.
    memory.fill(tensors.writable_local(whole), 0)
    with draws.seeded(key), _outside_lazy_guard(), paddle.no_grad():
        function(whole, paddle.static.default_main_program().global_block())
    if list(whole.shape) != list(like.shape):
        raise LayoutError(
            f"the initializer made shape {list(whole.shape)}, not {list(like.shape)}. Keep the parameter's shape."
        )
    return memory.contiguous(memory.as_dtype(whole, memory.dtype_of(like)))


@contextlib.contextmanager
def _outside_lazy_guard() -> Iterator[None]:
    """Under LazyGuard, an initializer that calls another would only defer it, and leave zeros."""
    helper = lazy_init_helper()
    with contextlib.ExitStack() as restoring:
        if helper.state:
            helper.disable()
            restoring.callback(helper.enable)
        yield


def _constant(initializer: Any, shape: Shape, dtype: np.dtype) -> Formula:
    return formulas.Constant(scalars.as_element(float(initializer._value), dtype))


def _assigned(initializer: Any, shape: Shape, dtype: np.dtype) -> np.ndarray:
    array = convert.as_array(initializer._value)
    if array.size != math.prod(shape):
        raise LayoutError(
            f"Assign holds shape {list(array.shape)}, but the parameter has {list(shape)}. Pass the whole value."
        )
    return array.reshape(shape)


def _uniform(initializer: Any, shape: Shape, dtype: np.dtype) -> Formula:
    return formulas.Uniform(float(initializer._low), float(initializer._high))


def _normal(initializer: Any, shape: Shape, dtype: np.dtype) -> Formula:
    return formulas.Normal(float(initializer._mean), float(initializer._std_dev))


def _truncated_normal(initializer: Any, shape: Shape, dtype: np.dtype) -> Formula:
    mean, std = float(initializer._mean), float(initializer._std_dev)
    if std == 0:
        return formulas.Constant(mean)
    # Paddle 2.6 has no bounds to give, and cuts at two deviations.
    low, high = getattr(initializer, "_a", mean - 2 * std), getattr(initializer, "_b", mean + 2 * std)
    return formulas.TruncatedNormal(mean, std, float(low), float(high))


def _xavier(initializer: Any, shape: Shape, dtype: np.dtype) -> Formula:
    fan_in, fan_out = _fans(initializer, shape)
    fan = (fan_in + fan_out) / 2 if fan_in and fan_out else 0
    return _scaled_by_fan(initializer, getattr(initializer, "_gain", 1.0), fan)


def _kaiming(initializer: Any, shape: Shape, dtype: np.dtype) -> Formula:
    fan_in, fan_out = _fans(initializer, shape)
    gain = stock.calculate_gain(initializer._nonlinearity, initializer._negative_slope)
    return _scaled_by_fan(
        initializer, gain, fan_out if getattr(initializer, "_mode", "") == "fan_out" else fan_in
    )


def _fans(initializer: Any, shape: Shape) -> tuple[float, float]:
    # Given the parameter itself, Paddle would take the fans of this rank's shard.
    computed = initializer._compute_fans(SimpleNamespace(shape=list(shape)))
    given = initializer._fan_in, getattr(initializer, "_fan_out", None)
    fan_in, fan_out = (
        float(ours if theirs is None else theirs) for ours, theirs in zip(computed, given, strict=True)
    )
    return fan_in, fan_out


def _scaled_by_fan(initializer: Any, gain: float, fan: float) -> Formula:
    std = abs(gain) / math.sqrt(fan) if fan > 0 else 0.0
    limit = math.sqrt(3) * std
    return formulas.Uniform(-limit, limit) if initializer._uniform else formulas.Normal(0.0, std)


_READERS: dict[Any, Callable[[Any, Shape, np.dtype], Formula | np.ndarray]] = {
    stock.Constant.forward: _constant,
    stock.Assign.forward: _assigned,
    stock.Uniform.forward: _uniform,
    stock.Normal.forward: _normal,
    stock.TruncatedNormal.forward: _truncated_normal,
    stock.XavierUniform.forward: _xavier,
    stock.KaimingUniform.forward: _kaiming,
}
