"""What an opened checkpoint holds, whatever its format."""

from __future__ import annotations

import difflib
import itertools
from collections.abc import ItemsView, Iterable, Iterator, Mapping, Sequence
from typing import Any

from ..errors import ArgumentError, CheckpointError
from .limits import brief
from .tensors.base import StoredTensor

# How the kind of a skipped entry starts if it is a tensor.
UNREAD_TENSOR = "a tensor"
_MAX_KEYS_TO_SEARCH = 20_000


def flat_key(path: Iterable[object]) -> str:
    """The key of a nested entry: its dict keys and list positions, joined by dots."""
    return ".".join(map(str, path))


def near_keys(key: str, keys: Iterable[str]) -> list[str]:
    """Up to three of `keys` that a user may have meant."""
    candidates = list(itertools.islice(keys, _MAX_KEYS_TO_SEARCH))
    nested = [other for other in candidates if other.endswith(f".{key}") or key.endswith(f".{other}")]
    return nested[:3] or difflib.get_close_matches(key, candidates)


class MissingKeyError(CheckpointError, KeyError):
    """The checkpoint has no such tensor."""

    def __str__(self) -> str:
        path, key, keys = self.args  # The search waits until somebody reads the message.
        near = near_keys(key, keys) if isinstance(key, str) else []
        advice = f"Near names: {', '.join(map(brief, near))}." if near else "List its keys with .keys()."
        return f"{path} has no tensor {key!r}. {advice}"

    def __repr__(self) -> str:
        return f"MissingKeyError({str(self)!r})"


class Checkpoint(Mapping[str, StoredTensor]):
    """The tensors of a checkpoint by flat key.

    `plain_values` holds what is not a tensor, by flat key too: a dict is always taken apart, and a list only
    if it holds a tensor. `parameter_names` maps a key to Paddle's internal name, where the file records it.
    `skipped` gives the kind of each entry that is neither, such as a pickled object. `hashed` tells whether
    reads can be verified. `value_paths` gives the dict keys that a plain value's flat key was joined from.
    `origin` is equal for two openings of the same files. A load need not take the keys in `optional`.
    """

    def __init__(
        self,
        path: str,
        format: str,
        tensors: Mapping[str, StoredTensor],
        plain_values: Mapping[str, Any] | None = None,
        parameter_names: Mapping[str, str] | None = None,
        skipped: Mapping[str, str] | None = None,
        hashed: bool = False,
        value_paths: Mapping[str, tuple[Any, ...]] | None = None,
    ) -> None:
        self.path = path
        self.format = format
        self.plain_values = plain_values or {}
        self.parameter_names = {} if parameter_names is None else parameter_names
        self.skipped = skipped or {}
        self.hashed = hashed
        self.value_paths = value_paths or {key: tuple(key.split(".")) for key in self.plain_values}
        self.origin = path
        self.optional: set[str] = set()
        self._tensors = tensors

    def __getitem__(self, key: str) -> StoredTensor:
        if key not in self._tensors:
            if key in self.skipped:
                raise CheckpointError(f"{self.path} holds {key!r} as {self.skipped[key]}, which is not read.")
            raise MissingKeyError(self.path, key, list(self._tensors))
        return self._tensors[key]

    @property
    def unread_tensors(self) -> list[str]:
        return [key for key, kind in self.skipped.items() if kind.startswith(UNREAD_TENSOR)]

    def under(self, prefix: str) -> Checkpoint:
        """The entries whose keys start with the dotted name `prefix`, without it."""
        if not prefix:
            return self
        prefix = prefix if prefix.endswith((".", "/")) else f"{prefix}."

        def taken(table: Mapping[str, Any]) -> dict[str, Any]:
            return {key.removeprefix(prefix): table[key] for key in table if key.startswith(prefix)}

        tensors, values, names, skipped = map(
            taken, (self, self.plain_values, self.parameter_names, self.skipped)
        )
        if not tensors:
            starts = sorted({key.split(".")[0] for key in self})
            raise ArgumentError(
                f"no tensor's key starts with {prefix!r}. The keys start with {brief(starts)}."
            )
        part = Checkpoint(self.path, self.format, tensors, values, names, skipped, self.hashed)
        part.origin = f"{self.origin} {prefix}"
        return part

    def replace(self, tensors: Mapping[str, StoredTensor]) -> None:
        self._tensors = {**self._tensors, **tensors}

    def get(self, key: str, default: Any = None) -> Any:
        return self._tensors.get(key, default)

    def items(self) -> ItemsView[str, StoredTensor]:
        return self._tensors.items()

    def __contains__(self, key: object) -> bool:
        return key in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        return f"Checkpoint({self.path!r}, format={self.format!r}, {len(self)} tensors)"


def merged(path: str, parts: Sequence[tuple[str, Checkpoint]]) -> Checkpoint:
    """One checkpoint out of several files, each with a prefix for its keys."""
    if len(parts) == 1 and not parts[0][0]:
        return parts[0][1]
    owners: dict[str, str] = {}
    tables: tuple[dict[str, Any], ...] = ({}, {}, {}, {})
    paths: dict[str, tuple[Any, ...]] = {}
    for prefix, part in parts:
        for key in (*part, *part.plain_values):
            if (owner := owners.setdefault(prefix + key, part.path)) != part.path:
                raise CheckpointError(f"{owner} and {part.path} both hold {brief(key)}. Open one of them.")
        for table, entries in zip(
            tables, (part, part.plain_values, part.parameter_names, part.skipped), strict=True
        ):
            table.update((prefix + key, value) for key, value in entries.items())
        paths.update(
            (prefix + key, (*prefix.split(".")[:-1], *steps)) for key, steps in part.value_paths.items()
        )
    tensors, values, names, skipped = tables
    formats = " + ".join(dict.fromkeys(part.format for _, part in parts))
    return Checkpoint(path, formats, tensors, values, names, skipped, value_paths=paths)
