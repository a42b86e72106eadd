"""The corners of local_map, with default settings."""

import functools
import os
import sys
import types
import warnings
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
import pytest
from numpy.testing import assert_allclose
from paddle import nn
from paddle.base import core
from paddle.distributed.fleet.utils import recompute
from programs import building, fed, needs_pir
from support import P, R, S, dense, local, mesh_of, sharded, whole

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext import collectives
from paddle_dtensor_ext.comm import control
from paddle_dtensor_ext.runtime import version, world
from paddle_dtensor_ext.testing import run_ranks

pytestmark = pytest.mark.core
ROWS = np.arange(8, dtype="float32").reshape(4, 2)


def everyones(tensor):
    return whole(dtx.dtensor_from_local(dense(local(tensor)[None]), mesh_of(), [S(0)]))


@pytest.mark.parametrize("kind", ["tensor", "layer"])
@pytest.mark.on_ranks
def test_what_trains_and_is_closed_over_is_refused(kind):
    w = dense(np.ones((2, 1), "float32"), grad=True)
    apply = nn.Linear(2, 1) if kind == "layer" else lambda x: x @ w
    with pytest.raises(dtx.DTensorError, match="Pass it in"):
        dtx.local_map(lambda x: apply(x).sum(), [[P()]])(sharded(ROWS, mesh_of(), S(0)))


@pytest.mark.on_ranks
def test_it_is_also_refused_when_it_starts_to_train_later_and_allowed_where_no_rank_differs():
    w, x = dense(np.ones((2, 1), "float32")), sharded(ROWS, mesh_of(), S(0), grad=True)
    mapped = dtx.local_map(lambda x: (x @ w).sum(), [[P()]])
    for _ in range(70):
        mapped(x)
    w.stop_gradient = False
    for argument in (x, x.detach(), x.detach()):
        with pytest.raises(dtx.DTensorError, match="Pass it in"):
            mapped(argument)
    dtx.local_map(lambda x: (x @ w).sum(), [[R()]])(sharded(ROWS, mesh_of(), R())).backward()
    assert local(w.grad).tolist() == [[12], [16]]


@needs_pir
@pytest.mark.on_ranks
def test_what_trains_and_is_closed_over_is_refused_in_a_program():
    with building(), pytest.raises(dtx.DTensorError, match="Pass it in"):
        w = paddle.create_parameter([2, 1], "float32")
        dtx.local_map(lambda x: (x @ w).sum(), [[P()]])(fed("x", ROWS, mesh_of(), [S(0)]))


@pytest.mark.parametrize(
    ("placed", "function"), [(0, "x.sum()"), (None, "x + dist.get_rank()"), (0, "x[0] > 1")]
)
@pytest.mark.on_ranks
def test_a_replicated_output_that_differs_raises(placed, function):
    x = sharded(ROWS, mesh_of(), R() if placed is None else S(placed))
    mapped = dtx.local_map(lambda x: eval(function, {"x": x, "dist": dist}), [[R()]])
    with pytest.raises(
        dtx.DTensorError, match="output 0 is placed Replicate .* rank 0 and rank 1. Place it Partial"
    ):
        mapped(x)


@needs_pir
@pytest.mark.on_ranks
def test_a_replicated_output_that_differs_raises_in_a_program():
    with building() as program, pytest.raises(dtx.DTensorError, match="output 0 is placed Replicate"):
        total = dtx.local_map(paddle.sum, [[R()]])(fed("x", ROWS, mesh_of(), [S(0)]))
        dtx.static.run(program, {"x": ROWS}, [total])


@pytest.mark.on_ranks
def test_outputs_that_differ_by_rounding_or_hold_infinities_pass_and_later_calls_exchange_nothing():
    exchanges, exchange = [], control._exchange
    control._exchange = lambda *args: exchanges.append(args) or exchange(*args)
    x = sharded([[1, -np.inf], [np.nan, 3]], mesh_of(), R(), grad=True)
    mapped = dtx.local_map(lambda x: x * (1 + 1e-6 * world.rank()), [[R()]])
    mapped(x).sum().backward()
    first = len(exchanges)
    for _ in range(9):
        mapped(x).sum().backward()
    assert 0 < first == len(exchanges)


