"""Which tensors count as weights: parameters, and their transposes and casts, as a tied output layer has them."""

import weakref
from collections.abc import Sequence
from typing import Any

import paddle

from ..layout import Layout
from ..layout.rules import Operand
from .crossing import Crossing

_DERIVING = frozenset(
    ("assign", "cast", "clone", "flatten", "reshape", "scale", "squeeze", "transpose", "unsqueeze")
)
# By id, weak references to each and to its parameter. The native gate reads this too.
derived: dict[int, Any] = {}


def is_weight(tensor: paddle.Tensor) -> bool:
    """Parameters are the only subclass of Tensor that Paddle makes."""
    return type(tensor) is not paddle.Tensor or id(tensor) in derived


def derives(name: str, operands: Sequence[Operand], crossings: Sequence[Crossing]) -> bool:
    is_single = len(operands) == 1 and not crossings[0].is_dense
    return name in _DERIVING and is_single and operands[0].is_weight and not crossings[0].moves


def parameter_of(weight: paddle.Tensor) -> paddle.Tensor | None:
    return derived[id(weight)][1]() if id(weight) in derived else weight


def mark_derived(tensor: paddle.Tensor, weight: paddle.Tensor) -> paddle.Tensor:
    identity, source = id(tensor), derived[id(weight)][1] if id(weight) in derived else weakref.ref(weight)
    derived[identity] = weakref.ref(tensor, lambda _: derived.pop(identity, None)), source
    return tensor


def meetings(operands: Sequence[Operand], tracked: Sequence[bool]) -> list[tuple[int, int, Layout]]:
    """Where a weight that trains meets data that is replicated along an axis which splits it; and the data's layout."""
    return [
        (at, other, data.layout)
        for at, weight in enumerate(operands)
        if weight.is_weight and tracked[at]
        for other, data in enumerate(operands)
        if not (tracked[other] or data.is_weight)
        and {*weight.layout.shard_axes} & {*data.layout.replica_axes}
    ]
