"""Gradients across the boundary, against values worked out by hand."""

import paddle
import paddle.distributed as dist
from gradients import leaf, total
from support import P, R, S, dense, local, mesh_of, placements_of, whole

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext.testing import run_ranks


def test_the_boundary_functions_hand_over_the_global_gradient():
    def worker():
        mesh, rank, weights = mesh_of(), dist.get_rank(), dense([1, 2, 3], "float32")
        for placement, size, expected in [
            (S(0), 2 - rank, [[1, 2], [3]][rank]),
            (R(), 3, [1, 2, 3]),
            (P(), 3, [1, 2, 3]),
            (P("avg"), 3, [0.5, 1, 1.5]),
        ]:
            piece = dense([1] * size, "float32", grad=True)
            (dtx.full_tensor(dtx.dtensor_from_local(piece, mesh, [placement])) * weights).sum().backward()
            assert piece.grad.tolist() == expected

        for placement, label, factor in [
            (R(), None, 1),
            (R(), P(), 2),
            (P(), None, 1),
            (P(), P(), 1),
            (P("avg"), None, 2),
        ]:
            tensor = leaf([0, 0, 0], placement)
            (dtx.dtensor_to_local(tensor, mesh, label and [label]) * weights).sum().backward()
            assert (placements_of(tensor.grad), local(tensor.grad).tolist()) == (
                "[Replicate()]",
                (weights * factor).tolist(),
            )

    run_ranks(worker)


def test_shard_tensor_passes_the_gradient_on_and_keeps_its_own():
    def worker():
        source = dense([1, 2, 3], "float32", grad=True)
        tensor = dtx.shard_tensor(source, mesh_of(), [S(0)], dtype="float64")
        for _ in range(2):
            (dtx.full_tensor(tensor) ** 2).sum().backward()
        assert (source.grad.tolist(), source.grad.dtype) == ([4, 8, 12], paddle.float32)
        assert whole(tensor.grad).tolist() == [4, 8, 12]

        paddle.grad(total(tensor), source)
        assert whole(tensor.grad).tolist() == [4, 8, 12]

        original = leaf([1, 2, 3], S(0))
        total(dtx.shard_tensor(original, mesh_of(), [R()], dtype="float64")).backward()
        assert whole(original.grad).tolist() == [1, 1, 1]

    run_ranks(worker)