@pytest.mark.on_ranks
def test_batch_norm_on_a_split_batch_that_updates_replicated_buffers_raises():
    buffers = [sharded([value] * 2, mesh_of(), R()) for value in (0, 1, 1, 0)]
    mapped = dtx.local_map(lambda x, *rest: F.batch_norm(x, *rest, training=True), [[S(0)]])
    with pytest.raises(dtx.DTensorError, match="argument 1 is placed Replicate.*batch_norm"):
        mapped(sharded(ROWS, mesh_of(), S(0)), *buffers)


@pytest.mark.on_ranks
def test_even_pieces_are_verified_at_the_first_call():
    result = dtx.local_map(paddle.tanh, [[S(0)]], out_shapes="even")(sharded(ROWS[:3], mesh_of(), S(0)))
    assert list(result.shape) == [3, 2]


@pytest.mark.parametrize("seeded_apart", [False, True])
@pytest.mark.parametrize("draw", ["F.dropout(x)", "x + paddle.randn(x.shape)", "x.clone().uniform_()"])
@pytest.mark.on_ranks
def test_draws_differ_between_shards_and_agree_between_replicas(draw, seeded_apart):
    def function(x):
        return eval(draw, {"x": x, "F": F, "paddle": paddle})

    paddle.seed(world.rank() * seeded_apart)
    before = core.default_cpu_generator().get_state()
    outside = local(paddle.rand([4])).tolist()
    core.default_cpu_generator().set_state(before)
    dtx.local_map(function, [[S(0)]])(sharded(np.ones((3, 32)), mesh_of(), S(0)))
    halves = [
        whole(dtx.local_map(function, [[S(0)]])(sharded(np.ones((2, 32)), mesh_of(), S(0)))) for _ in range(2)
    ]
    assert len({row.tobytes() for each in halves for row in each}) == 4
    for _ in range(3):
        first, second = everyones(dtx.local_map(function, [[R()]])(sharded(np.ones((2, 32)), mesh_of(), R())))
        assert first.tolist() == second.tolist() and len(np.unique(first)) > 1
    assert local(paddle.rand([4])).tolist() == outside


@pytest.mark.on_ranks(4)
def test_draws_are_equal_along_one_axis_and_differ_along_another():
    x = sharded(np.ones((2, 32)), mesh_of(2, 2), S(0), R())
    masks = everyones(dtx.local_map(F.dropout, [[S(0), R()]])(x)).tolist()
    assert masks[0] == masks[1] != masks[2] == masks[3]


@pytest.mark.on_ranks
def test_a_draw_on_one_rank_alone_leaves_the_ranks_in_step():
    x = sharded(np.ones((2, 32)), mesh_of(), S(0))
    dtx.local_map(lambda x: F.dropout(x) if collectives.axis_index("x") else x, [[S(0)]])(x)
    first, second = everyones(F.dropout(dtx.reshard(x, mesh_of(), [R()])))
    assert first.tolist() == second.tolist()


@pytest.mark.parametrize("where", ["inside", "around"])
@pytest.mark.on_ranks
def test_recompute_replays_the_draws(where):
    x = sharded(np.ones((2, 32)), mesh_of(), S(0), grad=True)
    inner = (lambda x: recompute(F.dropout, F.dropout(x))) if where == "inside" else F.dropout
    mapped = dtx.local_map(inner, [[S(0)]])
    result = mapped(x) if where == "inside" else recompute(mapped, x)
    later = mapped(x)
    result.sum().backward()
    assert whole(x.grad).tolist() == whole(result).tolist() != whole(later).tolist()


