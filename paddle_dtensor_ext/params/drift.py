"""Finding parameters whose replicas drift apart, at steps 1, 2, 4, 8 and so on."""

from collections.abc import Iterable
from typing import Any

import paddle

from ..comm import replicas
from ..comm.replicas import Replica
from ..runtime import memory, tensors

_STEPS = "_steps_by_group"
_OF_VALUES = (
    "The ranks were probably seeded apart, or one changed it alone. Place the model with shard_parameters, which takes "
    "the lowest rank's values, and assign it alike on every rank."
)
_OF_GRADIENTS = (
    "Probably each rank's own batch is placed Replicate: make it with dtensor_from_local and Shard(0). Or the "
    "parameter's dtensor_to_local met split data: pass it placements with Partial()."
)


def is_due(owner: Any, group: str = "") -> int:
    """Counts a step of an optimizer or a DistModel. Returns its number if that is a power of two, and else 0."""
    counts = vars(owner).setdefault(_STEPS, {})
    step = counts[group] = counts.get(group, 0) + 1
    return 0 if step & (step - 1) else step


def check(parameters: Iterable[tuple[paddle.Tensor, Any]], step: int) -> None:
    """Each parameter comes with its gradient or None. Gradients tell sooner, since a step changes a weight little."""
    pairs, drifted = list(parameters), step > 1
    # A wrong value comes before the gradients that it makes wrong.
    found = [(p, repr(p.name), _OF_VALUES, "parameter") for p, _ in pairs]
    found += [(gradient, f"the gradient of {p.name!r}", _OF_GRADIENTS, "gradient") for p, gradient in pairs]
    replicas.check(
        [
            Replica(name, tensor, spec.layout, cause, kind, drifted)
            for tensor, name, cause, kind in found
            if (spec := tensors.supported_spec(tensor)) and (memory.has_data(tensor) or spec.is_empty)
        ],
        f"the check of replicas at step {step}",
    )
