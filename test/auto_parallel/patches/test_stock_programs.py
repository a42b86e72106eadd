"""Programs written against paddle.distributed alone, before and after install()."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from paddle.distributed.fleet.utils import recompute
from support import (
    MIB,
    R,
    S,
    dense,
    local,
    mesh_from,
    mesh_of,
    peak_memory,
    placements_of,
    read_placements,
    sharded,
    whole,
)

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext import install, uninstall
from paddle_dtensor_ext.runtime import version, world
from paddle_dtensor_ext.testing import run_ranks

X, Y = np.random.default_rng(0).normal(size=(2, 8, 4)).astype("float32")


def needs(feature):
    return pytest.mark.skipif(version.NUMBERS < (3,), reason=f"this Paddle has no {feature}")


class MLP(nn.Layer):
    def __init__(self, width=4, hidden=8, given=True):
        super().__init__()
        values = np.random.default_rng(1).normal(size=(width, hidden)) / 2 if given else None
        up, down = (nn.initializer.Assign(v) for v in (values, values.T)) if given else (None, None)
        self.up, self.down = nn.Linear(width, hidden, up), nn.Linear(hidden, width, down)

    def forward(self, x):
        return self.down(paddle.tanh(self.up(x)))


def megatron(name, layer, mesh):
    if name in ("up", "down"):
        layer.weight = dist.shard_tensor(layer.weight, mesh, [S(1 if name == "up" else 0)])


def adamw(model):
    return paddle.optimizer.AdamW(0.05, parameters=model.parameters(), grad_clip=nn.ClipGradByGlobalNorm(0.5))


def train(model, opt, batches):
    losses = []
    for x, y in batches:
        error = model(x) - y
        loss = (error * error).sum()
        loss.backward()
        opt.step()
        opt.clear_grad()
        if not loss.is_dist() or world.rank() in loss.process_mesh.process_ids:
            losses.append(float(whole(loss) if loss.is_dist() else loss))
    return losses


def batches(mesh=None, *placements, steps=3):
    return [[dist.shard_tensor(v, mesh, placements or [R()]) if mesh else dense(v) for v in (X, Y)]] * steps


def dense_losses(steps=3):
    model = MLP()
    return train(model, adamw(model), batches(steps=steps))


def with_shard_layer(mesh, folder):
    model = dist.shard_layer(MLP(), mesh, megatron)
    return train(model, adamw(model), batches(mesh))


def with_shard_optimizer(mesh, folder):
    model = dist.shard_layer(MLP(), mesh, megatron)
    return train(model, dist.shard_optimizer(adamw(model)), batches(mesh))


def loader_on(mesh, shard_dims=None):
    class Rows(paddle.io.Dataset):
        def __len__(self):
            return 24

        def __getitem__(self, index):
            return X[index % 8], Y[index % 8]

    loader = paddle.io.DataLoader(Rows(), batch_sampler=paddle.io.BatchSampler(Rows(), batch_size=8))
    return dist.shard_dataloader(loader, [mesh], shard_dims=shard_dims)()


def with_shard_dataloader(mesh, folder):
    model = dist.shard_layer(MLP(), mesh)
    return train(model, dist.shard_optimizer(adamw(model)), loader_on(mesh))


def with_lazy_guard(mesh, folder):
    with paddle.LazyGuard():
        model = dist.shard_layer(MLP(given=False), mesh, megatron)
    for parameter in model.parameters():
        parameter.initialize()
    assert 0 < np.abs(local(model.up.weight)).max() < 1 and not local(model.up.bias).any()
    model.set_state_dict(MLP().state_dict())
    return train(model, adamw(model), batches(mesh))


def with_bfloat16(mesh, folder):
    model = dist.shard_layer(MLP(), mesh, megatron)
    before = local(model.up.weight)
    np.testing.assert_allclose(
        local(model.up.weight.astype("bfloat16")).astype("float32"), before, rtol=2**-7
    )
    model.to(dtype="bfloat16")
    assert model.up.weight.dtype == paddle.bfloat16 and placements_of(model.up.weight) == "[Shard(1)]"
    model.to(dtype="float32")
    np.testing.assert_allclose(local(model.up.weight), before, rtol=2**-7)
    model.set_state_dict(MLP().state_dict())
    return train(model, adamw(model), batches(mesh))


def with_recompute(mesh, folder):
    model = dist.shard_layer(MLP(), mesh, megatron)

    def block(hidden):
        return model.down(dist.reshard(paddle.tanh(hidden), mesh, [R()]))

    return train(
        lambda x: recompute(block, model.up(x), preserve_rng_state=False), adamw(model), batches(mesh)
    )


def with_paddle_save(mesh, folder):
    path = str(folder / f"{world.rank()}.pdparams")
    model = dist.shard_layer(MLP(), mesh, megatron)
    opt = adamw(model)
    losses = train(model, opt, batches(mesh, steps=1))
    paddle.save({name: dist.unshard_dtensor(tensor) for name, tensor in model.state_dict().items()}, path)
    for parameter in model.parameters():
        parameter.set_value(np.zeros(parameter.shape, "float32"))
    model.set_state_dict(paddle.load(path))
    return losses + train(model, opt, batches(mesh, steps=2))


@pytest.mark.parametrize("installs", [False, True])
@pytest.mark.parametrize(
    "program",
    [
        pytest.param(with_shard_layer, marks=pytest.mark.core),
        with_shard_optimizer,
        pytest.param(with_shard_dataloader, marks=needs("shard_dataloader")),
        pytest.param(with_lazy_guard, marks=needs("lazy sharding")),
        with_bfloat16,
        with_recompute,
        pytest.param(with_paddle_save, marks=needs("unshard_dtensor")),
    ],
)
def test_a_program_that_is_right_on_stock_paddle_stays_right(program, installs, tmp_path):
    def run():
        if installs:
            install()
        return program(mesh_of(), tmp_path)

    for losses in run_ranks(run, 2, timeout=60):
        assert losses == pytest.approx(dense_losses(), rel=1e-4)


def test_paddle_save_takes_a_distributed_state_dict(tmp_path):
    def run():
        install()
        paddle.save(
            dist.shard_layer(MLP(), mesh_of(), megatron).state_dict(), str(tmp_path / str(world.rank()))
        )

    run_ranks(run, 2)
    np.testing.assert_array_equal(
        paddle.load(str(tmp_path / "1"))["up.weight"].numpy(), local(MLP().up.weight)
    )


def test_training_resumes_through_paddles_own_checkpoint_functions(tmp_path):
    def build():
        with paddle.utils.unique_name.guard():
            model = dist.shard_layer(MLP(), mesh_of(), megatron)
            opt = dist.shard_optimizer(adamw(model))
            return model, opt, {**model.state_dict(), **opt.state_dict()}

    def first_step():
        model, opt, state = build()
        losses = train(model, opt, batches(mesh_of(), steps=1))
        dist.save_state_dict(state, str(tmp_path))
        return losses

    def run():
        install()
        losses = first_step()
        model, opt, state = build()
        dist.load_state_dict(state, str(tmp_path))
        return losses + train(model, opt, batches(mesh_of(), steps=2))

    assert run_ranks(run, 2)[1] == pytest.approx(dense_losses(), rel=1e-4)


def test_dense_programs_give_the_same_bits():
    def run(installs):
        if installs:
            install()
        paddle.seed(0)
        with paddle.LazyGuard():
            model = nn.Sequential(MLP(given=False), nn.LayerNorm(4))
        for parameter in model.parameters():
            parameter.initialize()
        losses = train(model, adamw(model), batches())
        traced = paddle.jit.to_static(lambda x: model(x).mean(0))
        return losses, traced(dense(X)).tolist(), type(model[1].weight.get_tensor()).__name__

    assert run_ranks(run, 1, args=(True,)) == run_ranks(run, 1, args=(False,))


SQUARE = np.random.default_rng(2).normal(size=(6, 6)).astype("float32")


@pytest.mark.core
@pytest.mark.parametrize(
    ("grid", "left", "right"),
    [
        ([0, 1, 2, 3], "S0", "S1"),
        ([0, 1, 2, 3], "P", "S0"),
        ([[0, 1], [2, 3]], "S0 R", "S1 P"),
        ([[0, 1], [2, 3]], "P P", "S1 S0"),
        ([[3, 1], [0, 2]], "R P", "S0 S1"),
    ],
)
@pytest.mark.on_ranks(4, timeout=60)
def test_operators_reshard_on_cpu_ranks(grid, left, right):
    install()
    a = sharded(SQUARE, mesh_from(grid), *read_placements(left), grad=True)
    b = sharded(SQUARE.T, mesh_from(grid), *read_placements(right), grad=True)
    total = a + b
    np.testing.assert_allclose(whole(total), SQUARE + SQUARE.T, atol=1e-6)
    (total * total).sum().backward()
    np.testing.assert_allclose([whole(a.grad), whole(b.grad)], [2 * (SQUARE + SQUARE.T)] * 2, atol=1e-5)


@pytest.mark.core
def test_an_operator_takes_an_empty_shard():
    def check():
        install()
        with_empty_shard = sharded(SQUARE[:3], mesh_of(), S(0))
        np.testing.assert_allclose(whole(paddle.tanh(with_empty_shard)), np.tanh(SQUARE[:3]), atol=1e-6)

    run_ranks(check, 4, timeout=60)


def test_a_failure_in_an_operators_reshard_is_an_error_and_uninstall_ends_the_help():
    def check():
        a, b = sharded(np.ones((2, 2)), mesh_of(), S(0)), sharded(np.ones((2, 2)), mesh_of(), S(1))
        install()
        with pytest.raises(RuntimeError, match="needs data from rank 3"):
            paddle.cumsum(sharded(range(8), mesh_of(4), S(0)))
        assert (whole(a + b) == 2).all()
        uninstall()
        with pytest.raises(Exception, match="(?i)cpu"):
            a + b

    run_ranks(check, 2, timeout=60)


@needs("sharding stages")
@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("shape", [(4,), (2, 2)])
def test_sharding_stages_train_on_a_sharded_batch(stage, shape):
    def run():
        install()
        mesh = mesh_of(*shape)
        model = MLP(hidden=8)
        if mesh.ndim == 2:
            model.up.weight = dist.shard_tensor(model.up.weight, mesh, [R(), S(1)])
            model.up.bias = dist.shard_tensor(model.up.bias, mesh, [R(), S(0)])
            model.down.weight = dist.shard_tensor(model.down.weight, mesh, [R(), S(0)])
        model = dist.shard_layer(model, mesh)
        opt = dist.shard_optimizer(adamw(model), getattr(dist, f"ShardingStage{stage}")("x", mesh))
        assert len(opt.state_dict()) == 16  # and takes no step
        return train(model, opt, loader_on(mesh, "x"))

    assert run_ranks(run, 4, timeout=60)[3] == pytest.approx(dense_losses(), rel=1e-4)


def test_a_pipeline_trains_on_cpu_ranks():
    def run():
        install()
        first, second = mesh_of(ranks=[0, 1]), mesh_of(ranks=[2, 3])
        with paddle.LazyGuard():
            model = MLP()
        dtx.materialize(dtx.shard_parameters(model, first, {"up.weight": [S(1)], "down.*": (second, [R()])}))

        def forward(x):
            return model.down(dist.reshard(paddle.tanh(model.up(x)), second, [S(0)]))

        pair = dist.shard_tensor(X, first, [R()]), dist.shard_tensor(Y, second, [S(0)])
        return train(forward, dist.shard_optimizer(adamw(model)), [pair] * 3)

    results = run_ranks(run, 4, timeout=60)
    assert results[0] == [] and results[3] == pytest.approx(dense_losses(), rel=1e-4)


@needs("dist.parallelize")
def test_a_parallelized_model_goes_from_lazy_to_a_resume_on_another_mesh(tmp_path):
    width, hidden = 2048, 4096
    x, y = np.random.default_rng(3).normal(size=(2, 4, width)).astype("float32")

    def build(shape, level, sizes=(width, hidden)):
        mesh = dist.ProcessMesh(np.arange(4).reshape(shape), ["dp", "mp"])
        with paddle.LazyGuard():
            model = MLP(*sizes, given=False)
        opt = paddle.optimizer.AdamW(1e-4, parameters=model.parameters())
        plan = {"up": dist.ColWiseParallel(), "down": dist.RowWiseParallel()}
        config = {"mp_config": {"parallelize_plan": plan}, "dp_config": {"sharding_level": level}}
        dist.auto_parallel.set_mesh(mesh)
        model, opt = dist.parallelize(model, opt, mesh, config)
        return model, opt, [[dist.shard_tensor(v[:, : sizes[0]], mesh, [S(0), R()]) for v in (x, y)]]

    def run():
        install()
        small = build((1, 4), 0, (4, 8))
        dtx.materialize(small[0])
        train(*small)
        dtx.checkpoint.save({"model": small[0], "opt": small[1]}, tmp_path / "small")
        with peak_memory() as first:
            model, opt, batch = build((1, 4), 0)
            for parameter in model.parameters():
                parameter.initialize()
            losses = train(model, opt, batch * 2)
            dtx.checkpoint.save({"model": model, "opt": opt}, tmp_path / "step")
        losses += train(model, opt, batch * 2)
        with peak_memory() as second:
            model, opt, batch = build((2, 2), 3)
            dtx.checkpoint.load({"model": model, "opt": opt}, tmp_path / "step")
        return losses, train(model, opt, batch * 2), first.bytes, second.bytes

    shard = 2 * width * hidden * 4 // 4
    for losses, resumed, first, second in run_ranks(run, 4):
        assert losses[3] < losses[0] and resumed == pytest.approx(losses[2:], rel=1e-4)
        # Weights and two moments; and in training, gradients and their temporaries.
        assert second <= 1.1 * 3 * shard + 16 * MIB
        assert first <= 1.1 * 6 * shard + 16 * MIB
