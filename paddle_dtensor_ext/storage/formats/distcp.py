"""What dist.save_state_dict writes: `{id}.metadata`, and one `{rank}_{id}.distcp` of pieces per rank."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ... import dtypes
from ...errors import CheckpointError
from ...layout import Box, Shape
from ..contents import Checkpoint
from ..files import DataFile, FileError, blaming
from ..limits import brief, checked_shape
from ..paths import Place
from ..pickles.pickled import Instance
from ..pickles.unpickling import unpickle
from ..tensors.base import StoredTensor
from ..tensors.indexing import run_boxes
from ..tensors.pieces import PiecedTensor, Tiling
from .hub import open_data_file

METADATA_NAME = re.compile(r"([0-9]+)\.metadata")
DATA_NAME = re.compile(r"[0-9]+_([0-9]+)\.(distcp|safetensors)")
_LEGACY_DTYPES = {"fp16": "float16", "fp32": "float32", "fp64": "float64", "bf16": "bfloat16"}
# What Paddle hands to NumPy for these types; only the metadata knows better.
_NUMPY_STAND_INS = {dtypes.FLOAT8_E4M3FN: "int8", dtypes.FLOAT8_E5M2: "int8", dtypes.BFLOAT16: "uint16"}


class _Chunk(NamedTuple):
    """The elements `run` of the row-major order of `box`."""

    box: Box
    run: tuple[int, int]
    flattened: bool
    file: str


def newest_metadata(folder: Place, names: Sequence[str]) -> Place | None:
    """The metadata file of the highest id, or None if the folder is not of this format."""
    saves = {int(match[1]): name for name in names if (match := METADATA_NAME.fullmatch(name))}
    written = [
        int(match[1])
        for name in names
        if (match := DATA_NAME.fullmatch(name)) and (saves or match[2] == "distcp")
    ]
    newest = max([*saves, *written], default=None)
    if newest is not None and newest not in saves:
        remedy = (
            f"Open {saves[max(saves)]} for the save before it." if saves else "Copy it from rank 0's machine."
        )
        raise FileError(
            f"{folder / f'{newest}.metadata'} is missing, though its data files are there. {remedy}"
        )
    return None if newest is None else folder / saves[newest]


def is_metadata(root: object) -> bool:
    return isinstance(root, Instance) and root.name.endswith(".metadata.Metadata")


def open_distcp(path: Place, root: Any = None) -> Checkpoint:
    """`root` is the content of the metadata file at `path`, if that has been read."""
    root = unpickle(DataFile(path))[0] if root is None else root
    with blaming(path):
        described = _field(root, "state_dict_metadata", dict)
        data = _DataFiles(path, _field(root, "storage_metadata", dict))
        tilings = functools.cache(Tiling)
        tensors = {}
        for key, entries in described.items():
            with blaming(path, key):
                if not isinstance(key, str) or not isinstance(entries, list) or not entries:
                    raise CheckpointError("no pieces are listed")
                pieces = [data.locate(key, entry) for entry in entries]
                parts = list(_disjoint_parts(pieces))
                tiling = tilings(_global_shape(entries, pieces), tuple(box for box, _, _ in parts))
                dtype = (
                    _declared_dtype(entries[0])
                    or data.stored(key, (parts[0][1] if parts else pieces[0])).dtype
                )
                tensors[key] = PiecedTensor(tiling, dtype, functools.partial(data.part, key, dtype, parts))
    return Checkpoint(str(path), "distcp", tensors, parameter_names=_Names(data))


def _field(instance: object, name: str, kind: Any = object) -> Any:
    """An attribute of a pickled dataclass; None if that version of Paddle lacks it."""
    if not isinstance(instance, Instance) or not isinstance(instance.state, dict):
        raise CheckpointError(f"it holds {brief(instance)} where Paddle's metadata belongs")
    value = instance.state.get(name)
    if not isinstance(value, kind):
        raise CheckpointError(f"its {name} is {brief(value)}")
    return value


def _sizes(instance: object, name: str) -> Shape | None:
    value = _field(instance, name)
    return None if value is None else checked_shape(value, name)


def _declared_dtype(entry: object) -> np.dtype | None:
    name = (_field(entry, "dtype", str | None) or "").lower()
    return dtypes.BY_NAME.get(_LEGACY_DTYPES.get(name, name))


def _global_shape(entries: list[Any], pieces: list[_Chunk]) -> Shape:
    declared = {_sizes(entry, "global_shape") for entry in entries}
    if len(declared) > 1 or len({len(piece.box.stop) for piece in pieces}) > 1:
        raise CheckpointError("the pieces disagree on the tensor's shape")
    shape = declared.pop()
    if shape is None:
        return checked_shape(
            [max(stops) for stops in zip(*(piece.box.stop for piece in pieces), strict=True)]
        )
    return shape


def _disjoint_parts(pieces: list[_Chunk]) -> Iterator[tuple[Box, _Chunk, int]]:
    """Boxes of the tensor, each with its piece and its first element there. Runs in one box may overlap."""
    covered: dict[Box, int] = {}
    for piece in sorted(pieces):
        start, stop = max(piece.run[0], covered.get(piece.box, 0)), piece.run[1]
        covered[piece.box] = max(start, stop)
        if not piece.flattened and start == 0 < stop:
            yield piece.box, piece, 0
            continue
        for box in run_boxes(piece.box.shape, start, stop):
            yield box.placed_in(piece.box), piece, start - piece.run[0]
            start += box.size


class _DataFiles:
    """The ranks' files. Each is opened when a read first needs it, and then compared with the metadata."""

    def __init__(self, metadata: Place, storage: dict[Any, Any]) -> None:
        self._metadata = metadata
        self._places: dict[tuple[Any, ...], str] = {}
        self._keys_in: dict[str, set[str]] = collections.defaultdict(set)
        self._opened: dict[str, Checkpoint] = {}
        self._witness: str | None = None
        self.first_file: dict[str, str] = {}
        for index, name in storage.items():
            if not isinstance(name, str) or not name or "/" in name:
                raise CheckpointError(f"it puts a piece in {brief(name)}, which is not a file in its folder")
            key = _field(index, "tensor_key", str)
            place = [_sizes(index, field) for field in ("global_offset", "flattened_range", "local_shape")]
            self._places.setdefault((key, *place), name)
            self._keys_in[name].add(key)
            self.first_file.setdefault(key, name)
        # The versions that know replicas keep the old metadata when they save again. Any later save rewrote
        # the first rank's file, so that one tells even a reader who needs only the files that stayed.
        if any("replica_id" in index.state for index in storage):
            self._witness = min(self._keys_in)
            self.open(self._witness)

    def locate(self, key: str, entry: object) -> _Chunk:
        offset, shape, run = (
            _sizes(entry, name) for name in ("global_offset", "local_shape", "flattened_range")
        )
        if offset is None or shape is None or len(offset) != len(shape):
            raise CheckpointError(f"a piece has the offset {offset} and the shape {shape}")
        name = self._places.get((key, offset, run, shape)) or self._places.get((key, offset, run, None))
        box = Box.at(offset, shape)
        if name is None:
            raise CheckpointError(f"no file is named for the piece {box}")
        flattened = run is not None or bool(_field(entry, "is_flattened"))
        run = (0, box.size) if run is None else run
        if len(run) != 2 or not run[0] <= run[1] <= box.size:
            raise CheckpointError(f"the flattened range {list(run)} does not fit the piece {box}")
        piece = _Chunk(box, (run[0], run[1]), flattened, name)
        if name == self._witness and run[0] < run[1]:
            self.stored(key, piece)
        return piece

    def open(self, name: str) -> Checkpoint:
        if name not in self._opened:
            data = open_data_file(self._metadata.parent / name)
            if self._witness and (extra := data.keys() - self._keys_in[name]):
                raise self._mismatch(
                    name, f"it holds {brief(min(extra))}, which belongs elsewhere or nowhere"
                )
            self._opened[name] = data
        return self._opened[name]

    def stored(self, key: str, piece: _Chunk) -> StoredTensor:
        tensor = self.open(piece.file).get(key)
        if tensor is None:
            raise self._mismatch(piece.file, f"it lacks {brief(key)}")
        size = piece.run[1] - piece.run[0]
        if tensor.size != size or not (piece.flattened or tensor.shape == piece.box.shape):
            expected = [size] if piece.flattened else list(piece.box.shape)
            raise self._mismatch(piece.file, f"{brief(key)} has shape {list(tensor.shape)}, not {expected}")
        return tensor

    def part(
        self, key: str, dtype: np.dtype, parts: list[tuple[Box, _Chunk, int]], number: int
    ) -> StoredTensor:
        box, piece, start = parts[number]
        tensor = self.stored(key, piece)
        if _NUMPY_STAND_INS.get(dtype) == tensor.dtype.name:
            tensor = tensor.view(dtype)
        if tensor.dtype != dtype:
            raise self._mismatch(piece.file, f"{brief(key)} is of {tensor.dtype.name}, not {dtype.name}")
        if tensor.size != box.size:
            tensor = tensor.reshape(-1)[start : start + box.size]
        return tensor.reshape(box.shape)

    def _mismatch(self, name: str, cause: str) -> FileError:
        return FileError(
            f"{self._metadata.parent / name} does not match {self._metadata.name}: {cause}. Paddle keeps the "
            "old metadata when it saves into a folder again; save into a new folder."
        )


class _Names(Mapping[str, str]):
    """Internal names are in the data files, which most loads need not open for them."""

    def __init__(self, data: _DataFiles) -> None:
        self._data = data

    def __getitem__(self, key: str) -> str:
        return self._data.open(self._data.first_file[key]).parameter_names[key]

    def __iter__(self) -> Iterator[str]:
        return (key for key in self._data.first_file if key in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)
