"""Replicas that differ are found with default settings, and rounding is no alarm."""

import numpy as np
import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
import pytest
from models import adamw
from paddle import nn
from programs import batches, needs_pir, to_static
from support import R, S, dense, local, mesh_of, sharded, whole

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext.comm import control
from paddle_dtensor_ext.runtime import world
from paddle_dtensor_ext.testing import run_ranks


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def network(mesh, seed=0):
    paddle.seed(seed)
    model = nn.Sequential(nn.Linear(4, 7), nn.BatchNorm1D(7), nn.Dropout(0.2), nn.Tanh(), nn.Linear(7, 4))
    model.register_buffer("noise", paddle.rand([3]))
    plan = (
        {"0.weight": [R(), S(1)], "4.weight": [R(), S(0)]}
        if mesh and mesh.ndim == 2
        else {"0.weight": [S(1)]}
    )
    return dtx.shard_parameters(model, mesh, plan) if mesh else model


def step(model, optimizer, x):
    model(x).square().mean().backward()
    optimizer.step()
    optimizer.clear_grad()


@pytest.mark.core
@pytest.mark.parametrize("ranks_in_order", [[0, 1, 2], [2, 1, 0]])
@pytest.mark.on_ranks(3)
def test_shard_parameters_takes_the_lowest_ranks_values(ranks_in_order):
    found, expected = network(mesh_of(ranks=ranks_in_order), world.rank()), network(None)
    for key, tensor in found.state_dict().items():
        assert whole(tensor).tolist() == local(expected.state_dict()[key]).tolist(), key
    assert local(found[4].weight).tolist() == local(expected[4].weight).tolist()


@pytest.mark.on_ranks
def test_shard_parameters_refuses_layers_that_differ_in_shape():
    with pytest.raises(dtx.DTensorError, match="differ in the name or the shape of 'weight'"):
        dtx.shard_parameters(nn.Linear(2, 2 + world.rank()), mesh_of(), {})


@pytest.mark.core
@pytest.mark.parametrize("rate", [0.0, 0.1])
@pytest.mark.on_ranks
def test_each_ranks_own_batch_that_is_placed_replicate_raises_at_the_first_step(rate):
    model = dtx.shard_parameters(nn.Linear(4, 4), mesh_of(), {})
    before = local(model.weight).tolist()
    with pytest.raises(
        dtx.DTensorError, match=r"the gradient of 'linear.*between rank 0 and rank 1.*own batch"
    ):
        step(model, adamw(model, rate), sharded(normal(world.rank(), 8, 4), mesh_of(), R()))
    assert local(model.weight).tolist() == before


@pytest.mark.on_ranks
def test_a_weights_piece_that_meets_split_rows_raises_at_the_first_step():
    model = dtx.shard_parameters(nn.Linear(4, 4, bias_attr=False), mesh_of(), {})
    rows = dtx.dtensor_to_local(sharded(normal(0, 8, 4), mesh_of(), S(0)))
    (rows @ dtx.dtensor_to_local(model.weight)).sum().backward()
    with pytest.raises(dtx.DTensorError, match="dtensor_to_local"):
        adamw(model).step()


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.on_ranks
def test_parameters_from_ranks_that_were_seeded_apart_raise_at_the_first_step(frozen):
    paddle.seed(world.rank())
    model = nn.Linear(4, 4)
    model.weight = dtx.shard_tensor(model.weight, mesh_of(), [R()])
    model.weight.stop_gradient = frozen
    with pytest.raises(dtx.DTensorError, match=r"w_0.dist' is placed Replicate.*seeded apart"):
        step(model, adamw(model), sharded(normal(0, 8, 4), mesh_of(), S(0)))


@pytest.mark.on_ranks(4)
def test_a_later_drift_is_found_at_the_next_power_of_two_and_only_those_steps_exchange():
    mesh, exchanges, exchange = mesh_of(2, 2), [], control._exchange
    control._exchange = lambda *args: (args[0] == "replicas" and exchanges.append(number)) or exchange(*args)
    model = network(mesh)
    optimizer = adamw(model)
    with pytest.raises(
        dtx.DTensorError, match=r"w_0.dist' is placed Replicate on mesh axis 'x'.* rank 1 and rank 3"
    ):
        for number in range(1, 20):
            if number == 9 and world.rank() == 3:
                dtx.dtensor_to_local(model[0].weight.detach()).scale_(1.5)
            step(model, optimizer, sharded(normal(number, 5, 4), mesh, S(0)))
    assert exchanges == [1, 2, 4, 8, 16, 16]


