"""Checkpoints as model hubs and PaddleNLP lay them out: one file, or several behind an index."""

import os
import re
from collections.abc import Container, Sequence

from ..contents import Checkpoint
from ..files import DataFile, FileError, damaged
from ..json_text import read_json
from ..limits import MAX_TENSORS, brief
from ..paths import Place
from ..tensors.base import StoredTensor
from .pdparams import open_pickle
from .pytorch.saved import is_torch_save, open_torch_save
from .safetensors import PIECE_MARKER, is_safetensors, read_header

SHARD_NAME = re.compile(r"(.+)-[0-9]+-of-([0-9]+)(\.safetensors|\.pdparams)")
# Master weights have their parameters' keys, so they get the prefix that they have in a .pdopt.
_FAMILY_PREFIXES = {"model": "", "peft_model": "", "optimizer": "", "master_weights": "master_weights."}
# Buffers that hub models once stored, and that today's code computes or has no use for.
_LEFTOVER = re.compile(
    r"(.*\.)?(\w*att(n|ention)\.(bias|masked_bias|causal_mask)|position_ids|num_batches_tracked"
    r"|rotary_emb\.(inv_freq|cos_cached|sin_cached))"
)


def is_leftover(key: str, keys: Container[str]) -> bool:
    """An `attn.bias` is a causal mask, unless it has a weight beside it."""
    is_bias = key.endswith(".bias") and key.removesuffix("bias") + "weight" in keys
    return bool(_LEFTOVER.fullmatch(key)) and not is_bias


def is_json(head: bytes | bytearray) -> bool:
    return head.lstrip(b"\xef\xbb\xbf\xfe\xff\0 \t\r\n").startswith((b"{", b"["))


def open_safetensors(file: DataFile) -> Checkpoint:
    header = read_header(file)
    if PIECE_MARKER in header.metadata:
        raise FileError(
            f"{file.path} holds one rank's pieces, not whole tensors. Open its folder; if that has no "
            "manifest, the save never finished, so use an earlier one."
        )
    return Checkpoint(file.path, "safetensors", header.tensors, skipped=header.skipped)


def open_data_file(path: Place) -> Checkpoint:
    """A file that an index or Paddle's metadata names: safetensors, PyTorch's or a pickle."""
    file = DataFile(path)
    head = file.read(0, 1024)
    if is_safetensors(head):
        return open_safetensors(file)
    return open_torch_save(file) if is_torch_save(head) else open_pickle(file)


def read_index(path: Place) -> dict[str, str]:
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


def open_index(path: Place) -> Checkpoint:
    weight_map = read_index(path)
    shards = {name: open_data_file(path.parent / name) for name in dict.fromkeys(weight_map.values())}
    tensors: dict[str, StoredTensor] = {}
    names, skipped = {}, {}
    for key, name in weight_map.items():
        if key in shards[name].skipped:
            skipped[key] = shards[name].skipped[key]
            continue
        if key not in shards[name]:
            raise damaged(path, f"it puts {brief(key)} in {name}, which has no such tensor")
        tensors[key] = shards[name][key]
        if key in shards[name].parameter_names:
            names[key] = shards[name].parameter_names[key]
    return Checkpoint(str(path), "index", tensors, parameter_names=names, skipped=skipped)


def families(folder: Place, names: Sequence[str]) -> list[tuple[str, Place]]:
    """The key prefix and the file of each well-known family of tensors in a folder."""
    indexes = [name for name in names if ".index." in name]
    for match in filter(None, map(SHARD_NAME.fullmatch, names)):
        family = match[1].split(".")[0]
        replaced = f"{family}.safetensors" in names or not family
        if int(match[2]) > 1 and not replaced and not any(name.startswith(family) for name in indexes):
            raise FileError(
                f"{folder / (match[1] + match[3])}.index.json is missing, and without it {match[0]} is only "
                "a part of the tensors. Copy or download the index too."
            )
    found = []
    for family, prefix in _FAMILY_PREFIXES.items():
        single, index = f"{family}.safetensors", f"{family}.safetensors.index.json"
        if single in names and index in names and single not in read_index(folder / index).values():
            raise FileError(f"{folder} holds several checkpoints ({single}, {index}). Give the path of one.")
        if index in names or single in names:
            found.append((prefix, folder / (index if index in names else single)))
    has_weights = any(path.name.startswith(("model.", "peft_model.")) for _, path in found)
    if has_weights and (rivals := [name for name in names if name.startswith("model_state.pdparams")]):
        raise FileError(
            f"{folder} holds several checkpoints ({found[0][1].name}, {rivals[0]}). Give the path of one."
        )
    return found if has_weights or len(found) > 1 else []
