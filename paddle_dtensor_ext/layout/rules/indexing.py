"""Operators that read or write at positions.

The indexed dim is whole here; `ops/decompositions/lookups.py` lets it be split.
"""

from typing import Any

from .rule import Labels, Operand, Rule, dim_of, labels_of, operands_in, rule_for


def _positions(index: Operand) -> list[tuple[str, int]]:
    return [("at", dim) for dim in range(-index.ndim, 0)]


def lookup(x: Operand, dim: int, index: Operand, label: str | None = None) -> Rule:
    """The dims of `index` take the place of `dim`, which gets `label`."""
    before, after = labels_of(x)[:dim], labels_of(x)[dim + 1 :]
    return Rule(
        {x: [*before, label, *after], index: _positions(index)}, [[*before, *_positions(index), *after]]
    )


@rule_for("embedding")
def _embedding(ids: Operand, table: Operand, _: int, sparse: bool = False) -> Rule:
    return lookup(table, 0, ids)


@rule_for("gather index_select")
def _select(x: Operand, index: Operand, axis: Any = 0) -> Rule | None:
    return lookup(x, dim_of(axis, x.ndim), index) if index.ndim < 2 else None


@rule_for("gather_nd")
def _gather_nd(x: Operand, index: Operand) -> Rule:
    rest, rows = labels_of(x)[index.shape[-1] :], _positions(index)[:-1]
    return Rule({x: labels_of(x, range(index.shape[-1])), index: [*rows, None]}, [[*rows, *rest]])


def along_axis(x: Operand, index: Operand, dim: int) -> Labels:
    """Where the two differ in size, the kernel reads a corner or broadcasts."""
    sizes = enumerate(zip(x.shape, index.shape, strict=True))
    return labels_of(x, [each for each, (own, other) in sizes if each == dim or own != other])


@rule_for("index_sample take_along_axis")
def _take(x: Operand, index: Operand, axis: int = 1) -> Rule:
    dim = dim_of(axis, x.ndim)
    labels = along_axis(x, index, dim)
    positions = [*labels[:dim], "at", *labels[dim + 1 :]]
    return Rule({x: labels, index: positions}, [positions])


@rule_for("put_along_axis")
def _put(x: Operand, index: Operand, values: Operand, axis: int, *_: Any) -> Rule | None:
    labels = along_axis(x, index, dim_of(axis, x.ndim))
    return Rule(dict.fromkeys((x, index, values), labels), [labels]) if values.shape == index.shape else None


@rule_for("index_add")
def _index_add(x: Operand, index: Operand, values: Operand, axis: int) -> Rule:
    labels = labels_of(x, [dim_of(axis, x.ndim)])
    return Rule({x: labels, values: labels}, [labels])


@rule_for("scatter")
def _scatter(x: Operand, index: Operand, updates: Operand, *_: Any) -> Rule | None:
    return _index_add(x, index, updates, 0) if updates.ndim == x.ndim else None


@rule_for("scatter_nd_add")
def _scatter_nd(x: Operand, index: Operand, updates: Operand) -> Rule:
    labels, depth = labels_of(x, range(index.shape[-1])), index.shape[-1]
    return Rule({x: labels, updates: [*[None] * (index.ndim - 1), *labels[depth:]]}, [labels])


def entries_of(index: Any, ndim: int) -> list[Any]:
    """With the ellipsis, or the missing entries at the end, spelled as full slices."""
    entries = list(index) if isinstance(index, tuple) else [index]
    used = sum(
        entry.ndim if isinstance(entry, Operand) and entry.dtype.kind == "b" else 1
        for entry in entries
        if entry is not None and entry is not Ellipsis
    )
    at = next((at for at, entry in enumerate(entries) if entry is Ellipsis), len(entries))
    return [*entries[:at], *[slice(None)] * (ndim - used), *entries[at + 1 :]]


def is_full(entry: Any, size: int) -> bool:
    """Also on a piece, where a bound counts from the piece's own start."""
    if not isinstance(entry, slice) or operands_in(entry.start, entry.stop, entry.step):
        return False
    return not entry.start and entry.step in (None, 1) and (entry.stop is None or entry.stop >= size)


@rule_for("_getitem_dygraph __getitem__")
def getitem(x: Operand, index: Any) -> Rule | None:
    """For slices and integers, or for slices and tensors. With both, Paddle orders the dims unlike NumPy."""
    own: list[Any] = []
    result: list[Any] = []
    operands: dict[Operand, Labels] = {}
    places, drops_dim = [], False
    for entry in entries_of(index, x.ndim):
        if entry is None:
            result.append(None)
        elif isinstance(entry, slice):
            own.append(len(own) if is_full(entry, x.shape[len(own)]) else None)
            result.append(own[-1])
        elif isinstance(entry, Operand) and entry.ndim:
            is_mask = entry.dtype.kind == "b"
            own += [None] * (entry.ndim if is_mask else 1)
            operands[entry] = [None] * entry.ndim if is_mask else _positions(entry)
            places.append(len(result))
        elif entry.dtype.kind != "b" if isinstance(entry, Operand) else type(entry) is int:
            own.append(None)
            drops_dim = True
        else:
            return None
    has_mask = any(entry.dtype.kind == "b" for entry in operands)
    if operands and (drops_dim or (has_mask and len(operands) > 1)):
        return None
    if operands:
        at = places[0] if len(set(places)) == 1 else 0
        result[at:at] = [None] if has_mask else max(map(list, operands.values()), key=len)
    return Rule({x: own, **operands}, [result], [] if operands else [[x]])


@rule_for("_setitem_dygraph __setitem__")
def _setitem(x: Operand, index: Any, value: Any) -> Rule | None:
    if isinstance(index, tuple) and len(index) == 1:
        (index,) = index
    if not isinstance(value, Operand | int | float | complex):
        return None
    if isinstance(index, Operand) and index.dtype.kind == "b" and not operands_in(value):
        return Rule({x: range(x.ndim), index: range(index.ndim)}, [range(x.ndim)], writes=[x])
    if (read := getitem(x, index)) is None or operands_in(index):
        return None
    labels = read.results[0] or []
    operands = {x: read.operands[x]} | {y: labels[len(labels) - y.ndim :] for y in operands_in(value)}
    return Rule(operands, [read.operands[x]], writes=[x])