@pytest.mark.parametrize("rounding", [0, 1e-6])
@pytest.mark.slow
def test_500_steps_with_dropout_clipping_and_uneven_shards_raise_no_alarm(rounding, tmp_path):
    def worker():
        mesh, noise = mesh_of(2, 2), np.random.default_rng(world.rank())
        model = network(mesh)
        optimizer = adamw(model, 1e-3)
        for number in range(513 if rounding else 500):
            F.mse_loss(model(sharded(normal(number, 5, 4), mesh, S(0))), dense(normal(0, 5, 4))).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            for parameter in model.parameters() if rounding else ():
                if parameter.grad is not None:
                    # As kernels that add up in any order do. A bias in front of a batch norm gets nothing but this.
                    piece = dtx.dtensor_to_local(parameter.grad)
                    piece.add_(dense(noise.normal(size=piece.shape) * rounding * 0.1, "float32"))
            optimizer.step()
            optimizer.clear_grad()
        replicas = whole(dtx.dtensor_from_local(dense(local(model[4].bias)[None]), mesh_of(), [S(0)]))
        assert (replicas != replicas[0]).any() == bool(rounding)
        # Nor do a save and a new mapped function, which see all that the run has added up.
        dtx.checkpoint.save({"model": model, "optimizer": optimizer}, tmp_path)
        mapped = dtx.local_map(lambda x, b: (x + b, b.square().sum()), [[S(0), R()], [R(), R()]])
        mapped(sharded(normal(0, 5, 4), mesh, S(0)), model[4].bias)

    run_ranks(worker, 4, timeout=600)


@needs_pir
@pytest.mark.on_ranks
def test_a_dist_model_checks_its_replicas():
    model, data = dtx.shard_parameters(nn.Linear(4, 4), mesh_of(), {}), batches(1, mesh_of())
    own = [sharded(normal(world.rank(), 8, 4), mesh_of(), R()) for _ in data[0]]
    program = to_static(model, [own], F.mse_loss, paddle.optimizer.AdamW(parameters=model.parameters()))
    with pytest.raises(dtx.DTensorError, match="is placed Replicate"):
        program(*own)


@pytest.mark.skipif(not hasattr(dist, "ShardingStage1"), reason="Paddle 2.6 has no sharding stages")
@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.on_ranks
def test_each_ranks_own_batch_raises_at_the_first_step_of_a_sharding_stage(stage):
    model = dtx.shard_parameters(nn.Linear(4, 4), mesh_of(), {})
    optimizer = dist.shard_optimizer(adamw(model), getattr(dist, f"ShardingStage{stage}")("x", mesh_of()))
    before = whole(model.weight).tolist()
    with pytest.raises(dtx.DTensorError, match="between rank 0 and rank 1.*own batch"):
        step(model, optimizer, sharded(normal(world.rank(), 8, 4), mesh_of(), R()))
    assert whole(model.weight).tolist() == before


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("is_dense", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.on_ranks
def test_each_ranks_own_batch_raises_where_every_weight_is_split(dim, is_dense, transposed):
    model = dtx.shard_parameters(nn.Linear(4, 4, bias_attr=False), mesh_of(), {"weight": [S(dim)]})
    optimizer, forward = adamw(model), (lambda x: x @ model.weight.T) if transposed else model
    alike, own = (normal(seed, 8, 4) for seed in (0, world.rank()))
    step(forward, optimizer, dense(alike) if is_dense else sharded(alike, mesh_of(), R()))
    with pytest.raises(dtx.DTensorError, match="the input that met 'linear.*own batch"):
        step(forward, optimizer, dense(own) if is_dense else sharded(own, mesh_of(), R()))


@pytest.mark.on_ranks
def test_every_group_of_parameters_is_checked_at_the_same_steps():
    model = dtx.shard_parameters(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), mesh_of(), {})
    optimizer = paddle.optimizer.AdamW(parameters=[{"params": [p]} for p in model.parameters()[:3]])
    step(model, optimizer, sharded(normal(0, 8, 4), mesh_of(), S(0)))
    dtx.dtensor_to_local(model[1].weight.detach()).scale_(1.0 + world.rank())
    with pytest.raises(dtx.DTensorError, match=model[1].weight.name):
        for parameter in model.parameters():
            parameter.sum().backward()
        optimizer.step()
