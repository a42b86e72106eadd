"""Safetensors checkpoints as model hubs lay them out: one file, or several behind an index."""

import os
from pathlib import Path

from .contents import Checkpoint
from .files import DataFile, FileError, damaged, read_json
from .limits import MAX_TENSORS, brief
from .safetensors import PIECE_MARKER, read_header
from .tensor import StoredTensor


def open_safetensors(path: Path) -> Checkpoint:
    header = read_header(DataFile(path))
    if PIECE_MARKER in header.metadata:
        raise FileError(
            f"{path} holds one rank's pieces, not whole tensors. Open its folder; if that has no manifest, "
            "the save never finished, so use an earlier one."
        )
    return Checkpoint(str(path), "safetensors", header.tensors)


def read_index(path: Path) -> dict[str, str]:
    """Each key's file, relative to the index."""
    index = read_json(path)
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(weight_map, dict):
        raise FileError(
            f"{path} is JSON without a weight_map object, so not an index. Open the weights' file."
        )
    if len(weight_map) > MAX_TENSORS:
        raise damaged(path, f"it lists more tensors than the limit of {MAX_TENSORS:,}")
    for key, name in weight_map.items():
        if not isinstance(name, str) or not name or os.path.isabs(name) or ".." in name.split("/"):
            raise damaged(path, f"it puts {brief(key)} in {brief(name)}, which is not a file in its folder")
    return weight_map


def open_index(path: Path) -> Checkpoint:
    weight_map = read_index(path)
    shards = {name: open_safetensors(path.parent / name) for name in dict.fromkeys(weight_map.values())}
    tensors: dict[str, StoredTensor] = {}
    for key, name in weight_map.items():
        if key not in shards[name]:
            raise damaged(path, f"it puts {brief(key)} in {name}, which has no such tensor")
        tensors[key] = shards[name][key]
    return Checkpoint(str(path), "safetensors index", tensors)
