"""Optimizers of sharded parameters: their state, and what sharding and assignment do to them."""

import inspect

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from support import MIB, P, R, S, local, mesh_of, peak_memory, placements_of, whole
from training import OPTIMIZERS, dense_run, linear, train

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext.params import optimizers
from paddle_dtensor_ext.runtime import memory, version
from paddle_dtensor_ext.testing import run_ranks

needs_stages = pytest.mark.skipif(version.NUMBERS < (3,), reason="this Paddle has no sharding stages")


def in_stage(stage, opt, mesh):
    return dist.shard_optimizer(opt, getattr(dist, f"ShardingStage{stage}")("x", mesh) if stage else None)


def layouts_of(opt, parameter):
    return {kind: placements_of(tensor) for kind, tensor in optimizers.state_of(opt, parameter).items()}


@pytest.mark.core
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_state_is_sharded_like_its_parameter_and_training_matches_dense(kind):
    def run():
        layer = dtx.materialize(dtx.shard_parameters(linear(), mesh_of(), {"*": [S(-1)]}))
        opt = dtx.materialize(OPTIMIZERS[kind]([{"params": [layer.weight]}, {"params": [layer.bias]}]))
        state, layouts = optimizers.state_of(opt, layer.weight), layouts_of(opt, layer.weight)
        weight = train(layer, opt, 3)
        assert all(state[k] is t for k, t in optimizers.state_of(dtx.materialize(opt), layer.weight).items())
        return layouts, weight

    adam = {"moment1": "[Shard(1)]", "moment2": "[Shard(1)]"}
    adam |= {"beta1_pow_acc": "[Replicate()]", "beta2_pow_acc": "[Replicate()]"}
    expected = {"SGD": {}, "Momentum": {"velocity": "[Shard(1)]"}, "Adam": adam, "AdamW": adam}
    layouts, weight = run_ranks(run, 2)[1]
    assert layouts == expected[kind]
    np.testing.assert_allclose(weight, dense_run(kind), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_partial_parameter_trains_as_dense_does(kind):
    def run():
        layer = dtx.materialize(dtx.shard_parameters(linear(), mesh_of(), {"weight": [P()]}))
        return train(layer, dtx.materialize(OPTIMIZERS[kind](layer.parameters())), 3)

    np.testing.assert_allclose(run_ranks(run, 2)[1], dense_run(kind), rtol=1e-4, atol=1e-5)


def test_a_group_keeps_its_own_betas():
    def make(layer):
        return OPTIMIZERS["AdamW"]([{"params": [layer.bias]}, {"params": [layer.weight], "beta1": 0.5}])

    def run():
        layer = dtx.materialize(dtx.shard_parameters(linear(), mesh_of(), {"*": [S(-1)]}))
        return train(layer, dtx.materialize(make(layer)), 2)

    layer = dtx.materialize(linear())
    np.testing.assert_allclose(run_ranks(run, 2)[0], train(layer, make(layer), 2), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("Momentum", pytest.approx(0.71)), ("AdamW", pytest.approx(0.7981, abs=1e-4))],
    ids=["Momentum", "AdamW"],
)
def test_a_rank_with_an_empty_shard_has_empty_state_and_keeps_in_step(kind, expected):
    def run():
        layer = nn.Layer()
        layer.weight = layer.create_parameter([1, 3], default_initializer=nn.initializer.Constant(1))
        dtx.shard_parameters(layer, mesh_of(), {"weight": [S(0)]})
        opt = dtx.materialize(OPTIMIZERS[kind](layer.parameters()))
        for _ in range(2):
            dtx.full_tensor(layer.weight).sum().backward()
            opt.step()
            opt.clear_grad()
        moment = next(iter(optimizers.state_of(opt, layer.weight).values()))
        return memory.shape_of(moment), whole(layer.weight)[0, 0]

    assert run_ranks(run, 2, timeout=30)[1] == ((0, 3), expected)


@needs_stages
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_state_has_the_layout_that_paddles_first_step_gives_it(stage):
    def run():
        mesh, found = mesh_of(2, 2), []
        for is_ours in (True, False):
            layer = dtx.shard_parameters(linear(), mesh, {"weight": [R(), S(0)]} if stage < 3 else {})
            if not is_ours:
                dtx.materialize(layer)
            opt = in_stage(stage, OPTIMIZERS["AdamW"](layer.parameters()), mesh)
            if is_ours:
                dtx.materialize(opt)
                assert not memory.has_data(layer.weight)
                dtx.materialize(layer)
            else:
                opt._create_accumulators(
                    paddle.static.default_main_program().global_block(), layer.parameters()
                )
            found.append([layouts_of(opt, parameter) for parameter in layer.parameters()])
        return found

    ours, stock = run_ranks(run, 4)[3]
    assert ours == stock
    assert (
        ours[0]["moment1"]
        == ["[Replicate(), Shard(0)]", *["[Shard(1), Shard(0)]"] * 2, "[Shard(0), Replicate()]"][stage]
    )


@needs_stages
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_each_sharding_stage_trains_as_dense_does(stage):
    def run():
        layer = dtx.shard_parameters(linear(), mesh_of(), {})
        opt = in_stage(stage, OPTIMIZERS["AdamW"](layer.parameters()), mesh_of())
        return train(dtx.materialize(layer), dtx.materialize(opt), 3)

    np.testing.assert_allclose(run_ranks(run, 2)[0], dense_run("AdamW"), rtol=1e-4, atol=1e-5)


