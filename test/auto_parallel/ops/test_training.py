"""Models in plain Paddle layers, and the ways of stepping them, against dense runs."""

import numpy as np
import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
import pytest
from models import adamw, assert_same_run, train, value_of
from numpy.testing import assert_allclose
from paddle import nn, optimizer
from programs import needs_pir, to_static
from support import P, R, S, dense, local, mesh_of, peak_memory, sharded

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext.comm import buckets
from paddle_dtensor_ext.runtime import version, world
from paddle_dtensor_ext.testing import run_ranks

needs_stages = pytest.mark.skipif(version.NUMBERS < (3,), reason="Paddle 2.6 has no sharding stages")


def normal(seed, *shape, dtype="float32"):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def built(make, mesh=None, plan=None):
    paddle.seed(0)
    return dtx.shard_parameters(make(), mesh, plan or {}) if mesh else make()


def test_resnet_18_on_an_uneven_batch():
    def run(mesh):
        # In float32, batch norm over 5 samples of one pixel turns rounding into differences of percents.
        paddle.set_default_dtype("float64")
        model = built(lambda: paddle.vision.models.resnet18(num_classes=4), mesh)

        def loss_at(step):
            images = normal(step, 5, 3, 32, 32, dtype="float64")
            x = sharded(images, mesh, S(0), dtype="float64") if mesh else dense(images)
            return F.cross_entropy(model(x), dense([0, 3, 1, 1, 2]))

        return train(model, adamw(model, 1e-3), loss_at)

    run_ranks(lambda: assert_same_run(run(mesh_of()), run(None)), 2, timeout=600)


class Experts(nn.Layer):
    """Each token goes to its two best experts, by a dense dispatch or by indexing."""

    def __init__(self, indexes):
        super().__init__()
        self.indexes, self.router = indexes, nn.Linear(8, 5)
        self.up, self.down = self.create_parameter([5, 8, 6]), self.create_parameter([5, 6, 8])

    def forward(self, x):
        chances = F.softmax(self.router(x))
        shares, chosen = paddle.topk(chances, 2)
        shares, picks = shares / shares.sum(-1, keepdim=True), F.one_hot(chosen, 5)
        balance = (picks.mean([0, 1]) * chances.mean(0)).sum()
        if not self.indexes:
            hidden = F.gelu(paddle.einsum("te,td,edh->eth", picks.sum(1), x, self.up))
            weights = (picks * shares.unsqueeze(-1)).sum(1)
            return paddle.einsum("te,etd->td", weights, paddle.bmm(hidden, self.down)), balance
        result = paddle.zeros_like(x)
        for expert in range(5):
            tokens, slots = paddle.nonzero(chosen == expert).unbind(1)
            found = F.gelu(x[tokens] @ self.up[expert]) @ self.down[expert]
            result = paddle.index_add(result, tokens, 0, found * shares[tokens, slots].unsqueeze(1))
        return result, balance


@pytest.mark.parametrize("indexes", [False, True], ids=["dispatch", "indexing"])
@pytest.mark.parametrize(("ranks", "shape"), [(3, (3,)), (4, (2, 2))])
@pytest.mark.on_ranks
def test_a_mixture_of_experts(ranks, shape, indexes):
    def run(mesh):
        split = [*[R()] * (len(shape) - 1), S(0)]
        model = built(lambda: Experts(indexes), mesh, {"up": split, "down": split})

        def loss_at(step):
            tokens = normal(step, 41, 8)
            result, balance = model(sharded(tokens, mesh, S(0)) if mesh else dense(tokens))
            return (result - 1).square().mean() + balance

        return train(model, adamw(model), loss_at)

    assert_same_run(run(mesh_of(*shape)), run(None))


