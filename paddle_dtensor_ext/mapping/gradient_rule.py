"""The gradients of a mapped call, for dygraph and static mode alike.

Each rank's local values count as independent, and each operation is transposed as it is. A replicated output thus
hands each rank 1/n of its gradient, and the ranks' gradients for a replicated input are summed. On an axis where
nothing varies the two cancel, and both are skipped.
"""

import functools
from typing import NamedTuple

from ..eager.gradients import GradientRule, averaged_over
from ..errors import GradientError
from ..layout import REPLICATE, Layout, Mesh, Partial, Placements
from ..layout.placement import normalize, without_partials
from ..runtime import world
from .plans import Input
from .scope import Scope


class InputGradient(NamedTuple):
    """An input that needs a gradient. `label` places its local gradients, in manual mode."""

    name: str
    placements: Placements
    label: Placements | None

    @classmethod
    def of(cls, each: Input, own: Placements | None, ndim: int, scope: Scope) -> "InputGradient | None":
        """`own` is None for a dense input. None leaves the gradient to the function, as manual mode may."""
        mesh, label = scope.mesh, each.gradient_placements
        assert mesh is not None
        if own is None and each.placements is None and label is None:
            if scope.is_manual:
                return None
            raise GradientError(
                f"{each.name} is a dense tensor that needs a gradient, and nothing says how it relates to the other "
                "ranks'. Give it an entry in in_placements, such as [Replicate()] for a shared weight, or detach it."
            )
        if own is None:
            own = normalize(
                without_partials(label or ()) if each.placements is None else each.placements, mesh, ndim
            )
        if label is not None and world.rank() in mesh:
            label = normalize(label, mesh, ndim)
            GradientRule.of(mesh, own, label)  # a wrong label is refused now, not in the backward
        return cls(each.name, own, label)


@functools.lru_cache(maxsize=4096)
def input_rule(
    each: InputGradient, mesh: Mesh, varying_axes: frozenset[int], is_manual: bool
) -> GradientRule:
    if is_manual:
        label = each.placements if each.label is None else each.label
    else:
        placements = enumerate(each.placements)
        label = tuple(Partial() if p == REPLICATE and axis in varying_axes else p for axis, p in placements)
    return GradientRule.of(mesh, each.placements, label)


def output_shares(layout: Layout, scope: Scope) -> int:
    """Among how many ranks the gradient of an output is divided."""
    copies = [] if scope.is_manual else [axis for axis in layout.replica_axes if axis in scope.varying_axes]
    return averaged_over(layout.mesh, layout.placements, "local_map") * layout.mesh.size(copies)


def remedy_for(scope: Scope) -> str:
    """For an input's gradient that differs between replicas."""
    if scope.is_manual:
        return "If each rank's gradient is an addend, say Partial() for that axis in in_grad_placements."
    return (
        "The function must be linear in a Partial input, and learn its rank only from collectives.axis_index."
    )


def refuse_stock_calls(count: int, scope: Scope, phase: str) -> None:
    if count and not scope.is_manual:
        raise GradientError(
            f"local_map: the function called paddle.distributed in its {phase}, so its gradients cannot be derived. "
            "Use this package's collectives instead. Or state how each input's local gradient is placed with "
            "in_grad_placements: one entry per input, the same as in in_placements, but with Partial() on each axis "
            "over which your code leaves that gradient unsummed."
        )


def unplaced_input_error() -> GradientError:
    return GradientError(
        "the function uses a dense tensor that needs a gradient and is not one of its arguments, so that "
        "tensor would get only this rank's addend. Pass it in, with an entry in in_placements, or detach it."
    )
