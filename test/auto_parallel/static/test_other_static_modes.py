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
from paddle_dtensor_ext.testing import run_ranks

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


def test_jit_to_static_of_the_full_graph_is_refused():
    def on_rank():
        x, weight = sharded(ROWS, mesh_of(2), S(0)), sharded(WEIGHT, mesh_of(2), R())
        for function in FUNCTIONS:
            with pytest.raises(
                Exception, match="bare local shard|this Paddle|no distributed PIR|legacy static"
            ):
                paddle.jit.to_static(function, full_graph=True)(x, weight)

    run_ranks(on_rank, 2)


def test_jit_to_static_by_default_gives_the_dygraph_result():
    def on_rank():
        x, weight = sharded(ROWS, mesh_of(2), S(0)), sharded(WEIGHT, mesh_of(2), R(), grad=True)
        for function in FUNCTIONS:
            converted = paddle.jit.to_static(function)
            for _ in range(2):
                found, wanted = converted(x, weight), function(x, weight)
                assert placements_of(found) == placements_of(wanted)
                assert_allclose(whole(found), whole(wanted))
        paddle.jit.to_static(mapped)(x, weight).sum().backward()
        assert_allclose(whole(weight.grad), ROWS.sum(0))

    run_ranks(on_rank, 2)


@pytest.mark.core
def test_a_legacy_program_gets_variables_with_the_dist_attr_that_was_asked_for():
    def on_rank():
        mesh = mesh_of(2)
        with building():
            for factory in (paddle.ones, paddle.zeros, paddle.rand):
                for specs in ([None, None], ["x", None], [None, "x"]):
                    attr = dist.DistAttr(mesh, specs)
                    made = dtx.dtensor_from_fn(factory, dist_attr=attr, shape=[16, 4])
                    assert isinstance(made, paddle.static.Variable) and made.shape == (16, 4)
                    assert (made.dist_attr.dims_mapping, made.dist_attr.process_mesh) == (
                        attr.dims_mapping,
                        mesh,
                    )
                with pytest.raises(AssertionError, match="dtensor_from_fn: the dist_attr describes 1 dims"):
                    dtx.dtensor_from_fn(factory, dist.DistAttr(mesh, ["x"]), shape=[2, 3])
            for data in (paddle.static.data("x", [-1, 4]), np.ones((2, 4))):
                assert dtx.shard_tensor(data, mesh, [S(-1)]).dist_attr.dims_mapping == [-1, 0]
            with pytest.raises(
                UnsupportedError, match=r"shard_tensor: a legacy static program has no Partial"
            ):
                dtx.shard_tensor(paddle.ones([2]), mesh, [P()])
            for call in (lambda: dtx.reshard(made, mesh, [R()]), lambda: mapped(made, made), dtx.static.run):
                with pytest.raises(UnsupportedError, match="FLAGS_enable_pir_api=1|Paddle 3.0 or newer"):
                    call()

    run_ranks(on_rank, 1, env={"FLAGS_enable_pir_api": "0"})
