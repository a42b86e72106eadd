"""paddle.jit.to_static and legacy static programs, which have no lowering of ours."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from numpy.testing import assert_allclose
from programs import building
from support import P, R, S, mesh_of, placements_of, sharded, whole

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext.errors import UnsupportedError

MESH = mesh_of(2)
ROWS, WEIGHT = np.arange(10.0).reshape(5, 2), np.array([1.0, 2.0])


def scaled_and_summed(x, weight):
    return dtx.collectives.all_reduce((x * weight).sum(0), "x")


def mapped(x, weight):
    return dtx.local_map(scaled_and_summed, [[R()]])(x, weight)


def resharded(x, weight):
    return dtx.reshard(x, MESH, [S(1)])


def created(x, weight):
    return dtx.dtensor_from_fn(paddle.arange, MESH, [S(0)], 5)


def through_pieces(x, weight):
    return dtx.dtensor_from_local(dtx.dtensor_to_local(x).sum(0) * 2, MESH, [P()])


def gathered(x, weight):
    return dtx.shard_tensor(dtx.full_tensor(x) + 1, MESH, [S(1)])


kept = dtx.local_map(lambda x, weight: x * weight, [[S(0)]])


def mapped_earlier(x, weight):
    return kept(x, weight)


FUNCTIONS = (mapped, mapped_earlier, resharded, created, through_pieces, gathered)


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.on_ranks
def test_jit_to_static_of_the_full_graph_is_refused(function):
    x, weight = sharded(ROWS, mesh_of(2), S(0)), sharded(WEIGHT, mesh_of(2), R())
    with pytest.raises(Exception, match="bare local shard|this Paddle|no distributed PIR|legacy static"):
        paddle.jit.to_static(function, full_graph=True)(x, weight)


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.on_ranks
def test_jit_to_static_by_default_gives_the_dygraph_result(function):
    x, weight = sharded(ROWS, mesh_of(2), S(0)), sharded(WEIGHT, mesh_of(2), R(), grad=True)
    converted = paddle.jit.to_static(function)
    for _ in range(2):
        found, wanted = converted(x, weight), function(x, weight)
        assert placements_of(found) == placements_of(wanted)
        assert_allclose(whole(found), whole(wanted))
    if function is mapped:
        paddle.jit.to_static(mapped)(x, weight).sum().backward()
        assert_allclose(whole(weight.grad), ROWS.sum(0))


def makes_a_variable(factory, specs):
    attr = dist.DistAttr(mesh_of(2), specs)
    made = dtx.dtensor_from_fn(getattr(paddle, factory), dist_attr=attr, shape=[16, 4])
    assert isinstance(made, paddle.static.Variable) and made.shape == (16, 4)
    assert (made.dist_attr.dims_mapping, made.dist_attr.process_mesh) == (attr.dims_mapping, mesh_of(2))


def refuses_too_few_dims(factory):
    with pytest.raises(AssertionError, match="dtensor_from_fn: the dist_attr describes 1 dims"):
        dtx.dtensor_from_fn(getattr(paddle, factory), dist.DistAttr(mesh_of(2), ["x"]), shape=[2, 3])


def shards(kind):
    data = paddle.static.data("x", [-1, 4]) if kind == "a feed" else np.ones((2, 4))
    assert dtx.shard_tensor(data, mesh_of(2), [S(-1)]).dist_attr.dims_mapping == [-1, 0]


def refuses_a_partial():
    with pytest.raises(UnsupportedError, match=r"shard_tensor: a legacy static program has no Partial"):
        dtx.shard_tensor(paddle.ones([2]), mesh_of(2), [P()])


def asks_for_pir(name):
    made = dtx.dtensor_from_fn(paddle.rand, dist_attr=dist.DistAttr(mesh_of(2), [None, "x"]), shape=[16, 4])
    calls = {
        "reshard": lambda: dtx.reshard(made, mesh_of(2), [R()]),
        "local_map": lambda: mapped(made, made),
        "run": dtx.static.run,
    }
    with pytest.raises(UnsupportedError, match="FLAGS_enable_pir_api=1|Paddle 3.0 or newer"):
        calls[name]()


FACTORIES = ["ones", "zeros", "rand"]


# One test, since the flag takes a new interpreter.
@pytest.mark.core
@pytest.mark.parametrize(
    ("check", "arguments"),
    [
        *(
            (makes_a_variable, [name, specs])
            for name in FACTORIES
            for specs in ([None, None], ["x", None], [None, "x"])
        ),
        *((refuses_too_few_dims, [name]) for name in FACTORIES),
        *((shards, [kind]) for kind in ("a feed", "an array")),
        (refuses_a_partial, []),
        *((asks_for_pir, [name]) for name in ("reshard", "local_map", "run")),
    ],
)
@pytest.mark.on_ranks(1, env={"FLAGS_enable_pir_api": "0"})
def test_a_legacy_program_gets_the_dist_attr_that_was_asked_for_or_a_refusal(check, arguments):
    with building():
        check(*arguments)
