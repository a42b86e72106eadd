"""install(): the known right values, through Paddle's own names. Ranks are processes, so they never uninstall."""

import copy
import gc

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from paddle.base import core
from paddle.distributed.auto_parallel import api
from support import (
    MIB,
    P,
    R,
    S,
    dense,
    local,
    mesh_of,
    peak_memory,
    placements_of,
    read_placements,
    sharded,
    whole,
)

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext import install
from paddle_dtensor_ext.params import optimizers
from paddle_dtensor_ext.runtime import memory, version, world
from paddle_dtensor_ext.testing import run_ranks

GRID = np.arange(12, dtype="float32").reshape(3, 4)


def run_installed(function, ranks):
    def installed():
        install()
        return function()

    return run_ranks(installed, ranks, timeout=60)


@pytest.mark.core
def test_pieces_and_placements():
    def check():
        mesh, rank = mesh_of(), world.rank()
        rows = len(local(sharded(np.zeros((10, 2)), mesh, S(0))))
        assert list(dist.dtensor_from_local(paddle.ones([rows, 2]), mesh, [S(0)]).shape) == [10, 2]
        with pytest.raises(ValueError, match=r"\[2, 3, 4, 5\]"):
            api.dtensor_from_local(paddle.ones([1, 2 + rank]), mesh, [S(1)])
        with pytest.raises(ValueError, match="one placement per mesh axis"):
            dist.shard_tensor(GRID, mesh, [R(), S(0)])
        with pytest.raises(ValueError, match=r"Shard\(5\)"):
            dist.shard_tensor(GRID, mesh, [S(5)])
        assert placements_of(dist.shard_tensor(GRID, mesh, [S(-1), R(), R()])) == "[Shard(1)]"
        assert not dist.shard_tensor(dense(GRID), mesh, [S(0)], stop_gradient=False).stop_gradient
        half = dist.shard_tensor(np.arange(5, dtype="float16"), mesh, [S(0)])
        assert local(dist.unshard_dtensor(half)).tolist() == [0, 1, 2, 3, 4]
        moved = dist.reshard(dist.shard_tensor(dense(GRID).t(), mesh, [S(0)]), mesh, [S(1)])
        np.testing.assert_array_equal(whole(moved), GRID.T)
        leaf = dense([1.0], "float32", grad=True)
        for _ in range(2):
            dist.unshard_dtensor(dist.dtensor_from_local(leaf, mesh, [P()])).sum().backward()
        assert local(leaf.grad).tolist() == [2]
        outside = dist.reshard(
            dist.shard_tensor(GRID, mesh_of(ranks=[0, 1]), [S(0)]), mesh_of(ranks=[0, 1]), [R()]
        )
        assert memory.has_data(outside) == (rank < 2)

    run_installed(check, 4)


@pytest.mark.core
@pytest.mark.parametrize(("ranks_of_source", "placed"), [([0, 1], "S1"), ([0, 1], "P"), ([1, 0], "S0")])
@pytest.mark.on_ranks(timeout=60)
def test_set_value_takes_a_source_of_any_layout(ranks_of_source, placed):
    install()
    target = dist.shard_tensor(np.full_like(GRID, 7), mesh_of(), [S(0)])
    source = sharded(GRID, mesh_of(ranks=ranks_of_source), *read_placements(placed))
    target.set_value(source)
    np.testing.assert_array_equal(whole(target), whole(source))


