"""Operators that rearrange elements."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from ..box import Shape
from .rule import Labels, Operand, Rule, dim_of, dims_of, labels_of, rule_for


def _moving(x: Operand, own: Labels, result: Labels, **options: Any) -> Rule:
    return Rule({x: own}, [result], [[x]], **options)


def reshaped(shape: Shape, wanted: Sequence[Any]) -> Shape:
    """Paddle's reading of a shape, in which 0 keeps a size and -1 takes what is left."""
    sizes = [operator.index(size) or shape[dim] for dim, size in enumerate(wanted)]
    if sizes.count(-1) == 1:
        sizes[sizes.index(-1)] = math.prod(shape) // -math.prod(sizes)
    if min(sizes, default=1) < 1 or math.prod(sizes) != math.prod(shape):
        raise ValueError("the sizes do not match")
    return tuple(sizes)


@rule_for("reshape")
def _reshape(x: Operand, shape: Sequence[Any]) -> Rule:
    """Runs of dims with equal products hold the same elements. The first dim of each run carries its label."""
    new = reshaped(x.shape, shape)
    own: list[int | None] = [None] * x.ndim
    result: list[int | None] = [None] * len(new)
    before = after = 0
    while before < x.ndim and after < len(new):
        left, right = x.shape[before], new[after]
        if (left == 1) != (right == 1):
            before, after = before + (left == 1), after + (right == 1)
            continue
        if left == right or math.gcd(left, right) > 1:
            own[before] = result[after] = before
        while left != right:
            if left < right:
                before += 1
                left *= x.shape[before]
            else:
                after += 1
                right *= new[after]
        before, after = before + 1, after + 1
    return _moving(x, own, result, shape=new, attributes=lambda local: (list(local),))


@rule_for("flatten")
def _flatten(x: Operand, start: int, stop: int) -> Rule:
    first, last = dim_of(start, x.ndim), dim_of(stop, x.ndim)
    shape = (*x.shape[:first], math.prod(x.shape[first : last + 1]), *x.shape[last + 1 :])
    # A dim of size 1 cannot carry the split of those after it.
    leader = next((dim for dim in range(first, last) if x.shape[dim] > 1), last)
    own = [None if first <= dim <= last and dim != leader else dim for dim in range(x.ndim)]
    return _moving(x, own, [label for label in own if label is not None], shape=shape)


@rule_for("squeeze")
def _squeeze(x: Operand, axis: Any) -> Rule:
    """The kernel would also drop a dim of which this rank holds one row, so it is told which to drop."""
    named = dims_of(axis, x.ndim)
    gone = sorted({dim for dim in named if x.shape[dim] == 1})
    labels = labels_of(x, gone or named)
    result = [label for dim, label in enumerate(labels) if dim not in gone]
    return _moving(x, labels, result, attributes=(lambda _: (gone,)) if gone else None)


@rule_for("unsqueeze")
def _unsqueeze(x: Operand, axis: Any) -> Rule:
    result = labels_of(x)
    for dim in axis if isinstance(axis, list | tuple) else [axis]:
        result.insert(dim_of(dim, len(result) + 1), None)
    return _moving(x, labels_of(x), result)


@rule_for("transpose")
def _transpose(x: Operand, perm: Sequence[int]) -> Rule:
    return _moving(x, range(x.ndim), [dim_of(dim, x.ndim) for dim in perm])


@rule_for("expand")
def _expand(x: Operand, shape: Sequence[int]) -> Rule | None:
    new = len(shape) - x.ndim
    old = (1,) * new + x.shape
    sizes = tuple(own if size == -1 else operator.index(size) for own, size in zip(old, shape, strict=True))
    if min(sizes, default=1) < 1 or any(own not in (1, size) for own, size in zip(old, sizes, strict=True)):
        return None
    labels = [dim if dim >= new and old[dim] == size else None for dim, size in enumerate(sizes)]
    return Rule({x: labels[new:]}, [labels], shape=sizes, attributes=lambda local: (list(local),))


@rule_for("tile")
def _tile(x: Operand, repeats: Sequence[int]) -> Rule:
    times = [1] * (x.ndim - len(repeats)) + list(map(operator.index, repeats))
    labels = [dim if count == 1 and dim >= len(times) - x.ndim else None for dim, count in enumerate(times)]
    return Rule({x: labels[len(times) - x.ndim :]}, [labels])


@rule_for("repeat_interleave")
def _repeat(x: Operand, repeats: int, axis: int, *total: int) -> Rule | None:
    dim = dim_of(axis, x.ndim)
    shape = (*x.shape[:dim], x.shape[dim] * operator.index(repeats), *x.shape[dim + 1 :])
    if repeats < 1 or total not in ((), (-1,)):
        return None
    return Rule({x: labels_of(x)}, [labels_of(x)], shape=shape)


@rule_for("concat")
def _concat(inputs: list[Operand], axis: int) -> Rule | None:
    dim = dim_of(axis, inputs[0].ndim)
    if len({x.shape[:dim] + x.shape[dim + 1 :] for x in inputs}) > 1:
        return None
    labels = labels_of(inputs[0], [dim])
    return Rule(dict.fromkeys(inputs, labels), [labels], [inputs])


@rule_for("stack")
def _stack(inputs: list[Operand], axis: int) -> Rule | None:
    if len({x.shape for x in inputs}) > 1:
        return None
    labels, dim = labels_of(inputs[0]), dim_of(axis, inputs[0].ndim + 1)
    return Rule(
        dict.fromkeys(inputs, labels), [[*labels[:dim], None, *labels[dim:]]], [inputs], takes_replicas=True
    )


@rule_for("split split_with_num")
def _split(x: Operand, _: Any, axis: int) -> Rule:
    labels = labels_of(x, [dim_of(axis, x.ndim)])
    return _moving(x, labels, labels)


@rule_for("unbind unstack")
def _unbind(x: Operand, axis: int, *_: Any) -> Rule:
    labels = labels_of(x, [dim_of(axis, x.ndim)])
    return _moving(x, labels, [label for label in labels if label is not None])


@rule_for("slice")
def _slice(x: Operand, axes: Sequence[int], _: Any, __: Any, ___: Any, dropped: Sequence[int]) -> Rule:
    labels, gone = labels_of(x, dims_of(axes, x.ndim)), [dim_of(dim, x.ndim) for dim in dropped]
    return _moving(x, labels, [label for dim, label in enumerate(labels) if dim not in gone])


@rule_for("strided_slice")
def _strided_slice(x: Operand, axes: Sequence[int], *_: Any) -> Rule:
    return _slice(x, axes, None, None, None, ())


@rule_for("pad")
def _pad(x: Operand, widths: Sequence[int], _: Any) -> Rule:
    labels = labels_of(x, [dim for dim in range(x.ndim) if widths[2 * dim] or widths[2 * dim + 1]])
    return Rule({x: labels}, [labels])
