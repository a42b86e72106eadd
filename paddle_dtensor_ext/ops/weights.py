"""Which tensors count as weights: parameters, and their transposes and casts, as a tied output layer has them."""

import weakref
from collections.abc import Sequence
from typing import Any

import paddle

from ..layout.rules import Operand
from .crossing import Crossing

_DERIVING = frozenset(
    ("assign", "cast", "clone", "flatten", "reshape", "scale", "squeeze", "transpose", "unsqueeze")
)
# Weak references by id. The native gate reads this too.
derived: dict[int, Any] = {}


def is_weight(tensor: paddle.Tensor) -> bool:
    """Parameters are the only subclass of Tensor that Paddle makes."""
    return type(tensor) is not paddle.Tensor or id(tensor) in derived


def derives(name: str, operands: Sequence[Operand], crossings: Sequence[Crossing]) -> bool:
    is_single = len(operands) == 1 and not crossings[0].is_dense
    return name in _DERIVING and is_single and operands[0].is_weight and not crossings[0].moves


def mark_derived(tensor: paddle.Tensor) -> paddle.Tensor:
    identity = id(tensor)
    derived[identity] = weakref.ref(tensor, lambda _: derived.pop(identity, None))
    return tensor
