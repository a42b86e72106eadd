"""`export` of what the ranks hold, and the files that go with a model."""

import json
import os

import ml_dtypes
import numpy as np
import paddle
import paddle.distributed as dist
import pytest
import safetensors
from programs import batches, needs_pir, to_static
from stored import assert_holds, counting
from support import MIB, P, R, S, mesh_of, peak_memory, sharded, whole

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext import checkpoint
from paddle_dtensor_ext.checkpoint import WeightMap, WeightRule
from paddle_dtensor_ext.testing import run_ranks

W = counting(5, 7)


@pytest.mark.core
def test_every_layout_is_written_as_its_value(tmp_path):
    def export():
        grid = mesh_of(2, 2)
        state = {
            "both": sharded(W, grid, S(1), S(0)),
            "partial": sharded(W, grid, P(), S(1)),
            "empty shards": sharded(W[:1], mesh_of(), S(0)),
            "scalar": sharded(np.array(3), grid, R(), R()),
            "dense": paddle.to_tensor(W),
            "view": checkpoint.open(tmp_path / "old")["w"].T,
        }
        if dist.get_rank() >= 2:
            state["stage"] = sharded(W, mesh_of(ranks=[2, 3]), S(1))
        checkpoint.export(state, tmp_path / "new")
        return list(checkpoint.open(tmp_path / "new"))

    checkpoint.export({"w": W}, tmp_path / "old")
    assert len({len(keys) for keys in run_ranks(export, 4)}) == 1
    expected = dict.fromkeys(["both", "partial", "dense", "stage"], W)
    expected |= {"empty shards": W[:1], "scalar": np.array(3, "float32"), "view": W.T}
    assert_holds(checkpoint.open(tmp_path / "new"), expected)


def test_no_rank_holds_a_whole_tensor(tmp_path):
    def export():
        weight = dtx.dtensor_from_fn(paddle.rand, mesh_of(), [S(1)], [4096, 8192])
        mapping = WeightMap(WeightRule("w", ["a", "b"], transpose=True))
        with peak_memory() as peak:
            checkpoint.export({"w": weight}, tmp_path, mapping=mapping, dtype="bfloat16")
        corner = whole(weight[-2:, -3:]).astype(ml_dtypes.bfloat16)
        assert (checkpoint.open(tmp_path)["b"][-3:, -2:].numpy() == corner.T).all()
        return peak.bytes

    assert max(run_ranks(export, 3)) < 48 * MIB


def test_a_fault_on_rank_0_is_raised_on_all_and_they_go_on(tmp_path):
    def export():
        state = {"w": sharded(W * 1e5, mesh_of(), S(0))}
        with pytest.raises(dtx.CheckpointError, match="^export: .*overflows float16"):
            checkpoint.export(state, tmp_path, dtype="float16")
        assert not os.listdir(tmp_path)
        assert (whole(state["w"]) == W * 1e5).all()

    run_ranks(export, 3)


@needs_pir
def test_a_dist_model_is_written_without_its_optimizer_unless_the_source_has_that(tmp_path):
    def export():
        model = dtx.shard_parameters(paddle.nn.Linear(4, 4), mesh_of(), {"weight": [S(1)]})
        optimizer, data = paddle.optimizer.AdamW(0.1, parameters=model.parameters()), batches(1, mesh_of())
        program = to_static(model, data, paddle.nn.MSELoss(), optimizer)
        program(*data[0])
        checkpoint.save({"model": program}, tmp_path / "saved")
        checkpoint.export(program, tmp_path / "alone")
        checkpoint.export({"model": program, "optimizer": optimizer}, tmp_path / "both")

    run_ranks(export, 2)
    saved = {key: tensor.numpy() for key, tensor in checkpoint.open(tmp_path / "saved").items()}
    assert_holds(
        checkpoint.open(tmp_path / "alone"), {key: saved[f"model.{key}"] for key in ("weight", "bias")}
    )
    assert_holds(checkpoint.open(tmp_path / "both"), saved)


