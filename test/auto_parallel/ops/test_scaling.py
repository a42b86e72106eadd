"""GradScaler on DistTensors, against the same scaler on a dense model."""

from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from models import adamw, assert_same_run, value_of
from numpy.testing import assert_array_equal
from paddle import nn
from paddle.amp.auto_cast import amp_global_state
from support import R, S, dense, local, mesh_of, sharded, whole

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext import checkpoint
from paddle_dtensor_ext.runtime import version, world
from paddle_dtensor_ext.testing import run_ranks

needs_stages = pytest.mark.skipif(version.NUMBERS < (3,), reason="Paddle 2.6 has no sharding stages")
KINDS = ["plain", "sharded"] if hasattr(dist, "shard_scaler") else ["plain"]
START = 1024.0
# The scale after each step, where the second and the fifth overflow, and two good steps in a row double it.
OVERFLOWS, SCALES = (1, 4), [1024, 512, 512, 1024, 512, 512]


def new_scaler(kind="plain", start=START):
    """Paddle's own, told that this is a GPU under `auto_cast`, since it turns itself off on a CPU."""
    amp_global_state().amp_dtype = "float16"
    with mock.patch("paddle.amp.grad_scaler._dygraph_tracer"):
        scaler = paddle.amp.GradScaler(
            init_loss_scaling=start, incr_every_n_steps=2, decr_every_n_nan_or_inf=1
        )
    assert scaler.is_enable()
    return dist.shard_scaler(scaler) if kind == "sharded" else scaler


def scale_of(scaler):
    return scaler.state_dict()["scale"].item()


def perceptron(mesh=None, plan=None):
    paddle.seed(0)
    model = nn.Sequential(nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 3))
    return dtx.shard_parameters(model, mesh, plan or {}) if mesh else model


def batch(step):
    return np.random.default_rng(step).normal(size=(4, 6)).astype("float32")


def spike(weight, step):
    """A term whose gradient is too large for float32 in the last element alone, once it is scaled."""
    factors = np.zeros(weight.shape, "float32")
    factors.flat[-1] = 1e37 if step in OVERFLOWS else 0
    return (weight * dense(factors)).sum()


def run(model, optimizer, scaler, loss_at, way="step", steps=range(6)):
    scales = []
    for step in steps:
        scaled = scaler.scale(loss_at(step))
        scaled.backward()
        if way == "minimize":
            scaler.minimize(optimizer, scaled)
        else:
            if way == "unscale":
                scaler.unscale_(optimizer)
                paddle.nn.utils.clip_grad_value_(model.parameters(), 0.05)
            scaler.step(optimizer)
            scaler.update()
        optimizer.clear_grad()
        scales.append(scale_of(scaler))
    assert scales == [SCALES[step] for step in steps]
    held = {
        k: p
        for k, p in model.state_dict().items()
        if not p.is_dist() or world.rank() in p.process_mesh.process_ids
    }
    return {key: value_of(tensor) for key, tensor in held.items()}


def spiking(model, mesh):
    def loss_at(step):
        x = sharded(batch(step), mesh, S(0)) if mesh else dense(batch(step))
        return model(x).square().mean() + spike(model[0].weight, step)

    return loss_at


def dense_run(way="step"):
    model = perceptron()
    return run(model, adamw(model), new_scaler(), spiking(model, None), way)


