"""Operators that take a dim with a split factor apart: split, slice, reshape and swiglu.

A rank holds an equal share of every part of such a dim. So it makes the same call on its piece, with sizes that
are divided by the number of ranks, and nothing moves. The other mesh axes follow the operator's ordinary rule.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..box import Shape
from ..layout import Layout
from ..placement import REPLICATE, Shard
from .indexing import entries_of
from .planner import Plan, Port, plan_call
from .rule import RULES, Operand, dim_of
from .shapes import reshaped


class _Fused(NamedTuple):
    """A dim of `count` parts, each `size` long and split evenly over `ranks`."""

    dim: int
    count: int  # type: ignore[assignment]
    size: int
    ranks: int

    def of(self, length: int) -> "_Fused":
        """What is left of it in a result that has `length` of the dim."""
        if length < 1 or length % self.size:
            raise ValueError("the cut falls inside a part")
        return self._replace(count=length // self.size)

    def sliced(self, start: Any, stop: Any) -> tuple["_Fused", int, int]:
        """The result, and the bounds on a piece."""
        span = range(self.count * self.size)[start:stop]
        self.of(span.stop)
        return self.of(len(span)), span.start // self.ranks, span.stop // self.ranks


# The call on a piece: its arguments after the first, and the fused dim of each result.
_Call = tuple[tuple[Any, ...], Sequence[_Fused]]


def _split(x: Operand, fused: _Fused, sections: Sequence[int], axis: int) -> _Call | None:
    sizes = list(map(operator.index, sections))
    if sizes.count(-1) == 1:
        sizes[sizes.index(-1)] = x.shape[fused.dim] - sum(sizes) - 1
    if dim_of(axis, x.ndim) != fused.dim or sum(sizes) != x.shape[fused.dim]:
        return None
    return ([size // fused.ranks for size in sizes], axis), list(map(fused.of, sizes))


def _split_evenly(x: Operand, fused: _Fused, count: int, axis: int) -> _Call | None:
    if dim_of(axis, x.ndim) != fused.dim or fused.count % count:
        return None
    return (count, axis), [fused._replace(count=fused.count // count)] * count


def _swiglu(x: Operand, fused: _Fused, y: None = None) -> _Call | None:
    halves = _split_evenly(x, fused, 2, -1)
    return halves and ((None,), halves[1][:1])


def _slice(
    x: Operand,
    fused: _Fused,
    axes: Sequence[int],
    starts: Any,
    stops: Any,
    flags: Any,
    dropped: Sequence[int],
) -> _Call | None:
    at = [dim_of(axis, x.ndim) for axis in axes].index(fused.dim)
    starts, stops = list(starts), list(stops)
    result, starts[at], stops[at] = fused.sliced(starts[at], stops[at])
    return None if dropped else ((axes, starts, stops, flags, dropped), [result])


def _getitem(x: Operand, fused: _Fused, index: Any) -> _Call | None:
    entries = entries_of(index, x.ndim)
    if not all(entry is None or type(entry) in (int, slice) for entry in entries):
        return None
    at = [at for at, entry in enumerate(entries) if entry is not None][fused.dim]
    if entries[at].step not in (None, 1):
        return None
    result, start, stop = fused.sliced(entries[at].start, entries[at].stop)
    entries[at] = slice(start, stop)
    return (tuple(entries),), [result._replace(dim=sum(type(entry) is not int for entry in entries[:at]))]


def _reshape(x: Operand, fused: _Fused, shape: Sequence[Any]) -> _Call | None:
    """The split goes to the innermost dim that spans a whole part, if a rank's chunk is whole rows of it."""
    new = list(reshaped(x.shape, shape))
    part = fused.size * math.prod(x.shape[fused.dim + 1 :])
    dim = next(dim for dim in reversed(range(len(new))) if math.prod(new[dim:]) >= part)
    row = math.prod(new[dim + 1 :])
    if part // fused.ranks % row:
        return None
    result = fused._replace(dim=dim, size=part // row).of(new[dim])
    new[dim] //= fused.ranks
    # Merged with the dims before it, the factor would grow with the batch.
    return ((new,), [result]) if result.count <= fused.count else None


_CALLS: dict[str, Callable[..., _Call | None]] = {
    "__getitem__": _getitem,
    "_getitem_dygraph": _getitem,
    "reshape": _reshape,
    "slice": _slice,
    "split": _split,
    "split_with_num": _split_evenly,
    "swiglu": _swiglu,
}


def plan_taking_apart(
    name: str, operands: Sequence[Operand], args: Sequence[Any], kwargs: dict[str, Any], can_nest: bool
) -> Plan | None:
    """None, or an error as from any rule, for a call that is not of this kind."""
    x, dealing = operands[0], operands[0].layout.dealing
    if name not in _CALLS or dealing is None or len(operands) > 1 or len(dealing.axes) > 1:
        return None
    ((ranks, count),), (axis,) = dealing.axes, x.layout.dim_axes[dealing.dim]
    if 0 in x.shape or x.shape[dealing.dim] % (ranks * count):
        return None
    fused = _Fused(dealing.dim, count, x.shape[dealing.dim] // count, ranks)
    if (call := _CALLS[name](x, fused, *args[1:], **kwargs)) is None:
        return None
    shape = _with_size(x.shape, fused.dim, x.shape[fused.dim] // ranks)
    placements = x.layout.replacing([axis], REPLICATE).placements
    piece = Operand(Layout.of(shape, x.layout.mesh, placements, x.layout.rule), x.dtype, x.is_weight)
    if (rule := RULES[name](piece, *call[0])) is None:
        return None
    # No other axis may split the fused dim, of the operand or of a result.
    taken = {rule.operands[piece][fused.dim], (rule.results[0] or ())[call[1][0].dim]}
    own, result = (
        [None if label in taken else label for label in labels or ()]
        for labels in (rule.operands[piece], rule.results[0])
    )
    rule = rule._replace(
        operands={piece: own}, results=[result], attributes=rule.attributes or (lambda _: call[0])
    )
    return _OnShares(plan_call(rule, [piece], can_nest=can_nest), x, axis, fused, call[1])


def _with_size(shape: Shape, dim: int, size: int) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])


class _OnShares(Plan):
    """The plan of the call on a piece, with the factor's axis put back into each port."""

    def __init__(self, plan: Plan, x: Operand, axis: int, fused: _Fused, results: Sequence[_Fused]) -> None:
        vars(self).update(vars(plan))
        self._axis, self._results = axis, results
        self.rule = plan.rule._replace(operands=dict.fromkeys([x], *plan.rule.operands.values()))
        self.operands = [self._joined(plan.operands[0], fused)]

    def result(self, index: int, local_shape: Shape) -> Port | None:
        port = super().result(index, local_shape)
        return port and self._joined(port, self._results[index])

    def _joined(self, port: Port, fused: _Fused) -> Port:
        def join(layout: Layout) -> Layout:
            placements = layout.replacing([self._axis], Shard(fused.dim, factor=fused.count)).placements
            shape = _with_size(layout.shape, fused.dim, fused.count * fused.size)
            return Layout.of(shape, layout.mesh, placements, layout.rule)

        return port._replace(layout=join(port.layout), gradient=join(port.gradient))
