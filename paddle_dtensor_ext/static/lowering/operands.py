"""Gathering for the ops that did not pass the gate: those of Paddle's passes, or of a program older than the gate."""

from collections.abc import Collection
from typing import Any

from paddle.base import core
from paddle.base.libpaddle import pir

from .. import values
from ..operators import gate
from ..values import Operation

# These read only the shape of a piece, and Paddle's passes correct their results.
_SHAPE_READERS = ("pd_op.shape", "pd_op.shape64", "pd_op.numel")
_OPTIMIZE = int(core.op_proto_and_checker_maker.OpRole.Optimize)


def gather_where_rules_err(program: Any) -> None:
    for op in values.ops_in(program.global_block().ops):
        if op.dist_attr is None or not op.name().startswith("pd_op.") or op.name() in _SHAPE_READERS:
            continue
        if op.num_operands() and not op.num_regions() and (axes := _unsafe_axes(op)):
            results = [_replicated_on(attr, axes) for attr in op.dist_attr.results()]
            operands = [_replicated_on(attr, axes) for attr in op.dist_attr.operands()]
            op.dist_attr = pir.create_op_dist_attribute(
                op.dist_attr.process_mesh, operands, results, op.dist_attr.chunk_id
            )


def _unsafe_axes(op: Operation) -> set[int]:
    name = op.name().removeprefix("pd_op.").replace("_grad", "")
    if op.op_role != _OPTIMIZE and not gate.keeps_paddles_rule(name):
        return set(range(op.dist_attr.process_mesh.ndim))
    told = [attr.as_tensor_dist_attr() for attr in op.dist_attr.results() if attr]
    if not told or any(attr is None for attr in told):
        return set()
    # Some rules compute on an uneven piece and label the result replicated, and `mean` averages the ranks' means.
    is_mean = name == "mean"
    kept = {axis for attr in told for axis in (*attr.dims_mapping, *(() if is_mean else attr.partial_dims))}
    found = set()
    for value, attr in zip(op.operands_source(), op.dist_attr.operands(), strict=True):
        wanted = attr.as_tensor_dist_attr() if attr else None
        if wanted is not None and values.is_dist(value):
            for size, axis in zip(value.shape, wanted.dims_mapping, strict=False):
                if axis >= 0 and (size % wanted.process_mesh.shape[axis] if size > 0 else is_mean):
                    found.add(axis)
    return found - kept


def _replicated_on(attr: Any, axes: Collection[int]) -> Any:
    stated = attr.as_tensor_dist_attr() if attr else None
    if attr and stated is None and (items := attr.as_array_attr()) is not None:
        return pir.create_array_attribute([_replicated_on(items[at], axes) for at in range(len(items))])
    if stated is None or not any(axis in axes for axis in (*stated.dims_mapping, *stated.partial_dims)):
        return attr
    return pir.create_tensor_dist_attribute(
        stated.process_mesh,
        [-1 if axis in axes else axis for axis in stated.dims_mapping],
        {axis: kind for axis, kind in stated.partial_status.items() if axis not in axes},
    )
