"""Damaged, foreign and oversized files are refused by name."""

import json
import os
import pickle
import runpy

import numpy as np
import pytest
from paths import FIXTURES, TOOLS

from paddle_dtensor_ext.checkpoint import export
from paddle_dtensor_ext.errors import CheckpointError, DTensorError
from paddle_dtensor_ext.storage import open_checkpoint
from paddle_dtensor_ext.storage.formats import hub, safetensors
from paddle_dtensor_ext.storage.pickles import unpickling

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"


def raw(header, data_bytes=8):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(data_bytes)


def entry(start=0, stop=8, shape=(2,), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


def nested(depth, width=1):
    value = [0]
    for _ in range(depth):
        value = [value] * width
    return pickle.dumps({"deep": value})


def circular():
    state = {}
    state["self"] = state
    return pickle.dumps(state)


BAD_FILES = [
    (b"", "is empty"),
    (LFS_POINTER, "git-lfs pointer"),
    (b"/annex/objects/SHA256E-s1--0", "git-annex pointer"),
    (b"<!DOCTYPE html>", "starts with b'<!DOCTYPE"),
    (b"PK\x03\x04" + bytes(40), "zip archive"),
    (raw({"w": entry()}, 7), "is truncated, with"),
    (raw({"w": entry()})[:20], "truncated inside its header"),
    (raw({"w": entry()}, 9), "goes on after"),
    (raw({"a": entry(), "b": entry(4, 12)}, 12), "'b' overlaps"),
    (raw({"w": entry(4, 12)}, 12), "leaves a hole"),
    (raw({"w": entry(shape=[3])}), "do not fit F32"),
    (raw({"w": entry(shape=[-2, -1])}), "not a list of up to 32 sizes"),
    (raw({"w": entry(0, 4, shape=[1] * 33)}, 4), "not a list of up to 32 sizes"),
    (raw({"w": entry(0, 0, shape=[2**50, 2**50, 0])}, 0), "product of at most"),
    (raw({"w": entry(8, 0, dtype="F4")}), "do not fit F4"),
    (raw({"w": {"dtype": "F32"}}), "lacks a dtype"),
    (raw(b'{"w": 1, "w": 2}'), "'w' appears twice"),
    (raw(b'{"w": ' + b"[" * 200_000), "nested too deeply"),
    ((10**8 + 1).to_bytes(8, "little") + b"{", "over the limit of 100,000,000"),
    (b'{"weight_map": {"w": "../other"}}', "not a file in its folder"),
    (b'{"weight_map": {"w": "a",}}', "JSON is not valid"),
    (b'{"n_layer": 6}', "without a weight_map"),
    (pickle.dumps({"w": np.zeros(9999)})[:-999], "truncated"),
    (pickle.dumps({"w": np.zeros(2)}) * 2, "goes on after"),
    (pickle.dumps({"a.b": np.zeros(1), "a": {"b": 1}}), "two entries whose key is 'a.b'"),
    (pickle.dumps("text"), "a pickle of 'str'"),
    (b"\x80\x04\x8e" + b"\xff" * 8, "truncated"),
    (b"\x80\x04})" + b"\x85" * 100_000 + b"Ns.", "dict key"),
    (nested(70), "deeper than the limit of 64"),
    (nested(40, width=2), "repeat each other"),
    (circular(), "deeper than the limit of 64"),
]


@pytest.mark.parametrize(("data", "cause"), BAD_FILES, ids=[cause for _, cause in BAD_FILES])
def test_a_bad_file_is_refused_with_its_name_and_the_cause(tmp_path, data, cause):
    (tmp_path / "model.safetensors").write_bytes(data)
    with pytest.raises(CheckpointError, match=f"model.safetensors.*{cause}"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda shard: shard.unlink(), "b is missing"),
        (lambda shard: shard.unlink() or shard.symlink_to("gone"), "b is missing: it links to gone"),
        (lambda shard: shard.unlink() or os.mkfifo(shard), "b is not a regular file"),
        (lambda shard: shard.write_bytes(LFS_POINTER), "b is a git-lfs pointer"),
        (lambda shard: os.truncate(shard, 70), "b is damaged: it is truncated"),
        (lambda shard: shard.write_bytes(raw({"other": entry()})), "puts 'b' in b, which has no such tensor"),
    ],
)
def test_a_bad_shard_is_named(tmp_path, damage, cause):
    for key in "ab":
        (tmp_path / key).write_bytes(raw({key: entry()}))
    (tmp_path / "weights.index.json").write_text('{"weight_map": {"a": "a", "b": "b"}}')
    assert set(open_checkpoint(tmp_path)) == {"a", "b"}
    damage(tmp_path / "b")
    with pytest.raises(CheckpointError, match=cause):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ([], "is empty"),
        (["a.safetensors", "b.safetensors"], r"several checkpoints \(a.safetensors, b.safetensors\)"),
        (["model-00001-of-00002.safetensors"], "model.safetensors.index.json is missing"),
        (["model.safetensors", "model_state.pdparams"], "several checkpoints"),
        (["0_0.distcp"], "0.metadata is missing"),
        (["m_dist0.pdparams"], "m_dist0.pdattr is missing"),
    ],
)
def test_a_folder_without_exactly_one_whole_checkpoint_is_refused(tmp_path, names, cause):
    for name in names:
        (tmp_path / name).write_bytes(raw({"w": entry()}))
    with pytest.raises(CheckpointError, match=cause):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("path", ["no/such/place", "", "nul\0", "long" * 200, None, 3])
def test_what_is_no_path_to_anything_is_refused(path):
    with pytest.raises(DTensorError, match="is missing|the path is"):
        open_checkpoint(path)


@pytest.mark.parametrize(
    ("module", "limit", "name"),
    [
        (safetensors, "MAX_TENSORS", "w.safetensors"),
        (hub, "MAX_TENSORS", "index"),
        (unpickling, "MAX_TENSORS", "w.pdparams"),
        (unpickling, "MAX_PICKLE_OPCODES", "w.pdparams"),
    ],
)
def test_a_count_over_its_limit_is_refused(tmp_path, monkeypatch, module, limit, name):
    for format in ("safetensors", "pdparams"):
        export(dict.fromkeys("abc", np.zeros(1)), tmp_path / f"w.{format}", format=format)
    (tmp_path / "index").write_text(json.dumps({"weight_map": dict.fromkeys("abc", "w.safetensors")}))
    monkeypatch.setattr(module, limit, 2)
    with pytest.raises(CheckpointError, match=f"{name}.*than the limit of 2"):
        open_checkpoint(tmp_path / name)


def test_random_damage_is_read_or_refused_and_nothing_else():
    fuzz = runpy.run_path(str(TOOLS / "fuzz_formats.py"))["fuzz"]
    fuzz.__globals__["FIXTURES"] = FIXTURES
    outcomes, failures = fuzz([], cases=800, seed=0)
    assert not failures
    assert outcomes["read"] > 40 and outcomes["refused"] > 400
