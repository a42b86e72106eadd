"""The index arithmetic of lazy views, and the checks of their arguments."""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...errors import ArgumentError, ArgumentTypeError
from ...layout import Box, Shape

Selection = tuple[range, ...]


class OutOfRangeError(ArgumentError, IndexError):
    """An index lies outside the tensor. As an IndexError, it also ends an iteration over rows."""


def select(index: Any, shape: Shape) -> tuple[Selection, Shape]:
    """The indices that a NumPy basic index takes from each dim, and the shape of the result."""
    items = list(index) if isinstance(index, tuple) else [index]
    ellipses = [place for place, item in enumerate(items) if item is ...]
    spare = len(shape) - sum(item is not None and item is not ... for item in items)
    if spare < 0 or len(ellipses) > 1:
        raise OutOfRangeError(f"The index {index!r} does not fit a stored tensor of shape {list(shape)}.")
    place = ellipses[0] if ellipses else len(items)
    items[place : place + 1] = [slice(None)] * spare
    selection: list[range] = []
    result = []
    for item in items:
        if item is None:
            result.append(1)
            continue
        dim = len(selection)
        try:
            if isinstance(item, bool | np.bool_):
                raise TypeError
            taken = range(shape[dim])[item]
        except IndexError:
            raise OutOfRangeError(
                f"The index {item} is out of range for dim {dim} of a stored tensor of shape {list(shape)}."
            ) from None
        except (TypeError, ValueError):
            raise ArgumentTypeError(
                f"A stored tensor takes integers, slices with a non-zero step, None and ..., not {item!r}. "
                "Join slices with checkpoint.concat, or index the result of .numpy()."
            ) from None
        if isinstance(taken, range):
            result.append(len(taken))
        selection.append(taken if isinstance(taken, range) else range(taken, taken + 1))
    return tuple(selection), tuple(result)


def _integers(function: str, arguments: tuple[Any, ...]) -> Shape:
    """Accept both `f(1, 0)` and `f([1, 0])`."""
    spread = len(arguments) == 1 and isinstance(arguments[0], Sequence | np.ndarray)
    try:
        return tuple(map(operator.index, arguments[0] if spread else arguments))
    except TypeError:
        raise ArgumentTypeError(f"{function} takes integers, not {arguments!r}.") from None


def permutation(arguments: tuple[Any, ...], ndim: int) -> Shape:
    if not arguments:
        return tuple(reversed(range(ndim)))
    dims = _integers("transpose", arguments)
    order = tuple(dim + ndim if dim < 0 else dim for dim in dims)
    if sorted(order) != list(range(ndim)):
        raise ArgumentError(f"transpose: {list(dims)} must name each of the tensor's {ndim} dims once.")
    return order


def resolve_shape(arguments: tuple[Any, ...], old: Shape) -> Shape:
    asked = shape = _integers("reshape", arguments)
    size = math.prod(old)
    if shape.count(-1) == 1 and (known := -math.prod(shape)) > 0:
        shape = tuple(size // known if length == -1 else length for length in shape)
    if min(shape, default=0) < 0 or math.prod(shape) != size:
        raise ArgumentError(f"reshape: the {size} elements of shape {list(old)} do not fill {list(asked)}.")
    return shape


def reshape_groups(new: Shape, old: Shape) -> list[tuple[slice, slice]]:
    """Pair the shortest runs of dims that hold equally many elements. The shapes hold at least one."""
    groups = []
    i = j = 0
    while i < len(new) and j < len(old):
        first_i, first_j = i, j
        i, j = i + 1, j + 1
        while (excess := math.prod(new[first_i:i]) - math.prod(old[first_j:j])) != 0:
            i, j = (i, j + 1) if excess > 0 else (i + 1, j)
        groups.append((slice(first_i, i), slice(first_j, j)))
    if i < len(new) or j < len(old):  # Trailing dims of size 1.
        groups.append((slice(i, len(new)), slice(j, len(old))))
    return groups


def flat_index(index: Sequence[int], shape: Sequence[int]) -> int:
    flat = 0
    for position, size in zip(index, shape, strict=True):
        flat = flat * size + position
    return flat


def run_boxes(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """The fewest boxes that hold, in order, the elements `start` to `stop` of the row-major order."""
    if not shape and start < stop:
        yield Box((), ())
        return
    while start < stop:
        dim, inner = 0, math.prod(shape[1:])
        while start % inner or start + inner > stop:
            dim += 1
            inner //= shape[dim]
        corner = tuple(start // math.prod(shape[d + 1 :]) % shape[d] for d in range(len(shape)))
        count = min((stop - start) // inner, shape[dim] - corner[dim])
        yield Box.at(corner, (1,) * dim + (count, *shape[dim + 1 :]))
        start += count * inner
