"""inspect, verify, diff and convert."""

import io
import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from paths import FIXTURES, ROOT
from safetensors.numpy import load_file

from paddle_dtensor_ext.checkpoint import export
from paddle_dtensor_ext.cli import main
from paddle_dtensor_ext.storage import open_checkpoint, progress
from paddle_dtensor_ext.storage.formats.safetensors import encode_header


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        code = main(list(map(str, arguments)))
        return code, "".join(capsys.readouterr())

    return run


def python(*arguments, **options):
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    return subprocess.run([sys.executable, *arguments], env=environment, text=True, timeout=120, **options)


def test_inspect_lists_tensors_and_values(run):
    code, text = run("inspect", FIXTURES / "3.3.1/nested.pdparams")
    rows = [line.split() for line in text.splitlines()]
    assert code == 0 and "paddle.save, 4 tensors, 80 B, 20 elements" in text
    assert ["model.weight", "float32", "[3,", "4]", "48", "B"] in rows and ["loss", "=", "0.25"] in rows


def test_inspect_prints_strict_json_and_no_control_characters(run):
    Path("w").write_bytes(
        pickle.dumps({"a\x1b[2J\n": np.zeros((2, 3), "f2"), "best": float("inf"), "step": 3})
    )
    report = json.loads(run("inspect", "w", "--json")[1], parse_constant=pytest.fail)
    assert report["tensors"] == {"a\x1b[2J\n": {"dtype": "float16", "shape": [2, 3], "bytes": 12}}
    assert report["values"] == {"best": "inf", "step": 3}
    assert r"a\x1b[2J\n" in run("inspect", "w")[1]


def test_verify_tells_sound_from_damaged_from_absent(run):
    shutil.copytree(FIXTURES / "3.3.1/distcp", "saved")
    code, text = run("verify", "saved")
    assert code == 0 and "no hashes" in text
    os.truncate("saved/2_0.distcp", 100)
    os.unlink("saved/3_0.distcp")
    code, text = run("verify", "saved")
    assert (
        code == 1
        and "2_0.distcp is damaged: it is truncated" in text
        and "of 5 tensors cannot be read" in text
    )
    os.truncate("saved/0.metadata", 100)
    assert run("verify", "saved")[0] == 1
    code, text = run("verify", "elsewhere")
    assert code == 2 and "elsewhere is missing" in text


def test_the_commands_check_the_hashes_of_our_own_format(run):
    import paddle

    from paddle_dtensor_ext import checkpoint

    checkpoint.save({"w": paddle.ones([4, 4]), "step": np.int64(3)}, "saved")
    assert json.loads(run("inspect", "saved", "--json")[1])["values"] == {"step": 3}
    code, text = run("verify", "saved")
    assert code == 0 and "Every hash matches" in text
    Path("other").write_bytes(pickle.dumps({"w": np.ones((4, 4), "f4"), "step": [3, 3]}))
    code, text = run("diff", "saved", "other")
    assert code == 1 and text.startswith("step:") and "1 of 2 keys" in text
    (piece,) = Path("saved").glob("*.safetensors")
    piece.write_bytes(piece.read_bytes().replace(np.ones(16, "f4").tobytes(), bytes(64)))
    code, text = run("verify", "saved")
    assert code == 1 and piece.name in text and "fails its hash" in text
    assert run("convert", "saved", "hub")[0] == 2 and not list(Path().glob("hub/*"))


def test_diff_finds_nothing_between_formats_and_layouts(run):
    assert run("convert", FIXTURES / "3.0.0/distcp", "model.pdparams")[0] == 0
    assert run("diff", FIXTURES / "3.3.1/distcp", "model.pdparams") == (0, "No difference in 5 keys.\n")


def test_diff_names_each_kind_of_difference(run):
    same = {"nan": np.array([np.nan, np.inf]), "sizes": [1, float("nan")]}
    first = {
        "w": np.zeros((2, 3)),
        "id": np.array(2**60),
        "shape": np.zeros(2),
        "type": np.ones(1),
        "step": 1,
    }
    second = {
        "w": np.eye(2, 3, 1) / 8,
        "id": np.array(2**60 + 1),
        "shape": np.zeros(3),
        "type": np.ones(1, "f2"),
    }
    Path("a").write_bytes(pickle.dumps({**same, **first, "gone": np.zeros(1)}))
    Path("b").write_bytes(pickle.dumps({**same, **second, "step": 2}))
    code, text = run("diff", "a", "b")
    assert code == 1
    assert text.splitlines() == [
        "w: 2 of 6 elements differ, by up to 0.125, first at [0, 1]",
        "id: 1 of 1 element differ, by up to 1, first at []",
        "shape: float64[2] against float64[3]",
        "type: float64[1] against float16[1]",
        "gone: only in the first",
        "step: 1 against 2",
        "Differences in 6 of 8 keys.",
    ]
    _, text = run("diff", "a", "b", "--atol", "2", "--ignore-dtype", "--tensors-only")
    assert [line.split(":")[0] for line in text.splitlines()[:-1]] == ["id", "shape", "gone"]


