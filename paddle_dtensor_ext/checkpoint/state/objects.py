"""Objects that hand out their state and take it back: schedulers, scalers, data loaders, generators."""

import functools
import random
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ...errors import ArgumentTypeError, CheckpointError
from ...fill import draws, generators
from ...params import saved_state
from ...runtime import world
from ...storage import flat_key
from ...storage.limits import MAX_NESTING
from ..source import DRAWS
from .entries import Assign, Container, Entries, Path, is_plain

_SETTERS = ("set_state_dict", "load_state_dict", "set_dict")


def collect_object(entries: Entries, path: Path, stateful: Any, _: Assign | None = None) -> None:
    """Anything with `state_dict` and a setter, such as a scheduler, a GradScaler or a data loader."""
    setter = next((getattr(stateful, name) for name in _SETTERS if hasattr(stateful, name)), None)
    if setter is None and entries.source is not None:
        raise ArgumentTypeError(
            f"the {type(stateful).__name__} at {flat_key(path)!r} has state_dict but no setter. "
            f"Give it {' or '.join(_SETTERS[:2])}."
        )
    _collect_state(entries, path, stateful.state_dict(), setter)
    entries.after_load.append(functools.partial(saved_state.finish_restoring, stateful))


def _collect_state(entries: Entries, path: Path, state: Any, setter: Callable[[Any], object] | None) -> None:
    holder = [state]
    if not isinstance(state, Mapping):
        entries.add(path, state, functools.partial(holder.__setitem__, 0))
    else:
        holder[0] = _add_items(entries, path, dict(state))
    if setter is not None:
        entries.after_load.append(lambda: setter(holder[0]))


def _add_items(entries: Entries, path: Path, state: dict[Any, Any]) -> dict[Any, Any]:
    """A fresh object may lack entries that it had when it was saved, or have others inside them."""
    source = entries.source
    entries.containers.append(Container(path, state, False, state.update))
    for name, item in state.items():
        assign = functools.partial(state.__setitem__, name)
        if source is not None and is_plain(item):
            entries.add_value((*path, name), item, assign)
        elif source is not None and type(item) in (dict, OrderedDict) and len(path) < MAX_NESTING:
            assign(_add_items(entries, (*path, name), item.copy()))
        else:
            entries.add((*path, name), item, assign)
    return state


def _add_generator_state(
    entries: Entries, path: Path, plain: Any, revive: Callable[[Any], Any], assign: Assign | None
) -> None:
    """`revive` makes what `assign` takes from a stored value, and raises for one that does not fit."""
    key = flat_key(path)
    if entries.source is not None and key in entries.source.values:
        try:
            revive(entries.source.values[key])
        except (LookupError, OverflowError, RuntimeError, TypeError, ValueError) as error:
            raise CheckpointError(
                f"what is stored at {key!r} is not the state of this kind of generator. Leave it out of the state."
            ) from error
    entries.add_value(path, plain, assign and (lambda stored: assign(revive(stored))))


def collect_paddle_state(entries: Entries, path: Path, state: Any, assign: Assign | None) -> None:
    def revive(stored: Any) -> Any:
        return draws.remember(generators.state_from(stored), None)

    _add_generator_state(entries, path, generators.plain_state(state), revive, assign)
    add_draws(entries)


def add_draws(entries: Entries) -> None:
    """Where the random operators have got to. It goes with an optimizer or a generator, which mark a resume."""
    if DRAWS in entries.values:
        return
    seed, count, _ = draws.position()
    has_drawn = count or draws.has_drawn_inside
    # Only rank 0 saves it, since the ranks may have been seeded apart and its seed is the one that they use.
    if DRAWS in entries.source.values if entries.source is not None else has_drawn and world.rank() == 0:
        entries.add_value((DRAWS,), [seed, count, draws.mapped_calls], lambda stored: draws.move_to(*stored))


def collect_paddle_generator(entries: Entries, path: Path, generator: Any, _: Assign | None) -> None:
    collect_paddle_state(entries, path, generator.get_state(), generator.set_state)


def collect_python_generator(entries: Entries, path: Path, generator: Any, _: Assign | None) -> None:
    def revive(stored: Any) -> Any:
        random.Random().setstate(stored)
        return stored

    _add_generator_state(entries, path, generator.getstate(), revive, generator.setstate)


def collect_numpy_generator(entries: Entries, path: Path, generator: Any, _: Assign | None) -> None:
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        _collect_state(entries, path, bits.state, functools.partial(setattr, bits, "state"))
    else:
        _collect_state(entries, path, generator.get_state(legacy=False), generator.set_state)
