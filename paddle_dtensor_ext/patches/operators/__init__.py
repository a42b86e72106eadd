"""Paddle's operators, where their sharding rules give wrong values or cannot take uneven shards."""

from ...runtime import hooks
from ...runtime.patcher import Patcher
from . import backward, gathering, in_place, on_pieces


@hooks.OPERATORS.implement
def _apply(patcher: Patcher) -> None:
    for part in (gathering, on_pieces, in_place, backward):
        part.apply(patcher)
