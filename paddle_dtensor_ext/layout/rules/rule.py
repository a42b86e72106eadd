"""An operator as index labels, in the manner of einsum."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..box import Shape
from ..layout import Layout

# One for each dim of a tensor. None marks a dim that the kernel needs whole.
Labels = Sequence[Hashable | None]


@dataclass(frozen=True, eq=False)
class Operand:
    """Stands for a tensor among a call's arguments. A weight is a parameter, or a transpose or cast of one."""

    layout: Layout
    dtype: np.dtype
    is_weight: bool = False

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def ndim(self) -> int:
        return len(self.layout.shape)

    def splits(self, *dims: int) -> bool:
        return any(self.layout.dim_axes[dim] for dim in dims)


class Rule(NamedTuple):
    """Dims with one label are split alike. A result that lacks a split label is a sum over the ranks.

    An operand that is not listed is needed whole, and a dim of size 1 is broadcast.
    """

    operands: Mapping[Operand, Labels]
    # The last serves all further results. None hands the rank's own tensor on, as for a kernel's workspace.
    results: Sequence[Labels | None]
    # Each group is operands in which the operator is linear together. Only these may stay Partial.
    linear: Sequence[Sequence[Operand]] = ()
    # The result's shape. With it, a label's dims may differ in size, as `(h d)` and `h` do.
    shape: Shape | None = None
    # With `shape`, those of further results by their position. Only the sizes of labelled dims are read.
    further_shapes: Mapping[int, Shape] = MappingProxyType({})
    # The arguments after the first, from the shape of this rank's result.
    attributes: Callable[[Shape], tuple[Any, ...]] | None = None
    # How the ranks' results combine over a label that they lack.
    reduction: str = "sum"
    # Whether a Partial result is reduced at once, since all that follows would need its value.
    reduces_at_once: bool = False
    # Whether a replicated operand may count as one more addend of its linear group.
    takes_replicas: bool = False
    # What a rank with no work puts in an integer operand: 0 is safe as an index, and 1 as a divisor.
    filler: int = 0
    # Operands that the kernel overwrites. For an in-place form, the first goes without saying.
    writes: Sequence[Operand] = ()
    # Whether the kernel draws a mask for its piece. Each piece then gets a seed of its own, which replicas share.
    draws: bool = False
    # Whether each piece must be one run of indices, as for a kernel that is told where its piece starts.
    needs_runs: bool | None = None


# By Paddle's name of the operator. Each takes the operator's arguments, and gives None where it has no rule.
RULES: dict[str, Callable[..., Rule | None]] = {}
_F = TypeVar("_F", bound=Callable[..., Rule | None])


def rule_for(names: str) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def in_runs(rule: Callable[..., Rule | None], *args: Any) -> Rule | None:
    """The rule of a kernel that is told where its pieces start, unless it says that their order is no matter."""
    found = rule(*args)
    return found and found._replace(needs_runs=found.needs_runs is not False)


def labels_of(x: Operand, whole: Sequence[int] = ()) -> list[int | None]:
    """Dims counted from the right, as broadcasting aligns them."""
    return [None if dim in whole else dim - x.ndim for dim in range(x.ndim)]


def dim_of(axis: Any, ndim: int) -> int:
    """An IndexError or a TypeError from a rule sends the call to the dense operator, which names the fault."""
    return range(ndim)[operator.index(axis)]


def dims_of(axis: Any, ndim: int) -> list[int]:
    """No axis means all."""
    listed = axis if isinstance(axis, list | tuple) else [] if axis is None else [axis]
    return [dim_of(each, ndim) for each in listed] or list(range(ndim))


def operands_in(*arguments: Any) -> list[Operand]:
    found = []
    for argument in arguments:
        if isinstance(argument, Operand):
            found.append(argument)
        elif isinstance(argument, list | tuple):
            found += operands_in(*argument)
    return found
