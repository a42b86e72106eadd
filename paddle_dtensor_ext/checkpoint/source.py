"""What a load reads from: one checkpoint, or a mapping of views, arrays, values and checkpoints."""

import bisect
import functools
from collections.abc import Container, Iterable, Mapping
from typing import Any

import numpy as np
import paddle

from .. import dtypes
from ..errors import ArgumentError, ArgumentTypeError, kind_of
from ..storage import Checkpoint, StoredTensor, flat_key, open_checkpoint
from ..storage.contents import UNREAD_TENSOR
from ..storage.formats.native.reading import NativeCheckpoint
from ..storage.limits import MAX_NESTING
from ..storage.paths import Options, is_path, require_one_recipient
from ..storage.tensors.base import ArrayTensor
from ..storage.tensors.scaled import ScaledTensor, scaled_tensors
from ..storage.weight_map import WeightMap, checked_mapping

# Where the random operators have got to. The key is ours, and no state needs to take it.
DRAWS = "dtx_draws"


def prefix_of(path: tuple[Any, ...]) -> str:
    """What the flat keys under `path` start with."""
    return "".join(f"{step}." for step in path)


def _passes_through(steps: tuple[Any, ...], prefix: str) -> bool:
    return any(prefix_of(steps[:count]) == prefix for count in range(len(steps)))


def _array_tensor(key: str, array: np.ndarray) -> ArrayTensor:
    if array.dtype.name not in dtypes.BY_NAME:
        raise ArgumentTypeError(f"the source holds an array of {array.dtype} at {key!r}. Use a numeric one.")
    return ArrayTensor(np.asarray(array))


