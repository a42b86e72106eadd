"""export, against the safetensors library and paddle.load."""

import errno
import json
import os
import pickle
import random

import numpy as np
import pytest
from cases import naming
from safetensors import safe_open
from safetensors.numpy import load_file

from paddle_dtensor_ext import dtypes
from paddle_dtensor_ext.checkpoint import export
from paddle_dtensor_ext.errors import CheckpointError, DTensorError
from paddle_dtensor_ext.storage import concat, exporting, open_checkpoint
from paddle_dtensor_ext.storage.tensors import tiles

pytestmark = pytest.mark.filterwarnings("ignore:export.*written as uint16")

ARRAYS = {
    "层.weight": np.arange(24, dtype="f4").reshape(4, 6),
    "half": np.array([1.5, -2, 3], "f2"),
    "mask": np.array([True, False, True]),
    "step": np.array(7),
    "empty": np.zeros((0, 5), "f4"),
}


def assert_same(found, expected):
    assert set(found) == set(expected)
    for key, array in expected.items():
        np.testing.assert_array_equal(np.asarray(found[key]), array, strict=True)


def test_views_go_back_to_the_hubs_names_and_layout(tmp_path):
    export(ARRAYS, tmp_path / "first.safetensors")
    stored, array = open_checkpoint(tmp_path / "first.safetensors")["层.weight"], ARRAYS["层.weight"]
    views = {"h": {"qkv": concat([stored[:, ::2].T, stored.reshape(6, 4)])}, "row": stored[1]}
    export(views, tmp_path / "my hub")
    expected = {"h.qkv": np.concatenate([array[:, ::2].T, array.reshape(6, 4)]), "row": array[1]}
    assert os.listdir(tmp_path / "my hub") == ["model.safetensors"]
    assert_same(load_file(tmp_path / "my hub/model.safetensors"), expected)
    assert_same(load_file(tmp_path / "first.safetensors"), ARRAYS)


@pytest.mark.core
def test_paddle_loads_an_exported_pdparams(tmp_path):
    import paddle

    export(
        {**ARRAYS, "bf16": ARRAYS["half"].astype(dtypes.BFLOAT16)}, tmp_path / "m.pdparams", format="pdparams"
    )
    loaded = paddle.load(str(tmp_path / "m.pdparams"))
    assert loaded.pop("bf16").astype("float32").tolist() == [1.5, -2, 3]
    assert all(isinstance(tensor, paddle.Tensor) for tensor in loaded.values())
    assert_same({key: tensor.numpy() for key, tensor in loaded.items()}, ARRAYS)
    export(tmp_path / "m.pdparams", tmp_path / "again", format="pdparams", dtype=paddle.float64)
    assert open_checkpoint(tmp_path / "again")["bf16"].numpy().tolist() == [1.5, -2, 3]


@pytest.mark.parametrize("dtype", ["bfloat16", dtypes.BFLOAT16, dtypes.BFLOAT16.type])
def test_dtype_casts_floats_only(tmp_path, dtype):
    export({**ARRAYS, "ids": np.array([65535], "u2")}, tmp_path, dtype=dtype)
    with safe_open(tmp_path / "model.safetensors", "np") as file:
        codes = [file.get_slice(key).get_dtype() for key in ("层.weight", "half", "mask", "step", "ids")]
    assert codes == ["BF16", "BF16", "BOOL", "I64", "U16"]
    stored = open_checkpoint(tmp_path)
    assert stored["half"].numpy().tolist() == [1.5, -2, 3] and stored["ids"].numpy().tolist() == [65535]


def test_a_cast_that_overflows_raises_with_the_key_and_replaces_nothing(tmp_path):
    arrays = {"mask": np.array([-np.inf, 1], "f4"), "large": np.array([100000], "f4")}
    export(arrays, tmp_path)
    with pytest.raises(CheckpointError, match="'large' holds 100000, which overflows float16"):
        export(tmp_path, tmp_path, dtype="float16")
    assert os.listdir(tmp_path) == ["model.safetensors"]
    assert_same(open_checkpoint(tmp_path), arrays)


def test_any_transposition_is_written_right_in_small_tiles(tmp_path, monkeypatch):
    rng = random.Random(0)
    for case in range(40):
        for name in ("TILE_BYTES", "TRANSPOSED_TILE_BYTES", "_MIN_RUN_BYTES"):
            monkeypatch.setattr(tiles, name, rng.choice([8, 20, 100]))
        shape = [rng.randint(1, 6) for _ in range(rng.randint(0, 4))]
        array = np.arange(np.prod(shape), dtype="f4").reshape(shape)
        (tmp_path / str(case)).write_bytes(pickle.dumps({"w": array}))
        order = rng.sample(range(array.ndim), array.ndim)
        with naming((case, shape, order)):
            export({"w": open_checkpoint(tmp_path / str(case))["w"].transpose(order)[None]}, tmp_path)
            assert_same(load_file(tmp_path / "model.safetensors"), {"w": array.transpose(order)[None]})


