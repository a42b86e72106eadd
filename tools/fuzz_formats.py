"""Damage copies of small checkpoints at random, and read them. Only a CheckpointError may come of it.

    python tools/fuzz_formats.py --cases 20000 --seed 1 [CHECKPOINT ...]

Without paths it uses the test fixtures, and safetensors and pickles that it writes itself. With --torch
it uses files that PyTorch, which must be installed, writes in another process.
"""

import argparse
import collections
import contextlib
import io
import itertools
import json
import os
import pickle
import pickletools
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
import zipfile
from pathlib import Path

import numpy as np

from paddle_dtensor_ext.checkpoint import export
from paddle_dtensor_ext.errors import CheckpointError
from paddle_dtensor_ext.storage import open_checkpoint
from paddle_dtensor_ext.storage.export_writing import write_files
from paddle_dtensor_ext.storage.exporting import plan_export
from paddle_dtensor_ext.storage.formats.native.manifest import MANIFEST_NAME, checksum
from paddle_dtensor_ext.storage.formats.pytorch.archive import ZIP_START
from paddle_dtensor_ext.storage.formats.pytorch.legacy import is_legacy
from paddle_dtensor_ext.storage.formats.safetensors import is_safetensors
from paddle_dtensor_ext.storage.tensors.tiles import read_tiles

FIXTURES = Path(__file__).resolve().parents[1] / "test/auto_parallel/storage/fixtures"
TORCH_WRITER = Path(__file__).resolve().parents[1] / "test/helpers/torch_writer.py"
SLOW_SECONDS = 2.0
# A few bytes of PyTorch's can rightly stand for gigabytes, by repeating one element.
MAX_TILES = 16
JSON_TOKEN = re.compile(rb'"[^"]*"|-?[0-9]+|\[[^][]*\]|\{[^{}]*\}')
ODD_JSON = [b"-1", b"0", b"1", b"1.5", b"1e999", b"9" * 30, b"null", b"true", b"[]", b"{}", b"[[0]]", b'""']
ODD_JSON += [rb'"\u0000"', rb'"\ud800"', b'"."', b"[" * 3000]
ODD_VALUES = [-1, 0, 1, 5, 2**40, 2**70, 1.5, None, True, "", "x", b"x", (), (0,), (2**55, 0), [], [[]], {}]
ODD_OPCODES = [pickle.dumps(value, 3)[2:-1] for value in ODD_VALUES]


def damage_bytes(rng: random.Random, data: bytes) -> bytes:
    at, length = rng.randrange(len(data) + 1), rng.choice([1, 1, 2, 4, 8, 40])
    other = rng.randrange(len(data) + 1)
    filler = rng.choice(
        [rng.randbytes(length), b"\xff" * length, bytes(length), data[other : other + length]]
    )
    return data[:at] + rng.choice(
        [filler + data[at + length :]] * 4 + [filler + data[at:], data[at + length :], b""]
    )


def damage_json(rng: random.Random, text: bytes) -> bytes:
    spans = [match.span() for start in range(len(text)) if (match := JSON_TOKEN.match(text, start))]
    (start, stop), other = rng.choice(spans), rng.choice(spans)
    return text[:start] + rng.choice([rng.choice(ODD_JSON), text[slice(*other)]]) + text[stop:]


def damage_structure(rng: random.Random, data: bytes) -> bytes:
    """Keep the syntax, so that the damage gets past the parser to the checks behind it."""
    if is_safetensors(data):
        end = 8 + int.from_bytes(data[:8], "little")
        header = damage_json(rng, data[8:end])
        return len(header).to_bytes(8, "little") + header + data[end:]
    if data.startswith(b"{"):
        return damage_json(rng, data)
    if data.startswith(ZIP_START):
        return damage_archive(rng, data)
    stream = io.BytesIO(data)
    for _ in range(3 if is_legacy(data[:64]) else 0):  # The pickles before the one with the tensors.
        collections.deque(pickletools.genops(stream), maxlen=0)
    opcodes = list(pickletools.genops(stream))
    atoms = [
        n for n, (opcode, _, _) in enumerate(opcodes[:-1]) if opcode.stack_after and not opcode.stack_before
    ]
    spans = [(opcodes[n][2], opcodes[n + 1][2]) for n in rng.choices(atoms, k=2)]
    return (
        data[: spans[0][0]]
        + rng.choice([rng.choice(ODD_OPCODES), data[slice(*spans[1])]])
        + data[spans[0][1] :]
    )


