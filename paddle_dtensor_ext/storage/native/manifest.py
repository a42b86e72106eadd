"""The manifest as a file: its name, version and checksum."""

import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from ...errors import CheckpointError
from ..files import DataFile, FileError, blaming, read_json
from ..limits import brief

MANIFEST_NAME = "dtx-manifest.json"
FORMAT = "paddle_dtensor_ext.checkpoint"
VERSION = 1
MAX_MANIFEST_BYTES = 1 << 30

_HEAD = re.compile(
    rb'\{\n"format":"%b",\n"version":%d,\n"save_id":"([0-9a-f]+)",\n"committed_us":([0-9]{1,18}),'
    % (FORMAT.encode(), VERSION)
)


class NewerFormatError(FileError):
    """The checkpoint may be sound, so it must not be passed over as damaged."""


class Stamp(NamedTuple):
    committed_us: int
    save_id: str


def checksum(manifest: dict[str, Any]) -> str:
    """Of the content and not of the text, so that line ends, a BOM or a pretty-printer do no harm."""
    content = {name: field for name, field in manifest.items() if name != "checksum"}
    return xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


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


def read_manifest(path: Path) -> dict[str, Any]:
    manifest = read_json(path, MAX_MANIFEST_BYTES)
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
            version != VERSION
            or type(manifest.get("committed_us")) is not int
            or type(manifest.get("save_id")) is not str
        ):
            raise CheckpointError("it lacks a version, a save_id or a commit time")
    return manifest


def read_stamp(folder: Path) -> Stamp | None:
    """Which save a folder holds, or None if it has no manifest. The rest of it may yet prove damaged."""
    path = folder / MANIFEST_NAME
    if not os.path.lexists(path):
        return None
    if head := _HEAD.match(DataFile(path).read(0, 256)):
        return Stamp(int(head[2]), head[1].decode())
    manifest = read_manifest(path)
    return Stamp(manifest["committed_us"], manifest["save_id"])