class Source:
    """Stored tensors and plain values by flat key.

    `names` gives a key's internal name in Paddle, where a file records it. `paths` gives the dict keys that
    a flat key was joined from, and `types` what it was in the state, where they are known.
    """

    def __init__(self, source: Any, options: Options = None, mapping: WeightMap | None = None) -> None:
        self._options, self.mapping = options, checked_mapping(mapping)
        # As they are stored, if there is a mapping.
        self.unmapped_keys: list[str] = []
        self.tensors: dict[str, StoredTensor] = {}
        self.values: dict[str, Any] = {}
        self.names: dict[str, str] = {}
        self.paths: dict[str, tuple[Any, ...]] = {}
        self.skipped: dict[str, str] = {}
        self.types: dict[str, str] = {}
        self.optional: set[str] = set()
        # By the start of their keys.
        self.checkpoints: dict[str, Checkpoint] = {}
        # Whether the caller's mapping has entries beside whole checkpoints.
        self.has_own_entries = False
        self.origins: set[str] = set()
        if is_path(source):
            source = open_checkpoint(source, storage_options=options)
        if not isinstance(source, Mapping):
            raise ArgumentTypeError(
                f"the source is {kind_of(source)}. Pass the state first, and then a path or a mapping "
                "of stored tensors."
                if source is not None
                else "the source is None. If it came from latest, there is no checkpoint to resume from yet."
            )
        if mapping is not None and isinstance(source, Checkpoint):
            self.unmapped_keys, source = list(source), mapping.to_model(source)
        elif mapping is not None:
            raise ArgumentTypeError(
                "with a mapping, the source is one checkpoint. For a part of a dict, put in "
                "mapping.to_model(checkpoint.open(path))."
            )
        self.label = source.path if isinstance(source, Checkpoint) else "the source"
        # Paddle's and the hubs' files hold one model, with its keys at the top.
        self.holds_bare_model = isinstance(source, Checkpoint) and not isinstance(source, NativeCheckpoint)
        self._from_caller = not isinstance(source, Checkpoint)
        self._add((), source)
        if self.has_own_entries:
            arrays = {key: each for key, each in self.tensors.items() if isinstance(each, ArrayTensor)}
            self.tensors.update(scaled_tensors(arrays, ()))

    def __contains__(self, key: object) -> bool:
        return key in self.tensors or key in self.values

    @functools.cached_property
    def keys(self) -> list[str]:
        return sorted([*self.tensors, *self.values])

    @functools.cached_property
    def scale_keys(self) -> dict[str, str]:
        """The key of each FP8 weight's scale."""
        scales = {key: each.scale for key, each in self.tensors.items() if type(each) is ScaledTensor}
        keys = {id(tensor): key for key, tensor in self.tensors.items()} if scales else {}
        return {key: keys[id(scale)] for key, scale in scales.items() if id(scale) in keys}

    def is_tensor(self, key: str) -> bool:
        return key in self.tensors or self.skipped.get(key, "").startswith(UNREAD_TENSOR)

    def in_saved_order(self, keys: Iterable[str]) -> list[str]:
        return sorted(keys, key=self._places.__getitem__)

    @functools.cached_property
    def _places(self) -> dict[str, int]:
        return {key: place for place, key in enumerate([*self.values, *self.tensors])}

    def under(self, prefix: str) -> list[str]:
        """The keys that start with `prefix`."""
        start = bisect.bisect_left(self.keys, prefix)
        return self.keys[start : bisect.bisect_left(self.keys, prefix + chr(0x10FFFF), start)]

    def open_at(self, path: tuple[Any, ...]) -> None:
        """Where the state has a model or an optimizer, the caller's mapping may give the path of its file."""
        key = flat_key(path)
        if self._from_caller and is_path(self.values.get(key)):
            require_one_recipient(self.values.values(), self._options)
            self._add(path, open_checkpoint(self.values.pop(key), storage_options=self._options))
            vars(self).pop("keys", None)

    def inside(self, path: tuple[Any, ...], taken: Container[str] = ()) -> list[str]:
        """The keys of the entries of the dict at `path`, less `taken`.

        A sibling called "a.b" is no entry of "a", unless "a" is stored only in that flat form.
        """
        prefix = prefix_of(path)
        keys = [key for key in self.under(prefix) if key not in taken]
        nested = {key for key in keys if key in self.paths and _passes_through(self.paths[key], prefix)}
        return self.in_saved_order(
            key for key in keys if not nested or key in nested or key not in self.paths
        )

    def steps_below(self, path: tuple[Any, ...], key: str) -> tuple[Any, ...]:
        """The dict keys and list positions that lead from `path` to `key`."""
        rest = key.removeprefix(prefix_of(path))
        steps = self.paths.get(key) or tuple(key.split("."))
        while len(flat_key(steps)) > len(rest):
            steps = steps[1:]
        return steps if steps and flat_key(steps) == rest else (rest,)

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
                self.origins |= value.origins
            elif isinstance(value, np.ndarray):
                self.tensors[key] = _array_tensor(key, value)
            elif isinstance(value, Checkpoint) or (isinstance(value, Mapping) and value):
                self._add((*path, name), value)
            elif isinstance(value, list | tuple) and any(
                isinstance(item, StoredTensor | np.ndarray | Checkpoint) for item in value
            ):
                self._add((*path, name), dict(enumerate(value)))
            else:
                self.values[key] = value
            if key in self:
                self.paths[key], self.has_own_entries = (*path, name), True

    def _add_checkpoint(self, path: tuple[Any, ...], prefix: str, checkpoint: Checkpoint) -> None:
        self.checkpoints[prefix] = checkpoint
        self.origins.add(checkpoint.origin)
        self.optional.update(prefix + key for key in checkpoint.optional)
        tables: list[tuple[dict[str, Any], Mapping[str, Any]]] = [
            (self.tensors, checkpoint),
            (self.values, checkpoint.plain_values),
            (self.names, checkpoint.parameter_names),
            (self.skipped, checkpoint.skipped),
        ]
        paths = checkpoint.value_paths
        if isinstance(checkpoint, NativeCheckpoint):
            tables.append((self.types, checkpoint.types))
            paths = {**checkpoint.type_paths, **paths}
        self.paths.update((prefix + key, (*path, *steps)) for key, steps in paths.items())
        for table, entries in tables:
            table.update(
                {prefix + key: entry for key, entry in entries.items()} if prefix else entries.items()
            )
        if DRAWS in checkpoint.plain_values:
            self.values[DRAWS] = self.values.pop(prefix + DRAWS)