class Tied(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.words = self.head = self.create_parameter([5, 7])


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_tied_weight_is_written_once_and_loads_into_either_model(tmp_path, is_sharded):
    mapping = WeightMap(WeightRule("head", "lm_head", tied="wte"), ("words", "wte"))

    def there_and_back():
        model = dtx.shard_parameters(Tied(), mesh_of(), {"words": [S(0)]}) if is_sharded else Tied()
        checkpoint.load(model, {"words": W})
        checkpoint.export(model, tmp_path, mapping=mapping)

    run_ranks(there_and_back, 1 + is_sharded)
    assert_holds(checkpoint.open(tmp_path), {"wte": W})
    apart, headless = paddle.nn.Layer(), paddle.nn.Layer()
    apart.words, apart.head, headless.words = (apart.create_parameter([5, 7]) for _ in range(3))
    for model in (apart, headless):
        checkpoint.load(model, tmp_path, mapping=mapping)
        assert all((parameter.numpy() == W).all() for parameter in model.parameters())


def test_a_tied_weight_that_is_stored_under_both_names_need_not_be_taken_twice(tmp_path):
    mapping = WeightMap(WeightRule("head", "lm_head", tied="wte"), ("words", "wte"))
    headless = paddle.nn.Layer()
    headless.words = headless.create_parameter([5, 7])
    checkpoint.save({"wte": (shared := paddle.to_tensor(W)), "lm_head": shared}, tmp_path / "tied")
    checkpoint.load(headless, tmp_path / "tied", mapping=mapping)
    assert (headless.words.numpy() == W).all()
    checkpoint.export({"wte": W, "lm_head": -W}, tmp_path / "apart")
    with pytest.raises(dtx.CheckpointError, match="'head' is stored, but"):
        checkpoint.load(headless, tmp_path / "apart", mapping=mapping)


def test_a_head_may_be_left_out_only_if_the_config_ties_it(tmp_path):
    checkpoint.export({"wte": W, "lm_head.weight": W}, like := tmp_path / "original")
    (like / "config.json").write_text('{"tie_word_embeddings": false}')
    with pytest.raises(dtx.DTensorError, match="'lm_head.weight' is missing"):
        checkpoint.export({"wte": W}, tmp_path / "new", like=like)
    (like / "config.json").write_text('{"tie_word_embeddings": true}')
    checkpoint.export({"wte": W}, tmp_path / "new", like=like)


@pytest.fixture
def original(tmp_path):
    folder = tmp_path / "original"
    checkpoint.export({"w": W, "h.0.attn.bias": W}, folder, dtype="bfloat16")
    config = {"torch_dtype": "bfloat16", "text_config": {"dtype": "bfloat16"}, "vocab_size": 5}
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    for name in ("tokenizer.json", "merges.txt", "generation_config.json", "README.md", "trainer_state.json"):
        (folder / name).write_text(name)
    return folder


@pytest.mark.parametrize("from_source", [False, True], ids=["like", "the source's own"])
def test_the_config_and_the_tokenizer_go_along_and_the_config_names_the_new_dtype(
    tmp_path, original, from_source
):
    if from_source:
        checkpoint.export(original, tmp_path / "new", dtype="float32")
    else:
        checkpoint.export(
            {"model": {"w": W}, "optimizer": {"m": W}}, tmp_path / "new", prefix="model", like=original
        )
    names = {"config.json", "model.safetensors", "tokenizer.json", "merges.txt", "generation_config.json"}
    assert set(os.listdir(tmp_path / "new")) == names
    assert (tmp_path / "new/merges.txt").read_text() == "merges.txt"
    config = json.loads((tmp_path / "new/config.json").read_text())
    assert config == {"torch_dtype": "float32", "text_config": {"dtype": "float32"}, "vocab_size": 5}


@pytest.mark.parametrize(
    ("tensors", "message"),
    [({"v": W}, "(?s)'w' is missing.*'v' is not one of its"), ({"w": W.T}, r"shape \[7, 5\], not \[5, 7\]")],
)
def test_tensors_that_the_config_does_not_describe_are_refused(tmp_path, original, tensors, message):
    with pytest.raises(dtx.DTensorError, match=message):
        checkpoint.export(tensors, tmp_path / "new", like=original)
    assert not (tmp_path / "new").exists()
    checkpoint.export(tensors, tmp_path / "new", like=original, strict=False)
    assert_holds(checkpoint.open(tmp_path / "new"), tensors)


def test_ignore_lets_a_head_differ_and_still_checks_the_rest(tmp_path, original):
    tensors = {"w": W.T, "head.weight": W}
    with pytest.raises(dtx.DTensorError, match=r"\A(?s:(?!'head).)*shape \[7, 5\](?s:(?!'head).)*\Z"):
        checkpoint.export(tensors, tmp_path / "new", like=original, ignore="head")
    checkpoint.export({"head.weight": W}, tmp_path / "new", like=original, ignore=["head", "w"])
    assert_holds(checkpoint.open(tmp_path / "new"), {"head.weight": W})


def test_a_head_of_another_shape_needs_its_config(tmp_path, original):
    with pytest.raises(dtx.DTensorError, match=r"(?s)in config=.*shape \[7, 5\]"):
        checkpoint.export({"w": W.T}, tmp_path / "new", like=original, ignore="w")
    with pytest.raises(dtx.DTensorError, match="dict of JSON values"):
        checkpoint.export({"w": W.T}, tmp_path / "new", like=original, ignore="w", config={"id2label": {1}})
    assert not (tmp_path / "new").exists()
    checkpoint.export(
        {"w": W.T}, tmp_path / "new", like=original, ignore="w", config={"id2label": {0: "cat"}}
    )
    before, after = (json.loads((each / "config.json").read_bytes()) for each in (original, tmp_path / "new"))
    assert after["id2label"] == {"0": "cat"} and before.keys() < after.keys()


def test_paddlenlps_form_has_its_mark_and_bfloat16_as_uint16(tmp_path, original):
    checkpoint.export(original, tmp_path / "new", format="paddlenlp")
    with safetensors.safe_open(tmp_path / "new/model.safetensors", "np") as file:
        assert file.metadata() == {"format": "np"}
        bits = file.get_tensor("w")
    assert bits.dtype == np.uint16 and (paddle.to_tensor(bits).astype("float32").numpy() == W).all()
    assert json.loads((tmp_path / "new/config.json").read_text())["dtype"] == "bfloat16"
    assert checkpoint.open(tmp_path / "new")["w"].dtype == ml_dtypes.bfloat16


def test_a_tensor_for_each_rank_is_refused_and_not_dropped(tmp_path):
    def export():
        state = {"w": sharded(W, mesh_of(), S(0)), "own": checkpoint.per_rank(np.ones(2))}
        with pytest.raises(dtx.DTensorError, match="is per_rank"):
            checkpoint.export(state, tmp_path / "model")

    run_ranks(export, 2)
