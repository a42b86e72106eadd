"""Finding parameters whose replicas drift apart, at steps 1, 2, 4, 8 and so on."""

import weakref
from collections.abc import Iterable
from typing import Any

import paddle

from ..comm import replicas
from ..comm.replicas import Replica, Rounding
from ..layout import Layout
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
_OF_BATCHES = (
    "Probably each rank's own batch is placed Replicate, or is a dense tensor, which counts as that: make it with "
    "dtensor_from_local and Shard(0)."
)
# By the id of a split weight: a weak reference to it, and the replicated data that it last met, with its layout.
_batches: dict[int, tuple[Any, paddle.Tensor, Layout]] = {}


def note_batch(weight: paddle.Tensor, batch: paddle.Tensor, layout: Layout) -> None:
    """A split weight's gradient has no replicas in which a fault of its data would show, so that data is kept."""
    identity = id(weight)
    reference = weakref.ref(weight, lambda _: _batches.pop(identity, None))
    _batches[identity] = reference, memory.detached(batch), layout


def forget_batches(parameters: Iterable[paddle.Tensor]) -> None:
    for parameter in parameters if _batches else ():
        _batches.pop(id(parameter), None)


def is_due(owner: Any, group: int = 0) -> int:
    """Counts a step of an optimizer or a DistModel. Returns its number if that is a power of two, and else 0."""
    counts = vars(owner).setdefault(_STEPS, {})
    step = counts[group] = counts.get(group, 0) + 1
    return 0 if step & (step - 1) else step


def check(parameters: Iterable[tuple[paddle.Tensor, Any]], step: int) -> None:
    """Each parameter comes with its gradient or None. Gradients tell sooner, since a step changes a weight little."""
    pairs, rounding = list(parameters), Rounding.STEPS if step > 1 else Rounding.KERNELS
    # A wrong value comes before the gradients that it makes wrong.
    found = [(p, repr(p.name), _OF_VALUES, "parameter") for p, _ in pairs]
    found += [(gradient, f"the gradient of {p.name!r}", _OF_GRADIENTS, "gradient") for p, gradient in pairs]
    held = [
        Replica(name, tensor, spec.layout, cause, kind, rounding)
        for tensor, name, cause, kind in found
        if (spec := tensors.supported_spec(tensor)) and (memory.has_data(tensor) or spec.is_empty)
    ]
    for parameter, gradient in pairs:
        if gradient is not None and id(parameter) in _batches:
            name, (_, batch, layout) = f"the input that met {parameter.name!r}", _batches[id(parameter)]
            held.append(Replica(name, batch, layout, _OF_BATCHES, name, rounding))
    replicas.check(held, f"the check of replicas at step {step}", in_step=True)
