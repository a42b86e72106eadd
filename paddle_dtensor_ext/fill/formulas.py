"""What a tensor can be filled with: each formula gives an element from its index in the whole tensor.

A formula is a plain value. `check` says whether it suits a dtype, and `encode` spells it for the kernels,
as csrc/kernels/request.h expects.
"""

import math
import struct
from dataclasses import dataclass
from typing import ClassVar

import ml_dtypes
import numpy as np

from .. import dtypes
from ..errors import ArgumentError, ArgumentTypeError
from ..layout import Shape

Encoded = tuple[str, list[int]]

_REALS = ("float16", "bfloat16", "float32", "float64")
_COMPLEX = ("complex64", "complex128")
_INTEGERS = ("int32", "int64")
# Further out, the tail of a normal is narrower than float64 can resolve.
_FARTHEST_TAIL = 1e6


class Formula:
    is_random: ClassVar[bool] = False
    dtype_names: ClassVar[tuple[str, ...]] = tuple(dtypes.BY_NAME)

    def check(self, dtype: np.dtype) -> None:
        if dtype.name not in self.dtype_names:
            raise ArgumentTypeError(
                f"{type(self).__name__} values cannot have the dtype {dtype}. "
                f"Use one of {', '.join(self.dtype_names)}."
            )

    def encode(self, dtype: np.dtype, shape: Shape, on_host: bool) -> Encoded:
        raise NotImplementedError


@dataclass(frozen=True)
class Constant(Formula):
    """`value` is cast as NumPy casts it; `scalars.as_element` gives Paddle's cast."""

    value: complex | np.generic

    def encode(self, dtype: np.dtype, shape: Shape, on_host: bool) -> Encoded:
        return "constant", _element_bits(self.value, dtype)


@dataclass(frozen=True)
class Eye(Formula):
    def encode(self, dtype: np.dtype, shape: Shape, on_host: bool) -> Encoded:
        rows, columns = shape
        return "eye", [*_element_bits(1, dtype), rows, columns]


@dataclass(frozen=True)
class Arange(Formula):
    start: float
    step: float
    dtype_names = (*_REALS, *_INTEGERS)

    def encode(self, dtype: np.dtype, shape: Shape, on_host: bool) -> Encoded:
        if dtype.name in _INTEGERS:
            return "arange", [int(self.start), int(self.step)]
        # Paddle's CPU kernel adds the step up; its GPU kernel, which alone has the half types, multiplies.
        adds_up = on_host and not dtypes.is_narrow_float(dtype)
        return "running_sum" if adds_up else "arange", real_bits(self.start, self.step)


@dataclass(frozen=True)
class Linspace(Formula):
    start: float
    stop: float
    dtype_names: ClassVar[tuple[str, ...]] = (*_REALS, *_INTEGERS)

    def encode(self, dtype: np.dtype, shape: Shape, on_host: bool) -> Encoded:
        (count,) = shape
        span = self.stop - self.start
        if dtype.name not in _INTEGERS:
            with np.errstate(over="ignore"):
                span = float(working_dtype(dtype).type(span))
        return "linspace", [*real_bits(self.start, self.stop, float(span) / max(count - 1, 1)), count]


@dataclass(frozen=True)
class SingleLinspace(Linspace):
    """Computed in float32 throughout."""

    dtype_names = ("float32",)

    def encode(self, dtype: np.dtype, shape: Shape, on_host: bool) -> Encoded:
        (count,) = shape
        with np.errstate(over="ignore"):
            step = np.float32(self.stop - self.start) / np.float32(max(count - 1, 1))
        return "single_linspace", [*real_bits(self.start, self.stop, float(step)), count]


@dataclass(frozen=True)
class Logspace(Linspace):
    base: float

    def encode(self, dtype: np.dtype, shape: Shape, on_host: bool) -> Encoded:
        return "logspace", [*super().encode(dtype, shape, on_host)[1], *real_bits(self.base)]