@pytest.mark.core
def test_assignment_handles_and_copies():
    def check():
        mesh = mesh_of()
        target = dist.shard_tensor(np.zeros_like(GRID), mesh, [S(0)])
        target.set_value(sharded(GRID + 2, mesh_of(ranks=[1, 0]), S(0)))
        with pytest.raises(ValueError, match="_share_data_with"):
            target.get_tensor().set(sharded(GRID[:2], mesh, S(0)).get_tensor())
        np.testing.assert_array_equal(whole(target), GRID + 2)
        handle = sharded(GRID, mesh, S(1)).get_tensor()
        gc.collect()
        target.get_tensor()._share_data_with(handle)
        assert (
            placements_of(target) == "[Shard(1)]"
            and handle.numel() == 6
            and isinstance(handle, core.DistTensor)
        )
        np.testing.assert_array_equal(np.array(handle.get_tensor()), local(target))
        assert all(hasattr(handle, name) for name in dir(core.DistTensor) if not name.startswith("__"))
        if hasattr(core.DistTensor, "_clear"):
            handle._clear()
            assert not handle.get_tensor()._is_initialized()

        layer = nn.Linear(3, 4, paddle.ParamAttr(initializer=nn.initializer.Assign(GRID), learning_rate=0.5))
        layer.weight = layer.tied = dist.shard_tensor(layer.weight, mesh, [S(0)])
        layer.register_buffer("table", sharded(GRID, mesh, S(1)))
        twin = copy.deepcopy(layer)
        layer.weight.set_value(np.zeros_like(GRID))
        assert twin.tied is twin.weight and twin.weight.optimize_attr["learning_rate"] == 0.5
        assert twin.weight.name != layer.weight.name and twin.weight.name.endswith(".dist")
        assert [placements_of(twin.weight), placements_of(twin.table)] == ["[Shard(0)]", "[Shard(1)]"]
        np.testing.assert_array_equal([whole(twin.weight), whole(twin.table)], [GRID, GRID])
        unsharded = dist.unshard_dtensor(twin.weight)
        assert unsharded.trainable and not unsharded.is_dist() and unsharded.numpy().tolist() == GRID.tolist()

    run_installed(check, 2)


def test_set_value_between_forward_and_backward_makes_backward_raise():
    def check():
        weight = sharded([1, 2], mesh_of(), S(0), grad=True)
        loss = (weight * weight).sum()
        weight.set_value(np.ones(2, "float32"))
        with pytest.raises(RuntimeError, match="inplace"):
            loss.backward()

    run_installed(check, 2)


@pytest.mark.core
def test_mean_of_uneven_shards_is_exact():
    def check():
        assert whole(paddle.mean(sharded(range(5), mesh_of(), S(0)))) == 2
        assert whole(sharded(range(5), mesh_of(), S(0), dtype="float16").mean()) == 2
        loss = nn.functional.mse_loss(sharded(range(5), mesh_of(), S(0)), sharded([0] * 5, mesh_of(), S(0)))
        assert whole(loss) == 6

    run_installed(check, 4)


@pytest.mark.core
@pytest.mark.parametrize(("axis", "keepdim"), [(None, False), (0, False), ([-2], True), ([0, 1], False)])
@pytest.mark.parametrize("placed", ["S0 S1", "S2 S0", "P S1"])
@pytest.mark.on_ranks(4, timeout=60)
def test_mean_of_uneven_shards_equals_dense(placed, axis, keepdim):
    install()
    values = np.random.default_rng(0).normal(size=(5, 3, 4)).astype("float32")
    ours, theirs = (
        sharded(values, mesh_of(2, 2), *read_placements(placed), grad=True),
        dense(values, grad=True),
    )
    means = dtx.full_tensor(ours.mean(axis, keepdim)), theirs.mean(axis, keepdim)
    np.testing.assert_allclose(*map(local, means), atol=1e-6)
    for mean in means:
        (mean * mean).sum().backward()
    np.testing.assert_allclose(whole(ours.grad), local(theirs.grad), atol=1e-6)


def test_local_map_has_exact_gradients_and_keeps_paddles_order_of_a_dict():
    def check():
        mesh = mesh_of()
        x, w = sharded(np.arange(8).reshape(4, 2), mesh, S(0)), sharded(np.ones((2, 1)), mesh, R(), grad=True)
        dist.local_map(paddle.matmul, [[S(0)]], [[S(0)], [R()]], mesh)(x, w).sum().backward()
        assert whole(w.grad).ravel().tolist() == [12, 16]
        doubled = dist.local_map(lambda piece: piece * 2, [[S(0)]])(sharded(range(5), mesh, S(0)))
        assert whole(doubled).tolist() == [0, 2, 4, 6, 8]
        with pytest.warns(UserWarning, match="dict"):
            result = dist.local_map(lambda piece: {"z": piece.sum(), "a": piece}, [[S(0)], [P()]])(x)
        assert whole(result["z"]) == 28

        def with_own_collective(piece):
            total = piece * 1
            dist.all_reduce(total)
            return total

        with pytest.raises((dtx.DTensorError, OSError), match="in_grad_placements"):
            dist.local_map(with_own_collective, [[R()]])(w).sum().backward()

    run_installed(check, 2)


