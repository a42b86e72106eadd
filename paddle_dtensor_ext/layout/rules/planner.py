"""Choosing, for each mesh axis, the label that it splits. The choice rests on global facts, so all ranks agree."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from ..blocks import in_blocks
from ..box import Shape
from ..layout import Layout
from ..placement import REPLICATE, Partial, Placement, Shard, factor_of
from .rule import Labels, Operand, Rule

_SUM = Partial()


class Port(NamedTuple):
    """An operand or a result, as the kernel sees it."""

    layout: Layout
    # How the kernel's local gradients make up the tensor's.
    gradient: Layout
    # For each dim, the size of which pieces are multiples. It is over 1 for a compound label.
    block: Shape
    # Labels that leave some rank nothing to do, each as a layout of one dim.
    sparse: tuple[Layout, ...] = ()
    filler: int = 0

    @classmethod
    def plain(cls, layout: Layout) -> Port:
        return cls(layout, layout.reduced, (1,) * len(layout.shape))

    @property
    def is_shifted(self) -> bool:
        """Whether the kernel needs other edges between the pieces than Paddle's split rule gives."""
        return in_blocks(self.layout, self.block) is not self.layout

    def idles(self, rank: int) -> bool:
        return any(not label.box(rank).size for label in self.sparse)


class _Addends(NamedTuple):
    """The choice to leave these operands Partial on an axis."""

    group: tuple[Operand, ...]


class _Factor(NamedTuple):
    """The choice to split a label as an operand with a split factor has it. Paddle allows a tensor one."""

    label: Hashable
    axes: tuple[int, ...]
    factors: dict[int, int]


def plan_call(rule: Rule, operands: Sequence[Operand], *, can_nest: bool = True) -> Plan:
    """The cheapest plan. A ValueError says that the operands' sizes do not fit the labels."""
    labelled = _Labelled(rule, operands)
    axes = range(len(operands[0].layout.mesh.shape))
    plans = (
        Plan(labelled, choice, factor)
        for choice in itertools.product(*map(labelled.choices, axes))
        for factor in (*labelled.factors(choice), None)
    )
    return min((plan for plan in plans if can_nest or not plan.nests), key=Plan.cost)


class _Labelled:
    """A rule with the size of each label, and without the labels of dims that are broadcast."""

    def __init__(self, rule: Rule, operands: Sequence[Operand]) -> None:
        self.rule, self.operands = rule, operands
        shapes = [(labels, x.shape) for x, labels in rule.operands.items()]
        found: dict[Hashable, set[int]] = {}
        for labels, shape in [
            *shapes,
            *([] if rule.shape is None else [(rule.results[0] or (), rule.shape)]),
        ]:
            for label, size in zip(labels, shape, strict=True):
                found.setdefault(label, set()).add(size)
        found.pop(None, None)
        if rule.shape is None:
            found = {label: sizes - {1} or sizes for label, sizes in found.items()}
            if any(len(sizes) > 1 for sizes in found.values()):
                raise ValueError("dims with one label differ in size")
        self.sizes = {label: math.gcd(*sizes) if all(sizes) else 0 for label, sizes in found.items()}
        self._compound = {label for label, sizes in found.items() if len(sizes) > 1}
        self.labels = {x: self._kept(rule.operands.get(x, [None] * x.ndim), x.shape) for x in operands}

    def _kept(self, labels: Labels, shape: Shape) -> Labels:
        return [
            label if label is not None and 0 < self.sizes[label] <= size else None
            for label, size in zip(labels, shape, strict=True)
        ]

    def choices(self, axis: int) -> list[Hashable]:
        """Splits that an operand has; another dim for an operand that must give its own up; Partials; nothing."""
        own, spare = [], []
        for x, labels in self.labels.items():
            if isinstance(placement := x.layout.placements[axis], Shard):
                if labels[placement.dim] is not None:
                    own.append(labels[placement.dim])
                else:
                    spare += [label for label in labels if self._can_take_over(label, x, axis)][:1]
        addends = [_Addends(tuple(group)) for group in self.rule.linear if self._are_addends(group, axis)]
        return list(dict.fromkeys([*own, *addends, None, *spare]))

    def factors(self, choice: Sequence[Hashable]) -> Iterator[_Factor]:
        """A kernel that is right on any piece of a label is right on several pieces side by side."""
        for x, labels in self.labels.items():
            if self.rule.needs_runs or (dealing := x.layout.dealing) is None:
                continue
            label, axes = labels[dealing.dim], x.layout.dim_axes[dealing.dim]
            if label is None or axes != tuple(axis for axis, chosen in enumerate(choice) if chosen == label):
                continue
            # Dims of different sizes are dealt out alike only if every chunk is made of whole blocks.
            if (
                label not in self._compound
                or self.sizes[label] % math.prod(map(math.prod, dealing.axes)) == 0
            ):
                yield _Factor(label, axes, {axis: factor_of(x.layout.placements[axis]) for axis in axes})

    def _can_take_over(self, label: Hashable, x: Operand, axis: int) -> bool:
        """An all-to-all moves less than a gather, and leaves no rank the whole."""
        if label is None or x.is_weight or x.splits(self.labels[x].index(label)):
            return False
        is_kept = all(labels is None or label in labels for labels in self.rule.results)
        return is_kept and self.sizes[label] >= x.layout.mesh.shape[axis]

    def _are_addends(self, group: Sequence[Operand], axis: int) -> bool:
        found = {x.layout.placements[axis] for x in group}
        return _SUM in found and found <= {_SUM, REPLICATE if self.rule.takes_replicas else _SUM}


