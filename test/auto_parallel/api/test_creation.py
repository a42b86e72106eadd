import numpy as np
import paddle
import pytest
from support import (
    MIB,
    P,
    R,
    S,
    local,
    mesh_from,
    mesh_of,
    peak_memory,
    placements_of,
    read_placements,
    whole,
)

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext.fill import keys
from paddle_dtensor_ext.runtime import convert, memory, version, world
from paddle_dtensor_ext.testing import run_ranks

VALUES = np.arange(35, dtype="float32").reshape(5, 7)


def draw_several(mesh, placements):
    """Only the mesh's lowest rank has the seed that counts."""
    paddle.seed(11 if world.rank() == min(mesh.process_ids) else 100 + world.rank())
    calls = [(paddle.rand, [5, 7]), (paddle.randn, [9, 6], "bfloat16"), (paddle.randint, 0, 99, [3, 3])]
    return [whole(dtx.dtensor_from_fn(fn, mesh, placements, *args)).tobytes() for fn, *args in calls]


def targets():
    for ranks in (2, 3, 4):
        line = list(range(ranks))
        yield from ((ranks, line, placed) for placed in ("R", "S0", "S1", "P"))
        yield ranks, line[::-1], "S0"
    for placed in ("S1 S0", "R S1", "P S0", *["S0 S0"] * version.HAS_NESTED_SHARDS):
        yield 4, [[0, 1], [2, 3]], placed


@pytest.mark.core
@pytest.mark.parametrize(("ranks", "grid", "placed"), list(targets()))
@pytest.mark.on_ranks
def test_one_seed_gives_the_same_bits_on_any_mesh_however_the_other_ranks_were_seeded(ranks, grid, placed):
    expected = draw_several(mesh_of(ranks=[world.rank()]), [R()])
    assert draw_several(mesh_from(grid), read_placements(placed)) == expected


@pytest.mark.core
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_one_seed_gives_a_job_the_bits_of_a_single_process(ranks):
    assert (
        run_ranks(lambda: draw_several(mesh_of(), [S(0)]), ranks) == [draw_several(mesh_of(1), [R()])] * ranks
    )


def test_a_rank_outside_the_mesh_gets_no_data_and_its_generator_stays_in_step():
    def check():
        paddle.seed(3)
        staged = dtx.dtensor_from_fn(paddle.rand, mesh_of(ranks=[2, 1]), [S(0)], [4, 2], "float64")
        assert (list(staged.shape), staged.dtype) == ([4, 2], paddle.float64)
        assert memory.has_data(staged) == (world.rank() > 0)
        return keys.draw_key()

    assert len(set(run_ranks(check, 3))) == 1


def test_a_rank_outside_the_mesh_waits_for_nobody():
    def check():
        if world.rank() == 0:
            mesh = mesh_of(ranks=[1, 2])
            made = [
                dtx.dtensor_from_fn(paddle.rand, mesh, [R()], [4]),
                dtx.dtensor_from_fn(lambda: paddle.rand([4]), mesh, [R()]),
                dtx.dtensor_from_callback(lambda _: pytest.fail("called"), [4], mesh, [R()], dtype="int32"),
            ]
            assert [(list(t.shape), memory.has_data(t)) for t in made] == [([4], False)] * 3
            assert made[2].dtype == paddle.int32

    run_ranks(check, 3, env={"PADDLE_DTENSOR_TIMEOUT": "5"})


def test_keys_for_tensors_on_several_meshes_come_from_each_meshs_lowest_rank():
    def check():
        paddle.seed(world.rank())
        own = [keys.draw_key() for _ in range(3)]
        paddle.seed(world.rank())
        meshes = [convert.as_mesh(mesh_of(ranks=ranks)) for ranks in ([0, 1], [2, 1], [0, 1])]
        return own, keys.draw_keys(meshes, "a test")

    (own0, keys0), (own1, keys1), (own2, keys2) = run_ranks(check, 3)
    assert (keys0, keys1, keys2) == (own0, [own0[0], own1[1], own0[2]], [own2[0], own1[1], own2[2]])


RANGES = {
    "factory": lambda *target: dtx.dtensor_from_fn(paddle.arange, *target, -3.0, 3),
    "callable": lambda *target: dtx.dtensor_from_fn(np.arange, *target, -3.0, 3),
    "callback": lambda *target: dtx.dtensor_from_callback(lambda box: np.arange(-3.0, 3)[box], [6], *target),
}