@pytest.mark.parametrize("placed", [0, 1])
@pytest.mark.on_ranks(3)
def test_paddles_own_transformer_layer(placed):
    def run(mesh):
        plan = {"*.[qkv]_proj.weight": [S(1)], "linear1.weight": [S(1)], "linear2.weight": [S(0)]}
        model = built(lambda: nn.TransformerEncoderLayer(8, 4, 10, dropout=0), mesh, plan)

        def loss_at(step):
            x = normal(step, 4, 5, 8)
            return (model(sharded(x, mesh, S(placed)) if mesh else dense(x)) * dense(x)).mean()

        return train(model, optimizer.SGD(0.1, model.parameters()), loss_at)

    assert_same_run(run(mesh_of()), run(None))


def perceptron():
    return nn.Sequential(nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 3))


def squared(model, mesh):
    def loss_at(step):
        x = normal(step, 5, 6)
        return model(sharded(x, mesh, S(0)) if mesh else dense(x)).square().mean()

    return loss_at


OPTIMIZERS = {
    name: {}
    for name in (
        "SGD",
        "Momentum",
        "Adam",
        "AdamW",
        "Adamax",
        "Adagrad",
        "Adadelta",
        "RMSProp",
        "Lamb",
        "NAdam",
        "RAdam",
    )
    if hasattr(optimizer, name)
}
OPTIMIZERS["Adam with one kernel"] = OPTIMIZERS["Momentum with one kernel"] = {"use_multi_tensor": True}
OPTIMIZERS["Momentum with decay"] = {"weight_decay": 0.1}
CLIPS = ["ClipGradByGlobalNorm", "ClipGradByNorm", "ClipGradByValue"]


@pytest.mark.core
@pytest.mark.parametrize(("name", "clip"), [(name, CLIPS[at % 3]) for at, name in enumerate(OPTIMIZERS)])
@pytest.mark.on_ranks(4)
def test_optimizers_and_clips_with_accumulation(name, clip):
    def run(mesh):
        model = built(perceptron, mesh, {"0.weight": [R(), S(1)], "2.weight": [R(), S(0)]})
        make, options = getattr(optimizer, name.split()[0]), OPTIMIZERS[name]
        stepper = make(0.01, parameters=model.parameters(), grad_clip=getattr(nn, clip)(0.1), **options)
        return train(model, stepper, squared(model, mesh), micro_batches=2)

    assert_same_run(run(mesh_of(2, 2)), run(None))


