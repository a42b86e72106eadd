"""The keys of random operators: a seed that a mesh agrees on once, and a count of the draws since.

Paddle's generator cannot hold the count, since a rank's own dense draws move it. So the count follows the
generator instead: seeding resets it, and a saved state brings it back.
"""

import contextlib
import contextvars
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
from ..runtime import devices, hooks, streams, world
from ..runtime.patcher import Patcher
from . import keys


class Position(NamedTuple):
    seed: int
    count: int  # type: ignore[assignment]
    # The lowest rank's seed, by the ranks of each mesh that has drawn. It is shared by all positions of a seed.
    agreed: dict[tuple[int, ...], int]


# Inside a mapped function: its mesh, the axes along which its draws are equal, its number, and its draws so far.
Inside = tuple[Mesh, frozenset[int], int, int]
# The native gate reads this for each dense random operator.
inside: contextvars.ContextVar[Inside | None] = contextvars.ContextVar("inside_local_map", default=None)
# Mapped calls since the seed. Any of them may draw, on some ranks only, so all count.
mapped_calls = 0
has_drawn_inside = False

_position: Position | None = None
# By the id of a generator's state. None leaves the position as it is.
_saved: dict[int, tuple[Position, int, Inside | None] | None] = {}


def position() -> Position:
    global _position
    _position = _position or Position(core.default_cpu_generator().initial_seed(), 0, {})
    return _position


def move_to(seed: int, count: int = 0, calls: int = 0) -> None:
    global _position, mapped_calls
    _position, mapped_calls = Position(seed, count, {}), calls
    inside.set(None)  # a function that seeds the generator itself gets Paddle's draws


def agree_on_seed(mesh: Mesh, purpose: str, hint: str = "") -> None:
    seed, _, agreed = position()
    agreed.setdefault(mesh.ranks, *keys.agree([seed], mesh, purpose, hint))


def _key(mesh: Mesh, *numbers: int) -> int:
    if mesh.ranks not in position().agreed:
        agree_on_seed(mesh, "the first random operator after paddle.seed")
    return mixed(position().agreed[mesh.ranks], *numbers)


def mixed(*numbers: int) -> int:
    return xxhash.xxh3_64_intdigest(struct.pack(f"<{len(numbers)}Q", *(number % 2**64 for number in numbers)))


def next_key(mesh: Mesh) -> int:
    """Ranks outside the mesh call this too, so that the count stays alike."""
    global _position
    key = _key(mesh, position().count)
    _position = position()._replace(count=position().count + 1)
    return key


def next_key_inside() -> int:
    global has_drawn_inside
    mesh, shared_axes, call, count = inside.get()  # type: ignore[misc]
    inside.set((mesh, shared_axes, call, count + 1))
    has_drawn_inside = True
    place = (0 if axis in shared_axes else at for axis, at in enumerate(mesh.coordinates(world.rank())))
    return _key(mesh, call, count, *place)


@contextlib.contextmanager
def seeded(key: int) -> Iterator[None]:
    """Inside, Paddle's generators start from `key`. Afterwards they are where they were."""
    generator, seed = core.default_cpu_generator(), key % 2**31
    streams.refuse_draw_in_graph(devices.current())
    with contextlib.ExitStack() as restoring:
        restoring.callback(generator.set_state, generator.get_state())
        if not devices.current().is_host:
            restoring.callback(paddle.set_rng_state, paddle.get_rng_state())
            paddle.seed(seed)
        generator.manual_seed(seed)
        yield


def remember(state: Any, found: tuple[Position, int, Inside | None] | None) -> Any:
    """Have a generator that is set to `state` bring back `found`."""
    _saved[id(state)] = found
    weakref.finalize(state, _saved.pop, id(state), None)
    return state


def _is_default(generator: Any) -> bool:
    """On a device, recompute saves and restores only that device's generator."""
    return generator is core.default_cpu_generator() or generator is devices.generator_of(devices.current())


@hooks.DRAWS.implement
def _follow_generators(patcher: Patcher) -> None:
    def manual_seed(stock: Any, generator: Any, seed: int) -> Any:
        result = stock(generator, seed)
        if _is_default(generator):
            move_to(seed)
        return result

    def get_state(stock: Any, generator: Any) -> Any:
        return remember(stock(generator), (position(), mapped_calls, inside.get()))

    def set_state(stock: Any, generator: Any, state: Any) -> None:
        global _position, mapped_calls
        stock(generator, state)
        if not _is_default(generator):
            return
        if id(state) in _saved:
            _position, mapped_calls, place = _saved[id(state)] or (_position, mapped_calls, inside.get())
            inside.set(place)
        else:  # one from a pickle, which stands for a place in a run as a seed does
            move_to(xxhash.xxh3_64_intdigest(pickle.dumps(state.__getstate__())))

    patcher.wrap(core.Generator, "manual_seed", manual_seed)
    patcher.wrap(core.Generator, "get_state", get_state)
    patcher.wrap(core.Generator, "set_state", set_state)
    patcher.callback(_forget)


def _forget() -> None:
    global _position, mapped_calls, has_drawn_inside
    _position, mapped_calls, has_drawn_inside = None, 0, False


os.register_at_fork(after_in_child=_forget)
