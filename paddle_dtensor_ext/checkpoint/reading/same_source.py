"""Ranks that open different files must find the same content there, or their replicas would differ."""

import collections
import itertools
import json
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import xxhash

from ...errors import ArgumentTypeError, CheckpointError
from ...storage.formats.native import values
from ...storage.formats.native.reading import NativeCheckpoint
from ...storage.limits import brief
from ...storage.tensors.file_tensor import as_bytes
from ...storage.tensors.scaled import ScaledTensor
from ...storage.tensors.tiles import read_tiles
from .. import coordinator
from ..source import Source


def fingerprint(keys: Iterable[str]) -> str:
    return xxhash.xxh3_64_hexdigest("\0".join(keys).encode("utf-8", "surrogatepass"))


def describe(source: Source, used: Collection[str]) -> dict[str, Any]:
    return {
        "origins": fingerprint(sorted(source.origins)),
        "keys": fingerprint(source.keys) + fingerprint(sorted(used) if source.has_own_entries else ()),
        "has_own_entries": source.has_own_entries,
    }


def plan_comparison(described: list[dict[str, Any]]) -> list[dict[str, Any] | None]:
    """By rank. None if all opened the same files. Otherwise those that did share the hashing."""
    if len({each["origins"] for each in described}) == 1:
        return [None] * len(described)
    groups = [(each["origins"], each["keys"]) for each in described]
    sizes, views = collections.Counter(groups), any(each["has_own_entries"] for each in described)
    places: dict[Any, Iterator[int]] = collections.defaultdict(itertools.count)
    return [{"place": next(places[group]), "count": sizes[group], "views": views} for group in groups]


def compare(source: Source, used: Collection[str], place: int, count: int, views: bool) -> None:
    """Raise on every rank if a checkpoint, or a key of a mapping, has other content on another rank."""

    def digests() -> Any:
        found, keys = {}, set(used if views else ())
        for prefix, checkpoint in source.checkpoints.items():
            if isinstance(checkpoint, NativeCheckpoint):
                found[prefix] = checkpoint.save_id
            else:
                names = sorted([*checkpoint, *checkpoint.plain_values])
                found[prefix] = fingerprint(names)
                keys.update(prefix + name for name in names)
        share = sorted(keys)[place::count]
        return source.label, found, {key: _digest(source, key) for key in share}

    coordinator.exchange("load", digests, _require_equal)


def _digest(source: Source, key: str) -> str:
    if key in source.values:
        try:
            return fingerprint([json.dumps(values.encode(source.values[key]))])
        except ArgumentTypeError:  # An object of the caller's, which no file gave.
            return ""
    tensor = source.tensors[key]
    if isinstance(tensor, ScaledTensor) and key in source.scale_keys:
        tensor = tensor.unscaled
    state = xxhash.xxh3_64(f"{tensor.dtype.name}{tensor.shape}".encode())
    for _, tile in read_tiles(tensor, tensor.dtype):
        state.update(as_bytes(tile))
    return state.hexdigest()


def _require_equal(told: list[Any]) -> None:
    seen: dict[tuple[int, str], tuple[str, int]] = {}
    for rank, (label, *tables) in enumerate(told):
        for is_entry, table in enumerate(tables):
            for key, digest in table.items():
                first_digest, first = seen.setdefault((is_entry, key), (digest, rank))
                if digest != first_digest:
                    raise CheckpointError(
                        f"ranks {first} and {rank} opened different checkpoints, {told[first][0]} and {label}"
                        f"{f', which differ in {brief(key)}' if key else ''}. Pass the same one on every rank, "
                        "and do not save into it during a load. Nothing was changed."
                    )
