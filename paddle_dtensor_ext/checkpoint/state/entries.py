"""A nested state, taken apart into tensors and plain values by flat key. Load and save share this walk."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import paddle

from ...errors import ArgumentError, ArgumentTypeError, kind_of
from ...params import updates
from ...runtime import tensors, world
from ...storage import flat_key
from ...storage.limits import MAX_NESTING
from ..rank_local import PerRank, rank_segment
from ..source import Source, prefix_of

Path = tuple[Any, ...]
Assign = Callable[[Any], object]

_TENSORS = (paddle.Tensor, np.ndarray)
_SCALARS = (bool, int, float, complex, str, bytes, type(None), np.generic)


class Handler(NamedTuple):
    """One sort of stateful object. `collect(entries, path, object, assign)` adds its state to `entries`.

    `assign` replaces the object in its container, and is None where that cannot be done.
    """

    matches: Callable[[Any], bool]
    collect: Callable[[Entries, Path, Any, Assign | None], None]


class Value(NamedTuple):
    path: Path
    value: Any
    assign: Assign | None


class Container(NamedTuple):
    """A dict or a list below the top of the state. `extend` adds entries by name, if that can be done."""

    path: Path
    items: Mapping[Any, Any]
    is_sequence: bool
    extend: Callable[[dict[Any, Any]], object] | None

    @property
    def kind(self) -> str:
        return "list" if self.is_sequence else "dict"


class Entries:
    """`source` is what a load will read, and None in a save.

    Collecting changes no value. A handler that creates state puts on `undo` what takes it away again.
    """

    def __init__(
        self,
        state: Any,
        handlers: tuple[Handler, ...],
        undo: contextlib.ExitStack,
        source: Source | None = None,
    ) -> None:
        self.source = source
        self.undo = undo
        self.tensors: dict[str, paddle.Tensor | np.ndarray] = {}
        self.values: dict[str, Value] = {}
        self.layers: list[Path] = []
        # The Layer whose keys are at the top of the source, if its own key is not theirs.
        self.bare_model: Path | None = None
        # What each optimizer's keys start with in the source.
        self.optimizers: dict[Path, str] = {}
        # For a tensor whose updates are counted as another object's: that parameter or DistModel.
        self.updated_with: dict[str, Any] = {}
        self.containers: list[Container] = []
        # What a load needs to make an array, a dense tensor, a list or a tuple that the state lacks.
        self.types: dict[Path, str] = {}
        # The key under which the source has an entry, where that is not the entry's own.
        self.stored_as: dict[str, str] = {}
        # What to say of a key if it is missing, in place of near names.
        self.advice: dict[str, str] = {}
        # Run when the walk is over, by a handler that must know the rest of the state.
        self.after_walk: list[Callable[[], object]] = []
        # Run when every tensor and value has been loaded.
        self.after_load: list[Callable[[], object]] = []
        self._handlers = handlers
        self._top = state
        self._own_starts: list[str] = []
        if isinstance(state, (*_SCALARS, *_TENSORS)):
            raise ArgumentTypeError(
                f"the state is {kind_of(state)}, which has no key. Pass a dict such as "
                "{'model': layer, 'step': 0} first, and the path second."
            )
        self.add((), state, None)
        self._find_bare_model()
        for collect in self.after_walk:
            collect()
        self.after_load.append(functools.partial(updates.reset, list(map(self.updated, self.tensors))))
        # The keys that are this rank's alone.
        self.own: set[str] = set()
        if starts := tuple(self._own_starts):
            self.own.update(key for key in (*self.tensors, *self.values) if f"{key}.".startswith(starts))

    def updated(self, key: str) -> Any:
        """The object that counts the updates of a tensor."""
        return self.updated_with.get(key, self.tensors[key])

    def add(self, path: Path, item: Any, assign: Assign | None) -> None:
        """Add a tensor, a plain value, a container or a stateful object."""
        if isinstance(item, _TENSORS):
            self.add_tensor(flat_key(path), item)
            if isinstance(item, np.ndarray):
                self.types[path] = "array"
            elif self.source is None and not (tensors.is_dist(item) or tensors.is_parameter(item)):
                self.types[path] = "tensor"
        elif len(path) > MAX_NESTING:
            raise ArgumentError(
                f"the state at {flat_key(path[:8])!r} is nested over {MAX_NESTING} deep, or holds itself. Flatten it."
            )
        elif isinstance(item, _SCALARS):
            self.add_value(path, item, assign)
        elif isinstance(item, PerRank):
            self._add_own(path, item)
        elif handler := next((handler for handler in self._handlers if handler.matches(item)), None):
            handler.collect(self, path, item, assign)
        elif isinstance(item, Mapping) and (item or not path):
            if item is not self._top:
                extend = functools.partial(_put_all, item) if isinstance(item, MutableMapping) else None
                self.containers.append(Container(path, item, False, extend))
            self.add_items(path, item)
        elif isinstance(item, list | tuple) and not (path and is_plain(item, len(path))):
            self._add_sequence(path, item, assign)
        elif is_plain(item, len(path)):
            self.add_value(path, item, assign)
        else:
            raise ArgumentTypeError(
                f"the state holds {kind_of(item)} at {flat_key(path)!r}. Use tensors, arrays, numbers, "
                "strings, dicts, lists, or an object with state_dict and set_state_dict."
            )

    def add_items(self, path: Path, mapping: Mapping[Any, Any]) -> None:
        put = mapping.__setitem__ if isinstance(mapping, MutableMapping) else None
        for name, value in mapping.items():
            self.add((*path, name), value, put and functools.partial(put, name))

    def add_tensor(self, key: str, tensor: paddle.Tensor | np.ndarray) -> None:
        self._claim(key)
        self.tensors[key] = tensor

    def add_value(self, path: Path, value: Any, assign: Assign | None) -> None:
        key = flat_key(path)
        self._claim(key)
        if assign is not None and isinstance(value, dict) and type(value) is not dict:
            assign = functools.partial(_assign_alike, assign, value)
        self.values[key] = Value(path, value, assign)

    def _find_bare_model(self) -> None:
        """Look for the state's only Layer at the top of a source that holds one model, if more keys fit there."""
        if self.source is None or not self.source.holds_bare_model:
            return
        keys_of = {
            path: [key for key in (*self.tensors, *self.values) if key.startswith(prefix)]
            for path, prefix in zip(self.layers, map(prefix_of, self.layers), strict=True)
        }
        if len(layers := [path for path, keys in keys_of.items() if keys]) == 1:
            prefix, keys = prefix_of(layers[0]), keys_of[layers[0]]
            bare = [key.removeprefix(prefix) for key in keys]
            # The prefix alone does not tell: a hub's Llama has a sublayer that is called "model".
            fit_bare, fit_prefixed = (sum(key in self.source for key in names) for names in (bare, keys))
            if fit_bare > fit_prefixed or not self.source.under(prefix):
                self.stored_as.update(zip(keys, bare, strict=True))
                self.bare_model = layers[0]

    def _claim(self, key: str) -> None:
        if key in self.tensors or key in self.values:
            raise ArgumentError(f"the state has two entries whose key is {key!r} once flat. Rename one.")

    def _add_sequence(self, path: Path, sequence: list[Any] | tuple[Any, ...], assign: Assign | None) -> None:
        items = sequence if isinstance(sequence, list) else list(sequence)

        def replace(position: int, value: Any) -> None:
            items[position] = value
            if assign is not None and items is not sequence:
                assign(getattr(sequence, "_make", tuple)(items))

        def extend(new: dict[Any, Any]) -> None:
            items.extend(new.values())
            replace(-1, items[-1])

        writable = items is sequence or assign is not None
        self.types[path] = "list" if items is sequence else "tuple"
        if sequence is not self._top:
            can_grow = writable and not hasattr(sequence, "_make")
            self.containers.append(
                Container(path, dict(enumerate(items)), True, extend if can_grow else None)
            )
        for position, item in enumerate(sequence):
            self.add((*path, position), item, functools.partial(replace, position) if writable else None)

    def _add_own(self, path: Path, wrapper: PerRank) -> None:
        step = rank_segment(world.rank(), world.size())
        self.add((*path, step), wrapper.value, functools.partial(setattr, wrapper, "value"))
        self._own_starts.append(prefix_of((*path, step)))


def _put_all(mapping: MutableMapping[Any, Any], new: dict[Any, Any]) -> None:
    for name, value in new.items():  # A Counter's update would add.
        mapping[name] = value


def _assign_alike(assign: Assign, model: dict[Any, Any], value: Any) -> None:
    """Dicts are stored without their class, but a defaultdict or a Counter must stay one."""
    if isinstance(value, dict):
        items, value = value, copy.copy(model)
        value.clear()
        value.update(items)
    assign(value)


def is_plain(item: Any, depth: int = 0) -> bool:
    if isinstance(item, _SCALARS):
        return True
    if depth > MAX_NESTING or hasattr(item, "state_dict"):
        return False
    if isinstance(item, Mapping):
        return all(is_plain(part, depth + 1) for pair in item.items() for part in pair)
    return isinstance(item, list | tuple | set | frozenset) and all(
        is_plain(part, depth + 1) for part in item
    )
