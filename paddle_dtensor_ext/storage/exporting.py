"""Stream tensors into hub-style safetensors or a .pdparams, in bounded memory."""

import contextlib
import json
import os
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .. import dtypes
from ..errors import ArgumentError, ArgumentTypeError, CheckpointError, kind_of
from ..layout import Shape
from .contents import Checkpoint, flat_key
from .files import PathLike, sync_folder
from .formats.hub import SHARD_NAME, read_index
from .formats.native.manifest import MANIFEST_NAME
from .formats.pdparams import pickle_parts
from .formats.safetensors import encode_header
from .json_text import memory_to_parse
from .limits import MAX_HEADER_MEMORY, MAX_NESTING, brief, listed
from .opening import open_checkpoint
from .paths import local_path
from .progress import progress
from .tensors.base import ArrayTensor, StoredTensor
from .tensors.file_tensor import as_bytes
from .tensors.ranges import may_overflow, require_in_range
from .tensors.scaled import ScaledTensor
from .tensors.tiles import read_tiles, runs

FORMATS = ("safetensors", "pdparams")
_FORMATS_BY_SUFFIX = {".safetensors": "safetensors", ".pdparams": "pdparams", ".pdopt": "pdparams"}
MAX_SHARD_BYTES = 5 * 10**9
SINGLE_NAME, INDEX_NAME, PDPARAMS_NAME = (
    "model.safetensors",
    "model.safetensors.index.json",
    "model_state.pdparams",
)
# Hub loaders insist on a format that they know. Under this one, uint16 is not taken for bfloat16.
_HUB_METADATA = {"format": "pt"}


class Output(NamedTuple):
    """A tensor to write, and the type to write it in."""

    key: str
    source: StoredTensor
    dtype: np.dtype

    @property
    def shape(self) -> Shape:
        return self.source.shape

    @property
    def nbytes(self) -> int:
        return self.source.size * self.dtype.itemsize


# Each file's content, in order.
ExportPlan = dict[Path, Sequence[bytes | Output]]


def export(
    source: PathLike | Mapping[str, Any], path: PathLike, *, format: str = "safetensors", dtype: Any = None
) -> None:
    """Write the tensors of a checkpoint, or a mapping of lazy views or arrays, as safetensors or a .pdparams.

    `path` is one file if it ends in the format's extension, and else a folder in the hub's layout. `dtype`
    casts the floating-point tensors. Streams in bounded memory and does not communicate: call it on one rank.

    >>> dtx.checkpoint.export({"fc.weight": np.ones((2, 3), "float32")}, "first")
    >>> stored = dtx.checkpoint.open("first")
    >>> dtx.checkpoint.export({"dense.weight": stored["fc.weight"].T}, "hub", dtype="bfloat16")
    >>> dtx.checkpoint.open("hub")["dense.weight"]
    StoredTensor(shape=[3, 2], dtype=bfloat16)
    """
    write_files(plan_export(source, path, format, dtype))


def plan_export(
    source: PathLike | Mapping[str, Any],
    path: PathLike,
    format: str,
    dtype: Any,
    max_shard_bytes: int | None = None,
) -> ExportPlan:
    """Check everything that can be checked without reading, and lay out the files."""
    if format not in FORMATS:
        raise ArgumentError(f"export: format is {format!r}. Use one of {list(FORMATS)}.")
    path = local_path(path)
    named = _FORMATS_BY_SUFFIX.get(path.suffix)
    if named is not None and named != format:
        raise ArgumentError(
            f"export: {path} would hold {format}. Ask for the format {named!r}, or rename it."
        )
    _refuse_rivals(path, is_folder=named is None)
    cast = None if dtype is None else _float_dtype(dtype)
    source = open_checkpoint(source) if isinstance(source, str | os.PathLike) else source
    outputs: dict[str, Output] = {}
    for key, tensor in _flattened(source, ()):
        if key in outputs:
            raise ArgumentError(f"export: two entries have the key {key!r} once flat. Rename one.")
        outputs[key] = Output(key, tensor, cast if cast and dtypes.is_float(tensor.dtype) else tensor.dtype)
    _settle_scales(outputs, cast)
    if not outputs:
        raise ArgumentError(
            "export: the source holds no tensors. Check its path, or the keys that you chose."
        )
    single = path if named else path / (PDPARAMS_NAME if format == "pdparams" else SINGLE_NAME)
    others = [*source.plain_values, *source.skipped] if isinstance(source, Checkpoint) else []
    for file in {file for output in outputs.values() for file in output.source.files()}:
        file.check()
        if others and os.path.realpath(file.path) == os.path.realpath(single):
            raise ArgumentError(
                f"export: only tensors are written, so replacing {file.path} would lose {brief(others)}. "
                "Choose another path."
            )
    if format == "pdparams":
        parts = pickle_parts(outputs, source.parameter_names if isinstance(source, Checkpoint) else {})
        return {single: [part if isinstance(part, bytes) else outputs[part] for part in parts]}
    if named == format:
        return {path: _safetensors_parts(outputs)}
    return _hub_folder(path, outputs, max_shard_bytes or MAX_SHARD_BYTES)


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


