"""The checks of a mapped function at its first call with each signature. Later calls do not communicate for them."""

import os
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import paddle

from ..comm import replicas
from ..comm.replicas import Replica
from ..fill import draws
from ..layout import Mesh
from ..runtime import tensors
from . import trees
from .options import Options
from .plans import CallPlan

_MAX_SIGNATURES = 4096
HINT = 'If an integer that the function is given depends on the data, pass out_shapes="dynamic" to local_map.'
_OF_OUTPUTS = "Place it Partial() or Shard, or all_reduce it inside the function."
_OF_ARGUMENTS = (
    "Either it differed before the call, or the function changed it by this rank's data, as batch_norm does its "
    "running statistics. Update it from values that went through all_reduce."
)


@dataclass
class History:
    """Of the calls with one signature. `has_unused` is by the question that a backward asks: see `usage.py`."""

    calls: int = 0
    has_unused: dict[Hashable, bool] = field(default_factory=dict)

    @property
    def is_due(self) -> bool:
        """Whether the next call is number 1, 2, 4, 8 and so on, at which a rank makes the checks that it can alone."""
        return not self.calls & (self.calls + 1)


# The ranks of a mesh make the same calls, so they also forget the same signatures.
_histories: dict[Mesh, dict[Hashable, History]] = {}
os.register_at_fork(after_in_child=_histories.clear)


def history_of(
    mesh: Mesh, options: Options, key: tuple[Any, ...], determinants: Sequence[Hashable]
) -> History:
    """`key` starts with the function's identity. With `out_shapes`, integers may differ by rank, and do not count."""
    known, details = _histories.setdefault(mesh, {}), (*_flat(key[0]), *determinants)
    if options.out_shapes is not None:
        details = tuple(each for each in details if not hasattr(each, "__index__"))
    signature = options, details, key[1:], paddle.is_grad_enabled()
    if signature not in known:
        if len(known) >= _MAX_SIGNATURES:
            known.pop(next(iter(known)))
        known[signature] = History()
        # Now, while all ranks are here: only some of them may draw.
        draws.agree_on_seed(mesh, "the first call of a local_map", HINT)
    return known[signature]


def _flat(identity: Any) -> list[Hashable]:
    return [leaf for each in identity for leaf in _flat(each)] if isinstance(identity, tuple) else [identity]


def check_replicas(plan: CallPlan, arguments: Sequence[Any], result: Any) -> None:
    """Of the outputs, and of the arguments that no optimizer checks, such as buffers."""
    results: list[Any] = []
    outputs = plan.outputs(trees.flatten(result, results))
    named = [(output.name, value, _OF_OUTPUTS) for output, value in zip(outputs, results, strict=True)]
    for each, value in zip(plan.inputs, arguments, strict=True):
        if tensors.is_dist(value) and value.stop_gradient:
            named.append((each.name, value, _OF_ARGUMENTS))
    found = [
        Replica(name, value, tensors.layout_of(value), cause, name)
        for name, value, cause in named
        if tensors.is_dist(value)
    ]
    replicas.check(found, "the first call of a local_map", HINT)
