"""The keys of random operators: a seed that a mesh agrees on once, and a count of the draws since.

Paddle's generator cannot hold the count, since a rank's own dense draws move it. So the count follows the
generator instead: seeding resets it, and a saved state brings it back.
"""

import contextlib
import os
import pickle
import struct
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import paddle
import xxhash
from paddle.base import core

from ..layout import Mesh
from ..runtime import devices, hooks
from ..runtime.patcher import Patcher
from . import keys


class Position(NamedTuple):
    seed: int
    count: int  # type: ignore[assignment]
    # The lowest rank's seed, by the ranks of each mesh that has drawn. It is shared by all positions of a seed.
    agreed: dict[tuple[int, ...], int]


_position: Position | None = None
# By the id of a generator's state. None leaves the position as it is.
_saved: dict[int, Position | None] = {}


def position() -> Position:
    global _position
    _position = _position or Position(core.default_cpu_generator().initial_seed(), 0, {})
    return _position


def move_to(seed: int, count: int = 0) -> None:
    global _position
    _position = Position(seed, count, {})


def next_key(mesh: Mesh) -> int:
    """Ranks outside the mesh call this too, so that the count stays alike."""
    global _position
    seed, count, agreed = position()
    if mesh.ranks not in agreed:
        (agreed[mesh.ranks],) = keys.agree([seed], mesh, "the first random operator after paddle.seed")
    _position = Position(seed, count + 1, agreed)
    return xxhash.xxh3_64_intdigest(struct.pack("<2Q", agreed[mesh.ranks] % 2**64, count))


@contextlib.contextmanager
def seeded(key: int) -> Iterator[None]:
    """Inside, Paddle's generators start from `key`. Afterwards they are where they were."""
    generator, seed = core.default_cpu_generator(), key % 2**31
    with contextlib.ExitStack() as restoring:
        restoring.callback(generator.set_state, generator.get_state())
        if not devices.current().is_host:
            restoring.callback(paddle.set_rng_state, paddle.get_rng_state())
            paddle.seed(seed)
        generator.manual_seed(seed)
        yield


def remember(state: Any, found: Position | None) -> Any:
    """Have a generator that is set to `state` bring back `found`."""
    _saved[id(state)] = found
    weakref.finalize(state, _saved.pop, id(state), None)
    return state


@hooks.DRAWS.implement
def _follow_generators(patcher: Patcher) -> None:
    def manual_seed(stock: Any, generator: Any, seed: int) -> Any:
        result = stock(generator, seed)
        move_to(seed)
        return result

    def set_state(stock: Any, generator: Any, state: Any) -> None:
        global _position
        stock(generator, state)
        if id(state) in _saved:
            _position = _saved[id(state)] or _position
        else:  # one from a pickle, which stands for a place in a run as a seed does
            move_to(xxhash.xxh3_64_intdigest(pickle.dumps(state.__getstate__())))

    patcher.wrap(core.Generator, "manual_seed", manual_seed)
    patcher.wrap(core.Generator, "get_state", lambda stock, generator: remember(stock(generator), position()))
    patcher.wrap(core.Generator, "set_state", set_state)
    patcher.callback(_forget)


def _forget() -> None:
    global _position
    _position = None


os.register_at_fork(after_in_child=_forget)