def damage_archive(rng: random.Random, data: bytes) -> bytes:
    """Damage the pickle of a torch.save, and give it a true checksum. Of several in a row, that of the last."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            start = min(entry.header_offset for entry in archive.infolist())
            members = {name: archive.read(name) for name in archive.namelist()}
    except Exception as error:
        raise ValueError from error
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, member in members.items():
            content = damage_structure(rng, member) if name.endswith("/data.pkl") else member
            archive.writestr(zipfile.ZipInfo(name), content)
        # The length stays, if it can, since torch.distributed.checkpoint records it.
        packed_bytes = packed.tell() + sum(46 + len(name) for name in members) + 22
        archive.comment = bytes(min(max(len(data) - start - packed_bytes, 0), 0xFFFF))
    return data[:start] + packed.getvalue()


def signed_again(data: bytes) -> bytes:
    """Our manifest with a true checksum, so that the damage gets past that too."""
    try:
        manifest = json.loads(data)
        return json.dumps({**manifest, "checksum": checksum(manifest)}).encode()
    except (AttributeError, RecursionError, TypeError, ValueError):
        return data


def default_samples(folder: Path) -> list[Path]:
    arrays = {"w": np.arange(12, dtype="f4").reshape(3, 4), "b": np.ones(3, "f2"), "n": np.array(1)}
    export(arrays, folder / "single.safetensors")
    export(arrays, folder / "ours.pdparams", format="pdparams")
    write_files(plan_export(arrays, folder / "indexed", "safetensors", None, max_shard_bytes=20))
    for protocol in (2, 5):
        large = {"w": np.linspace(-1, 1, 600).reshape(20, 30).T}
        (folder / f"large{protocol}").write_bytes(pickle.dumps(large, protocol))
    return [*sorted(folder.iterdir()), *sorted(FIXTURES.glob("native/*"))] * 4 + sorted(
        FIXTURES.glob("[0-9]*/*")
    )


def torch_samples(folder: Path) -> list[Path]:
    subprocess.run([sys.executable, TORCH_WRITER, folder, "saved", "hub", "dcp"], check=True)
    return [path.with_suffix("") for path in sorted(folder.glob("*.expected"))]


def read_everything(path: Path) -> None:
    stored = open_checkpoint(path)
    for table in (stored.plain_values, stored.parameter_names):
        dict(table)
    for tensor in stored.values():
        for file in tensor.files():
            file.check()
        collections.deque(itertools.islice(read_tiles(tensor, tensor.dtype), MAX_TILES), maxlen=0)


def fuzz(samples: list[Path], cases: int, seed: int) -> tuple[collections.Counter[str], list[str]]:
    """How many cases were read or refused, and a report of each that did anything else."""
    outcomes: collections.Counter[str] = collections.Counter()
    failures = []
    with tempfile.TemporaryDirectory() as scratch:
        (made := Path(scratch, "made")).mkdir()
        samples = samples or default_samples(made)
        copies = {}
        for number, sample in enumerate(dict.fromkeys(samples)):
            copies[sample] = Path(scratch, f"{number}-{sample.name}")
            (shutil.copytree if sample.is_dir() else shutil.copyfile)(sample, copies[sample])
        for case in range(cases):
            rng = random.Random(f"{seed}/{case}")
            path = copies[sample := rng.choice(samples)]
            victim = rng.choice(sorted(filter(Path.is_file, path.rglob("*")))) if path.is_dir() else path
            data = original = victim.read_bytes()
            for _ in range(rng.choice([1, 1, 2, 3])):
                with contextlib.suppress(ValueError, IndexError):  # Earlier damage can hide the structure.
                    data = rng.choice([damage_bytes, damage_structure, damage_structure])(rng, data)
            victim.write_bytes(signed_again(data) if victim.name == MANIFEST_NAME and case % 8 else data)
            started, fault = time.process_time(), None
            try:
                read_everything(path)
                outcomes["read"] += 1
            except CheckpointError as error:
                outcomes["refused"] += 1
                fault = None if scratch in str(error) else f"the error names no file: {error}"
            except Exception:
                fault = traceback.format_exc(-3)
            if time.process_time() - started > SLOW_SECONDS:
                fault = "too slow"
            if fault:
                failures.append(
                    f"seed {seed}, case {case}, {victim.name} of {os.path.relpath(sample)}: {fault}"
                )
            victim.write_bytes(original)
    return outcomes, failures


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("samples", nargs="*", type=Path, metavar="CHECKPOINT")
    parser.add_argument("--cases", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--torch", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        samples = options.samples + (torch_samples(Path(folder)) if options.torch else [])
        outcomes, failures = fuzz(samples, options.cases, options.seed)
    print(
        *failures, f"{outcomes['read']} read, {outcomes['refused']} refused, {len(failures)} failed", sep="\n"
    )
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