class Plan:
    def __init__(self, labelled: _Labelled, choice: Sequence[Hashable], factor: _Factor | None) -> None:
        self._factors = factor.factors if factor else {}
        self.rule, self._labelled, self._choice = labelled.rule, labelled, choice
        self._like = labelled.operands[0].layout
        split = [label for label in choice if label is not None and not isinstance(label, _Addends)]
        self.nests = len(set(split)) < len(split)
        self._axes = {label: self._axes_of(label) for label in split}
        if factor:
            self._axes[factor.label] = factor.axes
        self._sparse = tuple(
            layout for layout in map(self.layout_of_label, self._axes) if 0 in layout.sizes(0)
        )
        self.operands = [self._operand(x) for x in labelled.operands]

    def _axes_of(self, label: Hashable) -> tuple[int, ...]:
        """Outermost first, in the order of an operand that is split so."""
        axes = tuple(axis for axis, chosen in enumerate(self._choice) if chosen == label)
        for x, labels in self._labelled.labels.items():
            if label in labels and set(own := x.layout.dim_axes[labels.index(label)]) <= set(axes):
                return (*own, *(axis for axis in axes if axis not in own))
        return axes

    def piece_numbers(self, rank: int) -> list[int]:
        """Equal for the ranks that run the kernel on the same pieces."""
        mesh = self._like.mesh
        places = zip(mesh.coordinates(rank), self._choice, strict=True) if rank in mesh else ()
        return [0 if chosen is None else at for at, chosen in places]

    def layout_of_label(self, label: Hashable) -> Layout:
        """How the label's range is divided."""
        return self._layout((self._labelled.sizes[label],), [label], [REPLICATE] * len(self._choice))

    def _layout(self, shape: Shape, labels: Labels, others: Sequence[Placement]) -> Layout:
        placements = [
            Shard(labels.index(label), self._axes[label].index(axis), self._factors.get(axis, 1))
            if label in self._axes and label in labels
            else others[axis]
            for axis, label in enumerate(self._choice)
        ]
        return Layout.of(shape, self._like.mesh, placements, self._like.rule)

    def _port(
        self, shape: Shape, labels: Labels, own: Sequence[Placement], gradient: Sequence[Placement]
    ) -> Port:
        layout = self._layout(shape, labels, own)
        block = tuple(
            size // self._labelled.sizes[label] if label in self._axes else 1
            for label, size in zip(labels, shape, strict=True)
        )
        return Port(
            layout,
            self._layout(shape, labels, gradient),
            block,
            self._sparse,
            self.rule.filler if self._sparse else 0,
        )

    def _operand(self, x: Operand) -> Port:
        is_addend = [isinstance(chosen, _Addends) and x in chosen.group for chosen in self._choice]
        # Where the ranks do different work with one value, each finds an addend of its gradient.
        gradient = [
            REPLICATE if chosen is None or addend else _SUM
            for chosen, addend in zip(self._choice, is_addend, strict=True)
        ]
        own = [_SUM if addend else REPLICATE for addend in is_addend]
        return self._port(x.shape, self._labelled.labels[x], own, gradient)

    def result(self, index: int, local_shape: Shape) -> Port | None:
        """The kernel's result tells the sizes of the dims that are not split."""
        labels = self.rule.results[min(index, len(self.rule.results) - 1)]
        if labels is None:
            return None
        known = self.rule.shape
        if (further := self.rule.further_shapes.get(index)) is not None:
            dims = zip(labels, further, local_shape, strict=True)
            known = tuple(whole if label in self._axes else size for label, whole, size in dims)
        if not self._axes:  # Paddle gives some results of 0-d operands a dim
            labels = [None] * len(local_shape if known is None else known)
        shape = known or tuple(
            self._labelled.sizes[label] if label in self._axes else size
            for label, size in zip(labels, local_shape, strict=True)
        )
        own = [
            REPLICATE
            if chosen is None
            else _SUM
            if isinstance(chosen, _Addends)
            else Partial(self.rule.reduction)
            for chosen in self._choice
        ]
        return self._port(shape, labels, own, [REPLICATE] * len(own))

    def cost(self) -> tuple[int, float, float]:
        """Moves of what should stay; bytes moved now; and, as a tie-break, cuts of replicated operands."""
        pinned, moved, cuts = 0, 0.0, 0.0
        for x, port in zip(self._labelled.operands, self.operands, strict=True):
            size = x.dtype.itemsize
            moved += size * _traffic(x.layout, port.layout) + size * _shift(port)
            if x in self.rule.writes:
                moved += size * _traffic(port.layout, x.layout)
            cuts += x.layout.placements != port.layout.placements
            pinned += sum(
                self._is_pinned(x, axis) and not _splits_alike(x.layout, port.layout, axis)
                for axis in x.layout.shard_axes
            )
        # What costs nothing now is what stock Paddle does too. Otherwise, count the sum that a Partial will need.
        if moved and (result := self._guessed_result()):
            moved += size * (_traffic(result.layout, result.layout.reduced) + _shift(result))
        return pinned, moved, cuts

    def _is_pinned(self, x: Operand, axis: int) -> bool:
        """A weight stays, except where it is split over the batch's axis, as in stage 3. There the batch stays."""
        if x.is_weight:
            return not self.splits_batch(axis)
        has_split_weight = any(y.is_weight and axis in y.layout.shard_axes for y in self._labelled.operands)
        return has_split_weight and _is_batch(x, axis)

    def splits_batch(self, axis: int) -> bool:
        return any(_is_batch(x, axis) for x in self._labelled.operands)

    def _guessed_result(self) -> Port | None:
        return self.result(
            0, tuple(self._labelled.sizes.get(label, 1) for label in self.rule.results[0] or ())
        )