def test_draws_go_on_after_a_resume(tmp_path):
    def run(resumes):
        paddle.seed(5 * resumes)
        layer = dtx.shard_parameters(nn.Linear(2, 2), mesh_of(), {})
        state = {"model": layer, "optimizer": paddle.optimizer.SGD(parameters=layer.parameters())}
        mapped, x = dtx.local_map(F.dropout, [[S(0)]]), sharded(np.ones((2, 32)), mesh_of(), S(0))
        if not resumes:
            mapped(x)
        (dtx.checkpoint.load if resumes else dtx.checkpoint.save)(state, tmp_path / "saved")
        return whole(mapped(x)).tolist()

    assert run_ranks(run, 2, args=(False,)) == run_ranks(run, 2, args=(True,))


@needs_pir
@pytest.mark.on_ranks
def test_draws_in_a_program_differ_between_shards_and_agree_between_replicas():
    paddle.seed(world.rank())
    ones = np.ones((2, 32), "float32")
    with building() as program:
        results = [
            dtx.local_map(F.dropout, [[p]])(fed(f"x{at}", ones, mesh_of(), [p]))
            for at, p in enumerate((S(0), R()))
        ]
    (split, replica), (again, _) = (
        dtx.static.run(program, {"x0": ones, "x1": ones}, results) for _ in range(2)
    )
    assert len({row.tobytes() for row in (*whole(split), *whole(again))}) == 4
    assert everyones(replica)[0].tolist() == everyones(replica)[1].tolist()


@pytest.mark.parametrize("collective", ["all_reduce", "reduce_scatter"])
@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.on_ranks
def test_a_reduction_of_different_shapes_raises(collective, inside):
    def reduce(_=None):
        piece = paddle.ones([[4, 3], [3, 4]][world.rank()])
        return getattr(collectives, collective)(piece, "x", mesh=mesh_of())

    with pytest.raises(dtx.DTensorError, match=r"\[4, 3\].*\[3, 4\].*one shape"):
        dtx.local_map(reduce, [None])(sharded(ROWS, mesh_of(), S(0))) if inside else reduce()


@pytest.mark.on_ranks
def test_a_collective_that_is_kept_for_a_log_leaves_the_gradient_alone():
    def function(x):
        norm = collectives.all_reduce(x.square().sum().sqrt(), "x")
        return collectives.all_reduce((2 * x).sum(), "x"), collectives.all_reduce(norm.sqrt(), "x")

    for _ in range(3):
        x = sharded(np.zeros(4), mesh_of(), S(0), grad=True)
        dtx.local_map(function, [[R()], [R()]])(x)[0].backward()
        assert whole(x.grad).tolist() == [2] * 4


@pytest.mark.on_ranks
def test_a_collective_that_one_backward_leaves_out_serves_the_next():
    x = sharded([1, 2], mesh_of(), S(0), grad=True)
    first, second = dtx.local_map(lambda x: (x.sum(), collectives.all_reduce(x * x, "x")), [[P()], [R()]])(x)
    first.backward(retain_graph=True)
    second.sum().backward()
    assert whole(x.grad).tolist() == [3, 5]


@pytest.mark.on_ranks
def test_an_argument_that_no_rank_uses_gets_no_gradient_and_does_not_decay():
    layer = dtx.shard_parameters(nn.Linear(2, 2, bias_attr=nn.initializer.Constant(1)), mesh_of(), {})
    optimizer, users = paddle.optimizer.AdamW(0.1, parameters=layer.parameters(), weight_decay=0.5), []
    mapped = dtx.local_map(lambda x, w, b: x @ w + (b if world.rank() in users else 0), [[S(0)]])
    for _ in range(3):
        mapped(sharded(ROWS, mesh_of(), S(0)), layer.weight, layer.bias).sum().backward()
        assert layer.bias.grad is None
        optimizer.step()
    assert local(layer.bias).tolist() == [1, 1]
    users.append(1)
    mapped(sharded(ROWS, mesh_of(), S(0)), layer.weight, layer.bias).sum().backward()
    assert whole(layer.bias.grad).tolist() == [2, 2]


