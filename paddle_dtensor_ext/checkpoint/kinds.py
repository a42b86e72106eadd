"""The stateful objects that a state may hold. To add a sort, write its `Kind` and list it in `KINDS`."""

import functools
import inspect
import itertools
from typing import Any

import paddle

from ..errors import ArgumentTypeError
from ..storage import flat_key
from .entries import Assign, Entries, Kind, Path

_SETTERS = ("set_state_dict", "load_state_dict", "set_dict")


def _collect_layer(entries: Entries, path: Path, layer: paddle.nn.Layer, _: Assign | None) -> None:
    # Paddle's own setter skips the hooks too: they hand out copies, such as AMP's casts.
    has_hooks = "use_hook" in inspect.signature(layer.state_dict).parameters
    state = dict(layer.state_dict(use_hook=False) if has_hooks else layer.state_dict())
    if state:
        entries.add(path, state, None)
    if entries.source is not None:
        live = set(map(id, itertools.chain(layer.parameters(), layer.buffers())))
        if not live.issuperset(map(id, state.values())):
            entries.after_load.append(functools.partial(layer.set_state_dict, state))


def _collect_object(entries: Entries, path: Path, stateful: Any, _: Assign | None) -> None:
    setter = next((getattr(stateful, name) for name in _SETTERS if hasattr(stateful, name)), None)
    if setter is None and entries.source is not None:
        raise ArgumentTypeError(
            f"the {type(stateful).__name__} at {flat_key(path)!r} has state_dict but no setter. "
            f"Give it {' or '.join(_SETTERS[:2])}."
        )
    state = [stateful.state_dict()]
    entries.add(path, state[0], functools.partial(state.__setitem__, 0))
    if setter is not None:
        entries.after_load.append(lambda: setter(state[0]))


# The first that matches an object collects it.
KINDS: tuple[Kind, ...] = (
    Kind(lambda item: isinstance(item, paddle.nn.Layer), _collect_layer),
    Kind(lambda item: callable(getattr(item, "state_dict", None)), _collect_object),
)
