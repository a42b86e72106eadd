"""Reading a call of one of Paddle's factories, so that any box of its result can be made alone."""

import functools
import inspect
import math
import numbers
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import paddle

from .. import dtypes
from ..errors import ArgumentError, ArgumentTypeError
from ..layout import Shape
from ..runtime import convert, devices, tensors
from ..runtime.devices import Device
from . import formulas, scalars


@dataclass(frozen=True)
class FactoryCall:
    shape: Shape
    dtype: np.dtype
    formula: formulas.Formula | None  # None leaves the memory unset.
    device: Device | None = None  # None means the current one.
    requires_grad: bool = False
    seed: int = 0  # Any other is the key itself, and the generator is left alone.


def read_factory_call(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> FactoryCall | None:
    """What `fn(*args, **kwargs)` would make, or None if only calling it can tell."""
    if isinstance(fn, functools.partial):
        return read_factory_call(fn.func, (*fn.args, *args), {**fn.keywords, **kwargs})
    name = str(getattr(fn, "__name__", ""))
    if name not in _READERS:
        return None
    # An argument is evaluated before our first call puts a hook in front of it.
    if fn is not (current := getattr(paddle, name)) and fn is not getattr(current, "__wrapped__", None):
        return None
    given = _bind(name, args, kwargs)
    given.pop("name", None)
    device, requires_grad = given.pop("device", None), given.pop("requires_grad", False)
    read = _READERS[name]
    # `out=`, `pin_memory=`, and whatever a newer Paddle adds, are left to Paddle once they are used.
    for option in given.keys() - _signature(read).parameters.keys():
        if given.pop(option) is not _signature(fn).parameters[option].default:
            return None
    if any(tensors.is_dist(value) for option, value in given.items() if option != "x"):
        return None
    call = read(**given)
    if call is None:
        return None
    if call.formula is not None:
        call.formula.check(call.dtype)
    if math.prod(call.shape) >= 2**62:
        raise ArgumentError(f"the shape {list(call.shape)} has too many elements. Keep them below 2**62.")
    chosen = call.device if device is None else devices.as_device(device)
    return replace(call, device=chosen, requires_grad=bool(requires_grad))


_signature = functools.cache(inspect.signature)
# Newer Paddles take these spellings too, in decorators that their signatures do not show.
_ALIASES = {
    "size": "shape",
    "input": "x",
    "end": "stop",
    "steps": "num",
    "n": "num_rows",
    "m": "num_columns",
}
_TAKE_LOOSE_SIZES = ("zeros", "ones", "empty", "rand", "randn")


def _bind(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument by name, with the installed Paddle's defaults: `uniform`'s differ by version."""
    signature = _signature(getattr(paddle, name))
    if name in _TAKE_LOOSE_SIZES and args and all(isinstance(size, int) for size in args):
        args = (list(args),)
    named = dict(kwargs)
    for alias, canonical in _ALIASES.items():
        if alias in named and canonical in signature.parameters and canonical not in named:
            named[canonical] = named.pop(alias)
    try:
        bound = signature.bind(*args, **named)
    except TypeError as error:
        raise ArgumentTypeError(
            f"paddle.{name} cannot be called so: {error}. It takes {', '.join(signature.parameters)}."
        ) from None
    bound.apply_defaults()
    return dict(bound.arguments)


def _empty(shape: Any, dtype: Any) -> FactoryCall:
    return FactoryCall(_shape(shape), _dtype(dtype), None)


def _full(shape: Any, fill_value: Any, dtype: Any) -> FactoryCall:
    chosen = None if dtype is None else convert.to_paddle_dtype(convert.as_dtype(dtype))
    value = scalars.element_of(lambda: paddle.full([1], fill_value, chosen))
    return FactoryCall(_shape(shape), value.dtype, formulas.Constant(value))


def _filled_with(value: int) -> Callable[..., FactoryCall]:
    return lambda shape, dtype: FactoryCall(_shape(shape), _dtype(dtype), formulas.Constant(value))


def _empty_like(x: Any, dtype: Any) -> FactoryCall:
    if not isinstance(x, paddle.Tensor):
        raise ArgumentTypeError(f"x is {tensors.describe(x)}. Pass a dense tensor or a DistTensor.")
    return FactoryCall(_shape(x.shape), _dtype(dtype, x.dtype), None, devices.device_of(x))


def _full_like(x: Any, fill_value: Any, dtype: Any) -> FactoryCall:
    like = _empty_like(x, dtype)
    chosen = convert.to_paddle_dtype(like.dtype)
    value = scalars.element_of(lambda: paddle.full_like(paddle.empty([1]), fill_value, chosen))
    return replace(like, formula=formulas.Constant(value))


def _like_filled_with(value: int) -> Callable[..., FactoryCall]:
    return lambda x, dtype: replace(_empty_like(x, dtype), formula=formulas.Constant(value))


def _eye(num_rows: Any, num_columns: Any, dtype: Any) -> FactoryCall:
    shape = _shape([num_rows, num_rows if num_columns is None else num_columns])
    return FactoryCall(shape, _dtype(dtype), formulas.Eye())


def _arange(start: Any, end: Any, step: Any, dtype: Any) -> FactoryCall:
    if end is None:
        start, end = 0, start
    given = [_real(start, "start"), _real(end, "end"), _real(step, "step")]
    chosen = _dtype(dtype, "int64" if all(isinstance(number, int) for number in given) else None)
    formulas.Arange(0, 1).check(chosen)
    first, last, stride = _stored(chosen, *given)
    if stride == 0:
        raise ArgumentError(f"a step of {given[2]} is 0 in {chosen}. Give a larger step, or a finer dtype.")
    if dtypes.is_float(chosen):
        # Rounded as Paddle rounds it, since that decides whether a last element exists.
        working = formulas.working_dtype(chosen).type
        with np.errstate(over="ignore"):
            steps = float((working(last) - working(first)) / working(stride))
        count = math.ceil(min(max(steps, 0), 2**62))
    else:
        count = max(int(-((first - last) // stride)), 0)
    return FactoryCall((count,), chosen, formulas.Arange(first, stride))


def _linspace(start: Any, stop: Any, num: Any, dtype: Any) -> FactoryCall:
    chosen = _dtype(dtype)
    formulas.Linspace(0, 1).check(chosen)
    ends = _stored(chosen, _real(start, "start"), _real(stop, "stop"))
    single = chosen == np.float32 and scalars.linspace_is_single()
    return FactoryCall(
        _length(num), chosen, (formulas.SingleLinspace if single else formulas.Linspace)(*ends)
    )


def _logspace(start: Any, stop: Any, num: Any, base: Any, dtype: Any) -> FactoryCall | None:
    shape, chosen = _length(num), _dtype(dtype)
    if shape == (1,) and chosen == np.float32:
        return None  # Paddle computes a lone element in single precision.
    formulas.Logspace(0, 1, 10).check(chosen)
    given = _stored(chosen, _real(start, "start"), _real(stop, "stop"), _real(base, "base"))
    return FactoryCall(shape, chosen, formulas.Logspace(*given))


def _rand(shape: Any, dtype: Any) -> FactoryCall:
    return FactoryCall(_shape(shape), _dtype(dtype), formulas.Uniform())


def _uniform(shape: Any, dtype: Any, min: Any, max: Any, seed: Any) -> FactoryCall:
    formula = formulas.Uniform(_real(min, "min"), _real(max, "max"))
    return FactoryCall(_shape(shape), _dtype(dtype), formula, seed=_integer(seed, "seed"))


def _randn(shape: Any, dtype: Any) -> FactoryCall:
    return FactoryCall(_shape(shape), _dtype(dtype), formulas.Normal())


def _normal(mean: Any, std: Any, shape: Any) -> FactoryCall | None:
    if isinstance(mean, paddle.Tensor) or isinstance(std, paddle.Tensor):
        return None  # The result takes their shape, and each element has its own mean or std.
    dtype = None
    if isinstance(mean, complex):
        if mean.real != mean.imag:
            raise ArgumentError(f"the mean is {mean}. Paddle asks for equal real and imaginary parts.")
        mean, dtype = mean.real, "complex64"
    return FactoryCall(_shape(shape), _dtype(dtype), formulas.Normal(_real(mean, "mean"), _real(std, "std")))


def _randint(low: Any, high: Any, shape: Any, dtype: Any) -> FactoryCall:
    if high is None:
        low, high = 0, low
    formula = formulas.Integers(_integer(low, "low"), _integer(high, "high"))
    return FactoryCall(_shape(shape), _dtype(dtype, "int64"), formula)


# Each reader's parameters have the names of Paddle's.
_READERS: dict[str, Callable[..., FactoryCall | None]] = {
    "empty": _empty,
    "zeros": _filled_with(0),
    "ones": _filled_with(1),
    "full": _full,
    "empty_like": _empty_like,
    "zeros_like": _like_filled_with(0),
    "ones_like": _like_filled_with(1),
    "full_like": _full_like,
    "eye": _eye,
    "arange": _arange,
    "linspace": _linspace,
    "logspace": _logspace,
    "rand": _rand,
    "uniform": _uniform,
    "randn": _randn,
    "standard_normal": _randn,
    "normal": _normal,
    "randint": _randint,
}


def _dtype(dtype: Any, default: Any = None) -> np.dtype:
    if dtype is None:
        dtype = paddle.get_default_dtype() if default is None else default
    return convert.as_dtype(dtype)


def _shape(shape: Any) -> Shape:
    if isinstance(shape, paddle.Tensor | np.ndarray):
        shape = shape.tolist()
    if isinstance(shape, numbers.Integral):
        shape = [shape]
    if not isinstance(shape, Sequence) or isinstance(shape, str):
        raise ArgumentTypeError(f"the shape is {shape!r}. Pass a list of integers.")
    sizes = tuple(_integer(size, "a size") for size in shape)
    if min(sizes, default=0) < 0:
        raise ArgumentError(f"the shape {list(sizes)} has a negative size. Give the size of every dim.")
    return sizes


def _length(num: Any) -> Shape:
    """Paddle's ranges also take a count such as `size / 2`."""
    return _shape([int(num) if isinstance(num, float) and num.is_integer() else num])


def _plain(value: Any) -> Any:
    """The Python number in a tensor or an array of one element; anything else as it is."""
    if isinstance(value, paddle.Tensor | np.ndarray | np.generic) and math.prod(value.shape) == 1:
        return value.item()
    return value


def _integer(value: Any, name: str) -> int:
    try:
        return operator.index(_plain(value))
    except TypeError:
        raise ArgumentTypeError(f"{name} is {value!r}. Pass an integer.") from None


def _real(value: Any, name: str) -> float:
    number = _plain(value)
    if not isinstance(number, int | float):
        raise ArgumentTypeError(f"{name} is {value!r}. Pass a real number.")
    return number


def _stored(dtype: np.dtype, *given: float) -> list[float]:
    """The numbers as `dtype` holds them, which is how Paddle's kernels get them."""
    if dtype.kind == "i":
        fits = all(np.iinfo(dtype).min <= number <= np.iinfo(dtype).max for number in given)
    else:
        fits = formulas.fits(dtype, *given)
    if not fits:
        raise ArgumentError(
            f"{list(given)} are not all finite in {dtype}. Give smaller ones, or a wider dtype."
        )
    return [scalars.as_element(number, dtype).item() for number in given]
