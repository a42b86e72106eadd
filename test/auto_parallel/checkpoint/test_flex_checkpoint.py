"""PaddleFormers' flex_checkpoint, written by the Paddle calls that its trainer makes."""

import shutil

import paddle
import paddle.distributed as dist
import pytest
from resuming import adamw, all_tensors, bits, network, train
from support import S, mesh_of
from torch_files import fuzzed

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext import checkpoint
from paddle_dtensor_ext.errors import CheckpointError
from paddle_dtensor_ext.params import optimizers
from paddle_dtensor_ext.runtime import memory
from paddle_dtensor_ext.testing import run_ranks

pytestmark = pytest.mark.skipif(
    not hasattr(paddle.optimizer.AdamW, "sharded_state_dict"), reason="this Paddle cannot write the format"
)


def save_flex(model, optimizer, root):
    weights = model.sharded_state_dict()
    state = optimizer.sharded_state_dict(weights)
    masters = {key: state.pop(key) for key in list(state) if key.endswith(".w_0")}
    for name, part in {"model_state": weights, "optimizer_state": state, "master_weight": masters}.items():
        dist.save_state_dict(part, str(root / name))
    paddle.save(optimizers.scheduler_of(optimizer).state_dict(), str(root / "scheduler.pdparams"))


def saved_run(root, dtype):
    model = network(dtype=dtype)
    optimizer = adamw(model, multi_precision=dtype == "bfloat16")
    dtx.materialize(optimizer)
    for number, tensor in enumerate(all_tensors(model, optimizer).values()):
        memory.fill(tensor, number + 1 / 3)
    for _ in range(3):
        optimizers.scheduler_of(optimizer).step()
    save_flex(model, optimizer, root)
    return model, optimizer


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_moments_master_weights_and_the_schedule_resume_on_a_mesh(tmp_path, dtype):
    model, optimizer = saved_run(tmp_path, dtype)
    expected, rate = bits(model, optimizer), optimizer.get_lr()
    assert ("0.weight master_weight" in expected) == (dtype == "bfloat16")

    def check():
        network()  # Takes the automatic names, so that only the structured keys can match.
        fresh = dtx.shard_parameters(network(1, lazy=True, dtype=dtype), mesh_of(), {"*.weight": [S(1)]})
        state = {"model": fresh, "opt": adamw(fresh, multi_precision=dtype == "bfloat16")}
        assert checkpoint.load(state, tmp_path) == ([], [])
        assert bits(fresh, state["opt"]) == expected
        assert state["opt"].get_lr() == rate

    run_ranks(check, 2)


def test_a_resumed_run_takes_the_same_steps_with_tied_weights(tmp_path):
    def build(seed):
        model = network(seed)
        model.add_sublayer("head", model[2])
        return model, adamw(model)

    first, second = build(0), build(1)
    train(*first, 2)
    save_flex(*first, tmp_path)
    assert checkpoint.load({"model": second[0], "opt": second[1]}, tmp_path) == ([], [])
    train(*first, 2)
    train(*second, 2)
    assert bits(*second) == bits(*first)


def test_a_parameter_that_a_zero_cost_save_left_out_is_its_master_weight_rounded(tmp_path):
    model, optimizer = saved_run(tmp_path, "bfloat16")
    shutil.rmtree(tmp_path / "model_state")
    dist.save_state_dict({"0.bias": model.sharded_state_dict()["0.bias"]}, str(tmp_path / "model_state"))
    fresh = network(1, dtype="bfloat16")
    state = {"model": fresh, "opt": adamw(fresh, multi_precision=True)}
    assert checkpoint.load(state, tmp_path) == ([], [])
    expected, held = bits(model, optimizer), all_tensors(model, optimizer)
    for name in ("0.weight", "2.weight", "2.bias"):
        expected[f"{name} "] = held[f"{name} master_weight"].astype("bfloat16").numpy().tobytes()
    assert bits(fresh, state["opt"]) == expected


def test_the_weights_load_alone_with_or_without_the_optimizers_folders(tmp_path):
    model, _ = saved_run(tmp_path, "bfloat16")
    stored = checkpoint.open(tmp_path)
    assert stored.format == "flex_checkpoint"
    assert {"0.weight", "0.weight/moment1_0", "master_weights.0.weight"} <= set(stored)
    for removed in ([], ["optimizer_state", "master_weight"]):
        for name in removed:
            shutil.rmtree(tmp_path / name)
        fresh = network(1, dtype="bfloat16")
        assert not checkpoint.load(fresh, tmp_path).missing
        assert fresh[2].weight.numpy().tobytes() == model[2].weight.numpy().tobytes()


@pytest.mark.parametrize(
    ("removed", "cause"),
    [
        ("master_weight", "master_weight is missing or empty.*for the weights alone"),
        ("optimizer_state", "optimizer_state is missing or empty"),
        ("optimizer_state/0.metadata", "0.metadata is missing"),
    ],
)
def test_a_part_of_the_optimizers_state_is_refused(tmp_path, removed, cause):
    saved_run(root := tmp_path / "run", "bfloat16")
    (root / removed).rename(tmp_path / "elsewhere")
    with pytest.raises(CheckpointError, match=cause):
        checkpoint.open(root)


def test_random_damage_is_read_or_refused_and_nothing_else(tmp_path):
    saved_run(tmp_path, "bfloat16")
    outcomes, failures = fuzzed([tmp_path], 200)
    assert not failures
    assert outcomes["read"] > 10 and outcomes["refused"] > 80
