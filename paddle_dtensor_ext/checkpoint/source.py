"""What a load reads from: one checkpoint, or a mapping of views, arrays, values and checkpoints."""

import bisect
import copy
import functools
import os
from collections.abc import Container, Mapping
from typing import Any

import numpy as np
import paddle

from ..errors import ArgumentError, ArgumentTypeError, CheckpointError, kind_of
from ..runtime import convert
from ..storage import Checkpoint, StoredTensor, flat_key, open_checkpoint
from ..storage.formats.native.reading import NativeCheckpoint
from ..storage.limits import MAX_NESTING
from ..storage.tensors.base import ArrayTensor


def prefix_of(path: tuple[Any, ...]) -> str:
    """What the flat keys under `path` start with."""
    return "".join(f"{step}." for step in path)


def _passes_through(steps: tuple[Any, ...], prefix: str) -> bool:
    return any(prefix_of(steps[:count]) == prefix for count in range(len(steps)))


class Source:
    """Stored tensors and plain values by flat key.

    `names` gives a key's internal name in Paddle, where a file records it. `paths` gives the dict keys that
    a plain value's flat key was joined from, where they are known.
    """

    def __init__(self, source: Any) -> None:
        self.tensors: dict[str, StoredTensor] = {}
        self.values: dict[str, Any] = {}
        self.names: dict[str, str] = {}
        self.paths: dict[str, tuple[Any, ...]] = {}
        self.skipped: dict[str, str] = {}
        self.save_ids: dict[str, str] = {}
        if isinstance(source, str | os.PathLike):
            source = open_checkpoint(source)
        if not isinstance(source, Mapping):
            raise ArgumentTypeError(
                f"the source is {kind_of(source)}. Pass the state first, and then a path or a mapping "
                "of stored tensors."
                if source is not None
                else "the source is None. If it came from latest, there is no checkpoint to resume from yet."
            )
        self.label = source.path if isinstance(source, Checkpoint) else "the source"
        # Paddle's and the hubs' files hold one model, with its keys at the top.
        self.holds_bare_model = isinstance(source, Checkpoint) and not isinstance(source, NativeCheckpoint)
        self._from_caller = not isinstance(source, Checkpoint)
        self._add((), source)

    def __contains__(self, key: str) -> bool:
        return key in self.tensors or key in self.values

    @functools.cached_property
    def keys(self) -> list[str]:
        return sorted([*self.tensors, *self.values])

    def under(self, prefix: str) -> list[str]:
        """The keys that start with `prefix`."""
        start = bisect.bisect_left(self.keys, prefix)
        return self.keys[start : bisect.bisect_left(self.keys, prefix + chr(0x10FFFF), start)]

    def open_at(self, path: tuple[Any, ...]) -> None:
        """Where the state has a model or an optimizer, the caller's mapping may give the path of its file."""
        key = flat_key(path)
        if self._from_caller and isinstance(self.values.get(key), str | os.PathLike):
            self._add(path, open_checkpoint(self.values.pop(key)))
            vars(self).pop("keys", None)

    def inside(self, path: tuple[Any, ...], taken: Container[str] = ()) -> list[str]:
        """The keys of the entries of the dict at `path`, less `taken`.

        A sibling called "a.b" is no entry of "a", unless "a" is stored only in that flat form.
        """
        prefix = prefix_of(path)
        keys = [key for key in self.under(prefix) if key not in taken]
        nested = {key for key in keys if key in self.paths and _passes_through(self.paths[key], prefix)}
        return [key for key in keys if key in nested or key in self.tensors] if nested else keys

    def plain_dict(self, path: tuple[Any, ...], taken: Container[str] = ()) -> dict[Any, Any]:
        """The plain values under `path`, nested as they were saved, less `taken` and what holds a tensor."""
        prefix, keys = prefix_of(path), self.inside(path, taken)
        with_tensors = {key[len(prefix) :].split(".")[0] for key in keys if key in self.tensors}
        wanted = {key for key in keys if key[len(prefix) :].split(".")[0] not in with_tensors}
        nested: dict[Any, Any] = {}
        for key in filter(wanted.__contains__, self.values if wanted else ()):
            steps = self.paths[key]
            while len(flat_key(steps)) > len(key) - len(prefix):
                steps = steps[1:]
            if prefix + flat_key(steps) != key or not steps:
                steps = (key[len(prefix) :],)
            level = nested
            for step in steps[:-1]:
                if not isinstance(level := level.setdefault(step, {}), dict):
                    raise CheckpointError(f"{self.label} holds {key!r} inside a value that is not a dict.")
            level[steps[-1]] = copy.deepcopy(self.values[key])
        return nested

    def _add(self, path: tuple[Any, ...], mapping: Mapping[Any, Any]) -> None:
        prefix = prefix_of(path)
        if len(path) > MAX_NESTING:
            raise ArgumentError("the source is nested too deeply, or holds itself. Flatten it.")
        if isinstance(mapping, Checkpoint):
            self._add_checkpoint(path, prefix, mapping)
            return
        for name, value in mapping.items():
            key = f"{prefix}{name}"
            if key in self:
                raise ArgumentError(f"the source has two entries whose key is {key!r} once flat. Rename one.")
            if isinstance(value, paddle.Tensor):
                raise ArgumentTypeError(
                    f"the source holds a Paddle tensor at {key!r}. Use stored tensors from checkpoint.open or "
                    "NumPy arrays; set_value copies between tensors."
                )
            if isinstance(value, StoredTensor):
                self.tensors[key] = value
            elif isinstance(value, np.ndarray):
                self.tensors[key] = ArrayTensor(convert.as_array(value))
            elif isinstance(value, Checkpoint) or (isinstance(value, Mapping) and value):
                self._add((*path, name), value)
            elif isinstance(value, list | tuple) and any(
                isinstance(item, StoredTensor | np.ndarray | Checkpoint) for item in value
            ):
                self._add((*path, name), dict(enumerate(value)))
            else:
                self.values[key], self.paths[key] = value, (*path, name)

    def _add_checkpoint(self, path: tuple[Any, ...], prefix: str, checkpoint: Checkpoint) -> None:
        if isinstance(checkpoint, NativeCheckpoint):
            self.save_ids[checkpoint.path] = checkpoint.save_id
        self.paths.update((prefix + key, (*path, *steps)) for key, steps in checkpoint.value_paths.items())
        tables: list[tuple[dict[str, Any], Mapping[str, Any]]] = [
            (self.tensors, checkpoint),
            (self.values, checkpoint.plain_values),
            (self.names, checkpoint.parameter_names),
            (self.skipped, checkpoint.skipped),
        ]
        for table, entries in tables:
            table.update(
                {prefix + key: entry for key, entry in entries.items()} if prefix else entries.items()
            )
