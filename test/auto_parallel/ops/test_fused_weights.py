"""Operators and training with `Shard(dim, split_factor=k)`. test_conformance.py has every other call."""

import conformance
import numpy as np
import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
import pytest
from fused import Block, block_plan, needs_split_factor
from models import adamw, assert_same_run, train, value_of
from numpy.testing import assert_allclose, assert_array_equal
from paddle.distributed.fleet.utils import recompute
from support import S, dense, local, mesh_of, placements_of, read_placements, sharded, whole

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext.params import optimizers

pytestmark = needs_split_factor

X = np.random.default_rng(0).normal(size=(3, 5, 48)).astype("float32")
# A call on `x`, the factor of its last dim, and the placement of the first result on that axis.
STAYS = [
    ("x.chunk(3, -1)", 3, "Shard(2)"),
    ("paddle.split(x, 2, 2)", 4, "Shard(2, split_factor=2)"),
    ("paddle.split(x, [32, -1, 8], -1)", 6, "Shard(2, split_factor=4)"),
    ("x[..., 16:32], x[:, 1, -16:]", 3, "Shard(2)"),
    ("x[:, None, 2:, :32]", 3, "Shard(3, split_factor=2)"),
    ("paddle.slice(x, [1, 2], [1, 24], [4, 1000])", 2, "Shard(2)"),
    ("x.reshape([0, 0, 3, 4, 4]).unbind(2)", 3, "Shard(2)"),
    ("x.reshape([3, 5, 3, -1])[:, :, 1]", 3, "Shard(2)"),
    ("x.reshape([3, 5, 12, 4]).split(3, 2)", 3, "Shard(2)"),
    ("x.reshape([3, 5, 6, 8]).transpose([0, 2, 1, 3])", 3, "Shard(1, split_factor=3)"),
    ("x.reshape([3, 5, 12, 4]).flatten(2)", 3, "Shard(2, split_factor=3)"),
    ("x.unflatten(-1, [3, 2, 8])", 3, "Shard(3)"),
    ("paddle.incubate.nn.functional.swiglu(x)", 2, "Shard(2)"),
    ("(F.gelu(x) * x + 1).astype('float64').chunk(2, 1 + 1)", 2, "Shard(2)"),
]
# These cut inside a part, or leave a rank no whole rows.
MOVES = [
    "x.chunk(2, -1)",
    "paddle.split(x, [8, 40], -1)",
    "x[..., 3:20], x[..., ::2], x[..., 7], x[..., 32:16]",
    "x.reshape([3, 5, 3, 1, 16]), x.reshape([3, 5, 2, 24]), x.reshape([3, -1]), x.reshape([45, 16])",
    "paddle.incubate.nn.functional.swiglu(x)",
    "F.softmax(x), x.argmax(-1), x.topk(4)[1], x.cumsum(-1)",
]


def compared(call, words):
    """Runs it against dense Paddle, and returns the first result and what its forward moved."""
    x = dtx.shard_tensor(X, mesh_of(2, 2), read_placements(words))
    expected, gradients = conformance.run(call, {"x": dense(X)}, True)
    found, own_gradients = conformance.run(call, {"x": x}, True)
    for pair in [*zip(found, expected, strict=True), (own_gradients["x"], gradients["x"])]:
        conformance.compare(*pair, call)
    for _ in range(2):  # the second takes the remembered route
        with dtx.trace() as moved:
            found, _ = conformance.run(call, {"x": x.detach()}, False)
        conformance.compare(found[0], expected[0], call)
    return found[0], moved


@pytest.mark.parametrize("other", ["R", "S0", "P"])
@pytest.mark.parametrize(("call", "factor", "placement"), STAYS)
@pytest.mark.on_ranks(4)
def test_taking_the_parts_apart_moves_nothing(call, factor, placement, other):
    result, moved = compared(call, f"{other} S2/{factor}")
    assert placements_of(result).endswith(f", {placement}]")
    if other != "P" or ("gelu" not in call and "swiglu" not in call):
        assert not moved.events


@pytest.mark.parametrize("words", ["R S2/3", "S0 S2/3", "S2 S2/3", "S1 S2/5"])
@pytest.mark.parametrize("call", MOVES)
@pytest.mark.on_ranks(4)
def test_other_cuts_equal_dense(call, words):
    compared(call, words)


@pytest.mark.on_ranks(3)
def test_a_rank_outside_the_mesh_learns_the_shapes_of_the_parts():
    for call, factor, placement in STAYS:
        x = dtx.shard_tensor(X, mesh_of(2), read_placements(f"S2/{factor}"))
        (found, *_), _ = conformance.run(call, {"x": x}, True)
        (expected, *_), _ = conformance.run(call, {"x": dense(X)}, False)
        assert (list(found.shape), placements_of(found)) == (list(expected.shape), f"[{placement}]")


@pytest.mark.on_ranks(2)
def test_a_write_to_one_part_reaches_the_fused_tensor():
    x, expected = sharded(X, mesh_of(), S(2, split_factor=3)), X.copy()
    keys = x[..., 16:32]
    keys.scale_(2.0)
    x[..., 40:] = 1.0
    expected[..., 16:32] *= 2
    expected[..., 40:] = 1
    assert_array_equal(whole(x), expected)
    x.scale_(0.5)
    assert_array_equal(whole(keys), X[..., 16:32])