@pytest.mark.parametrize("way", ["step", "unscale", "minimize"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.on_ranks(4)
def test_all_ranks_skip_a_step_that_overflows_in_one_shard(kind, way):
    mesh = mesh_of(2, 2)
    model = perceptron(mesh, {"0.weight": [R(), S(1)], "2.weight": [R(), S(0)]})
    assert_same_run(run(model, adamw(model), new_scaler(kind), spiking(model, mesh), way), dense_run(way))


@needs_stages
@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.on_ranks(4)
def test_it_works_under_the_sharding_stages_with_empty_shards(kind, stage):
    mesh = mesh_of()
    model = perceptron(mesh)
    optimizer = dist.shard_optimizer(adamw(model), getattr(dist, f"ShardingStage{stage}")("x", mesh))
    assert_same_run(run(model, optimizer, new_scaler(kind), spiking(model, mesh)), dense_run())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("addends", "overflows"),
    [((1, 1e37), True), ((np.nan, 1), True), ((2e35, 2e35), True), ((2e35, -2e35), False)],
)
@pytest.mark.on_ranks(2)
def test_a_partial_gradient_overflows_if_its_sum_does(kind, addends, overflows):
    model = dtx.shard_parameters(nn.Linear(1, 1), mesh_of(), {})
    optimizer, scaler, before = (
        paddle.optimizer.SGD(1.0, model.parameters()),
        new_scaler(kind),
        whole(model.bias),
    )
    scaler.scale(model(sharded(np.reshape(addends, (2, 1)), mesh_of(), S(0))).sum()).backward()
    assert model.weight.grad.placements[0].is_partial()
    scaler.step(optimizer)
    scaler.update()
    assert scale_of(scaler) == (START / 2 if overflows else START)
    assert_array_equal(whole(model.bias), before if overflows else before - 2)


@pytest.mark.parametrize("holds", ["all", "own"])
@pytest.mark.parametrize("culprit", [0, 2])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.on_ranks(4)
def test_all_stages_skip_a_step_that_overflows_in_one(kind, culprit, holds):
    """An optimizer holds all parameters, or those of its rank's stage."""
    meshes = {0: mesh_of(ranks=[0, 1]), 2: mesh_of(ranks=[2, 3])}

    def trained(is_split):
        model = perceptron()
        for at, mesh in meshes.items() if is_split else ():
            dtx.shard_parameters(model[at], mesh, {"weight": [S(1)]})

        def loss_at(step):
            x = model[0](sharded(batch(step), meshes[0]) if is_split else dense(batch(step))).tanh()
            x = dtx.reshard(x, meshes[2], []) if is_split else x
            extra = spike(model[culprit].weight, step)
            return model[2](x).square().mean() + (dtx.reshard(extra, meshes[2], []) if is_split else extra)

        own = model[world.rank() // 2 * 2] if is_split and holds == "own" else model
        return run(
            model,
            paddle.optimizer.AdamW(0.01, epsilon=1e-5, parameters=own.parameters()),
            new_scaler(kind if is_split else "plain"),
            loss_at,
        )

    found, expected = trained(True), trained(False)
    assert len(found) == 2
    assert_same_run(found, {key: expected[key] for key in found})


@pytest.mark.skipif(not hasattr(dist.fleet.auto, "set_mesh"), reason="this Paddle has no global mesh")
@pytest.mark.on_ranks(3)
def test_ranks_outside_the_global_mesh_need_not_take_part():
    if world.rank() < 2:
        dist.fleet.auto.set_mesh(mesh := mesh_of(2))
        model = perceptron(mesh, {"0.weight": [S(1)]})
        assert_same_run(run(model, adamw(model), new_scaler(), spiking(model, mesh)), dense_run())


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
@pytest.mark.parametrize("overflows", [False, True])
@pytest.mark.on_ranks(2)
def test_gradients_of_every_type_are_unscaled_once_in_their_shards(dtype, overflows):
    layer, values = nn.Layer(), np.array([1, -2, 3, 4, np.inf if overflows else 5], "float32")
    layer.a, layer.b, layer.c = (layer.create_parameter([5]) for _ in range(3))
    layer.to(dtype=dtype)
    dtx.shard_parameters(layer, mesh_of(), {"a": [S(0)], "b": [S(0)]})
    total = layer.a.astype("float32") + layer.b.astype("float32")
    groups = [{"params": [layer.a, layer.c]}, {"params": [layer.b]}]
    optimizer, scaler = paddle.optimizer.SGD(1.0, groups), new_scaler()
    scaler.scale((total * dense(values)).sum()).backward()
    with dtx.trace() as moved:
        scaler.unscale_(optimizer)
    assert bool(scaler._found_inf) == overflows and [event.collective for event in moved.events] == [
        "all_reduce"
    ]
    for parameter in () if overflows else (layer.a, layer.b):
        assert_array_equal(whole(parameter.grad).astype("float32"), values)
    with pytest.raises(RuntimeError, match="already been called"):
        scaler.unscale_(optimizer)


@pytest.mark.on_ranks(2)
def test_a_master_gradient_is_unscaled():
    model = perceptron(mesh_of(), {"0.weight": [S(1)]})
    model[0].weight.main_grad = sharded(np.full((6, 7), 3 * START), mesh_of(), S(1))
    new_scaler().unscale_(adamw(model))
    assert_array_equal(local(model[0].weight.main_grad), 3)


def test_the_scale_and_its_counts_survive_a_checkpoint(tmp_path):
    def trained(steps, start):
        model = perceptron(mesh_of(), {"0.weight": [S(1)]})
        state = {"model": model, "optimizer": adamw(model), "scaler": new_scaler("plain", start)}
        if steps.start:
            checkpoint.load(state, tmp_path)
        found = run(*state.values(), spiking(model, mesh_of()), steps=steps)
        checkpoint.save(state, tmp_path)
        return found

    run_ranks(lambda: trained(range(3), START), 2)
    run_ranks(lambda: assert_same_run(trained(range(3, 6), 2.0), dense_run()), 3)
