"""What paddle.save writes: .pdparams, .pdopt and any other pickle of arrays.

Pickle protocols 2 to 5 are read. Arrays are sliced where they lie, but protocol 2 stores them as text, so the first
read of each takes a pass over it. A file of one bare tensor gives it the key `tensor`.
"""

import pickle
import struct
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ... import dtypes
from ...errors import ArgumentError, CheckpointError
from ..contents import Checkpoint, flat_key
from ..files import DataFile, FileError, blaming
from ..limits import brief, checked_shape
from ..pickles.flattening import KEY_OF_A_BARE_TENSOR, Flattener
from ..pickles.pickled import Instance, PickledArray
from ..pickles.unpickling import unpickle
from ..tensors.pieces import concat

NAME_TABLE = "StructuredToParameterName@@"
_SPLIT_TABLE = "UnpackBigParamInfor@@"
_PADDLE_SUFFIXES = (".pdparams", ".pdopt", ".pdtensor", ".distcp")


def open_pickle(file: DataFile) -> Checkpoint:
    return flatten_pickle(file, *unpickle(file))


def flatten_pickle(file: DataFile, root: Any, opcodes: int) -> Checkpoint:
    flat = _PaddleFlattener(file.path, opcodes)
    with blaming(file.path):
        if isinstance(root, dict):
            names, splits = root.pop(NAME_TABLE, {}), root.pop(_SPLIT_TABLE, {})
            if not isinstance(names, dict) or not isinstance(splits, dict):
                raise CheckpointError("its table of names is not a dict")
            flat.add_items((), root.items())
            for key, split in splits.items():
                flat.join(str(key), split)
            flat.names.update(
                (str(key), name)
                for key, name in names.items()
                if isinstance(name, str) and str(key) in flat.tensors
            )
        elif isinstance(root, list | tuple) and not _is_named_array(root):
            flat.add_items((), enumerate(root))
        elif isinstance(root, tuple | PickledArray):
            flat.add((KEY_OF_A_BARE_TENSOR,), root)
        else:
            kind = root.name if isinstance(root, Instance) else type(root).__name__
            raise FileError(
                f"{file.path} is a pickle of {brief(kind)}, not of tensors. Open the weights' file."
            )
    # Paddle hands bfloat16 to NumPy as uint16. It names its tensors, so an array beside those is the user's.
    for key in flat.names or (flat.tensors if file.path.endswith(_PADDLE_SUFFIXES) else ()):
        if key in flat.tensors and flat.tensors[key].dtype == np.uint16:
            flat.tensors[key] = flat.tensors[key].view(dtypes.BFLOAT16)
    return Checkpoint(
        file.path, "paddle.save", flat.tensors, flat.values, flat.names, flat.skipped, value_paths=flat.paths
    )


def _is_named_array(value: object) -> bool:
    return (
        isinstance(value, tuple)
        and len(value) == 2
        and isinstance(value[0], str)
        and isinstance(value[1], PickledArray)
    )


class _PaddleFlattener(Flattener):
    def __init__(self, path: str, opcodes: int) -> None:
        super().__init__(path, opcodes)
        self.names: dict[str, str] = {}

    def add(self, steps: tuple[Any, ...], value: Any) -> None:
        if _is_named_array(value):
            self.names[flat_key(steps)], value = value
        super().add(steps, value)

    def join(self, key: str, split: Any) -> None:
        """Protocols 2 and 3 cut an array over 1 GiB into flat parts."""
        try:
            parts = [self.tensors.pop(part) for part in split["slices"] if isinstance(part, str)]
            self.put(self.tensors, key, concat(parts).reshape(checked_shape(split["OriginShape"])))
        except (ArgumentError, KeyError, TypeError):
            raise CheckpointError(f"the parts of {brief(key)} are missing or do not fit its shape") from None


def pickle_parts(tensors: Mapping[str, Any], names: Mapping[str, str]) -> Iterator[bytes | str]:
    """A .pdparams file in order: literal bytes, and the key of each tensor where its data belongs."""
    yield pickle.PROTO + b"\x04" + pickle.EMPTY_DICT
    for key, tensor in tensors.items():
        if key in (NAME_TABLE, _SPLIT_TABLE):
            raise CheckpointError(f".pdparams reserves the key {key!r}. Rename that tensor.")
        dtype = _constructed("numpy", "dtype", _atoms(_dtype_code(key, tensor.dtype), False, True))
        dtype += _tuple(_atoms(3, "<", None, None, None, -1, -1, 0)) + pickle.BUILD
        empty = _atoms("numpy", "ndarray") + pickle.STACK_GLOBAL + _tuple(_atoms(0)) + _atoms("b")
        # NumPy 2 keeps this old module name for pickles, and NumPy 1 knows no other.
        array = _constructed("numpy.core.multiarray", "_reconstruct", empty)
        state = pickle.MARK + _atoms(1) + _tuple(_atoms(*tensor.shape)) + dtype + _atoms(False)
        yield _atoms(key) + array + state + pickle.BINBYTES8 + struct.pack("<Q", tensor.nbytes)
        yield key
        yield pickle.TUPLE + pickle.BUILD + pickle.SETITEM
    table = b"".join(_atoms(key, names.get(key, key)) + pickle.SETITEM for key in tensors)
    yield _atoms(NAME_TABLE) + pickle.EMPTY_DICT + table + pickle.SETITEM + pickle.STOP


def _dtype_code(key: str, dtype: np.dtype) -> str:
    if dtype == dtypes.BFLOAT16:
        return "u2"
    if dtype.isbuiltin != 1 or dtype == np.uint16:
        raise CheckpointError(
            f"Paddle would read {key!r}, of {dtype.name}, from a .pdparams as another type. Cast it, or "
            "export to safetensors."
        )
    return dtype.str[1:]


def _constructed(module: str, name: str, arguments: bytes) -> bytes:
    return _atoms(module, name) + pickle.STACK_GLOBAL + _tuple(arguments) + pickle.REDUCE


def _tuple(items: bytes) -> bytes:
    return pickle.MARK + items + pickle.TUPLE


def _atoms(*values: str | int | None) -> bytes:
    return b"".join(map(_atom, values))


def _atom(value: str | int | None) -> bytes:
    if isinstance(value, str):
        text = value.encode("utf-8", "surrogatepass")
        return pickle.BINUNICODE + struct.pack("<I", len(text)) + text
    if value is None:
        return pickle.NONE
    if isinstance(value, bool):
        return pickle.NEWTRUE if value else pickle.NEWFALSE
    return pickle.LONG1 + struct.pack("<Bq", 8, value)
