"""The manifest as a file: its name, version and checksum."""

import contextlib
import json
import re
from array import array
from collections.abc import Iterator
from typing import Any, NamedTuple

import xxhash

from ....errors import CheckpointError
from ...files import DataFile, FileError, blaming
from ...folders import exists, snapshot_of
from ...json_text import read_json, unique_keys
from ...limits import brief
from ...paths import Place

MANIFEST_NAME = "dtx-manifest.json"
FORMAT = "paddle_dtensor_ext.checkpoint"
VERSION = 2
MAX_MANIFEST_BYTES = 1 << 30
# Version 1 lists every piece. A million must not take a Python object each, nor a second text.
_MANY_PIECES = 32
_ENTRIES_AT_A_TIME = 32

_HEAD = re.compile(
    rb'\{\n"format":"%b",\n"version":[1-%d],\n"save_id":"([0-9a-f]+)",\n"committed_us":([0-9]{1,18}),'
    % (FORMAT.encode(), VERSION)
)


class NewerFormatError(FileError):
    """The checkpoint may be sound, so it must not be passed over as damaged."""


class Stamp(NamedTuple):
    committed_us: int
    save_id: str


def field_of(entry: Any, name: str, kind: type) -> Any:
    if not isinstance(entry, dict) or name not in entry or not isinstance(entry[name], kind):
        raise CheckpointError(f"{name!r} is absent or of the wrong type")
    return entry[name]


def checksum(manifest: dict[str, Any]) -> str:
    """Of the content and not of the text, so that line ends, a BOM or a pretty-printer do no harm."""
    state = xxhash.xxh3_64()
    for text in _canonical_text({name: field for name, field in manifest.items() if name != "checksum"}):
        state.update(text.encode())
    return state.hexdigest()


def _canonical_text(content: dict[str, Any]) -> Iterator[str]:
    """Compact JSON with sorted keys, in parts."""
    encode = json.JSONEncoder(
        sort_keys=True, separators=(",", ":"), check_circular=False, default=list
    ).encode
    yield "{"
    for position, (name, field) in enumerate(sorted(content.items())):
        yield f"{',' if position else ''}{encode(name)}:"
        if not isinstance(field, dict):
            yield encode(field)
            continue
        keys = sorted(field)
        yield "{"
        for start in range(0, len(keys), _ENTRIES_AT_A_TIME):
            entries = encode({key: field[key] for key in keys[start : start + _ENTRIES_AT_A_TIME]})
            yield f"{',' if start else ''}{entries[1:-1]}"
        yield "}"
    yield "}"


def _with_packed_offsets(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entry = unique_keys(pairs)
    offsets = entry.get("offsets")
    if type(offsets) is list and len(offsets) > _MANY_PIECES and "hashes" in entry:
        with contextlib.suppress(TypeError, OverflowError):  # the reader refuses those
            entry["offsets"] = array("q", offsets)
    return entry


def encode_manifest(stamp: Stamp, body: dict[str, Any]) -> bytes:
    """One field a line, and the stamp first, where `read_stamp` finds it without parsing the rest."""
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "save_id": stamp.save_id,
        "committed_us": stamp.committed_us,
        **body,
    }
    manifest["checksum"] = checksum(manifest)
    lines = (f'"{name}":{json.dumps(field, separators=(",", ":"))}' for name, field in manifest.items())
    text = ("{\n" + ",\n".join(lines) + "\n}\n").encode()
    if len(text) > MAX_MANIFEST_BYTES:
        raise CheckpointError(
            f"the manifest would take {len(text):,} bytes, over the limit of {MAX_MANIFEST_BYTES:,}. "
            "Store long lists as arrays, or save the state as several checkpoints."
        )
    return text


def read_manifest(path: Place) -> dict[str, Any]:
    # Whatever a save could write must open, on a machine that has the memory.
    manifest = read_json(path, MAX_MANIFEST_BYTES, _with_packed_offsets, max_memory=None)
    with blaming(path):
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise CheckpointError(f"it is not a JSON object whose format is {FORMAT!r}")
        version = manifest.get("version")
        if type(version) is int and version > VERSION:
            raise NewerFormatError(
                f"{path} has format version {brief(version)}, and this release reads up to {VERSION}. "
                "Upgrade paddle-dtensor-ext."
            )
        try:
            sound = manifest.get("checksum") == checksum(manifest)
        except RecursionError:
            sound = False
        if not sound:
            raise CheckpointError("its content does not match its checksum")
        if (
            version not in range(1, VERSION + 1)
            or type(manifest.get("committed_us")) is not int
            or type(manifest.get("save_id")) is not str
        ):
            raise CheckpointError("it lacks a version, a save_id or a commit time")
    return manifest


def read_stamp(folder: Place) -> Stamp | None:
    """Which save a folder holds, or None if it has no manifest. The rest of it may yet prove damaged."""
    path = snapshot_of(folder / MANIFEST_NAME)
    if not exists(path):
        return None
    if head := _HEAD.match(DataFile(path).read(0, 256)):
        return Stamp(int(head[2]), head[1].decode())
    manifest = read_manifest(path)
    return Stamp(manifest["committed_us"], manifest["save_id"])