def _refuse_rivals(path: Path, is_folder: bool) -> None:
    if is_folder and os.path.lexists(path / MANIFEST_NAME):
        raise ArgumentError(
            f"export: {path} holds a checkpoint from save, which open and load would go on reading. "
            "Choose another folder."
        )
    if path.name == SINGLE_NAME and os.path.lexists(index := path.with_name(INDEX_NAME)):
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
                stacklevel=len(path) + 4,
            )
        yield flat_key(path), ArrayTensor(value)
    else:
        kind = f"an array of {value.dtype}" if isinstance(value, np.ndarray) else kind_of(value)
        raise ArgumentTypeError(
            f"export: {repr(flat_key(path)) if path else 'the source'} is {kind}. Give a path, or a mapping "
            "of stored tensors or numeric arrays. Write a live model with checkpoint.save first."
        )


def _safetensors_parts(outputs: Mapping[str, Output]) -> list[bytes | Output]:
    header, offsets = encode_header(outputs, _HUB_METADATA)
    if memory_to_parse([header[8:]]) > MAX_HEADER_MEMORY:
        raise CheckpointError(f"export: {len(outputs):,} tensors are too many for one file. Split them up.")
    return [header, *(outputs[key] for key in offsets)]


def _hub_folder(folder: Path, outputs: dict[str, Output], max_shard_bytes: int) -> ExportPlan:
    shards: list[dict[str, Output]] = []
    filled = 0
    for key, output in outputs.items():
        if not shards or (filled and filled + output.nbytes > max_shard_bytes):
            shards.append({})
            filled = 0
        shards[-1][key] = output
        filled += output.nbytes
    if len(shards) == 1:
        return {folder / SINGLE_NAME: _safetensors_parts(outputs)}
    files = {f"model-{n:05}-of-{len(shards):05}.safetensors": shard for n, shard in enumerate(shards, 1)}
    index = {
        "metadata": {"total_size": sum(output.nbytes for output in outputs.values())},
        "weight_map": {key: name for name, shard in files.items() for key in shard},
    }
    plan: ExportPlan = {folder / name: _safetensors_parts(shard) for name, shard in files.items()}
    return {**plan, folder / INDEX_NAME: [json.dumps(index, indent=2).encode() + b"\n"]}


def replaced_files(plan: ExportPlan) -> list[Path]:
    """The files that carrying out `plan` overwrites or removes: a hub folder has one model, so one index."""
    last = list(plan)[-1]
    paths = list(plan)
    if last.name in (SINGLE_NAME, INDEX_NAME):
        index = last.with_name(INDEX_NAME)
        paths = [index, last.with_name(SINGLE_NAME), *paths]
        with contextlib.suppress(CheckpointError):
            paths += [last.with_name(name) for name in read_index(index).values() if _is_model_shard(name)]
    return [path for path in dict.fromkeys(paths) if os.path.lexists(path)]


def _is_model_shard(name: str) -> bool:
    return (match := SHARD_NAME.fullmatch(name)) is not None and match[1] == "model"


def write_files(plan: ExportPlan) -> None:
    """Nothing is replaced until every file is complete and synced under a temporary name."""
    old = replaced_files(plan)
    if odd := [path for path in old if os.path.exists(path) and not os.path.isfile(path)]:
        raise CheckpointError(f"export: {odd[0]} exists and is not a regular file. Choose another path.")
    path = next(iter(plan))
    drafts = {path: path.with_name(f".dtx-export-{uuid.uuid4().hex}") for path in plan}
    total = sum(part.nbytes for parts in plan.values() for part in parts if isinstance(part, Output))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with progress("export", total) as advance:
            for path, parts in plan.items():
                _write_file(drafts[path], parts, advance)
        if len(plan) > 1:  # The old index must never lead to a mix of old and new shards.
            path.unlink(missing_ok=True)
        for path, draft in drafts.items():
            os.replace(draft, path)
        for path in old:
            if path not in plan:
                path.unlink(missing_ok=True)
        sync_folder(path.parent)
    except OSError as error:
        raise CheckpointError(
            f"export: {path} cannot be written: {error.strerror or error}. Make room, or choose another path."
        ) from error
    finally:
        for draft in drafts.values():
            with contextlib.suppress(OSError):
                draft.unlink()


def _write_file(path: Path, parts: Sequence[bytes | Output], advance: Callable[[int], object]) -> None:
    with open(path, "xb", buffering=0) as file:
        offset = 0
        for part in parts:
            if isinstance(part, bytes):
                _write_at(file.fileno(), memoryview(part), offset)
                offset += len(part)
            else:
                _write_tensor(file.fileno(), part, offset, advance)
                offset += part.nbytes
        os.fsync(file.fileno())


def _write_tensor(descriptor: int, output: Output, offset: int, advance: Callable[[int], object]) -> None:
    itemsize = output.dtype.itemsize
    if may_overflow(output.source.dtype, output.dtype):
        require_in_range(output.key, output.source, output.dtype)
    for box, values in read_tiles(output.source, output.dtype):
        starts, length = runs(box, output.shape)
        data, count = as_bytes(values), length * itemsize
        for done, start in zip(range(0, len(data), count), starts, strict=True):
            _write_at(descriptor, data[done : done + count], offset + start * itemsize)
        advance(len(data))


def _write_at(descriptor: int, data: memoryview, offset: int) -> None:
    while (count := os.pwrite(descriptor, data, offset)) < len(data):
        data, offset = data[count:], offset + count