@pytest.mark.skipif(version.NUMBERS < (3,), reason="Paddle 2.6 has no master gradients for a DistTensor")
@pytest.mark.on_ranks
def test_final_hooks_run_at_the_end_so_master_gradients_are_wide():
    layer = dtx.shard_parameters(nn.Linear(1, 2, nn.initializer.Constant(1), bias_attr=False), mesh_of(), {})
    optimizer = paddle.optimizer.AdamW(parameters=layer.parameters())
    # On a CPU it returns at once, so it is shown a tracer that claims a GPU.
    claimed = mock.Mock(**{"_expected_place.is_xpu_place": bool, "_expected_place.is_custom_place": bool})
    module = sys.modules["paddle.amp.auto_cast"]
    with mock.patch.multiple(module, _dygraph_tracer=lambda: claimed, _is_gpu_float16_supported=lambda: True):
        paddle.amp.decorate(layer, optimizer, "O2", "float16", master_grad=True)
    assert layer.weight.dtype == paddle.float16
    mapped = dtx.local_map(lambda w: w.astype("float32") * 3, [[R()]])
    # On a CPU it casts nothing, but registers the hook that widens the gradients all the same.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "amp_guard can only be enabled")
        with paddle.amp.auto_cast(level="O2"):
            loss = mapped(mapped(layer.weight)).sum()
    loss.backward()
    assert layer.weight.grad.dtype == paddle.float32
    assert_allclose(whole(layer.weight.grad), [[9, 9]])


@pytest.mark.on_ranks
def test_a_uint16_array_with_another_dtype_holds_numbers():
    values = np.uint16([1, 40000])
    assert whole(dtx.shard_tensor(values, mesh_of(), [S(0)], dtype="int64")).tolist() == [1, 40000]
    assert dtx.shard_tensor(values, mesh_of(), [S(0)]).dtype == paddle.bfloat16


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