def _is_batch(x: Operand, axis: int) -> bool:
    return not x.is_weight and x.ndim > 0 and axis in x.layout.dim_axes[0]


def _splits_alike(source: Layout, target: Layout, axis: int) -> bool:
    before, after = source.placements[axis], target.placements[axis]
    if not (isinstance(before, Shard) and isinstance(after, Shard) and before.dim == after.dim):
        return False
    outer = source.dim_axes[before.dim][: source.dim_axes[before.dim].index(axis) + 1]
    return target.dim_axes[before.dim][: len(outer)] == outer and all(
        factor_of(source.placements[each]) == factor_of(target.placements[each]) for each in outer
    )


def _piece_size(layout: Layout) -> float:
    return math.prod(layout.shape) / layout.mesh.size(layout.shard_axes)


def _traffic(source: Layout, target: Layout) -> float:
    """About how many elements a rank sends."""
    total = 0.0
    for axis, (before, after) in enumerate(zip(source.placements, target.placements, strict=True)):
        count = source.mesh.shape[axis]
        if isinstance(before, Partial) and before != after:
            total += _piece_size(source) * (count - 1) / count * (1 if isinstance(after, Shard) else 2)
        elif isinstance(before, Shard) and not _splits_alike(source, target, axis):
            total += _piece_size(source) * (count - 1) / (count if isinstance(after, Shard) else 1)
    return total


def _shift(port: Port) -> float:
    """Only the edges of the pieces move."""
    return _piece_size(port.layout) / 4 if port.is_shifted else 0


def needs_communication(source: Layout, target: Layout) -> bool:
    return not source.mesh.same_grid(target.mesh) or _traffic(source, target) > 0
