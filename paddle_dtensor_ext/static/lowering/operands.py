"""Correcting the layouts that Paddle's sharding rules ask of an op, before its passes act on them."""

from collections.abc import Collection
from typing import Any

from paddle.base.libpaddle import pir

from .. import values
from ..values import Operation

# These read only the shape of a piece, and Paddle's passes correct their results.
_SHAPE_READERS = ("pd_op.shape", "pd_op.shape64", "pd_op.numel")


def gather_where_rules_err(program: Any) -> None:
    for op in values.ops_in(program.global_block().ops):
        if op.dist_attr is None or not op.name().startswith("pd_op.") or op.name() in _SHAPE_READERS:
            continue
        operands, results = op.dist_attr.operands(), op.dist_attr.results()
        told = [attr.as_tensor_dist_attr() for attr in results if attr]
        if not told or any(attr is None for attr in told):
            continue
        if _is_wrongly_summed(op):
            axes = set(told[0].partial_dims)
        else:
            # Some rules compute on an uneven piece, and label the result replicated. The gradient of flatten
            # does so with any piece.
            kept = {axis for attr in told for axis in (*attr.dims_mapping, *attr.partial_dims)}
            axes = _split_axes(op, uneven_only=op.name() != "pd_op.flatten_grad") - kept
            if op.name() in ("pd_op.flatten", "pd_op.flatten_grad"):  # Paddle 3.0 keeps these split
                axes |= _split_axes(op, uneven_only=True)
        if axes:
            results = [_replicated_on(attr, axes) for attr in results]
            operands = [_replicated_on(attr, axes) for attr in operands]
            op.dist_attr = pir.create_op_dist_attribute(
                op.dist_attr.process_mesh, operands, results, op.dist_attr.chunk_id
            )


def _is_wrongly_summed(op: Operation) -> bool:
    """Whether Paddle would add up the ranks' results, although this is no sum."""
    return op.name() == "pd_op.logsumexp" or (
        op.name() == "pd_op.p_norm" and op.attrs()["porder"] not in (0, 1)
    )


def _split_axes(op: Operation, *, uneven_only: bool) -> set[int]:
    found = set()
    for value, attr in zip(op.operands_source(), op.dist_attr.operands(), strict=True):
        wanted = attr.as_tensor_dist_attr() if attr else None
        if wanted is not None and values.is_dist(value):
            for size, axis in zip(value.shape, wanted.dims_mapping, strict=False):
                if axis >= 0 and (not uneven_only or (size > 0 and size % wanted.process_mesh.shape[axis])):
                    found.add(axis)
    return found


def _replicated_on(attr: Any, axes: Collection[int]) -> Any:
    stated = attr.as_tensor_dist_attr() if attr else None
    if stated is None or not any(axis in axes for axis in (*stated.dims_mapping, *stated.partial_dims)):
        return attr
    return pir.create_tensor_dist_attribute(
        stated.process_mesh,
        [-1 if axis in axes else axis for axis in stated.dims_mapping],
        {axis: kind for axis, kind in stated.partial_status.items() if axis not in axes},
    )
