"""shard_parameters, and materialize of a layer."""

import math
import os

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from paddle.nn import initializer as init
from scipy import stats
from support import MIB, R, S, local, mesh_of, peak_memory, placements_of, read_placements, whole

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext.runtime import memory, version, world
from paddle_dtensor_ext.testing import run_ranks

needs_paddle_3 = pytest.mark.skipif(
    version.NUMBERS < (3,), reason="this Paddle has no lazy sharding, and fewer initializer options"
)


class LazyOrthogonal(init.Initializer):
    """Paddle's Orthogonal ignores LazyGuard."""

    def forward(self, parameter, block=None):
        init.Orthogonal()(parameter)


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 6, weight_attr=init.Normal(0, 0.5))
        self.embed._padding_idx = -2  # before 3.3, Paddle's constructor refuses it under LazyGuard
        self.up = nn.Linear(6, 10, bias_attr=init.Uniform(1, 2))
        self.conv = nn.Conv2D(2, 5, 3, weight_attr=init.KaimingUniform())
        self.down = nn.Linear(10, 6, init.TruncatedNormal(), init.Assign(np.arange(6.0)))
        self.turn = nn.Linear(6, 6, LazyOrthogonal())
        self.head = nn.Embedding(11, 6)
        self.head.weight = self.embed.weight
        self.register_buffer("table", paddle.arange(8.0))


def lazily(make, *args, **kwargs):
    with paddle.LazyGuard():
        return make(*args, **kwargs)


def lazy_weight(shape, initializer, dtype="float32"):
    layer = nn.Layer()
    layer.weight = lazily(layer.create_parameter, shape, dtype=dtype, default_initializer=initializer)
    return layer


def values_of(layer):
    """The whole value of each tensor whose mesh has this rank."""
    state = layer.state_dict()
    return {name: whole(t) if t.is_dist() else local(t) for name, t in state.items() if memory.has_data(t)}


def dense_net():
    paddle.seed(7)
    return values_of(dtx.materialize(lazily(Net)))


def assert_same(found, expected):
    assert found
    for name, values in found.items():
        np.testing.assert_array_equal(values, expected[name], err_msg=name)


ROWS, COLUMNS = {"*.weight": "S0"}, {"*.weight": "S1", "*.bias": "P"}


@pytest.mark.core
@pytest.mark.parametrize(
    ("shape", "plan"),
    [
        *(((ranks,), plan) for ranks in (1, 2, 3, 4) for plan in (ROWS, COLUMNS)),
        ((2, 2), {"*.weight": "S1 S0", "table": "R S0"}),
    ],
)
def test_a_model_has_the_dense_bits_on_any_mesh(shape, plan):
    def build():
        os.environ["PADDLE_DTENSOR_ISA"] = ("portable", "avx2", "avx512")[world.rank() % 3]
        paddle.seed(7 + world.rank())
        placements = {pattern: read_placements(placed) for pattern, placed in plan.items()}
        return values_of(dtx.materialize(dtx.shard_parameters(lazily(Net), mesh_of(*shape), placements)))

    expected = dense_net()
    for found in run_ranks(build, math.prod(shape)):
        assert found.keys() == expected.keys()
        assert_same(found, expected)


@pytest.mark.core
def test_the_dense_model_follows_its_initializers():
    expected = dense_net()
    assert not expected["embed.weight"][9].any() and expected["embed.weight"][8].all()
    assert expected["down.bias"].tolist() == list(range(6))
    np.testing.assert_allclose(expected["turn.weight"] @ expected["turn.weight"].T, np.eye(6), atol=1e-5)


def test_pipeline_stages_hold_their_own_parameters_and_a_tied_weight_has_one_owner():
    def build():
        first, second = mesh_of(ranks=[0, 1]), mesh_of(ranks=[2, 3])
        plan = {
            "head.*": (second, [S(1)]),
            "embed.*": [S(0)],
            "down.*": (second, [S(0)]),
            "turn.*": (second, []),
        }
        paddle.seed(7)
        net = dtx.materialize(dtx.shard_parameters(lazily(Net), first, plan))
        assert net.head.weight is net.embed.weight
        assert net.head.weight.process_mesh.process_ids == [0, 1]
        return values_of(net), paddle.rand([1]).item()

    results, expected = run_ranks(build, 4), dense_net()
    for found, _ in results:
        assert_same(found, expected)
    assert sorted(results[3][0]) == ["down.bias", "down.weight", "turn.bias", "turn.weight"]
    assert not results[0][0].keys() & results[3][0].keys()
    assert {draw for _, draw in results} == {paddle.rand([1]).item()}