@pytest.mark.parametrize("stage", [0, *(pytest.param(stage, marks=needs_stages) for stage in (1, 2, 3))])
@pytest.mark.on_ranks
def test_gradients_are_reduced_once_in_a_step_with_clipping_and_accumulation(stage):
    mesh = mesh_of()
    model = built(lambda: nn.Sequential(*(nn.Linear(6, 6) for _ in range(4))), mesh)
    stepper, loss_at = adamw(model), squared(model, mesh)
    if stage:
        stepper = dist.shard_optimizer(stepper, getattr(dist, f"ShardingStage{stage}")("x", mesh))
    for step in range(2):
        with dtx.trace() as moved:
            for micro in range(3):
                loss_at(3 * step + micro).backward()
            stepper.step()
            stepper.clear_grad()
    reductions = [event.bytes for event in moved.events if "reduce" in event.collective and event.bytes > 8]
    size = 4 * 4 * (36 + 6)
    assert reductions == [size // 2 if stage else size], str(moved)


@needs_stages
def test_stage_3_holds_one_whole_weight_at_a_time():
    def on_rank():
        mesh = mesh_of()
        with paddle.LazyGuard():
            model = nn.Sequential(*(nn.Linear(2048, 2048, bias_attr=False) for _ in range(12)))
        dtx.materialize(dtx.shard_parameters(model, mesh, {"*.weight": [S(0)]}))
        with peak_memory() as peak:
            loss = model(sharded(np.ones((4, 2048)), mesh, S(0))).sum()
        loss.backward()
        return peak.bytes / (4 * 2048 * 2048)

    assert max(run_ranks(on_rank, 2)) < 3


@pytest.mark.parametrize("overflows", [False, True])
@pytest.mark.on_ranks
def test_all_ranks_learn_of_an_overflow_in_one_shard(overflows):
    model = built(perceptron, mesh_of(), {"0.weight": [S(1)]})
    edge = dense(np.where(np.arange(7) == 6, np.inf if overflows else 1, 0), "float32")
    (8 * squared(model, mesh_of())(0) + (model[0].weight * edge).sum()).backward()
    gradients = [p.grad for p in model.parameters()]
    scaled = value_of(gradients[-1])
    _, found = paddle._C_ops.check_finite_and_unscale_(gradients, dense([8], "float32"))
    assert bool(found) == overflows
    assert_allclose(value_of(model[2].bias.grad), scaled / 8, 1e-6)


@pytest.mark.parametrize("stage", [2, 3])
@needs_stages
def test_a_rank_holds_one_bucket_of_unreduced_gradients(stage, patch_on_ranks):
    patch_on_ranks(buckets, "BUCKET_BYTES", 4 * 2 * (36 + 6))

    def run(mesh):
        model = built(lambda: nn.Sequential(*(nn.Linear(6, 6) for _ in range(7)), nn.Linear(6, 50)), mesh)
        stepper, loss_at = adamw(model), squared(model, mesh)

        def checked(step):
            waiting = [
                p for p in model.parameters() if mesh and p.grad is not None and p.grad.placements == [P()]
            ]
            assert sum(4 * np.prod(p.shape) for p in waiting) <= buckets.BUCKET_BYTES
            return loss_at(step)

        if mesh:
            stepper = dist.shard_optimizer(stepper, getattr(dist, f"ShardingStage{stage}")("x", mesh))
        return train(model, stepper, checked, micro_batches=2)

    run_ranks(lambda: assert_same_run(run(mesh_of()), run(None)), 4)


@pytest.mark.on_ranks(4, timeout=60)
def test_a_pipeline_of_two_tensor_parallel_stages():
    first, second = mesh_of(ranks=[0, 1]), mesh_of(ranks=[2, 3])

    def run(stages):
        paddle.seed(0)
        model = nn.LayerList([nn.Sequential(perceptron(), nn.LayerNorm(3)), nn.Linear(3, 5)])
        if stages:
            dtx.shard_parameters(model[0], first, {"0.0.weight": [S(1)], "0.2.weight": [S(0)]})
            dtx.shard_parameters(model[1], second, {"weight": [S(1)]})
        stepper = adamw(model)
        for step in range(2):
            hidden = model[0](
                sharded(normal(step, 5, 6), first, R()) if stages else dense(normal(step, 5, 6))
            )
            logits = model[1](dtx.reshard(hidden, second, [R()]) if stages else hidden)
            F.cross_entropy(logits.reshape([-1, 5]), dense([0, 4, 2, 1, 1])).backward()
            stepper.step()
            stepper.clear_grad()
        return {key: value_of(p) for key, p in model[world.rank() // 2].named_parameters()}

    assert_same_run(run(True), run(False))


@needs_pir
@pytest.mark.parametrize("rows", [4, 5])
def test_a_program_with_convolutions_and_batch_norm(rows):
    def make():
        return nn.Sequential(nn.Conv2D(2, 3, 3), nn.BatchNorm2D(3), nn.ReLU(), nn.Flatten(), nn.Linear(12, 2))

    def on_rank():
        mesh, reference = mesh_of(), built(make)
        model = built(make, mesh)
        data = [(normal(step, rows, 2, 4, 4), normal(step, rows, 2)) for step in range(3)]

        def loss_at(step):
            return F.mse_loss(reference(dense(data[step][0])), dense(data[step][1]))

        expected = train(reference, optimizer.SGD(0.1, reference.parameters()), loss_at)
        batches = [[sharded(part, mesh, S(0)) for part in pair] for pair in data]
        program = to_static(model, batches, F.mse_loss, optimizer.SGD(0.1, model.parameters()))
        found = {f"loss {step}.0": program(*batch) for step, batch in enumerate(batches)}
        found |= {key: value_of(tensor) for key, tensor in program.state_dict("param").items()}
        assert_same_run(found, {key: value for key, value in expected.items() if ".grad" not in key})

    run_ranks(on_rank, 2)


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
@pytest.mark.parametrize("stage", [pytest.param(stage, marks=needs_stages) for stage in (1, 2, 3)])
@pytest.mark.on_ranks(3, timeout=60)
def test_a_head_of_one_output_under_the_stages(stage, name):
    def run(mesh):
        model = built(lambda: nn.Sequential(nn.Linear(6, 2), nn.Tanh(), nn.Linear(2, 1)), mesh)
        stepper = getattr(optimizer, name)(0.1, parameters=model.parameters())
        if mesh:
            stepper = dist.shard_optimizer(stepper, getattr(dist, f"ShardingStage{stage}")("x", mesh))
        return train(model, stepper, squared(model, mesh))

    assert_same_run(run(mesh_of()), run(None), 1e-3)


@pytest.mark.core
@pytest.mark.parametrize("name", ["Lamb", "AdamW"])
@pytest.mark.on_ranks(3, timeout=60)
def test_a_rank_with_an_empty_shard_takes_part_in_the_step(name):
    def run(mesh):
        model = built(lambda: nn.Linear(6, 2), mesh, {"weight": [S(1)]})
        stepper = getattr(optimizer, name)(0.1, parameters=model.parameters())
        found = train(model, stepper, squared(model, mesh))
        return found | {
            "powers": np.sort([local(x).item() for key, x in stepper.state_dict().items() if "pow" in key])
        }

    assert_same_run(run(mesh_of()), run(None), 1e-3)


@pytest.mark.core
@pytest.mark.on_ranks
def test_a_freed_gradient_is_none_and_its_parameter_is_skipped():
    def run(mesh):
        model = built(lambda: nn.LayerList([nn.Linear(6, 3), nn.Linear(6, 3)]), mesh, {"*.weight": [S(1)]})
        stepper = adamw(model)
        for step in range(4):
            squared(model[step % 2], mesh)(step).backward()
            stepper.step()
            stepper.clear_grad(set_to_zero=False)
            assert model[step % 2].weight.grad is None
        return {key: value_of(p) for key, p in model.named_parameters()}

    assert_same_run(run(mesh_of()), run(None))


@pytest.mark.parametrize("name", ["LSTM", "GRU", "SimpleRNN"])
@pytest.mark.on_ranks
def test_recurrent_layers(name):
    def run(mesh):
        model = built(lambda: getattr(nn, name)(6, 4), mesh)

        def loss_at(step):
            x = normal(step, 3, 5, 6)
            return model(sharded(x, mesh, S(0)) if mesh else dense(x))[0].square().mean()

        return train(model, optimizer.SGD(0.1, model.parameters()), loss_at)

    assert_same_run(run(mesh_of()), run(None))


@needs_pir
@pytest.mark.on_ranks
def test_a_dist_model_evaluates_without_dropout_and_says_that_it_cannot_predict():
    def make():
        return nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1D(6), nn.Dropout(0.5))

    model, reference, x = built(make, mesh_of()), built(make), normal(0, 4, 6)
    batch = [sharded(x, mesh_of(), S(0))] * 2
    program = to_static(model, [batch], F.mse_loss, optimizer.SGD(0.1, model.parameters()))
    program.eval(), reference.eval()
    assert_allclose(program(*batch), local(F.mse_loss(reference(dense(x)), dense(x))), 1e-5)
    assert model[2].training
    program.predict()
    with pytest.raises(dtx.DTensorError, match="cannot predict"):
        program(batch[0])