def test_a_transposed_view_is_read_once_however_many_tiles_it_takes(tmp_path, monkeypatch):
    export({"w": np.zeros((4096, 256), "f4")}, tmp_path / "first")
    view = open_checkpoint(tmp_path / "first")["w"].T
    monkeypatch.setattr(tiles, "TRANSPOSED_TILE_BYTES", 512 << 10)
    counts, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: counts.append(preadv(*args)) or counts[-1])
    export({"w": view}, tmp_path / "second")
    assert sum(counts) == view.nbytes


def test_a_large_model_is_sharded_and_replaces_the_folders_model_only(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text("{}")
    export(ARRAYS, tmp_path)
    monkeypatch.setattr(exporting, "MAX_SHARD_BYTES", 20)
    export(tmp_path, tmp_path)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    shards = set(index["weight_map"].values())
    assert len(shards) > 1 and set(os.listdir(tmp_path)) == {
        *shards,
        "config.json",
        "model.safetensors.index.json",
    }
    assert index["metadata"]["total_size"] == sum(array.nbytes for array in ARRAYS.values())
    assert_same({key: load_file(tmp_path / name)[key] for key, name in index["weight_map"].items()}, ARRAYS)
    monkeypatch.undo()
    export(tmp_path, tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["config.json", "model.safetensors"]
    assert_same(open_checkpoint(tmp_path), ARRAYS)


def test_a_full_disk_leaves_the_old_file_and_no_debris(tmp_path, monkeypatch):
    export(ARRAYS, tmp_path)

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "pwrite", full)
    with pytest.raises(CheckpointError, match="model.safetensors cannot be written: No space left"):
        export({"new": np.zeros(2)}, tmp_path)
    assert os.listdir(tmp_path) == ["model.safetensors"]
    assert_same(open_checkpoint(tmp_path), ARRAYS)


def test_a_target_that_is_in_the_way_is_left_alone(tmp_path):
    (tmp_path / "file").write_text("mine")
    os.mkfifo(tmp_path / "pipe.safetensors")
    with pytest.raises(CheckpointError, match="cannot be written"):
        export(ARRAYS, tmp_path / "file")
    with pytest.raises(CheckpointError, match="not a regular file"):
        export(ARRAYS, tmp_path / "pipe.safetensors")
    assert (tmp_path / "file").read_text() == "mine" and (tmp_path / "pipe.safetensors").is_fifo()


@pytest.mark.parametrize(
    ("source", "name", "options", "message"),
    [
        (ARRAYS, "out", {"format": "npz"}, "Use one of"),
        (ARRAYS, "out.pdparams", {}, "Ask for the format 'pdparams'"),
        (ARRAYS, "out", {"dtype": "int8"}, "only floats are cast"),
        (ARRAYS, "out", {"dtype": "float8_e5m2", "format": "pdparams"}, "as another type"),
        ({"w": np.zeros(1, "u2")}, "out", {"format": "pdparams"}, "as another type"),
        ({"w": np.zeros(1, "c16")}, "out", {}, "safetensors has no complex128"),
        ({"__metadata__": np.zeros(1)}, "out", {}, "reserves"),
        ({"a.b": np.zeros(1), "a": {"b": np.zeros(1)}}, "out", {}, "two entries"),
        ({"w": [1.0]}, "out", {}, "'w' is a list"),
        (np.zeros(1), "out", {}, "the source is an array"),
        ({}, "out", {}, "no tensors"),
    ],
)
def test_a_bad_request_writes_nothing(tmp_path, source, name, options, message):
    with pytest.raises(DTensorError, match=message):
        export(source, tmp_path / name, **options)
    assert not os.listdir(tmp_path)


def test_a_target_that_is_one_file_never_removes_a_models_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "MAX_SHARD_BYTES", 20)
    export({"a": np.ones(9), "b": np.ones(9)}, tmp_path)
    with pytest.raises(DTensorError, match="a second model beside"):
        export({"a": np.zeros(9)}, tmp_path / "model.safetensors")
    assert sorted(open_checkpoint(tmp_path)) == ["a", "b"]


def test_a_folder_whose_manifest_would_hide_the_export_is_refused(tmp_path):
    (tmp_path / "dtx-manifest.json").write_text("{}")
    with pytest.raises(DTensorError, match="holds a checkpoint from save"):
        export({"a": np.ones(1)}, tmp_path)
    assert os.listdir(tmp_path) == ["dtx-manifest.json"]


def test_a_source_is_not_replaced_by_its_tensors_alone(tmp_path):
    path = tmp_path / "run.pdparams"
    path.write_bytes(pickle.dumps({"w": np.ones(2), "step": 3}))
    with pytest.raises(DTensorError, match=r"would lose \['step'\]"):
        export(path, path, format="pdparams", dtype="float16")
    assert open_checkpoint(path).plain_values == {"step": 3}


def test_a_pdopt_is_not_taken_for_a_folder(tmp_path):
    with pytest.raises(DTensorError, match="Ask for the format 'pdparams'"):
        export({"a": np.ones(1)}, tmp_path / "state.pdopt")


def test_an_array_that_may_be_paddles_bfloat16_warns(tmp_path):
    with pytest.warns(UserWarning, match="'a.b' is written as uint16") as caught:
        export({"a": {"b": np.array([16320], "u2")}}, tmp_path)
    assert caught[0].filename == __file__