def by(shard, net):
    for layer in (net.embed, net.up, net.conv, net.down, net.turn):
        for name, parameter in layer.named_parameters():
            setattr(layer, name, shard(parameter, mesh_of(), [S(0)]))
    net.head.weight = net.embed.weight
    return net


def by_plan(net):
    return dtx.shard_parameters(net, mesh_of(), {"*.weight": [S(1)]})


def initialize_each(net):
    for parameter in net.parameters():
        parameter.initialize()
    return net


@needs_paddle_3
@pytest.mark.parametrize(
    ("shard", "initialize"),
    [
        pytest.param(lambda net: by(dist.shard_tensor, net), dtx.materialize, id="Paddle shards"),
        pytest.param(lambda net: by(dtx.shard_tensor, net), dtx.materialize, id="we shard"),
        pytest.param(lambda net: by_plan(by(dist.shard_tensor, net)), dtx.materialize, id="both shard"),
        pytest.param(by_plan, initialize_each, id="Paddle initializes"),
    ],
)
def test_it_does_not_matter_who_sharded_or_who_initializes(shard, initialize):
    def build():
        net = shard(lazily(Net))
        paddle.seed(7)
        return values_of(initialize(net))

    assert_same(run_ranks(build, 2)[1], dense_net())


def test_a_parameter_with_a_value_keeps_it_and_the_others_are_unaffected():
    def build():
        net = dtx.shard_parameters(lazily(Net), mesh_of(), {"*.weight": [S(0)]})
        dtx.set_value(net.up.weight, np.full((6, 10), 3, "float32"))
        paddle.seed(7)
        dtx.materialize(dtx.materialize(net))
        net.up.weight.initialize()
        return values_of(net)

    assert_same(run_ranks(build, 2)[1], dense_net() | {"up.weight": np.full((6, 10), 3)})


@pytest.mark.parametrize(
    "make",
    [
        lambda: init.Uniform(-0.5, 2),
        lambda: init.Normal(1, 3),
        lambda: init.TruncatedNormal(0, 0.02),
        lambda: init.TruncatedNormal(1, 1.5),
        init.XavierUniform,
        init.XavierNormal,
        lambda: init.XavierNormal(fan_in=3),
        init.KaimingUniform,
        lambda: init.KaimingNormal(negative_slope=0.7, nonlinearity="leaky_relu"),
        pytest.param(lambda: init.XavierUniform(gain=3.0), marks=needs_paddle_3),
        pytest.param(lambda: init.TruncatedNormal(1, 2, a=0.5, b=3), marks=needs_paddle_3),
        pytest.param(
            lambda: init.KaimingNormal(mode="fan_out"),
            marks=pytest.mark.skipif(version.NUMBERS < (3, 2), reason="this Paddle has no fan_out mode"),
        ),
    ],
    ids=[
        "Uniform",
        "Normal",
        "narrow TruncatedNormal",
        "wide TruncatedNormal",
        "XavierUniform",
        "XavierNormal",
        "fan_in",
        "KaimingUniform",
        "negative_slope",
        "gain",
        "bounds",
        "fan_out",
    ],
)
@pytest.mark.parametrize("shape", [[400, 100], [80, 40, 3, 3]])
def test_a_shard_is_distributed_as_paddles_dense_parameter(make, shape):
    paddle.seed(1)
    layer = dtx.shard_parameters(lazy_weight(shape, make()), mesh_of(4), {"weight": [S(0)]})
    ours = local(dtx.materialize(layer).weight).ravel()
    stock = paddle.create_parameter(shape, "float32", default_initializer=make()).numpy().ravel()
    assert stats.ks_2samp(ours, stock).pvalue > 1e-3