@pytest.mark.parametrize("way", RANGES)
@pytest.mark.parametrize("op", ["sum", "avg", "max", "min", "prod"])
@pytest.mark.on_ranks
def test_partial_results_have_the_right_global_value(op, way):
    made = RANGES[way](mesh_of(), [P(op)])
    assert placements_of(made) == f"[Partial({op})]"
    assert whole(made).tolist() == [-3, -2, -1, 0, 1, 2]


def test_each_rank_builds_its_shard_alone():
    def check():
        rows = local(dtx.dtensor_from_fn(paddle.eye, mesh_of(), [S(0)], 3)).tolist()
        assert rows == [[[1, 0, 0], [0, 1, 0]], [[0, 0, 1]]][world.rank()]
        with peak_memory() as peak:
            ones = dtx.dtensor_from_fn(paddle.ones, mesh_of(), [S(0)], [8192, 8192])
        assert peak.bytes <= (128 + 16) * MIB
        assert whole((ones + ones).sum()) == 2 * 8192**2

    run_ranks(check, 2)


def test_ranks_that_ask_for_different_random_tensors_all_raise():
    def check():
        with pytest.raises(dtx.DTensorError, match=r"different calls.*\[4\].*\[5\]"):
            dtx.dtensor_from_fn(paddle.rand, mesh_of(), [R()], [4 + world.rank()])
        assert whole(dtx.dtensor_from_fn(paddle.rand, mesh_of(), [S(0)], [4])).shape == (4,)

    run_ranks(check, 2)


@pytest.mark.parametrize("placed", ["R", "S0", "P"])
@pytest.mark.parametrize("grid", [[0, 1, 2], [2, 0, 1]])
@pytest.mark.on_ranks(3)
def test_any_other_callable_gives_the_lowest_ranks_result(grid, placed):
    paddle.seed(0)
    expected = paddle.randperm(9).tolist()
    paddle.seed(world.rank())
    assert (
        whole(dtx.dtensor_from_fn(paddle.randperm, mesh_from(grid), read_placements(placed), 9)).tolist()
        == expected
    )


def test_another_callable_may_return_an_array_a_tensor_or_a_parameter():
    def check():
        paddle.seed(world.rank())
        from_array = dtx.dtensor_from_fn(lambda: VALUES + world.rank(), mesh_of(), [S(1)])
        np.testing.assert_array_equal(whole(from_array), VALUES)
        resharded = dtx.dtensor_from_fn(lambda: from_array, mesh_of(), [S(0)])
        assert placements_of(resharded) == "[Shard(0)]"
        np.testing.assert_array_equal(whole(resharded), VALUES)

        own = paddle.full([2], world.rank() + 1.0)
        copied = dtx.dtensor_from_fn(lambda: own, mesh_of(), [R()])
        assert not memory.shares_memory(copied, own)
        assert (local(copied).tolist(), own.tolist()) == ([1, 1], [world.rank() + 1] * 2)

        parameter = dtx.dtensor_from_fn(paddle.create_parameter, mesh_of(), [R()], [3], "float32")
        assert parameter.trainable and parameter.name.endswith(".dist")
        return local(parameter).tolist()

    first, *others = run_ranks(check, 3)
    assert others == [first, first]


def test_faults_of_another_callable_are_raised_on_every_rank():
    def check():
        with pytest.raises(dtx.DTensorError, match=r"shape \[2\] on rank 0, but .*\[3\] on rank 1"):
            dtx.dtensor_from_fn(np.ones, mesh_of(), [S(0)], 2 + world.rank())
        with pytest.raises(dtx.DTensorError, match="ZeroDivisionError.*rank 1"):
            dtx.dtensor_from_fn(lambda: np.ones(2) * (1 / (1 - world.rank())), mesh_of(), [S(0)])
        weight = paddle.to_tensor([1.0 + world.rank()], stop_gradient=False)
        with pytest.raises(dtx.DTensorError, match="no gradient can flow"):
            dtx.dtensor_from_fn(lambda: weight * 2, mesh_of(), [R()])

    run_ranks(check, 2)
