"""JSON from a file, which is parsed only if there is memory for it. Its objects can take 30 times its size."""

import collections
import contextlib
import json
import mmap
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ..errors import CheckpointError
from .files import DataFile, UnreadableError, blaming
from .limits import MAX_HEADER_BYTES, MAX_HEADER_MEMORY, brief
from .paths import PathLike

ObjectMaker = Callable[[list[tuple[str, Any]]], Any]

# What the object that each character starts takes in Python, with what a reader makes of it.
_OBJECT_BYTES = {b"{": 200, b"[": 80, b'"': 30, b",": 32}
_SCANNED_AT_ONCE = 1 << 20
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def memory_to_parse(chunks: Iterable[bytes | bytearray]) -> int:
    """An estimate in bytes. One wide character makes every character of Python's text take up to four."""
    size, objects, width = 0, 0, 1
    for chunk in chunks:
        size += len(chunk)
        objects += sum(chunk.count(mark) * cost for mark, cost in _OBJECT_BYTES.items())
        width = width if chunk.isascii() else 4
    return size * (1 + width) + objects


def parse_json(
    file: DataFile,
    start: int,
    size: int,
    make_object: ObjectMaker | None = None,
    max_memory: int | None = MAX_HEADER_MEMORY,
) -> Any:
    """`size` bytes of JSON in UTF-8, -16 or -32, with or without a BOM. Call it under `blaming`."""
    if size > _SCANNED_AT_ONCE:
        _require_memory(file, size, 2 * size, max_memory)
        offsets = range(0, size, _SCANNED_AT_ONCE)
        chunks = (file.read(start + offset, min(_SCANNED_AT_ONCE, size - offset)) for offset in offsets)
        _require_memory(file, size, memory_to_parse(chunks), max_memory)
    try:
        data = file.read(start, size)
        text = data.decode(json.detect_encoding(data), "surrogatepass")
        del data
        return json.JSONDecoder(object_pairs_hook=make_object or unique_keys).decode(text)
    except CheckpointError:
        raise
    except RecursionError:
        raise CheckpointError("its JSON is nested too deeply") from None
    except ValueError as error:
        raise CheckpointError(f"its JSON is not valid ({error})") from None


def read_json(
    path: PathLike,
    max_bytes: int = MAX_HEADER_BYTES,
    make_object: ObjectMaker | None = None,
    max_memory: int | None = MAX_HEADER_MEMORY,
) -> Any:
    file = DataFile(path)
    file.refuse_pointer()
    with blaming(path):
        if file.size > max_bytes:
            raise CheckpointError(f"it holds {file.size:,} bytes of JSON, over the limit of {max_bytes:,}")
        return parse_json(file, 0, file.size, make_object, max_memory)


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Duplicate keys are refused, not resolved."""
    result = dict(pairs)
    if len(result) < len(pairs):
        key, _ = collections.Counter(key for key, _ in pairs).most_common(1)[0]
        raise CheckpointError(f"the key {brief(key)} appears twice")
    return result


def _require_memory(file: DataFile, size: int, needed: int, max_memory: int | None) -> None:
    cause = f"{file.path} is too large: its {size:,} bytes of JSON need some {needed >> 20:,} MiB to parse"
    if max_memory is not None and needed > max_memory:
        raise UnreadableError(
            f"{cause}, over the limit of {max_memory >> 20} MiB. Split its tensors over several files."
        )
    if not _can_take(needed):
        raise UnreadableError(f"{cause}, which this process may not take. Raise its memory limit.")


def _can_take(nbytes: int) -> bool:
    try:
        mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE).close()
    except OSError:
        return False
    # A container's limit refuses nothing: it kills the process that passes it.
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            return nbytes < int(path.read_text())
    return True