@pytest.mark.on_ranks(2)
def test_random_operators_draw_what_they_draw_on_any_layout():
    def draws(placements):
        paddle.seed(2)
        x = dtx.shard_tensor(X, mesh_of(), placements)
        return [whole(each) for each in (F.dropout(x, 0.4), paddle.bernoulli(x.tanh().abs()), x.uniform_())]

    assert_array_equal(draws([S(2, split_factor=3)]), draws([]))


@pytest.mark.on_ranks(2)
def test_a_norm_of_a_fused_tensor_moves_only_summaries():
    x = sharded(X, mesh_of(), S(2, split_factor=3))
    with dtx.trace() as moved:
        norm = paddle.linalg.vector_norm(x)
    assert_allclose(norm.item(), np.linalg.norm(X.ravel()), 1e-5)
    assert moved.bytes <= 16


class Doubled(paddle.autograd.PyLayer):
    """Its gradient comes back in other placements."""

    @staticmethod
    def forward(ctx, x, words):
        ctx.words = words
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return dtx.reshard(gradient * 2, mesh_of(2, 2), read_placements(ctx.words))


@pytest.mark.parametrize("is_leaf", [True, False])
@pytest.mark.parametrize(
    "arrives", ["R S2/3", "P S2/3", "S0 S2/3", "R S2", "R S2/2", "S2/3 R", "S1 R", "S2 S2/3"]
)
@pytest.mark.parametrize("words", ["R S2/3", "S2 S2/3", "S0 S2/5"])
@pytest.mark.on_ranks(4)
def test_gradients_add_up_whatever_placements_they_arrive_in(words, arrives, is_leaf):
    x = dtx.shard_tensor(X, mesh_of(2, 2), read_placements(words), stop_gradient=False)
    for _ in range(2):
        y = x if is_leaf else x * 1.0
        (
            (Doubled.apply(y, arrives) * dense(X)).sum() + y.square().sum() + y.cumsum(-1)[..., 0].sum()
        ).backward()
    assert_allclose(whole(x.grad), 2 * (4 * X + (np.arange(48) == 0)), 1e-5, 1e-5)


@pytest.mark.parametrize("words", ["R S2/3", "S0 S2/5"])
@pytest.mark.on_ranks(4)
def test_a_master_gradient_keeps_its_order(words):
    x = dtx.shard_tensor(X.astype("float16"), mesh_of(2, 2), read_placements(words), stop_gradient=False)
    (x.astype("float32") * dense(X)).sum().backward()
    paddle.base.core.eager.set_master_grads([x])  # as `amp.decorate(master_grad=True)` does after a backward
    assert_array_equal(whole(x.grad), X.astype("float16").astype("float32"), strict=True)


@pytest.mark.on_ranks(2)
def test_a_recomputed_block_gets_the_dense_gradients():
    def gradients(mesh):
        model, _, _ = run(mesh, block_plan())
        x = sharded(X[..., :16], mesh, grad=True) if mesh else dense(X[..., :16], grad=True)
        fused = recompute(model.qkv, x)
        (
            recompute(model, x).square().sum()
            + recompute(lambda each: each.tanh(), fused).sum()
            + fused.sin().sum()
        ).backward()
        return {key: value_of(p.grad) for key, p in [*model.named_parameters(), ("x", x)]}

    assert_same_run(gradients(mesh_of()), gradients(None))


def run(mesh, plan=None, stage=0):
    paddle.seed(0)
    model = dtx.shard_parameters(Block(), mesh, plan) if mesh else Block()
    optimizer = adamw(model)
    if stage:
        optimizer = dist.shard_optimizer(optimizer, getattr(dist, f"ShardingStage{stage}")("x", mesh))

    def loss_at(step):
        batch = np.random.default_rng(step).normal(size=(4, 5, 16)).astype("float32")
        x = sharded(batch, mesh, *[S(0)] * (mesh.ndim - 1)) if mesh else dense(batch)
        return model(x).square().mean()

    return model, optimizer, loss_at


@pytest.mark.on_ranks(2)
def test_a_block_with_fused_weights_trains_as_dense_and_only_adds_up_activations():
    model, optimizer, loss_at = run(mesh_of(), block_plan())
    assert_same_run(train(model, optimizer, loss_at), train(*run(None)))
    with dtx.trace() as moved:
        loss_at(0).backward()
        optimizer.step()
    assert {event.collective for event in moved.events} == {"all_reduce"}
    assert {tuple(event.shape) for event in moved.events if event.bytes > 64} == {(4, 5, 16)}
    moment = optimizers.state_of(optimizer, model.qkv.weight)["moment1"]
    assert placements_of(moment) == "[Shard(1, split_factor=3)]" and local(moment).shape == (16, 24)


@pytest.mark.parametrize(("installs", "stage"), [(False, n) for n in range(4)] + [(True, 1), (True, 3)])
@pytest.mark.on_ranks(4)
def test_fused_weights_train_under_data_parallelism_and_the_sharding_stages(stage, installs):
    if installs:
        dtx.install()
    model, optimizer, loss_at = run(mesh_of(2, 2), block_plan("R"), stage)
    assert_same_run(train(model, optimizer, loss_at), train(*run(None)))
    assert placements_of(model.qkv.weight).endswith("Shard(1, split_factor=3)]")
    assert local(optimizers.state_of(optimizer, model.qkv.weight)["moment1"]).shape == (
        8 if stage else 16,
        24,
    )
