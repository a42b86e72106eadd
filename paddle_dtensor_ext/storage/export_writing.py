"""Carry out an export: stream each file under a temporary name, and then put all in place."""

import contextlib
import os
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import CheckpointError
from ..layout import Box, Shape
from .folders import exists, is_file, is_link, sync_folder
from .formats.hub import SHARD_NAME, read_index
from .paths import Place
from .progress import progress
from .remote.url import Url
from .remote.writing import Upload
from .tensors.base import StoredTensor
from .tensors.file_tensor import as_bytes
from .tensors.ranges import read_in_range
from .tensors.regions import boxes_to_read, fetching_boxes
from .tensors.tiles import TILE_BYTES, runs

SINGLE_NAME, INDEX_NAME = "model.safetensors", "model.safetensors.index.json"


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


# Each file's content, in order. The last file is the one that a reader opens first.
ExportPlan = dict[Place, Sequence[bytes | Output]]


def replaced_files(plan: ExportPlan) -> list[Place]:
    """The files that carrying out `plan` overwrites or removes: a hub folder has one model, so one index."""
    last = list(plan)[-1]
    paths = list(plan)
    if last.name in (SINGLE_NAME, INDEX_NAME):
        index = last.with_name(INDEX_NAME)
        paths = [index, last.with_name(SINGLE_NAME), *paths]
        with contextlib.suppress(CheckpointError):
            paths += [last.with_name(name) for name in read_index(index).values() if _is_model_shard(name)]
    return [path for path in dict.fromkeys(paths) if exists(path)]


def _is_model_shard(name: str) -> bool:
    return (match := SHARD_NAME.fullmatch(name)) is not None and match[1] == "model"


def size_of(parts: Iterable[bytes | Output]) -> int:
    return sum(part.nbytes if isinstance(part, Output) else len(part) for part in parts)


def write_files(plan: ExportPlan) -> None:
    """Nothing is replaced until every file is complete and synced under a temporary name."""
    old = replaced_files(plan)
    if odd := [
        path for path in old if not (is_file(path) or (is_link(path) and not os.path.exists(str(path))))
    ]:
        raise CheckpointError(f"export: {odd[0]} exists and is not a regular file. Choose another path.")
    path = next(iter(plan))
    drafts = {path: path.with_name(f".dtx-export-{uuid.uuid4().hex}") for path in plan}
    try:
        if isinstance(path, Url):
            path.store.make_folder(path.parent.path)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
        with progress("export", sum(map(size_of, plan.values()))) as advance:
            for path, parts in plan.items():
                _write_file(drafts[path], parts, advance)
        if path.name == INDEX_NAME:  # The old index must never lead to a mix of old and new shards.
            path.unlink(missing_ok=True)
        for path in plan:
            _move(drafts[path], path)
            del drafts[path]
        for path in old:
            if path not in plan:
                path.unlink(missing_ok=True)
        sync_folder(path.parent)
    except OSError as error:
        remedy = (
            "Check the URL and the credentials"
            if isinstance(path, Url)
            else "Make room, or choose another path"
        )
        raise CheckpointError(
            f"export: {path} cannot be written: {error.strerror or error}. {remedy}."
        ) from error
    finally:
        for draft in drafts.values():
            with contextlib.suppress(OSError):
                draft.unlink()


def _move(source: Place, target: Place) -> None:
    if isinstance(source, Url) and isinstance(target, Url):
        source.store.move(source.path, target.path)
    else:
        os.replace(str(source), str(target))


def _write_file(path: Place, parts: Sequence[bytes | Output], advance: Callable[[int], object]) -> None:
    outputs = [part for part in parts if isinstance(part, Output)]
    boxes = {each.key: boxes_to_read(each.source, each.dtype.itemsize) for each in outputs}

    def tiles(output: Output) -> Iterator[tuple[Box, np.ndarray]]:
        buffer = np.empty(max((box.size for box in boxes[output.key]), default=0), output.dtype)
        for box in boxes[output.key]:
            values = buffer[: box.size].reshape(box.shape)
            read_in_range(output.key, output.source, box, values)
            yield box, values
            advance(values.nbytes)

    with fetching_boxes((each.source, box) for each in outputs for box in boxes[each.key]):
        if isinstance(path, Path):
            _write_locally(path, parts, tiles)
            return
        with Upload(path, size_of(parts)) as upload:
            for part in parts:
                if isinstance(part, bytes):
                    upload.write(part)
                elif _are_row_major(boxes[part.key], part.shape):
                    for _, values in tiles(part):
                        upload.write(as_bytes(values))
                else:
                    # An upload cannot seek, and rows of a transposed view would each read the whole tensor.
                    with tempfile.TemporaryFile(buffering=0) as spool:
                        _write_tensor(spool.fileno(), part.shape, tiles(part), 0)
                        while chunk := spool.read(TILE_BYTES):
                            upload.write(chunk)


def _are_row_major(boxes: Iterable[Box], shape: Shape) -> bool:
    done = 0
    for box in boxes:
        if runs(box, shape) != ([done], box.size):
            return False
        done += box.size
    return True


def _write_locally(
    path: Path, parts: Sequence[bytes | Output], tiles: Callable[[Output], Iterable[tuple[Box, np.ndarray]]]
) -> None:
    with open(path, "xb", buffering=0) as file:
        offset = 0
        for part in parts:
            if isinstance(part, bytes):
                _write_at(file.fileno(), memoryview(part), offset)
            else:
                _write_tensor(file.fileno(), part.shape, tiles(part), offset)
            offset += size_of([part])
        os.fsync(file.fileno())


def _write_tensor(
    descriptor: int, shape: Shape, tiles: Iterable[tuple[Box, np.ndarray]], offset: int
) -> None:
    for box, values in tiles:
        starts, length = runs(box, shape)
        data, count = as_bytes(values), length * values.itemsize
        for done, start in zip(range(0, len(data), count), starts, strict=True):
            _write_at(descriptor, data[done : done + count], offset + start * values.itemsize)


def _write_at(descriptor: int, data: memoryview, offset: int) -> None:
    while (count := os.pwrite(descriptor, data, offset)) < len(data):
        data, offset = data[count:], offset + count
