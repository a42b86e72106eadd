"""Reading rows of a table that is split by rows: each rank reads those that it holds, and gives zeros for the rest."""

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle import _C_ops

from ...layout.rules import Operand, Rule, indexing
from ...layout.rules.rule import dim_of, operands_in
from ...runtime import memory, version
from ..gate import decomposes, operator
from ..routes import Site

ROW = "row"
Read = Callable[[paddle.Tensor, paddle.Tensor, int], paddle.Tensor]


def read_own(site: Site, x: Any, index: Any, dim: int, size: int, read: Read, trailing: int) -> paddle.Tensor:
    """An index that is out of range stays so on every rank, and the kernel refuses it."""
    start, _, _ = site.span(ROW, size)
    is_own = (index >= start) & (index < start + x.shape[dim])
    is_valid = (index >= 0) & (index < size)
    if version.NUMBERS < (3,) and site.is_member:  # whose kernels would read out of bounds
        _require(
            is_valid, f"an index is outside the {size} entries of dim {dim}. Correct the ids or the labels."
        )
    other = paddle.where(is_valid, paddle.zeros_like(index), paddle.full_like(index, size + 1))
    found = read(x, paddle.where(is_own, index - start, other), start)
    mask = is_own.reshape([*is_own.shape, *[1] * trailing]).expand(found.shape)
    return paddle.where(mask, found, paddle.zeros_like(found))


def _require(holds: paddle.Tensor, fault: str) -> None:
    if not memory.on_host(holds):
        # Reading the answer would wait for the device. Its embedding kernel stops at a row that the table lacks.
        _C_ops.embedding((~holds).astype("int64"), paddle.zeros([1, 1], "float32"), -1, False)
    elif not holds.all():
        raise IndexError(fault)


def _rows_rule(x: Operand, index: Operand, dim: int, *_: Any) -> Rule:
    return indexing.lookup(x, dim, index, ROW)._replace(reduces_at_once=True)


@operator(_rows_rule)
def _lookup(
    site: Site, x: paddle.Tensor, index: paddle.Tensor, dim: int, size: int, read: Read
) -> paddle.Tensor:
    return read_own(site, x, index, dim, size, read, x.ndim - dim - 1)


def _elements_rule(x: Operand, index: Operand, dim: int, *_: Any) -> Rule:
    labels = indexing.along_axis(x, index, dim)
    own, positions = ([*labels[:dim], label, *labels[dim + 1 :]] for label in (ROW, "at"))
    return Rule({x: own, index: positions}, [positions], reduces_at_once=True)


@operator(_elements_rule)
def _take(site: Site, x: paddle.Tensor, index: paddle.Tensor, dim: int, size: int) -> paddle.Tensor:
    return read_own(
        site, x, index, dim, size, lambda piece, own, _: _C_ops.take_along_axis(piece, own, dim), 0
    )


def _from_the_end(index: paddle.Tensor, size: int) -> paddle.Tensor:
    return paddle.where(index < 0, index + size, index)


def _has_split_rows(x: Operand, index: Operand, axis: int) -> bool:
    return x.splits(axis) and 0 not in index.shape and index.dtype.kind == "i" and x.dtype.kind != "b"


@decomposes("embedding", lambda ids, table, padding, sparse=False: sparse or _has_split_rows(table, ids, 0))
def _embedding(
    op: Any, ids: paddle.Tensor, table: paddle.Tensor, padding: int, sparse: bool = False
) -> paddle.Tensor:
    """A DistTensor's gradient is never sparse."""

    def read(rows: paddle.Tensor, own: paddle.Tensor, start: int) -> paddle.Tensor:
        return op(own, rows, padding - start if start <= padding < start + rows.shape[0] else -1, False)

    return _lookup(table, ids, 0, table.shape[0], read)


@decomposes(
    "gather index_select", lambda x, index, axis=0: index.ndim == 1 and _has_split_rows(x, index, axis)
)
def _select(op: Any, x: paddle.Tensor, index: paddle.Tensor, axis: int = 0) -> paddle.Tensor:
    dim = dim_of(axis, x.ndim)
    return _lookup(
        x, _from_the_end(index, x.shape[dim]), dim, x.shape[dim], lambda rows, own, _: op(rows, own, dim)
    )


@decomposes("index_sample take_along_axis", lambda x, index, axis=1: _has_split_rows(x, index, axis))
def _take_along_axis(op: Any, x: paddle.Tensor, index: paddle.Tensor, axis: int = 1) -> paddle.Tensor:
    dim = dim_of(axis, x.ndim)
    return _take(x, _from_the_end(index, x.shape[dim]), dim, x.shape[dim])


def _is_array(entry: Any) -> bool:
    return isinstance(entry, np.ndarray | list)


def _lone_index(x: Any, entries: list[Any]) -> int | None:
    """The dim of the only entry that is not a full slice, if that is a tensor."""
    if len(entries) != x.ndim or any(entry is None for entry in entries):
        return None
    others = [
        dim for dim, entry in enumerate(entries) if not (isinstance(entry, slice) and entry == slice(None))
    ]
    is_tensor = len(others) == 1 and isinstance(entries[others[0]], Operand | paddle.Tensor)
    return others[0] if is_tensor and entries[others[0]].ndim else None


def _needs_rewriting(x: Operand, index: Any) -> bool:
    if any(map(_is_array, index if isinstance(index, tuple) else [index])):
        return True
    dim = _lone_index(x, indexing.entries_of(index, x.ndim))
    return dim is not None and _has_split_rows(x, operands_in(index)[0], dim)


@decomposes("_getitem_dygraph __getitem__", _needs_rewriting)
def _getitem(op: Any, x: paddle.Tensor, index: Any) -> paddle.Tensor:
    entries = index if isinstance(index, tuple) else (index,)
    if any(map(_is_array, entries)):
        return op(x, tuple(paddle.to_tensor(entry) if _is_array(entry) else entry for entry in entries))
    at, rows = next((at, entry) for at, entry in enumerate(entries) if isinstance(entry, paddle.Tensor))
    dim = x.ndim - len(entries) + at if any(entry is Ellipsis for entry in entries[:at]) else at

    def read(piece: paddle.Tensor, own: paddle.Tensor, _: int) -> paddle.Tensor:
        shape = [*piece.shape[:dim], *own.shape, *piece.shape[dim + 1 :]]
        return _C_ops.index_select(piece, own.flatten(), dim).reshape(shape)

    return _lookup(x, _from_the_end(rows, x.shape[dim]), dim, x.shape[dim], read)
