"""Lay out the files of an export: hub-style safetensors, PaddleNLP's form of them, or a .pdparams."""

import json
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from .. import dtypes
from ..errors import ArgumentError, ArgumentTypeError, CheckpointError, kind_of
from . import side_files
from .contents import Checkpoint, flat_key
from .export_writing import INDEX_NAME, SINGLE_NAME, ExportPlan, Output
from .folders import exists
from .formats.native.manifest import MANIFEST_NAME
from .formats.pdparams import pickle_parts
from .formats.safetensors import encode_header
from .json_text import memory_to_parse
from .key_patterns import Ignored
from .limits import MAX_HEADER_MEMORY, MAX_NESTING, brief, listed
from .opening import open_checkpoint
from .paths import Options, PathLike, Place, is_path, place_to_write, require_one_recipient
from .tensors.base import ArrayTensor, StoredTensor
from .tensors.scaled import ScaledTensor
from .weight_map import WeightMap, checked_mapping

FORMATS = ("safetensors", "paddlenlp", "pdparams")
_FORMATS_BY_SUFFIX = {".safetensors": "safetensors", ".pdparams": "pdparams", ".pdopt": "pdparams"}
MAX_SHARD_BYTES = 5 * 10**9
PDPARAMS_NAME = "model_state.pdparams"


def plan_export(
    source: PathLike | Mapping[str, Any],
    path: PathLike,
    format: str,
    dtype: Any,
    max_shard_bytes: int | None = None,
    *,
    prefix: str = "",
    mapping: WeightMap | None = None,
    like: PathLike | None = None,
    strict: bool = True,
    ignore: Any = (),
    config: Any = None,
    options: Options = None,
) -> ExportPlan:
    """Check everything that can be checked without reading, and lay out the files."""
    if format not in FORMATS:
        raise ArgumentError(f"export: format is {format!r}. Use one of {list(FORMATS)}.")
    require_one_recipient((source, path, like), options)
    ignored = Ignored(ignore)
    place, mapping = place_to_write(path, options), checked_mapping(mapping)
    named = _FORMATS_BY_SUFFIX.get(place.suffix)
    if named is not None and (named == "pdparams") != (format == "pdparams"):
        raise ArgumentError(
            f"export: {place} would hold {format}. Ask for the format {named!r}, or rename it."
        )
    if named is not None and like is not None:
        raise ArgumentError(
            f"export: like= puts files beside the weights, but {place} is one file. Name a folder."
        )
    _refuse_rivals(place, is_folder=named is None)
    cast = None if dtype is None else _float_dtype(dtype)
    opened: Any = open_checkpoint(source, storage_options=options) if is_path(source) else source  # type: ignore[arg-type]
    outputs = _outputs(opened, prefix, mapping, cast)
    single = place if named else place / (PDPARAMS_NAME if format == "pdparams" else SINGLE_NAME)
    others = (
        [*opened.plain_values, *opened.skipped, *(key for key in opened if not key.startswith(prefix))]
        if isinstance(opened, Checkpoint)
        else []
    )
    for file in {file for output in outputs.values() for file in output.source.files()}:
        file.check()
        if others and os.path.realpath(file.path) == os.path.realpath(str(single)):
            raise ArgumentError(
                f"export: only the chosen tensors are written, so replacing {file.path} would lose {brief(others)}. "
                "Choose another path."
            )
    plan: ExportPlan = {}
    model: Any = source if like is None and is_path(source) and not named else like
    if model is not None and (folder := side_files.folder_of(model, options)):
        if like is not None and strict and format == "safetensors":
            side_files.require_alike(like, folder, outputs, ignored, bool(config), options)
        files = side_files.carried_over(folder, outputs, config or {}, for_paddle=format != "safetensors")
        plan = {place / name: [content] for name, content in files.items()}
    elif like is not None or config:
        raise ArgumentError(
            f"export: like= names no folder with a {side_files.CONFIG}. Pass the model's folder."
        )
    if format == "pdparams":
        keeps_names = isinstance(opened, Checkpoint) and mapping is None
        parts = pickle_parts(outputs, opened.under(prefix).parameter_names if keeps_names else {})
        return plan | {single: [part if isinstance(part, bytes) else outputs[part] for part in parts]}
    if named:
        return {place: _safetensors_parts(outputs, format)}
    return plan | _hub_folder(place, outputs, format, max_shard_bytes or MAX_SHARD_BYTES)


def _outputs(source: Any, prefix: str, mapping: WeightMap | None, cast: np.dtype | None) -> dict[str, Output]:
    tensors: dict[str, StoredTensor] = {}
    for key, tensor in _flattened(source.under(prefix) if isinstance(source, Checkpoint) else source, ()):
        if key in tensors:
            raise ArgumentError(f"export: two entries have the key {key!r} once flat. Rename one.")
        tensors[key] = tensor
    if not tensors:
        raise ArgumentError(
            "export: the source holds no tensors. Check its path, or the keys that you chose."
        )
    if not isinstance(source, Checkpoint):
        tensors = dict(Checkpoint("the source", "", tensors).under(prefix).items())
    outputs = {
        key: Output(key, tensor, cast if cast and dtypes.is_float(tensor.dtype) else tensor.dtype)
        for key, tensor in (mapping.to_stored(tensors) if mapping else tensors).items()
    }
    _settle_scales(outputs, cast)
    return outputs


