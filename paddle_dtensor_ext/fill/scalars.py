"""Single numbers, cast as the installed Paddle casts them. Its rounding and default dtypes vary by version."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle.base import core, framework

from ..errors import ArgumentError
from ..runtime import convert, memory, modes


def element_of(make: Callable[[], paddle.Tensor]) -> np.generic:
    """The one element of the tensor that `make` builds. It runs eagerly on the host, in static mode too."""
    with modes.dygraph(), framework._dygraph_place_guard(core.CPUPlace()):
        try:
            tensor = make()
        except (TypeError, ValueError, RuntimeError, OverflowError, NotImplementedError) as error:
            raise ArgumentError(
                f"Paddle refuses the value or its dtype: {str(error).strip()} Pass a number that the dtype holds."
            ) from error
        return memory.host_array(tensor).reshape(-1)[0]


def as_element(value: Any, dtype: np.dtype) -> np.generic:
    """What `paddle.full` stores for `value`."""
    return element_of(lambda: paddle.full([1], value, convert.to_paddle_dtype(dtype)))


@functools.cache
def linspace_is_single() -> bool:
    """Whether a float32 linspace is computed in float32, as from Paddle 3.3 on, rather than in float64."""
    start = np.float32(0.1)
    found = element_of(lambda: paddle.linspace(0.1, 1, 7, "float32")[2:3])
    return bool(found == start + (np.float32(1) - start) / np.float32(6) * np.float32(2))
