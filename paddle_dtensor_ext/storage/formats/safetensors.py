"""One safetensors file: its header, checked before any data is read, and a streaming writer.

U16 is read as bfloat16 if the header's `format` is np, pd or paddle. An entry of an unknown type is skipped.
"""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ... import dtypes
from ...errors import CheckpointError
from ..contents import UNREAD_TENSOR
from ..files import DataFile, blaming
from ..json_text import parse_json
from ..limits import MAX_HEADER_BYTES, MAX_TENSORS, brief, checked_shape
from ..tensors.file_tensor import FileTensor

# The data files of our own format carry both. They hold pieces, which only a manifest can put together.
PIECE_FILE_PREFIX = "dtx-piece-"
PIECE_MARKER = "paddle_dtensor_ext.pieces"

METADATA = "__metadata__"

DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(bool),
    **{
        f"{kind.upper()}{8 * size}": np.dtype(f"{kind}{size}")
        for kind, sizes in (("i", (1, 2, 4, 8)), ("u", (1, 2, 4, 8)), ("f", (2, 4, 8)), ("c", (8,)))
        for size in sizes
    },
    "BF16": dtypes.BFLOAT16,
    "F8_E4M3": dtypes.FLOAT8_E4M3FN,
    "F8_E5M2": dtypes.FLOAT8_E5M2,
}
_CODES = {dtype: code for code, dtype in DTYPES.items()}
_PADDLE_DTYPES = {**DTYPES, "U16": dtypes.BFLOAT16}
# Paddle hands bfloat16 to NumPy as uint16, and its libraries mark their files with these formats.
_PADDLE_FORMATS = ("np", "pd", "paddle")


class Header(NamedTuple):
    tensors: dict[str, FileTensor]
    skipped: dict[str, str]
    metadata: dict[str, Any]


def is_safetensors(head: bytes | bytearray) -> bool:
    """Whether a file starts with a length and a JSON object. No pickle or text starts so."""
    return head[5:8] == b"\0\0\0" and head[8:].lstrip().startswith(b"{")


def read_header(file: DataFile) -> Header:
    with blaming(file.path):
        length = int.from_bytes(file.read(0, 8), "little")
        if length > MAX_HEADER_BYTES:
            file.refuse_pointer()
            raise CheckpointError(
                f"its header claims {length:,} bytes, over the limit of {MAX_HEADER_BYTES:,}"
            )
        if 8 + length > file.size:
            raise CheckpointError(f"it is truncated inside its header, at {file.size:,} bytes")
        entries = parse_json(file, 8, length)
        if not isinstance(entries, dict):
            raise CheckpointError("its header is not a JSON object")
        metadata = entries.pop(METADATA, None) or {}
        if not isinstance(metadata, dict):
            raise CheckpointError(f"its {METADATA} is not a JSON object")
        if len(entries) > MAX_TENSORS:
            raise CheckpointError(f"it lists more tensors than the limit of {MAX_TENSORS:,}")
        types = _PADDLE_DTYPES if metadata.get("format") in _PADDLE_FORMATS else DTYPES
        return Header(*_tensors(file, entries, 8 + length, types), metadata)


def _tensors(
    file: DataFile, entries: dict[str, Any], data_start: int, types: dict[str, np.dtype]
) -> tuple[dict[str, FileTensor], dict[str, str]]:
    tensors, skipped, extents = {}, {}, []
    for key, entry in entries.items():
        try:
            code, shape, (start, stop) = entry["dtype"], checked_shape(entry["shape"]), entry["data_offsets"]
            dtype = types.get(code)
        except CheckpointError as error:
            raise CheckpointError(f"for {brief(key)}, {error}") from None
        except (KeyError, TypeError, ValueError):
            raise CheckpointError(f"{brief(key)} lacks a dtype, a shape or two data_offsets") from None
        if (
            type(start) is not int
            or type(stop) is not int
            or (stop < start if dtype is None else stop - start != math.prod(shape) * dtype.itemsize)
        ):
            raise CheckpointError(
                f"the offsets {brief([start, stop])} of {brief(key)} do not fit {code!s:.20}{list(shape)}"
            )
        if dtype is None:
            skipped[key] = f"{UNREAD_TENSOR} of the unknown dtype {brief(code)}"
        else:
            tensors[key] = FileTensor(file, data_start + start, shape, dtype, key)
        extents.append((start, stop, key))
    end = 0
    for start, stop, key in sorted(extents):
        if start != end:
            raise CheckpointError(
                f"{brief(key)} {'overlaps' if start < end else 'leaves a hole after'} the data before it"
            )
        end = stop
    if data_start + end != file.size:
        fault = "is truncated" if file.size < data_start + end else "goes on after its last tensor"
        raise CheckpointError(f"it {fault}, with {file.size:,} bytes instead of {data_start + end:,}")
    return tensors, skipped


def encode_header(
    tensors: Mapping[str, Any], metadata: Mapping[str, str], size: int = 0
) -> tuple[bytes, dict[str, int]]:
    """The header for `tensors` (anything with a shape and a dtype), and each one's offset in the file.

    The data follows in the order of `tensors`, which must keep each aligned. The header is padded to `size`.
    """
    entries: dict[str, Any] = {METADATA: dict(metadata)}
    starts, end = {}, 0
    for key, tensor in tensors.items():
        if key == METADATA:
            raise CheckpointError(f"safetensors reserves the key {key!r}. Rename that tensor.")
        if tensor.dtype not in _CODES:
            raise CheckpointError(
                f"safetensors has no {tensor.dtype}, the type of {key!r}. Cast it or leave it out."
            )
        starts[key] = end
        end += math.prod(tensor.shape) * tensor.dtype.itemsize
        entries[key] = {
            "dtype": _CODES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": (starts[key], end),
        }
    text = json.dumps(entries, separators=(",", ":")).encode()
    text = text.ljust(max(size - 8, len(text) + -len(text) % 8))
    if len(text) > MAX_HEADER_BYTES or len(tensors) > MAX_TENSORS:
        raise CheckpointError(
            f"{len(tensors):,} tensors are too many for one safetensors file. Split them up."
        )
    header = len(text).to_bytes(8, "little") + text
    return header, {key: len(header) + start for key, start in starts.items()}