def test_replicas_agree_when_an_initializer_ignores_paddles_seed():
    class Noise(init.Normal):
        def forward(self, parameter, block=None):
            parameter.set_value(np.random.default_rng(world.rank()).random(parameter.shape, "float32"))

    def build():
        layer = dtx.shard_parameters(lazy_weight([5, 2], Noise()), mesh_of(2, 2), {"weight": [R(), S(0)]})
        return whole(dtx.materialize(layer).weight)

    for found in run_ranks(build, 4):
        np.testing.assert_array_equal(found, np.random.default_rng(0).random((5, 2), "float32"))


@pytest.mark.parametrize("shards", [True, False])
def test_init_chooses_an_initializer_a_value_or_the_parameters_own(shards):
    def rule(name, parameter):
        chosen = {"up.weight": init.Constant(4), "up.bias": np.arange(10, dtype="float32")}
        return (chosen | {"turn.weight": init.Orthogonal()}).get(name)

    def build():
        net = dtx.shard_parameters(lazily(Net), mesh_of(), {"up.*": [S(0)]}) if shards else lazily(Net)
        paddle.seed(7)
        return values_of(dtx.materialize(net, init=rule))

    expected = dense_net() | {"up.weight": np.full((6, 10), 4), "up.bias": np.arange(10)}
    assert_same(run_ranks(build, 2)[0], expected)


def test_a_value_from_init_whose_replicas_differ_is_refused_and_the_parameter_stays_lazy():
    def build():
        layer = dtx.shard_parameters(lazy_weight([3], init.Constant(2)), mesh_of(), {})
        with pytest.raises(dtx.DTensorError, match="for 'weight', .* differs between rank 0 and rank 1"):
            dtx.materialize(layer, init=lambda *_: np.full(3, world.rank(), "float32"))
        return local(dtx.materialize(layer).weight).tolist()

    assert run_ranks(build, 2) == [[2, 2, 2]] * 2


def test_a_value_that_paddle_gave_a_lazy_layer_survives_sharding_and_resharding():
    def build():
        layer = lazy_weight([2], init.Normal())
        layer.weight.set_value(np.array([3, 4], "float32"))
        dtx.shard_parameters(layer, mesh_of(ranks=[0]), {})
        dtx.shard_parameters(layer, mesh_of(), {"weight": [S(0)]})
        dtx.materialize(layer).weight.initialize()
        return local(layer.weight).tolist()

    assert run_ranks(build, 2, timeout=30) == [[3], [4]]


@needs_paddle_3
@pytest.mark.parametrize("then", ["materialize", "shard_parameters"])
def test_a_rank_with_an_empty_shard_knows_that_paddle_loaded_the_parameter(then):
    values = np.arange(6, dtype="float32").reshape(2, 3)

    def on_rank():
        layer = lazily(nn.Linear, 2, 3, weight_attr=LazyOrthogonal(), bias_attr=False)
        layer.weight.set_value(values)
        layer.weight = dist.shard_tensor(layer.weight, mesh_of(), [S(0)])
        if then == "shard_parameters":
            dtx.shard_parameters(layer, mesh_of(), {"weight": [S(1)]})
        dtx.materialize(layer)
        assert whole(layer.weight).tolist() == values.tolist()

    run_ranks(on_rank, 3, timeout=15)


def test_an_initializer_that_calls_another_runs_inside_lazy_guard_too():
    class Nested(init.Initializer):
        def forward(self, parameter, block=None):
            init.Constant(5)(parameter)

    layer = lazy_weight([2], Nested())
    with paddle.LazyGuard():
        dtx.materialize(layer)
        assert not memory.has_data(nn.Linear(2, 2).weight)
    assert local(layer.weight).tolist() == [5, 5]


