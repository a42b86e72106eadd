"""Checkpoints of tensors that are placed `Shard(dim, split_factor=k)`. The files know nothing of the factor."""

import json

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from fused import Block, block_plan, needs_split_factor
from models import adamw, assert_same_run, train
from numpy.testing import assert_array_equal
from support import MIB, dense, local, mesh_of, peak_memory, read_placements, whole

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext import checkpoint
from paddle_dtensor_ext.testing import run_ranks

pytestmark = needs_split_factor

ARRAY = np.arange(13 * 24, dtype="float32").reshape(13, 24)
LAYOUTS = [((4,), "S1/3"), ((4,), "S1"), ((3,), "S0/2"), ((2, 2), "R S1/2"), ((2, 2), "P S1/3")]
LAYOUTS += [((2, 2), "S0 S1/5"), ((2, 2), "S1/3 S1"), ((2, 2), "R R")]


def state_of(array):
    return {
        str(at): dtx.shard_tensor(array, mesh_of(*shape), read_placements(words))
        for at, (shape, words) in enumerate(LAYOUTS)
    }


def assert_filled(state):
    for key, tensor in state.items():
        if dist.get_rank() in tensor.process_mesh.process_ids:
            assert_array_equal(whole(tensor), ARRAY, key)


@pytest.mark.parametrize("blocking", [True, False])
def test_each_layout_loads_what_any_other_saved(tmp_path, blocking):
    def on_rank():
        state = state_of(ARRAY)
        handle = checkpoint.save(state, tmp_path, blocking=blocking)
        assert_filled(state)
        if not blocking:
            handle.wait()
        for stored in checkpoint.open(tmp_path).values():
            checkpoint.load(state := state_of(0 * ARRAY), dict.fromkeys(state, stored))
            assert_filled(state)

    run_ranks(on_rank, 4)
    assert json.loads((tmp_path / "dtx-manifest.json").read_text())["version"] == 2
    for stored in checkpoint.open(tmp_path).values():
        assert_array_equal(stored.numpy(), ARRAY)


def test_an_export_has_the_dense_order_and_loads_through_a_view(tmp_path):
    def on_rank():
        checkpoint.export(state_of(ARRAY), tmp_path / "model.safetensors")
        checkpoint.export({"t": ARRAY.T.astype("float64")}, tmp_path / "hub.safetensors")
        state = state_of(0 * ARRAY)
        checkpoint.load(state, dict.fromkeys(state, checkpoint.open(tmp_path / "hub.safetensors")["t"].T))
        assert_filled(state)

    run_ranks(on_rank, 4)
    found = checkpoint.open(tmp_path / "model.safetensors")
    assert len(found) == len(LAYOUTS)
    for stored in found.values():
        assert_array_equal(stored.numpy(), ARRAY)


@pytest.mark.parametrize(("first", "second"), [(True, False), (False, True), (True, True)])
def test_a_run_resumes_on_another_mesh_with_or_without_the_factor(tmp_path, first, second):
    def parts(seed, plan):
        paddle.seed(seed)
        model = Block() if plan is None else dtx.shard_parameters(Block(), mesh_of(), plan)
        x = dense(np.random.default_rng(0).normal(size=(4, 5, 16)), "float32")
        return model, adamw(model), lambda _: model(x).square().mean()

    def plan_of(is_fused):
        return block_plan() if is_fused else {"*.weight": read_placements("S1")}

    def save():
        train(*(run := parts(0, plan_of(first))), steps=2)
        checkpoint.save({"model": run[0], "optimizer": run[1]}, tmp_path)

    def resume():
        run, reference = parts(1, plan_of(second)), parts(0, None)
        checkpoint.load({"model": run[0], "optimizer": run[1]}, tmp_path)
        train(*reference, steps=2)
        assert_same_run(train(*run), train(*reference))

    run_ranks(save, 2)
    run_ranks(resume, 3)


def test_a_save_and_a_load_need_room_for_a_few_shards_not_for_the_state(tmp_path):
    def on_rank():
        def state(count, rows):
            placements = read_placements("S1/3")
            return {
                str(at): dtx.dtensor_from_fn(paddle.randn, mesh_of(), placements, [rows, 3072])
                for at in range(count)
            }

        checkpoint.save(state(1, 4), tmp_path / "warm")
        saved, loaded = state(16, 1024), state(16, 1024)  # 6 MiB a shard
        with peak_memory() as peak:
            checkpoint.save(saved, tmp_path / "step")
            checkpoint.load(loaded, tmp_path / "step")
        assert_array_equal(local(loaded["9"]), local(saved["9"]))
        return peak.bytes

    assert max(run_ranks(on_rank, 2)) < 6 * 6 * MIB


@pytest.mark.parametrize("words", ["R S1/3", "S0/2 R", "S0 S1/2"])
def test_the_ranks_fetch_each_remote_byte_once(bucket, server, words):
    url, array = f"{bucket.url}/step", np.random.default_rng(0).random((8192, 1536), "float32")

    def load():
        target = dtx.dtensor_from_fn(paddle.zeros, mesh_of(2, 2), read_placements(words), array.shape)
        checkpoint.load({"w": target}, url)
        assert_array_equal(whole(target), array)

    run_ranks(
        lambda: checkpoint.save({"w": dtx.shard_tensor(array, mesh_of(), read_placements("S1/3"))}, url), 4
    )
    with server.counting() as count:
        run_ranks(load, 4)
    assert 0.99 < count.bytes / bucket.files.du(url) <= 1.2


def test_paddles_own_save_and_load_keep_the_order(tmp_path):
    def on_rank():
        def state(array):
            return {"w": dtx.shard_tensor(array, mesh_of(), read_placements("S1/3"))}

        first, second = state(ARRAY), state(0 * ARRAY)
        dist.save_state_dict(first, str(tmp_path))
        dist.load_state_dict(second, str(tmp_path))
        assert_filled(second)

    run_ranks(on_rank, 2)
    assert_array_equal(checkpoint.open(tmp_path)["w"].numpy(), ARRAY)
