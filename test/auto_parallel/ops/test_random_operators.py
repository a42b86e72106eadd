"""Random operators give the same values on any mesh, whatever each rank's own generator holds."""

import numpy as np
import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
import pytest
from conformance import SCOPE
from models import adamw, value_of
from numpy.testing import assert_allclose
from paddle import nn
from paddle.distributed.fleet.utils import recompute
from programs import batches, needs_pir, to_static
from scipy import stats
from support import R, S, dense, local, mesh_of, placements_of, read_placements, sharded, whole

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext import dtypes
from paddle_dtensor_ext.fill import draws
from paddle_dtensor_ext.ops import gate
from paddle_dtensor_ext.runtime import devices, world
from paddle_dtensor_ext.testing import run_ranks

HALVES = np.full((5, 8), 0.5, "float32")
DRAWS = [
    "F.dropout(x)",
    "paddle.nn.Dropout(0.3, mode='downscale_in_infer')(x)",
    "F.dropout(x, axis=1)",
    "F.dropout2d(x.reshape([5, 8, 1, 1]))",
    "F.alpha_dropout(x)",
    "F.scaled_dot_product_attention(*[x.cumsum(0).reshape([1, 5, 4, 2])] * 3, dropout_p=0.5)",
    "paddle.bernoulli(x)",
    "paddle.multinomial(x, 3)",
    "paddle.poisson(x * 8)",
    "paddle.normal(x, x)",
    "paddle.distribution.Normal(x, x).rsample()",
    "paddle.distribution.Uniform(x, x * 2).sample([1])",
    "F.gumbel_softmax(x)",
    "F.rrelu(-x)",
    "x.uniform_()",
    "x.normal_()",
    "x.exponential_()",
    "x.bernoulli_()",
    "x.cauchy_()",
    "x.geometric_(0.3)",
    "paddle.randint_like(x, 100)",
    "paddle.rand_like(x)",
    "paddle.randn_like(x)",
    *(
        f"(paddle.nn.initializer.{name}(x), x)[1]"
        for name in (
            "Normal()",
            "Uniform()",
            "TruncatedNormal()",
            "XavierUniform()",
            "KaimingNormal()",
            "Orthogonal()",
        )
    ),
]


def exists(call):
    try:
        eval(call, SCOPE | {"x": dense(HALVES)})
    except Exception:
        return False
    return True


def drawn(call, mesh, placed):
    paddle.seed(7 + world.rank())
    x = sharded(HALVES, mesh, *read_placements(placed))
    results = [eval(call, SCOPE | {"x": x}) for _ in range(2)]
    assert x.placements == read_placements(placed)
    return results[1], eval(call, SCOPE | {"x": x.clone()})


@pytest.mark.core
@pytest.mark.parametrize("call", DRAWS)
@pytest.mark.on_ranks(4)
def test_a_draw_ignores_the_mesh_and_replicas_agree(call):
    if not exists(call):
        assert paddle.__version__ < "3.3"
        return
    replica, later = drawn(call, mesh_of(), "R")
    everyones = whole(dtx.dtensor_from_local(dense(local(replica)[None]), mesh_of(), [S(0)]))
    assert (everyones == local(replica)).all() and (local(later) != local(replica)).any()
    for mesh, placed in ((mesh_of(), "S0"), (mesh_of(2, 2), "S1 S0"), (mesh_of(2, 2), "P S1")):
        assert_allclose(whole(drawn(call, mesh, placed)[0]), local(replica), 1e-5, 1e-6, err_msg=placed)


@pytest.mark.on_ranks
def test_shards_get_masks_of_their_own_without_communication():
    paddle.seed(0)
    x = sharded(np.ones((400, 100)), mesh_of(), S(0), grad=True)
    with dtx.trace() as moved:
        result = F.dropout(x, 0.25)
    result.sum().backward()
    values = whole(result)
    assert moved.bytes == 0 and placements_of(result) == "[Shard(0)]"
    assert_allclose(np.unique(values), [0, 4 / 3], 1e-6)
    assert stats.binomtest(int((values == 0).sum()), values.size, 0.25).pvalue > 1e-3
    assert abs(np.corrcoef(values[:200].ravel(), values[200:].ravel())[0, 1]) < 0.03
    assert whole(x.grad).tolist() == values.tolist()


@pytest.mark.parametrize(
    ("call", "law", "parameters"),
    [
        ("x.uniform_(-2, 3)", "uniform", (-2, 5)),
        ("x.normal_(1, 2)", "norm", (1, 2)),
        ("x.exponential_(4)", "expon", (0, 0.25)),
        ("(paddle.nn.initializer.Normal(3, 0.5)(x), x)[1]", "norm", (3, 0.5)),
    ],
)
@pytest.mark.on_ranks
def test_draws_follow_their_laws(call, law, parameters):
    paddle.seed(0)
    values = whole(eval(call, SCOPE | {"x": sharded(np.ones((101, 50)), mesh_of(), S(0))}))
    assert stats.kstest(values.ravel(), getattr(stats, law)(*parameters).cdf).pvalue > 1e-3


@pytest.mark.on_ranks
def test_an_initializer_fills_a_parameter_in_its_layout():
    layer = dtx.shard_parameters(nn.Linear(4, 4), mesh_of(), {"weight": [S(0)]})
    nn.initializer.Normal()(layer.weight)
    assert placements_of(layer.weight) == "[Shard(0)]" and len(np.unique(whole(layer.weight))) == 16
    nn.initializer.Constant(2)(layer.weight)
    assert placements_of(layer.weight) == "[Shard(0)]" and (whole(layer.weight) == 2).all()


