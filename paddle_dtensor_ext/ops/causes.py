"""Why an operator moves a tensor, and what would avoid it, in words for the trace."""

import math
from collections.abc import Sequence

from ..comm.trace import Cause
from ..layout import Partial, Shard
from ..layout.rules import Operand, Plan
from .crossing import Crossing

NOTICE_BYTES = 16 << 20
READS = ("numpy", "_getitem_from_offset")
_STAGE_3 = "a weight that is split over the batch's axis is gathered for each use"


def of_result(name: str) -> Cause:
    return Cause(name, "its result needs summing, or its pieces' edges must move")


def of_operand(name: str, plan: Plan | None, operands: Sequence[Operand], at: int) -> Cause:
    x = operands[at]
    if plan is None:
        if name in READS:
            return Cause(name, "its values are read", "Read this rank's piece with dtensor_to_local.")
        advice = "Give it one with register_rule, or run it on the pieces with local_map."
        return Cause(name, "no rule covers this call, so it runs on whole tensors", advice)
    wanted, labels = plan.operands[at].layout, plan.rule.operands.get(x, [None] * x.ndim)
    for axis, (before, after) in enumerate(zip(x.layout.placements, wanted.placements, strict=True)):
        if isinstance(before, Shard) and before != after:
            on = x.layout.mesh.describe_axes([axis])
            if labels[before.dim] is None:
                free = [dim for dim, label in enumerate(labels) if label is not None]
                remedy = f"Split dim {' or '.join(map(str, free))} instead" if free else "Replicate it"
                return Cause(name, f"it needs dim {before.dim} of operand {at} whole", f"{remedy}, on {on}.")
            if x.is_weight and plan.splits_batch(axis):
                return Cause(name, _STAGE_3)
            return Cause(
                name, f"its operands are split differently on {on}", f"Place operand {at} as {after} there."
            )
    if any(isinstance(p, Partial) for p in x.layout.placements):
        return Cause(name, f"it needs the sum of operand {at}")
    advice = "Use a number of ranks that divides the number of blocks."
    return Cause(name, "the pieces' edges do not fall between whole blocks, such as heads", advice)


def gathers(crossing: Crossing) -> bool:
    mesh = crossing.outer.mesh
    return mesh.size(crossing.port.layout.shard_axes) < mesh.size(crossing.outer.shard_axes)


def large_gather(crossings: Sequence[Crossing], causes: Sequence[Cause]) -> str | None:
    """The notice for the first operand that a rank would hold too much of, unless that is what the user asked for."""
    for crossing, cause in zip(crossings, causes, strict=True):
        layout = crossing.port.layout
        size = math.prod(layout.shape) * crossing.dtype.itemsize // layout.mesh.size(layout.shard_axes)
        if (
            gathers(crossing)
            and size > NOTICE_BYTES
            and cause.reason != _STAGE_3
            and cause.operator not in READS
        ):
            return (
                f"{cause.operator} gathers {size / 2**20:.0f} MiB of a tensor of {crossing.outer}: {cause.reason}. "
                f"{cause.advice} paddle_dtensor_ext.trace() shows all that moves."
            )
    return None