@pytest.mark.parametrize("reduction", ["sum", "mean"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.on_ranks
def test_a_loss_without_its_all_reduce_raises_though_the_ranks_values_are_close(reduction, dtype):
    def loss(x, labels, w, mask):
        return F.cross_entropy(x @ w + 0 * mask[0, 0], labels, reduction=reduction)

    arguments = (
        sharded(normal(0, 512, 16), mesh_of(), S(0), dtype=dtype),
        sharded(np.random.default_rng(0).integers(0, 1000, 512), mesh_of(), S(0), dtype="int64"),
        sharded(normal(9, 16, 1000) * 0.002, mesh_of(), R(), dtype=dtype, grad=True),
        sharded(np.triu(np.full((64, 64), -1e9), 1), mesh_of(), R(), dtype=dtype),
    )
    first, second = everyones(dtx.local_map(loss, [None])(*(a.detach() for a in arguments)))
    assert 0 < abs(first / second - 1) < 1e-3
    with pytest.raises(dtx.DTensorError, match="output 0 is placed Replicate.*all_reduce"):
        dtx.local_map(loss, [[R()]])(*arguments)


@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.on_ranks
def test_a_sum_that_cancels_passes_in_any_order(is_split):
    def function(x):
        x = collectives.all_gather(x, "x") if is_split else x
        x = x.flip(0) if world.rank() else x
        return (x - x.mean()).sum()

    x = sharded(normal(0, 1000), mesh_of(), S(0) if is_split else R())
    first, second = everyones(dtx.local_map(function, [[R()]])(x))
    assert first != second and max(abs(first), abs(second)) < 1e-3


HOLDERS = {
    "a closure": lambda norm: lambda x: norm(x),
    "the function itself": lambda norm: norm,
    "a method": lambda norm: nn.Sequential(norm).forward,
    "a partial": lambda norm: functools.partial(lambda layer, x: layer(x), norm),
    "an object": lambda norm: (lambda held: lambda x: held.layers[0](x))(
        types.SimpleNamespace(layers=[norm])
    ),
    "a global": lambda norm: eval("lambda x: norm(x)", {"norm": norm}),
    "bare tensors": lambda norm: (
        lambda mean, variance: lambda x: F.batch_norm(x, mean, variance, None, None, training=True)
    )(norm._mean, norm._variance),
}


@pytest.mark.filterwarnings("ignore:When training, we now always track")
@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.on_ranks
def test_closed_over_statistics_that_a_split_batch_drives_apart_raise(holder):
    norm = nn.BatchNorm1D(2, weight_attr=False, bias_attr=False)
    mapped = dtx.local_map(HOLDERS[holder](norm), [[R()]])
    mapped(sharded(ROWS, mesh_of(), R()))
    assert_allclose(local(norm._mean), [0.3, 0.4], rtol=1e-5)
    with pytest.raises(dtx.DTensorError, match="closed-over dense tensor '.*mean'.*batch_norm"):
        dtx.local_map(HOLDERS[holder](norm), [[S(0)]])(sharded(ROWS, mesh_of(), S(0)))


@pytest.mark.filterwarnings("ignore:When training, we now always track")
@pytest.mark.on_ranks
def test_they_also_raise_when_their_layer_starts_to_train_later():
    norm, x = nn.BatchNorm1D(2, weight_attr=False, bias_attr=False), sharded(ROWS, mesh_of(), S(0))
    mapped = dtx.local_map(lambda x: norm(x), [[S(0)]])
    norm.eval()
    for _ in range(5):
        assert_allclose(whole(mapped(x)), ROWS, rtol=1e-4)
    norm.train()
    with pytest.raises(dtx.DTensorError, match="closed-over dense tensor 'norm._mean'"):
        mapped(x)


@pytest.mark.on_ranks
def test_a_reduction_compares_shapes_again_when_they_change_and_only_then():
    exchanges, exchange = [], control._exchange
    mapped = dtx.local_map(lambda x, piece: collectives.all_reduce(piece, "x").sum(), [[R()]])
    x = sharded(ROWS, mesh_of(), S(0))
    mapped(x, paddle.ones([4, 3]))
    control._exchange = lambda *args: exchanges.append(args) or exchange(*args)
    assert [float(mapped(x, paddle.ones([rows, 3]))) for rows in (4, 4, 2, 2, 2)] == [24, 24, 12, 12, 12]
    assert len(exchanges) == 1
    with pytest.raises(dtx.DTensorError, match=r"\[4, 3\].*\[3, 4\].*one shape"):
        mapped(x, paddle.ones([[4, 3], [3, 4]][world.rank()]))


@pytest.mark.on_ranks
def test_a_shape_that_changes_on_one_rank_alone_is_not_added():
    mapped = dtx.local_map(lambda x, piece: collectives.all_reduce(piece, "x").sum(), [[R()]])
    x = sharded(ROWS, mesh_of(), S(0))
    mapped(x, paddle.ones([4, 3]))
    os.environ["PADDLE_DTENSOR_TIMEOUT"] = "1"
    with pytest.raises(dtx.CommunicationError, match=["rank 1", r"\[3, 4\].*one shape"][world.rank()]):
        mapped(x, paddle.ones([[4, 3], [3, 4]][world.rank()]))


@pytest.mark.on_ranks
def test_where_no_rank_differs_an_argument_that_falls_out_of_use_gets_no_gradient():
    mapped = dtx.local_map(lambda x, b: x + b if x.sum() > 0 else x * 2, [[R()]])
    for sign in (1, -1):
        x, bias = (sharded([value], mesh_of(), R(), grad=True) for value in (sign, 1))
        mapped(x, bias).sum().backward()
        assert (bias.grad is None) == (sign < 0)
