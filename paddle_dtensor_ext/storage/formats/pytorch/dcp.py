"""What torch.distributed.checkpoint writes: `.metadata`, and data files in which each piece is a torch.save."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ....errors import CheckpointError
from ....layout import Box, Shape
from ...contents import Checkpoint, flat_key
from ...files import DataFile, FileError, blaming
from ...limits import MAX_NESTING, MAX_TENSORS, brief, checked_shape
from ...paths import Place
from ...pickles.flattening import Flattener
from ...pickles.pickled import Instance, PickledArray
from ...pickles.unpickling import Unpickled, unpickle
from ...tensors.base import StoredTensor
from ...tensors.pieces import PiecedTensor, Tiling
from ..safetensors import is_safetensors
from .archive import ReadAhead
from .dialect import TorchDialect, dtype_of, unread
from .saved import is_torch_save, read_saved

METADATA = ".metadata"
DATA_NAME = re.compile(r"__[0-9]+_[0-9]+\.distcp")
_RANK_METADATA = re.compile(r"__[0-9]+\.metadata")
FILE_NAME = re.compile("|".join([re.escape(METADATA), DATA_NAME.pattern, _RANK_METADATA.pattern]))

# A piece's pickle, and its zip directory, each take about a kilobyte.
_PIECE_READ_AHEAD_BYTES = 4 << 10
# A file's non-tensor entries lie together at its start.
_VALUES_READ_AHEAD_BYTES = 256 << 10


class _Place(NamedTuple):
    """`transforms` names what the bytes went through, such as a compression."""

    file: str
    start: int
    stop: int
    transforms: str | None


def open_dcp(folder: Place, names: Sequence[str]) -> Checkpoint:
    path = folder / METADATA
    if METADATA not in names:
        raise FileError(
            f"{folder} was saved with use_collectives=False, so each rank's files are a checkpoint of their "
            "own. Load it with PyTorch, and save it with collectives."
            if any(map(_RANK_METADATA.fullmatch, names))
            else f"{path} is missing, though PyTorch's data files are there. Copy that hidden file too; if "
            "there is none, the save never finished, so use an earlier one."
        )
    root, _ = unpickle(DataFile(path), TorchDialect)
    flat, tilings = Flattener(str(path)), functools.cache(Tiling)
    with blaming(path):
        described = _field(root, "state_dict_metadata", dict)
        if len(described) > MAX_TENSORS:
            raise CheckpointError(f"it lists more tensors than the limit of {MAX_TENSORS:,}")
        data = _DataFiles(folder)
        places = _places(_field(root, "storage_data", dict))
        value_places = {}
        for key, entry in described.items():
            with blaming(path, key):
                if not isinstance(key, str):
                    raise CheckpointError("the key is not a string")
                if isinstance(entry, Instance) and entry.name.endswith(".BytesStorageMetadata"):
                    value_places[key] = _place_of(places, key, None)
                else:
                    flat.allow(1)
                    flat.add((key,), _tensor(key, entry, places, data, tilings))
        values, paths = data.values(value_places), _field(root, "planner_data")
        for key in value_places:
            flat.allow(values[key].opcodes)
            flat.add(_steps(key, paths), values[key].root)
    return Checkpoint(
        str(folder),
        "torch.distributed.checkpoint",
        flat.tensors,
        flat.values,
        skipped=flat.skipped,
        value_paths=flat.paths,
    )


def _field(instance: object, name: str, kind: Any = object) -> Any:
    """An attribute of a pickled dataclass; None if it was left out."""
    if not isinstance(instance, Instance) or not isinstance(instance.state, dict):
        raise CheckpointError(f"it holds {brief(instance)} where PyTorch's metadata belongs")
    value = instance.state.get(name)
    if not isinstance(value, kind):
        raise CheckpointError(f"its {name} is {brief(value)}")
    return value


def _places(storage_data: dict[Any, Any]) -> dict[tuple[str, Shape | None], _Place]:
    """By key and the piece's offset in its tensor, which is None for a non-tensor entry."""
    places = {}
    for index, stored in storage_data.items():
        name, offset = _field(stored, "relative_path", str), _field(index, "offset")
        if not name or "/" in name or name in (".", ".."):
            raise CheckpointError(f"it puts a piece in {brief(name)}, which is not a file in its folder")
        start, length = (_field(stored, field, int) for field in ("offset", "length"))
        if not (0 <= start < 2**63 and 0 <= length < 2**63):
            raise CheckpointError(f"it puts {brief(length)} bytes at byte {brief(start)} of {brief(name)}")
        transforms = _field(stored, "transform_descriptors")
        piece = _field(index, "fqn", str), None if offset is None else checked_shape(offset, "offset")
        places[piece] = _Place(name, start, start + length, brief(transforms) if transforms else None)
    return places