@needs_stages
def test_a_lazy_model_and_its_adamw_state_fit_in_the_shards_memory_under_stage_3():
    def run():
        small = dtx.materialize(dtx.shard_parameters(linear(shape=(4, 8)), mesh_of(), {}))
        train(small, dtx.materialize(in_stage(3, OPTIMIZERS["AdamW"](small.parameters()), mesh_of())), 1)
        with peak_memory() as creation:
            layer = dtx.shard_parameters(linear(shape=(8192, 4096)), mesh_of(), {})
            opt = in_stage(3, OPTIMIZERS["AdamW"](layer.parameters()), mesh_of())
            dtx.materialize(layer)
            dtx.materialize(opt)
        dtx.dtensor_to_local(layer.weight).sum().backward()
        with peak_memory() as step:
            opt.step()
        return creation.bytes, step.bytes

    shard = 32 * MIB
    for creation, step in run_ranks(run, 4):
        assert 2.9 * shard < creation <= 1.1 * 3 * shard + 16 * MIB
        assert step < 3 * shard


@pytest.mark.parametrize("stage", [0, pytest.param(1, marks=needs_stages)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_master_weights_are_sharded_and_follow_their_parameter(stage, dtype):
    def run():
        layer = dtx.shard_parameters(linear(dtype, (5, 6)), mesh_of(), {} if stage else {"weight": [S(0)]})
        opt = dtx.materialize(
            in_stage(stage, OPTIMIZERS["AdamW"](layer.parameters(), multi_precision=True), mesh_of())
        )
        dtx.materialize(layer)
        state = optimizers.state_of(opt, layer.weight)
        master, weight = state[optimizers.MASTER], whole(layer.weight)
        assert master.dtype == state["moment1"].dtype == paddle.float32
        assert placements_of(master) == placements_of(state["moment1"]) == "[Shard(0)]"
        assert state["moment1"].name == f"{layer.weight.name}_fp32_master_0_moment1_0"
        np.testing.assert_array_equal(whole(master), weight.astype("float32"))

        finer = weight.astype("float32") * np.float32(1 + 2**-16)
        dtx.set_value(master, finer)
        dtx.set_value(layer.weight, weight)
        np.testing.assert_array_equal(whole(master), finer)
        dtx.set_value(layer.weight, np.ones_like(weight))
        assert (whole(master) == 1).all()
        dtx.set_value(layer.weight, dtx.shard_tensor(weight, mesh_of(), [S(1)]))
        np.testing.assert_array_equal(whole(master), weight.astype("float32"))

    run_ranks(run, 2)


@needs_stages
def test_stage_3_takes_a_lazy_model_that_paddle_sharded():
    def run():
        stage = dist.ShardingStage3
        stage._shard_parameter = inspect.unwrap(stage._shard_parameter)  # as Paddle has it
        layer = dtx.shard_parameters(dist.shard_layer(linear(), mesh_of()), mesh_of(), {})
        opt = in_stage(3, OPTIMIZERS["AdamW"](layer.parameters()), mesh_of())
        return train(dtx.materialize(layer), dtx.materialize(opt), 3)

    np.testing.assert_allclose(run_ranks(run, 2)[0], dense_run("AdamW"), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("shards", [True, False])
def test_a_master_weight_gets_the_value_that_init_returns(shards):
    layer = dtx.shard_parameters(linear("float16"), mesh_of(1), {}) if shards else linear("float16")
    opt = dtx.materialize(OPTIMIZERS["AdamW"](layer.parameters(), multi_precision=True))
    dtx.materialize(layer, init=lambda _, parameter: np.full(parameter.shape, 2, "float16"))
    assert local(optimizers.master_of(opt, layer.bias)).tolist() == [2] * 6


def test_an_optimizer_whose_parameters_share_a_name_is_refused():
    weight = paddle.create_parameter([2], "float32")
    pair = [dist.shard_tensor(weight, mesh_of(1), [S(0)]), dtx.shard_tensor(weight, mesh_of(1), [S(0)])]
    pair[0].name = pair[1].name  # Paddle 2.6 adds no suffix
    with pytest.raises(dtx.DTensorError, match="two of the optimizer's parameters are named"):
        dtx.materialize(OPTIMIZERS["Adam"](pair))


def test_state_given_to_a_fresh_optimizer_is_used():
    def run():
        layer = dtx.materialize(dtx.shard_parameters(linear(), mesh_of(), {"*": [S(-1)]}))
        with paddle.utils.unique_name.guard():
            first = dtx.materialize(OPTIMIZERS["Adam"](layer.parameters()))
        train(layer, first, 2)
        second = OPTIMIZERS["Adam"](layer.parameters())
        second.set_state_dict({k: whole(t) if "moment1" in k else t for k, t in first.state_dict().items()})
        with paddle.utils.unique_name.guard():
            dtx.materialize(second)
        return train(layer, second, 1)

    np.testing.assert_allclose(run_ranks(run, 2)[1], dense_run("Adam"), rtol=1e-4, atol=1e-5)


def test_one_parameter_sharded_twice_has_two_sets_of_moments():
    def run():
        weight = paddle.create_parameter([2], "float32", default_initializer=nn.initializer.Constant(0))
        pair = [dtx.shard_tensor(weight, mesh_of(), [S(0)]) for _ in range(2)]
        opt = OPTIMIZERS["Adam"](pair)
        if version.NUMBERS < (3,):
            dtx.materialize(opt)  # or Paddle's Adam mislabels the shards
        for _ in range(3):
            (pair[0] - pair[1]).sum().backward()
            opt.step()
            opt.clear_grad()
        return [whole(parameter)[0] for parameter in pair]

    assert run_ranks(run, 2)[0] == pytest.approx([-0.3, 0.3], abs=1e-4)