def _settle_scales(outputs: dict[str, Output], cast: np.dtype | None) -> None:
    """An FP8 weight stays as it is stored if its scale goes along. A cast writes the product, and no scale."""
    keys = {id(output.source): key for key, output in outputs.items()}
    for key, weight, _ in list(outputs.values()):
        if isinstance(weight, ScaledTensor) and weight.scale is not None and id(weight.scale) in keys:
            scale_key = keys[id(weight.scale)]
            if (cast is None or cast == weight.unscaled.dtype) and scale_key.startswith(f"{key}_scale"):
                outputs[key] = Output(key, weight.unscaled, weight.unscaled.dtype)
                outputs[scale_key] = Output(scale_key, weight.scale, weight.scale.dtype)
            else:
                outputs.pop(scale_key, None)


def _refuse_rivals(path: Place, is_folder: bool) -> None:
    if is_folder and exists(path / MANIFEST_NAME):
        raise ArgumentError(
            f"export: {path} holds a checkpoint from save, which open and load would go on reading. "
            "Choose another folder."
        )
    if path.name == SINGLE_NAME and exists(index := path.with_name(INDEX_NAME)):
        raise ArgumentError(
            f"export: {path} would be a second model beside {index.name}. Name the folder to replace that "
            "model and its shards, or choose another path."
        )


def _float_dtype(dtype: Any) -> np.dtype:
    floats = {name: known for name, known in dtypes.BY_NAME.items() if dtypes.is_float(known)}
    name = dtypes.name_of(dtype)
    if name not in floats:
        raise ArgumentError(
            f"export: dtype is {dtype!r}, but only floats are cast. Use one of {list(floats)}."
        )
    return floats[name]


def _flattened(value: object, path: tuple[object, ...]) -> Iterator[tuple[str, StoredTensor]]:
    if isinstance(value, Checkpoint) and value.unread_tensors:
        unread = [f"{key!r} is {value.skipped[key]}." for key in value.unread_tensors]
        raise CheckpointError(
            "export: these tensors cannot be read, and would be lost. To write the others alone, export "
            f"dict(checkpoint.open(path)).{listed(unread)}"
        )
    if isinstance(value, Mapping) and len(path) < MAX_NESTING:
        for key, item in value.items():
            yield from _flattened(item, (*path, key))
    elif path and isinstance(value, StoredTensor):
        yield flat_key(path), value
    elif path and isinstance(value, np.ndarray) and value.dtype in dtypes.BY_NAME.values():
        if value.dtype == np.uint16:
            warnings.warn(
                f"export: {flat_key(path)!r} is written as uint16 integers. If it is what numpy() gave for a "
                "bfloat16 tensor, pass its .view(ml_dtypes.bfloat16).",
                stacklevel=len(path) + 6,
            )
        yield flat_key(path), ArrayTensor(value)
    else:
        kind = f"an array of {value.dtype}" if isinstance(value, np.ndarray) else kind_of(value)
        raise ArgumentTypeError(
            f"export: {repr(flat_key(path)) if path else 'the source'} is {kind}. Give a path, a Layer, "
            "or a dict of tensors, stored tensors or numeric arrays."
        )


def _safetensors_parts(outputs: Mapping[str, Output], format: str) -> list[bytes | Output]:
    """Each loader insists on a mark that it knows. Under PaddleNLP's, a uint16 stands for bfloat16."""
    described = dict(sorted(outputs.items(), key=lambda item: -item[1].dtype.itemsize))  # keeps all aligned
    for key, output in outputs.items() if format == "paddlenlp" else ():
        if output.dtype == np.uint16:
            raise ArgumentError(
                f"export: PaddleNLP would read the uint16 {key!r} as bfloat16. Use another type."
            )
        if output.dtype == dtypes.BFLOAT16:
            described[key] = output._replace(dtype=np.dtype(np.uint16))
    header, offsets = encode_header(described, {"format": "np" if format == "paddlenlp" else "pt"})
    if memory_to_parse([header[8:]]) > MAX_HEADER_MEMORY:
        raise CheckpointError(f"export: {len(outputs):,} tensors are too many for one file. Split them up.")
    return [header, *(outputs[key] for key in offsets)]


def _hub_folder(folder: Place, outputs: dict[str, Output], format: str, max_shard_bytes: int) -> ExportPlan:
    shards: list[dict[str, Output]] = []
    filled = 0
    for key, output in outputs.items():
        if not shards or (filled and filled + output.nbytes > max_shard_bytes):
            shards.append({})
            filled = 0
        shards[-1][key] = output
        filled += output.nbytes
    if len(shards) == 1:
        return {folder / SINGLE_NAME: _safetensors_parts(outputs, format)}
    files = {f"model-{n:05}-of-{len(shards):05}.safetensors": shard for n, shard in enumerate(shards, 1)}
    index = {
        "metadata": {"total_size": sum(output.nbytes for output in outputs.values())},
        "weight_map": {key: name for name, shard in files.items() for key in shard},
    }
    plan: ExportPlan = {folder / name: _safetensors_parts(shard, format) for name, shard in files.items()}
    return {**plan, folder / INDEX_NAME: [json.dumps(index, indent=2).encode() + b"\n"]}
