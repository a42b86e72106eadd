"""What a load reads from: one checkpoint, or a mapping of views, arrays, values and checkpoints."""

import bisect
import functools
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle

from ..errors import ArgumentError, ArgumentTypeError
from ..runtime import convert
from ..storage import Checkpoint, StoredTensor, open_checkpoint
from ..storage.limits import MAX_NESTING
from ..storage.tensor import ArrayTensor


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
                f"the source is a {type(source).__name__}. Pass the state first, and then a path or a mapping "
                "of stored tensors."
                if source is not None
                else "the source is None. If it came from latest, there is no checkpoint to resume from yet."
            )
        self.label = source.path if isinstance(source, Checkpoint) else "the source"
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

    def _add(self, path: tuple[Any, ...], mapping: Mapping[Any, Any]) -> None:
        prefix = "".join(f"{step}." for step in path)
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
        for key in checkpoint.plain_values:
            self.paths[prefix + key] = (*path, *key.split("."))
        tables: list[tuple[dict[str, Any], Mapping[str, Any]]] = [
            (self.tensors, checkpoint),
            (self.values, checkpoint.plain_values),
            (self.names, checkpoint.parameter_names),
            (self.skipped, checkpoint.skipped),
        ]
        for table, entries in tables:
            table.update({prefix + key: entries[key] for key in entries})