def test_local_map_drops_surplus_replicates_behind_paddles_name_only():
    def check():
        x, padded = sharded(GRID, mesh_of(), S(0), grad=True), [[S(0), R()]]
        doubled = dist.local_map(lambda piece: piece * 2, padded, padded, in_grad_placements=padded)(x)
        doubled.sum().backward()
        assert (whole(doubled) == 2 * GRID).all() and (whole(x.grad) == 2).all()
        with pytest.raises(dtx.DTensorError, match="2 placements"):
            dtx.local_map(paddle.sin, padded)(x)
        with pytest.raises(dtx.DTensorError, match="2 placements"):
            dist.local_map(paddle.sin, [[S(0), S(1)]])(x)

    run_installed(check, 2)


def test_creation_and_initialize_allocate_shards_only():
    def check():
        mesh = mesh_of()
        paddle.seed(world.rank())
        noise = local(dist.dtensor_from_fn(paddle.rand, mesh, [R(), R()], [2, 2]))
        attr = dist.DistAttr(mesh, [None])
        assert list(dist.dtensor_from_fn(paddle.ones, dist_attr=attr, shape=[16]).shape) == [16]
        with peak_memory() as created:
            dist.dtensor_from_fn(paddle.ones, mesh=mesh, placements=[S(0)], shape=[4096, 4096])
        with paddle.LazyGuard():
            layer = nn.Embedding(4096, 4096, padding_idx=0, weight_attr=nn.initializer.Normal())
        with peak_memory() as initialized:
            layer.weight = dist.shard_tensor(layer.weight, mesh, [S(1)])
            layer.weight.initialize()
        rows = local(layer.weight)
        assert not rows[0].any() and rows[1:].std() == pytest.approx(1, abs=0.01)
        opt = paddle.optimizer.AdamW(parameters=layer.parameters())
        dtx.dtensor_to_local(layer.weight).sum().backward()
        with peak_memory() as stepped:
            opt.step()
        assert memory.shape_of(optimizers.state_of(opt, layer.weight)["moment2"]) == (4096, 1024)
        return noise, created.bytes, initialized.bytes, stepped.bytes

    results, shard = run_installed(check, 4), 16 * MIB
    for noise, created, initialized, stepped in results:
        np.testing.assert_array_equal(noise, results[0][0])
        assert max(created, initialized) <= 1.1 * shard + 16 * MIB
        assert stepped < 2 * 4 * shard


def test_load_state_dict_reshards_and_checks(tmp_path):
    def check():
        mesh, path = mesh_of(), str(tmp_path)
        stored = np.arange(24, dtype="float32").reshape(4, 6)
        dist.save_state_dict({"model.w": sharded(stored, mesh, S(0))}, path)
        target, absent = sharded(0 * stored, mesh, S(1)), sharded([7], mesh)
        with pytest.warns(UserWarning, match="absent"):
            dist.load_state_dict({"model": {"w": target}, "absent": absent}, path)
        np.testing.assert_array_equal(whole(target), stored)
        small = sharded(np.ones((2, 6)), mesh, S(0))
        with pytest.raises(ValueError, match="nothing was changed"):
            dist.load_state_dict(state_dict={"model": {"w": small}}, path=path, coordinator_rank=1)
        assert whole(absent) == 7 and (whole(small) == 1).all()

    run_installed(check, 2)
    assert dtx.checkpoint.open(tmp_path)["model.w"].shape == (4, 6) and list(tmp_path.glob("*.distcp"))


@pytest.mark.skipif(version.NUMBERS < (3, 2), reason="this Paddle has no split_factor")
def test_a_split_factor_gives_what_it_gives_in_paddle():
    def check():
        strided = dist.shard_tensor(paddle.arange(8.0), mesh_of(), [S(0, split_factor=2)])
        assert isinstance(strided.get_tensor(), core.DistTensor)
        return local(strided).tolist(), local(dist.reshard(strided, mesh_of(), [R()])).tolist()

    assert run_installed(check, 2) == run_ranks(check, 2)
