"""Loops and branches, whose results Paddle gives one layout whatever their blocks yield."""

from collections.abc import Callable, Sequence
from typing import Any

from .. import crossing, values
from ..boundary import full_tensor, reshard
from ..values import Value


def yield_alike(stock: Callable[..., Any], results: Sequence[Any]) -> Any:
    """A loop's variables keep the layouts that they began with, and the second branch takes the first's."""
    block = values.current_block()
    parent, models = block.parent_op, []
    if parent.name() == "pd_op.while":
        models = [*results[:1], *block.args()]
    elif parent.name() == "pd_op.if":
        ends = [
            other.ops[-1] for other in parent.blocks() if other.ops and other.ops[-1].name() == "cf.yield"
        ]
        models = ends[0].operands_source() if ends else []
    return stock([*map(_like, results, models), *results[len(models) :]])


def _like(value: Value, model: Value) -> Value:
    found, wanted = map(values.layout_or_none, (value, model))
    if wanted is None:
        return value if found is None else full_tensor(value)
    if values.is_dense(value):
        whole = values.static_layout(value.shape, wanted.mesh, ())
        value, found = crossing.moved(value, whole, whole, "a branch"), whole
    is_alike = found is None or (found.mesh, found.placements) == (wanted.mesh, wanted.placements)
    return value if is_alike else reshard(value, wanted.mesh, wanted.placements)
