"""inspect, verify and convert."""

import json
import math
import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import ArgumentError, CheckpointError
from ..storage import Checkpoint, open_checkpoint
from ..storage.exporting import plan_export, replaced_files, write_files
from ..storage.files import MissingCheckpointError
from ..storage.limits import brief
from ..storage.progress import progress
from ..storage.tensors.scaled import ScaledTensor
from ..storage.tensors.tiles import read_tiles
from .output import FINDING, SUCCESS, counted, printable, size_text


def _total_bytes(stored: Checkpoint) -> int:
    return sum(tensor.nbytes for tensor in stored.values())


def _open_as_stored(path: str) -> Checkpoint:
    """With FP8 weights and their scales apart, as the files hold them."""
    stored = open_checkpoint(path)
    stored.replace({key: each.unscaled for key, each in stored.items() if isinstance(each, ScaledTensor)})
    return stored


def _summary(stored: Checkpoint) -> str:
    return f"{counted(len(stored), 'tensor')}, {size_text(_total_bytes(stored))}"


def inspect(path: str, as_json: bool) -> int:
    stored = _open_as_stored(path)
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
    print(f"{printable(path)}: {stored.format}, {_summary(stored)}, {counted(elements, 'element')}")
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


def verify(path: str) -> int:
    try:
        stored = _open_as_stored(path)
    except MissingCheckpointError:
        raise
    except CheckpointError as error:
        print(printable(str(error)))
        return FINDING
    faults = {}
    with progress("verify", _total_bytes(stored)) as advance:
        for key, tensor in stored.items():
            try:
                for _, values in read_tiles(tensor, tensor.dtype):
                    advance(values.nbytes)
            except CheckpointError as error:
                faults[key] = str(error)
    if faults:
        print(*map(printable, dict.fromkeys(faults.values())), sep="\n")
        print(f"{printable(path)}: {len(faults):,} of {counted(len(stored), 'tensor')} cannot be read.")
        return FINDING
    if stored.skipped:
        print(f"Not read, so not verified: {brief(list(stored.skipped))}")
    verdict = "Every hash matches." if stored.hashed else "The format has no hashes to show a changed value."
    print(f"{printable(path)}: {_summary(stored)}, complete and readable. {verdict}")
    return SUCCESS


def convert(
    source: str,
    target: str,
    format: str | None,
    dtype: str | None,
    prefix: str,
    max_shard_size: int | None,
    force: bool,
) -> int:
    stored = _under(open_checkpoint(source), prefix)
    format = format or ("pdparams" if target.endswith((".pdparams", ".pdopt")) else "safetensors")
    if max_shard_size and (format != "safetensors" or target.endswith(".safetensors")):
        raise ArgumentError(
            "--max-shard-size splits a folder of safetensors. Name a folder, or leave it out."
        )
    plan = plan_export(stored, target, format, dtype, max_shard_size)
    if (old := replaced_files(plan)) and not force:
        raise ArgumentError(f"{old[0]} exists. Pass --force to replace it, or choose another target.")
    write_files(plan)
    if others := [*stored.plain_values, *stored.skipped]:
        print(f"Left out what is not a tensor: {brief(others)}", file=sys.stderr)
    size = size_text(sum(map(os.path.getsize, plan)))
    count = sum(not isinstance(part, bytes) for parts in plan.values() for part in parts)
    print(f"{printable(target)}: {counted(count, 'tensor')} in {counted(len(plan), 'file')}, {size}.")
    return SUCCESS


def _under(stored: Checkpoint, prefix: str) -> Checkpoint:
    """The entries whose keys start with the dotted name `prefix`, without it."""
    if not prefix:
        return stored
    prefix = prefix if prefix.endswith((".", "/")) else f"{prefix}."

    def taken(table: Mapping[str, Any]) -> dict[str, Any]:
        return {key.removeprefix(prefix): table[key] for key in table if key.startswith(prefix)}

    tensors, values, names, skipped = map(
        taken, (stored, stored.plain_values, stored.parameter_names, stored.skipped)
    )
    if not tensors:
        starts = sorted({key.split(".")[0] for key in stored})
        raise ArgumentError(f"no tensor's key starts with {prefix!r}. The keys start with {brief(starts)}.")
    return Checkpoint(stored.path, stored.format, tensors, values, names, skipped)