@dataclass(frozen=True)
class Uniform(Formula):
    """In [low, high). Each part of a complex number is drawn so."""

    low: float = 0.0
    high: float = 1.0
    is_random = True
    dtype_names = (*_REALS, *_COMPLEX)

    def check(self, dtype: np.dtype) -> None:
        super().check(dtype)
        finite = fits(dtype, self.low, self.high) and fits(working_dtype(dtype), self.high - self.low)
        if not finite or self.low > self.high:
            raise ArgumentError(
                f"a uniform from {self.low} to {self.high} cannot be drawn in {dtype}. "
                "Give the lower bound first, and keep the bounds and their distance finite in that dtype."
            )

    def encode(self, dtype: np.dtype, shape: Shape, on_host: bool) -> Encoded:
        return "uniform", real_bits(self.low, self.high)


@dataclass(frozen=True)
class Normal(Formula):
    """As in Paddle, each part of a complex number has this mean, and half the variance."""

    mean: float = 0.0
    std: float = 1.0
    is_random = True
    dtype_names = (*_REALS, *_COMPLEX)

    def check(self, dtype: np.dtype) -> None:
        super().check(dtype)
        if not fits(dtype, self.mean, self.std) or self.std < 0:
            raise ArgumentError(
                f"a normal with mean {self.mean} and std {self.std} cannot be drawn in {dtype}. "
                "Keep both finite in that dtype, and std at least 0."
            )

    def encode(self, dtype: np.dtype, shape: Shape, on_host: bool) -> Encoded:
        return "normal", real_bits(self.mean, self.std / math.sqrt(2) if dtype.kind == "c" else self.std)


@dataclass(frozen=True)
class TruncatedNormal(Formula):
    """A normal within [low, high]. The bounds are values, not numbers of deviations, and may be infinite."""

    mean: float = 0.0
    std: float = 1.0
    low: float = -2.0
    high: float = 2.0
    is_random = True
    dtype_names = _REALS

    def check(self, dtype: np.dtype) -> None:
        super().check(dtype)
        nearest = min(max(self.mean, self.low), self.high)
        in_reach = self.low < self.high and abs(nearest - self.mean) <= _FARTHEST_TAIL * self.std
        if not (self.std > 0 and in_reach and fits(dtype, self.mean, self.std, nearest)):
            raise ArgumentError(
                f"a normal with mean {self.mean} and std {self.std} cannot be cut to [{self.low}, {self.high}] "
                f"in {dtype}. Give a finite mean, a positive std, and bounds in order within reach of the mean."
            )

    def encode(self, dtype: np.dtype, shape: Shape, on_host: bool) -> Encoded:
        return "truncated_normal", real_bits(self.mean, self.std, self.low, self.high)


@dataclass(frozen=True)
class Integers(Formula):
    """In [low, high)."""

    low: int
    high: int
    is_random = True
    dtype_names = _INTEGERS

    def check(self, dtype: np.dtype) -> None:
        super().check(dtype)
        limits = np.iinfo(dtype)
        top = min(limits.max + 1, 2**63 - 1)
        if not limits.min <= self.low < self.high <= top:
            raise ArgumentError(
                f"no {dtype} can be drawn from [{self.low}, {self.high}). "
                f"Give a low below high, both from {limits.min} to {top}."
            )

    def encode(self, dtype: np.dtype, shape: Shape, on_host: bool) -> Encoded:
        return "integers", [self.low, self.high]


def working_dtype(dtype: np.dtype) -> np.dtype:
    """The type in which the kernels compute elements of `dtype`."""
    return np.dtype(np.float32) if dtypes.is_narrow_float(dtype) else dtype


def fits(dtype: np.dtype, *numbers: float) -> bool:
    """Whether all are finite in the floating-point `dtype`."""
    largest = float(ml_dtypes.finfo(dtype).max)
    return all(abs(number) <= largest for number in numbers)


def real_bits(*numbers: float) -> list[int]:
    # The attributes of a custom op cannot be doubles on every Paddle.
    return list(struct.unpack(f"{len(numbers)}q", struct.pack(f"{len(numbers)}d", *numbers)))


def _element_bits(value: complex | np.generic, dtype: np.dtype) -> list[int]:
    return list(struct.unpack("2q", np.asarray(value).astype(dtype).tobytes().ljust(16, b"\0")))