@pytest.mark.on_ranks
def test_seeding_another_generator_leaves_the_draws_alone():
    paddle.seed(3)
    x = sharded(HALVES, mesh_of(), S(0))
    first = whole(F.dropout(x))
    paddle.base.core.Generator().manual_seed(3)
    assert (whole(F.dropout(x)) != first).any()


def network(mesh):
    paddle.seed(0)
    with paddle.LazyGuard():
        model = nn.Sequential(nn.Linear(4, 7), nn.Dropout(0.5), nn.Tanh(), nn.Linear(7, 4))
    return dtx.materialize(dtx.shard_parameters(model, mesh, {"0.weight": [S(1)], "3.weight": [S(0)]}))


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.on_ranks
def test_recompute_replays_the_masks(reentrant):
    def gradients(call):
        model, x = network(mesh_of()), sharded(HALVES[:, :4], mesh_of(), R(), grad=True)
        call(model, call(model, x)).square().sum().backward()
        return whole(model[0].weight.grad), whole(F.dropout(x))

    found = gradients(lambda model, x: recompute(model, x, use_reentrant=reentrant))
    for ours, expected in zip(found, gradients(lambda model, x: model(x)), strict=True):
        assert_allclose(ours, expected, atol=1e-6)


def test_a_run_with_dropout_resumes_on_another_mesh(tmp_path):
    def run(resumes):
        model = network(mesh_of())
        state, losses = {"model": model, "optimizer": adamw(model)}, []
        if resumes:
            dtx.checkpoint.load(state, tmp_path / "saved")
        for step, (x, labels) in list(enumerate(batches(4, mesh_of())))[2 * resumes :]:
            losses.append(F.mse_loss(model(x), labels))
            losses[-1].backward(), state["optimizer"].step(), state["optimizer"].clear_grad()
            if step == 1:
                dtx.checkpoint.save(state, tmp_path / "saved")
        return [loss.item() for loss in losses[-2:]]

    unbroken = run_ranks(run, 2, args=(False,))[0]
    assert_allclose(run_ranks(run, 3, args=(True,)), [unbroken] * 3, 1e-5)


class Noisy(nn.Layer):
    def __init__(self, recomputes):
        super().__init__()
        self.inner, self.recomputes = network(mesh_of()), recomputes

    def forward(self, x):
        x = recompute(self.inner, x) if self.recomputes else self.inner(x)
        return F.rrelu(x) + paddle.bernoulli(paddle.full_like(x, 0.5))


@needs_pir
@pytest.mark.parametrize("recomputes", [False, True])
def test_a_program_draws_what_dygraph_mode_draws(recomputes):
    def on_rank():
        data, reference = batches(3, mesh_of()), Noisy(False)
        stepper, expected = adamw(reference), []
        paddle.seed(world.rank())
        for x, labels in data:
            expected.append(F.mse_loss(reference(x), labels))
            expected[-1].backward(), stepper.step(), stepper.clear_grad()
        model = Noisy(recomputes)
        strategy = dist.Strategy({"recompute": {"enable": recomputes}})
        program = to_static(model, data, F.mse_loss, adamw(model), strategy)
        paddle.seed(world.rank())
        assert_allclose([program(*batch) for batch in data], list(map(value_of, expected)), 1e-5)

    run_ranks(on_rank, 2)


@pytest.mark.core
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("p", [0.0, 0.3, 1.0])
@pytest.mark.on_ranks(3)
def test_dropout_keeps_the_elements_whose_uniform_value_is_at_least_p(p, dtype):
    values = np.random.default_rng(0).standard_normal((2, 37)).astype(dtypes.BY_NAME[dtype])
    values[:, ::5] = np.inf
    wide = values.astype("float64" if dtype == "float64" else "float32")
    for placed in ("S0", "S1"):
        x = dtx.shard_tensor(values, mesh_of(), read_placements(placed))
        paddle.seed(1)
        keeps = whole(dtx.shard_tensor(wide.astype("f4"), mesh_of(), [R()]).uniform_(0.0, 1.0)) >= np.float32(
            p
        )
        paddle.seed(1)
        found = paddle._C_ops.dropout(x, None, p, False, "upscale_in_train", 0, False)
        expected = np.where(keeps, wide * wide.dtype.type(1 / (1 - p) if p < 1 else 1), 0).astype(
            values.dtype
        )
        assert whole(found[0] if isinstance(found, tuple) else found).tobytes() == expected.tobytes()


@pytest.mark.on_ranks
def test_dropout_has_a_second_derivative_and_one_route_for_all_keys():
    x = sharded(np.full((5, 8), 3), mesh_of(), S(0), grad=True)
    dropped = F.dropout(x)
    (first,) = paddle.grad((dropped * dropped).sum(), x, create_graph=True)
    (second,) = paddle.grad(first.sum(), x)
    assert whole(second).tolist() == (8 * (whole(dropped) != 0)).tolist()
    known = len(gate.routes)
    F.dropout(x)
    assert len(gate.routes) == known


def test_seeding_on_a_gpu_asks_for_that_gpus_generator(monkeypatch):
    generators = [object(), object()]
    monkeypatch.setattr(devices, "current", lambda: devices.Device(devices._GPU, 1))
    monkeypatch.setattr(paddle.base.core, "default_cuda_generator", generators.__getitem__)
    assert [draws._is_default(generator) for generator in generators] == [False, True]