def test_materialize_refuses_bad_input_before_it_fills_anything():
    net = nn.Sequential(lazily(nn.Linear, 2, 2), lazy_weight([3], init.Assign(np.ones(4))))
    with pytest.raises(dtx.DTensorError, match=r"materialize: for '1.weight', Assign holds shape \[4\]"):
        dtx.materialize(net)
    assert not memory.has_data(net[0].weight)
    with pytest.raises(dtx.DTensorError, match="expected a Layer or an optimizer"):
        dtx.materialize(net[0].weight)
    with pytest.raises(dtx.DTensorError, match="for '0.weight', .*shape"):
        dtx.materialize(net, init=lambda name, parameter: np.ones(1, "float32"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_materialize_needs_only_the_shards_memory(dtype):
    def build():
        dtx.materialize(lazy_weight([2], init.Normal()))
        with peak_memory() as peak:
            layer = lazy_weight([8192, 8192], init.TruncatedNormal(), dtype)
            dtx.materialize(dtx.shard_parameters(layer, mesh_of(), {"weight": [S(1)]}))
        return peak.bytes, local(layer.weight).nbytes

    for used, shard in run_ranks(build, 2):
        assert 0.9 * shard < used <= 1.1 * shard + 16 * MIB


def test_rank_0_of_1024_creates_its_part_of_70_billion_parameters():
    def block():
        shapes = [(8192, 8192), (8192, 1024), (8192, 1024), (8192, 8192), (8192, 57344), (28672, 8192)]
        return nn.LayerList([*(nn.Linear(*shape, bias_attr=False) for shape in shapes), nn.LayerNorm(8192)])

    def build():
        paddle.set_default_dtype("bfloat16")
        dtx.materialize(lazy_weight([2], init.Normal()))
        with peak_memory() as peak:
            model = lazily(lambda: nn.LayerList([nn.Embedding(256000, 8192), *(block() for _ in range(80))]))
            dtx.materialize(dtx.shard_parameters(model, mesh_of(1024), {"*": [S(0)]}))
        assert all(map(memory.has_data, model.parameters()))
        return peak.bytes, sum(math.prod(p.shape) for p in model.parameters())

    ((used, count),) = run_ranks(build, 1)
    assert count > 70e9
    assert used <= 1.1 * count * 2 / 1024 + 16 * MIB


def test_sharding_keeps_values_ties_buffers_and_settings():
    def check():
        paddle.seed(0)
        net, decay = Net(), paddle.regularizer.L2Decay(0.5)
        attr = paddle.ParamAttr(learning_rate=0.25, regularizer=decay, trainable=False, need_clip=False)
        net.up = nn.Linear(6, 10, attr)
        net.register_buffer("same_table", net.table, persistable=False)
        net.conv.bias = dtx.shard_tensor(net.conv.bias, mesh_of(), [S(0)])
        expected, copied = values_of(net), dtx.shard_tensor(net.up.weight, mesh_of(), [S(0)])
        dtx.shard_parameters(net, mesh_of(), {"head.weight": [S(0)], "up.w*": [S(-1)], "table": [S(0)]})
        assert values_of(net).keys() == expected.keys()
        assert_same(values_of(net), expected)
        assert net.embed.weight is net.head.weight and net.table is net.same_table
        for weight in (net.up.weight, copied):
            assert not weight.trainable and not weight.need_clip
            assert weight.regularizer._coeff == 0.5 and weight.optimize_attr["learning_rate"] == 0.25
        return {name: placements_of(tensor) for name, tensor in net.state_dict().items()}

    found = run_ranks(check, 2)[1]
    rows = dict.fromkeys(["table", "embed.weight", "head.weight", "conv.bias"], "[Shard(0)]")
    assert found == dict.fromkeys(found, "[Replicate()]") | rows | {"up.weight": "[Shard(1)]"}


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"up.weight": [S(0)], "up.wieght": [S(0)]}, "'up.wieght' matches no .*'up.weight'"),
        ({"up.*": [S(0)], "*.weight": [S(1)]}, r"'up.\*' and '\*.weight' conflict over 'up.weight'"),
        ({"embed.*": [S(0)], "head.*": [S(1)]}, "'embed.weight' and 'head.weight', which are tied"),
        ({"up.*": [S(1)]}, r"for 'up.bias', matched by 'up.\*'"),
        ({"up.*": S(0)}, "Pass a list with one per mesh axis"),
        ([S(0)], "Pass a dict"),
    ],
)
def test_a_bad_plan_is_refused_by_name_and_changes_nothing(plan, message):
    net = Net()
    with pytest.raises(dtx.DTensorError, match=f"^shard_parameters: .*{message}"):
        dtx.shard_parameters(net, mesh_of(2), plan)
    assert not any(tensor.is_dist() for tensor in net.state_dict().values())
