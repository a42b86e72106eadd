"""diff: compare two checkpoints tile by tile."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ..errors import CheckpointError
from ..storage import Checkpoint, StoredTensor, can_cast, open_checkpoint
from ..storage.limits import brief
from ..storage.paths import Options, require_one_recipient
from ..storage.progress import progress
from ..storage.tensors.tiles import TILE_BYTES, tiles
from .output import FINDING, SUCCESS, counted, printable, type_text


def diff(
    first: str,
    second: str,
    atol: float,
    rtol: float,
    ignore_dtype: bool,
    tensors_only: bool,
    options: Options,
) -> int:
    require_one_recipient((first, second), options)
    left, right = (open_checkpoint(path, storage_options=options) for path in (first, second))
    entries = [_entries(stored, tensors_only) for stored in (left, right)]
    with progress("diff", sum(tensor.nbytes for key, tensor in left.items() if key in right)) as advance:
        found = list(_differences(entries[0], entries[1], atol, rtol, ignore_dtype, advance))
    for key, text in found:
        print(f"{printable(key)}: {text}")
    total = counted(len(entries[0].keys() | entries[1].keys()), "key")
    print(f"Differences in {len(found):,} of {total}." if found else f"No difference in {total}.")
    if not tensors_only and (skipped := sorted({*left.skipped, *right.skipped})):
        print(f"Not read, so not compared: {brief(skipped)}")
    if not found and (unread := [*left.unread_tensors, *right.unread_tensors]):
        raise CheckpointError(f"the tensors {brief(unread)} cannot be read, so they may differ.")
    return FINDING if found else SUCCESS


def _entries(stored: Checkpoint, tensors_only: bool) -> Mapping[str, Any]:
    return stored if tensors_only else {**stored, **stored.plain_values}


def _differences(
    left: Mapping[str, Any],
    right: Mapping[str, Any],
    atol: float,
    rtol: float,
    ignore_dtype: bool,
    advance: Callable[[int], object],
) -> Iterator[tuple[str, str]]:
    for key in {**left, **right}:
        if key not in left or key not in right:
            yield key, f"only in the {'first' if key in left else 'second'}"
            continue
        a, b = left[key], right[key]
        if isinstance(a, StoredTensor) and isinstance(b, StoredTensor):
            if a.shape != b.shape or not (can_cast(a.dtype, b.dtype) if ignore_dtype else a.dtype == b.dtype):
                yield key, f"{type_text(a)} against {type_text(b)}"
            elif text := _compare(a, b, atol, rtol, advance):
                yield key, text
        elif not _same_value(a, b):
            yield key, f"{brief(a)} against {brief(b)}"


def _same_value(a: Any, b: Any) -> bool:
    a, b = (value.item() if isinstance(value, np.generic) else value for value in (a, b))
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_same_value, a, b))
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_same_value(a[key], b[key]) for key in a)
    return bool(a == b or (a != a and b != b))


def _compare(
    a: StoredTensor, b: StoredTensor, atol: float, rtol: float, advance: Callable[[int], object]
) -> str:
    """How two tensors of one shape differ; empty if they do not. NaN equals NaN, and integers are exact."""
    count, largest, first = 0, 0.0, None
    # Two tiles are held at once, and a transposed tensor decides their form.
    leader = a if a.storage_order() != tuple(range(a.ndim)) else b
    for box in tiles(leader, max(a.dtype.itemsize, b.dtype.itemsize) * 2):
        x, y = (tensor[box.slices].numpy().reshape(-1) for tensor in (a, b))
        step = TILE_BYTES // 16
        for start in range(0, x.size, step):
            places, distance = _mismatches(x[start : start + step], y[start : start + step], atol, rtol)
            if places.size:
                index = (np.array(np.unravel_index(start + places[0], box.shape)) + box.start).tolist()
                count, largest, first = (
                    count + places.size,
                    np.maximum(largest, distance),
                    min(first or index, index),
                )
        advance(x.nbytes)
    if not count:
        return ""
    return f"{count:,} of {counted(a.size, 'element')} differ, by up to {largest:.6g}, first at {first}"


def _mismatches(x: np.ndarray, y: np.ndarray, atol: float, rtol: float) -> tuple[np.ndarray, float]:
    if x.dtype == y.dtype and x.tobytes() == y.tobytes():
        return np.empty(0, np.intp), 0.0
    with np.errstate(all="ignore"):
        if x.dtype.kind in "biu":
            places = np.flatnonzero(x != y)
            # Unsigned arithmetic wraps around to the exact distance, which float64 would round away.
            distances = np.maximum(x, y).astype(np.uint64) - np.minimum(x, y).astype(np.uint64)
        else:
            x, y = (
                array.astype(np.complex128 if array.dtype.kind == "c" else np.float64) for array in (x, y)
            )
            places = np.flatnonzero(~np.isclose(x, y, rtol, atol, equal_nan=True))
            distances = np.abs(x - y)
        return places, float(distances[places].max(initial=0))