def test_diff_finds_one_element_in_a_tensor_of_many_tiles(run):
    array = np.zeros((1500, 1000), "f4")
    export({"w": array}, "a")
    array[1400, 7] = -3
    Path("b").write_bytes(pickle.dumps({"w": np.asfortranarray(array)}))
    assert "1 of 1,500,000 elements differ, by up to 3, first at [1400, 7]" in run("diff", "a", "b")[1]


def test_convert_takes_a_part_casts_it_and_shards_it(run):
    source = FIXTURES / "2.6.2/nested.pdparams"
    code, text = run(
        "convert", source, "hub", "--prefix", "model", "--dtype", "float16", "--max-shard-size", "24B"
    )
    assert code == 0 and "2 tensors in 3 files" in text
    weight = load_file("hub/model-00001-of-00002.safetensors")["weight"]
    np.testing.assert_array_equal(weight, np.arange(12, dtype="f2").reshape(3, 4), strict=True)
    assert list(open_checkpoint("hub")) == ["weight", "bias"]
    code, text = run("convert", source, "hub", "--prefix", "modle")
    assert code == 2 and "['list', 'model', 'raw']" in text


def test_convert_replaces_only_when_forced_and_says_what_it_left_out(run):
    Path("w.safetensors").write_text("mine")
    code, text = run("convert", FIXTURES / "3.3.1/pair", "w.safetensors")
    assert code == 2 and "--force" in text and Path("w.safetensors").read_text() == "mine"
    code, text = run("convert", FIXTURES / "3.3.1/pair", "w.safetensors", "--force")
    assert code == 0 and "LR_Scheduler.last_epoch" in text and len(load_file("w.safetensors")) == 10


@pytest.mark.parametrize(
    "arguments", [[], ["diff", "a", "b", "--atol", "-1"], ["convert", "a", "b", "--max-shard-size", "big"]]
)
def test_a_usage_error_exits_with_2(run, arguments):
    with pytest.raises(SystemExit, match="2"):
        run(*arguments)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_on_a_terminal_only(run, monkeypatch, is_terminal):
    class Stream(io.StringIO):
        def isatty(self):
            return is_terminal

    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", Stream())
    run("convert", FIXTURES / "3.3.1/distcp", "out")
    assert ("export:" in sys.stderr.getvalue()) == is_terminal


def test_a_closed_pipe_ends_the_command_quietly():
    reading, writing = os.pipe()
    os.close(reading)
    done = python(
        "-m", "paddle_dtensor_ext", "inspect", FIXTURES / "3.3.1/pair", stdout=writing, stderr=subprocess.PIPE
    )
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, "")


MEASURE = """
import os, re, sys
sys.modules["paddle"] = None
from paddle_dtensor_ext.cli import main
from paddle_dtensor_ext.checkpoint import export
from paddle_dtensor_ext.storage import open_checkpoint

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024

os.fsync = lambda descriptor: None  # The disk's speed is not under test.
before = peak()
assert main(["convert", "large.safetensors", "half.pdparams", "--dtype", "bfloat16"]) == 0
assert main(["verify", "half.pdparams"]) == 0
assert main(["diff", "large.safetensors", "large.safetensors"]) == 0
export({"w": open_checkpoint("half.pdparams")["w"][:4096].T}, "half.pdparams", format="pdparams")
print(peak() - before)
"""


def test_512_mib_stream_through_48_mib_without_paddle(tmp_path):
    header, _ = encode_header({"w": np.broadcast_to(np.float32(0), (16384, 8192))}, {})
    (tmp_path / "large.safetensors").write_bytes(header)
    os.truncate(tmp_path / "large.safetensors", len(header) + (512 << 20))
    done = python("-c", MEASURE, cwd=tmp_path, stdout=subprocess.PIPE, check=True)
    assert open_checkpoint(tmp_path / "half.pdparams")["w"].shape == (8192, 4096)
    (tmp_path / "half.pdparams").unlink()
    assert float(done.stdout.split()[-1]) < 48