def _place_of(places: dict[tuple[str, Shape | None], _Place], key: str, offset: Shape | None) -> _Place:
    if (key, offset) not in places:
        raise CheckpointError("no file is named" + (f" for the piece at {list(offset)}" if offset else ""))
    return places[key, offset]


def _steps(key: str, paths: object) -> tuple[Any, ...]:
    """The dict keys and list positions that PyTorch joined into `key`."""
    steps = paths.get(key) if isinstance(paths, dict) else None
    if not isinstance(steps, tuple) or not 0 < len(steps) <= MAX_NESTING:
        return (key,)
    return steps if all(type(step) in (str, int) for step in steps) and flat_key(steps) == key else (key,)


def _tensor(
    key: str,
    entry: object,
    places: dict[tuple[str, Shape | None], _Place],
    data: _DataFiles,
    tilings: Callable[[Shape, tuple[Box, ...]], Tiling],
) -> StoredTensor | Instance:
    match _field(entry, "properties", Instance).state:
        case (pickled, *_) | {"dtype": pickled}:
            dtype = dtype_of(pickled)
        case _:
            raise CheckpointError("no dtype is given")
    if isinstance(dtype, Instance):
        return dtype
    pieces = {}
    for chunk in _field(entry, "chunks", list):
        offset, shape = (checked_shape(_field(chunk, name), name) for name in ("offsets", "sizes"))
        if len(offset) != len(shape):
            raise CheckpointError(f"a piece has the offset {list(offset)} and the shape {list(shape)}")
        if (box := Box.at(offset, shape)).size:
            pieces[box] = _place_of(places, key, offset)
    if transforms := next((place.transforms for place in pieces.values() if place.transforms), None):
        return unread(f"encoded by {transforms}")
    tiling = tilings(checked_shape(_field(entry, "size")), tuple(pieces))
    return PiecedTensor(tiling, dtype, functools.partial(data.piece, key, dtype, list(pieces.items())))


class _DataFiles:
    """The ranks' files. A piece's own header is read when a read first meets the piece."""

    def __init__(self, folder: Place) -> None:
        self._folder = folder
        self._files: dict[str, DataFile] = {}
        self._pieces: dict[tuple[str, int], StoredTensor] = {}

    def values(self, places: dict[str, _Place]) -> dict[str, Unpickled]:
        """The non-tensor entries, read in the order of the files."""
        found, reader = {}, None
        for key, place in sorted(places.items(), key=lambda item: item[1][:2]):
            file = self._file(key, place)
            if reader is None or reader.file is not file:
                reader = ReadAhead(file, _VALUES_READ_AHEAD_BYTES)
            with blaming(file.path, key):
                found[key] = (
                    Unpickled(Instance(f"a value encoded by {place.transforms}"), 1, place.stop)
                    if place.transforms
                    else self._saved(key, reader, place)
                )
        return found

    def piece(self, key: str, dtype: np.dtype, pieces: list[tuple[Box, _Place]], number: int) -> StoredTensor:
        if (key, number) not in self._pieces:
            box, place = pieces[number]
            file = self._file(key, place)
            with blaming(file.path, key):
                root = self._saved(key, ReadAhead(file, _PIECE_READ_AHEAD_BYTES), place).root
                tensor = root.stored(key) if isinstance(root, PickledArray) else root
            # Some planners give a piece more dims of size 1 in the metadata than it has in the file.
            if not (
                isinstance(tensor, StoredTensor)
                and (tensor.dtype, _squeezed(tensor.shape)) == (dtype, _squeezed(box.shape))
            ):
                found = tensor.name if isinstance(tensor, Instance) else brief(tensor)
                raise _mismatch(file, key, f"is {found}, not {dtype.name}{list(box.shape)}")
            self._pieces[key, number] = tensor.reshape(box.shape)
        return self._pieces[key, number]

    def _file(self, key: str, place: _Place) -> DataFile:
        if place.file not in self._files:
            self._files[place.file] = DataFile(self._folder / place.file)
        file = self._files[place.file]
        if file.size < place.stop:
            file.refuse_pointer()
            with blaming(file.path, key):
                raise CheckpointError(f"it is truncated, and ends before byte {place.stop:,}")
        return file

    def _saved(self, key: str, reader: ReadAhead, place: _Place) -> Unpickled:
        head = reader.read(place.start, 64)
        if is_safetensors(head):
            raise FileError(
                f"{reader.file.path} holds safetensors, whose pieces {METADATA} does not locate. Save it again "
                "with the default serialization_format."
            )
        if not is_torch_save(head):
            reader.file.check()
            raise _mismatch(reader.file, key, f"is no torch.save at byte {place.start:,}")
        return read_saved(reader, place.start, place.stop)


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _mismatch(file: DataFile, key: str, cause: str) -> FileError:
    return FileError(
        f"{file.path} does not match {METADATA}: a piece of {brief(key)} {cause}. Copy the whole folder "
        "again, or use another save."
    )
