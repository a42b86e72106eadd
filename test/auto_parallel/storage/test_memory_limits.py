"""Under a cap of 1 GiB, a huge manifest or header is refused without being read, and a real one opens."""

import json
import os
import runpy
import subprocess
import sys

import pytest
from paths import TOOLS

from paddle_dtensor_ext.errors import CheckpointError
from paddle_dtensor_ext.storage import json_text, open_checkpoint
from paddle_dtensor_ext.storage.formats.native import series

OPEN = """
import pathlib, re, resource, sys
resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
from paddle_dtensor_ext import CheckpointError, checkpoint
try:
    print(len(checkpoint.open(sys.argv[1])), "tensors")
except CheckpointError as error:
    print(error)
print(int(re.search(r"VmHWM:\\s+(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) >> 10)
"""


def opened_under_the_cap(path):
    """What came of it, and the peak in MiB."""
    done = subprocess.run([sys.executable, "-c", OPEN, path], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    outcome, peak = done.stdout.splitlines()
    return outcome, int(peak)


def header_of(count):
    entry = b'"model.layers.%d.w":{"dtype":"F32","shape":[0],"data_offsets":[0,0]}'
    text = b"{" + b",".join(entry % n for n in range(count)) + b"}"
    return len(text).to_bytes(8, "little") + text


def lists():
    return b'{"w":[' + b"[]," * 20_000_000 + b"[]]}"


@pytest.mark.parametrize(
    ("name", "make", "size"),
    [
        ("dtx-manifest.json", lambda: b"{", 900 << 20),
        ("dtx-manifest.json", lists, None),
        ("model.safetensors.index.json", lists, None),
        ("model.safetensors", lambda: len(lists()).to_bytes(8, "little") + lists(), None),
        ("model.safetensors", lambda: header_of(850_000), None),
    ],
    ids=["900 MiB manifest", "manifest of lists", "index of lists", "header of lists", "60 MB header"],
)
def test_what_would_not_fit_is_refused_at_once(tmp_path, name, make, size):
    (tmp_path / name).write_bytes(make())
    if size:
        os.truncate(tmp_path / name, size)
    outcome, peak = opened_under_the_cap(tmp_path)
    (tmp_path / name).unlink()
    assert f"{name} is too large" in outcome and peak < 100


def test_what_large_jobs_bring_opens_under_the_cap(tmp_path):
    (tmp_path / "experts.safetensors").write_bytes(header_of(300_000))
    assert opened_under_the_cap(tmp_path / "experts.safetensors")[0] == "300000 tensors"
    runpy.run_path(str(TOOLS / "write_large_checkpoint.py"))["write_large_checkpoint"](tmp_path / "run")
    assert opened_under_the_cap(tmp_path / "run")[0] == "1000 tensors"


def test_a_containers_limit_counts_and_latest_does_not_take_it_for_damage(tmp_path, monkeypatch):
    (tmp_path / "dtx-manifest.json").write_text(json.dumps([[]] * 500_000))
    (tmp_path / "memory.max").write_text("20000000\n")
    monkeypatch.setattr(json_text, "_CONTAINER_LIMITS", [tmp_path / "memory.max"])
    for read in (open_checkpoint, series.newest_complete):
        with pytest.raises(CheckpointError, match=r"^\S+ is too large.*Raise its memory limit"):
            read(tmp_path)
