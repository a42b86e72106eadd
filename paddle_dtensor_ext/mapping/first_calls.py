"""The checks of a mapped function at its first call with each signature. Later calls do not communicate for them."""

import functools
import math
import os
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle

from ..comm import replicas
from ..comm.replicas import Replica, Rounding
from ..fill import draws
from ..layout import Layout, Mesh
from ..runtime import memory, tensors
from . import trees
from .options import Options
from .plans import CallPlan
from .scope import Scope

_MAX_SIGNATURES = 4096
PURPOSE = "the first call of a local_map"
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
    # By its ranks and its number among theirs, what each reduction took in the last call.
    reductions: dict[Hashable, Hashable] = field(default_factory=dict)
    # Weak references to the closed-over Layers that have statistics, and the `modes` that have been checked.
    layers: Sequence[Any] = ()
    checked_modes: set[Hashable] = field(default_factory=set)

    @property
    def modes(self) -> Hashable:
        return tuple(getattr(layer(), "training", None) for layer in self.layers)

    @property
    def has_new_modes(self) -> bool:
        return bool(self.layers) and self.modes not in self.checked_modes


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
        draws.agree_on_seed(mesh, PURPOSE, HINT)
    return known[signature]


def _flat(identity: Any) -> list[Hashable]:
    return [leaf for each in identity for leaf in _flat(each)] if isinstance(identity, tuple) else [identity]


def check_replicas(plan: CallPlan, running: Scope, arguments: Sequence[Any], result: Any) -> None:
    """Of the outputs, and of the arguments that no optimizer checks, such as buffers."""
    results: list[Any] = []
    outputs = plan.outputs(trees.flatten(result, results))
    found = [
        _output(output.name, value, plan, running, arguments)
        for output, value in zip(outputs, results, strict=True)
        if tensors.is_dist(value)
    ]
    for each, value in zip(plan.inputs, arguments, strict=True):
        if tensors.is_dist(value) and value.stop_gradient:
            found.append(Replica(each.name, value, tensors.layout_of(value), _OF_ARGUMENTS, each.name))
    replicas.check(found, PURPOSE, HINT)


def meets_split_data(plan: CallPlan, layout: Layout) -> bool:
    """Whether an output may lack an all_reduce. The ranks' sums over a large batch are close, so that takes care."""
    return not plan.varying_axes.isdisjoint(layout.replica_axes)


def _output(
    name: str, value: paddle.Tensor, plan: CallPlan, running: Scope, arguments: Sequence[Any]
) -> Replica:
    layout = tensors.layout_of(value)
    is_suspect = meets_split_data(plan, layout)
    # Split data can rightly reach it only through a collective.
    sources = [
        each
        for each in arguments
        if tensors.is_dist(each)
        and (running.has_communicated or {*layout.replica_axes} <= {*tensors.layout_of(each).replica_axes})
    ]
    is_tight = is_suspect and (memory.on_host(value) or not running.has_communicated)
    noise = functools.partial(_noise, value, sources, is_suspect)
    return Replica(
        name, value, layout, _OF_OUTPUTS, name, Rounding.SUMS if is_tight else Rounding.KERNELS, noise=noise
    )


def _noise(output: paddle.Tensor, sources: Sequence[paddle.Tensor], is_suspect: bool, size: float) -> float:
    """The rounding of a sum whose terms cancel, which follows from their size and not from the sum's."""
    norms = [0.0]
    for source in sources:
        own = replicas.sketch(Replica("", source, tensors.layout_of(source), "")).size
        terms = max(math.prod(memory.shape_of(source)) / math.prod(memory.shape_of(output)), 1)
        # A mask of huge numbers must not excuse a missing all_reduce.
        norms.append((min(own, 1) if is_suspect else own) * math.sqrt(terms))
    summed_in = np.float64 if memory.dtype_of(output) in (np.float64, np.complex128) else np.float32
    noise = 64 * float(np.finfo(summed_in).eps) * max(norms)
    return 0 if is_suspect and size > noise else noise
