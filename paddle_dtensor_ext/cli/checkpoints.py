"""inspect, verify and convert."""

import contextlib
import json
import math
import sys
from typing import Any

import numpy as np

from ..errors import ArgumentError, CheckpointError
from ..layout import Box
from ..storage import Checkpoint, StoredTensor, open_checkpoint
from ..storage.export_writing import replaced_files, size_of, write_files
from ..storage.exporting import plan_export
from ..storage.files import MissingCheckpointError, UnreadableError
from ..storage.limits import brief
from ..storage.paths import Options, require_one_recipient
from ..storage.progress import progress
from ..storage.remote.redaction import redacted
from ..storage.tensors.regions import boxes_to_read, fetching_boxes
from ..storage.tensors.scaled import ScaledTensor
from .output import FINDING, SUCCESS, counted, printable, size_text


def _total_bytes(stored: Checkpoint) -> int:
    return sum(tensor.nbytes for tensor in stored.values())


def _open_as_stored(path: str, options: Options) -> Checkpoint:
    """With FP8 weights and their scales apart, as the files hold them."""
    stored = open_checkpoint(path, storage_options=options)
    stored.replace({key: each.unscaled for key, each in stored.items() if isinstance(each, ScaledTensor)})
    return stored


def _summary(stored: Checkpoint) -> str:
    return f"{counted(len(stored), 'tensor')}, {size_text(_total_bytes(stored))}"


def inspect(path: str, as_json: bool, options: Options) -> int:
    stored = _open_as_stored(path, options)
    elements = sum(tensor.size for tensor in stored.values())
    if as_json:
        report = {
            "format": stored.format,
            "elements": elements,
            "bytes": _total_bytes(stored),
            "tensors": {
                key: {"dtype": tensor.dtype.name, "shape": tensor.shape, "bytes": tensor.nbytes}
                for key, tensor in stored.items()
            },
            "values": _for_json(dict(stored.plain_values)),
            "skipped": stored.skipped,
        }
        print(json.dumps(report, indent=2))
        return SUCCESS
    print(f"{printable(redacted(path))}: {stored.format}, {_summary(stored)}, {counted(elements, 'element')}")
    rows = [
        (printable(key), f"{tensor.dtype.name:<9} {list(tensor.shape)!s:<18} {size_text(tensor.nbytes):>10}")
        for key, tensor in stored.items()
    ]
    rows += [(printable(key), f"= {brief(value)}") for key, value in stored.plain_values.items()]
    rows += [(printable(key), f"not read: {printable(kind)}") for key, kind in stored.skipped.items()]
    width = min(max((len(key) for key, _ in rows), default=0), 72)
    for key, text in rows:
        print(f"  {key:<{width}}  {text}")
    return SUCCESS


def _for_json(value: Any) -> Any:
    """Strict JSON has no infinity, bytes or keys other than strings; those appear as their repr."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, dict):
        return {str(key): _for_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_for_json, value))
    fits = (
        value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
    )
    return value if fits else brief(value)


def verify(path: str, options: Options) -> int:
    try:
        stored = _open_as_stored(path, options)
    except (MissingCheckpointError, UnreadableError):
        raise
    except CheckpointError as error:
        print(printable(str(error)))
        return FINDING
    faults = {}
    boxes = {key: _boxes(tensor) for key, tensor in stored.items()}
    reads = ((stored[key], box) for key in stored for box in boxes[key] or ())
    with progress("verify", _total_bytes(stored)) as advance, fetching_boxes(reads):
        for key, tensor in stored.items():
            try:
                for box in boxes[key] or boxes_to_read(tensor, tensor.dtype.itemsize):
                    tensor.read_into(box, values := np.empty(box.shape, tensor.dtype))
                    advance(values.nbytes)
            except UnreadableError:  # A refusal or an outage is no sign of damage.
                raise
            except CheckpointError as error:
                faults[key] = str(error)
    if faults:
        print(*map(printable, dict.fromkeys(faults.values())), sep="\n")
        print(
            f"{printable(redacted(path))}: {len(faults):,} of {counted(len(stored), 'tensor')} cannot be read."
        )
        return FINDING
    if stored.skipped:
        print(f"Not read, so not verified: {brief(list(stored.skipped))}")
    verdict = "Every hash matches." if stored.hashed else "The format has no hashes to show a changed value."
    print(f"{printable(redacted(path))}: {_summary(stored)}, complete and readable. {verdict}")
    return SUCCESS


def _boxes(tensor: StoredTensor) -> list[Box] | None:
    """None if its place in the files is damaged, which the read then reports."""
    with contextlib.suppress(CheckpointError):
        return boxes_to_read(tensor, tensor.dtype.itemsize)
    return None


def convert(
    source: str,
    target: str,
    format: str | None,
    dtype: str | None,
    prefix: str,
    max_shard_size: int | None,
    force: bool,
    like: str | None,
    options: Options,
) -> int:
    require_one_recipient((source, target, like), options)
    stored = open_checkpoint(source, storage_options=options).under(prefix)
    format = format or ("pdparams" if target.endswith((".pdparams", ".pdopt")) else "safetensors")
    if max_shard_size and (format == "pdparams" or target.endswith(".safetensors")):
        raise ArgumentError(
            "--max-shard-size splits a folder of safetensors. Name a folder, or leave it out."
        )
    plan = plan_export(
        source, target, format, dtype, max_shard_size, prefix=prefix, like=like, options=options
    )
    if (old := replaced_files(plan)) and not force:
        raise ArgumentError(f"{old[0]} exists. Pass --force to replace it, or choose another target.")
    write_files(plan)
    if others := [*stored.plain_values, *stored.skipped]:
        print(f"Left out what is not a tensor: {brief(others)}", file=sys.stderr)
    size = size_text(sum(map(size_of, plan.values())))
    count = sum(not isinstance(part, bytes) for parts in plan.values() for part in parts)
    print(
        f"{printable(redacted(target))}: {counted(count, 'tensor')} in {counted(len(plan), 'file')}, {size}."
    )
    return SUCCESS
