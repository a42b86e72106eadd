"""Gradients across the boundary, against values worked out by hand."""

import paddle
import paddle.distributed as dist
import pytest
from gradients import leaf, total
from support import R, S, dense, local, mesh_of, placements_of, read_placements, whole

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext.testing import run_ranks


@pytest.mark.parametrize(
    ("placed", "by_rank"),
    [("S0", [[1, 2], [3]]), ("R", [[1, 2, 3]] * 2), ("P", [[1, 2, 3]] * 2), ("Pavg", [[0.5, 1, 1.5]] * 2)],
)
@pytest.mark.on_ranks
def test_from_local_hands_over_the_global_gradient(placed, by_rank):
    expected, weights = by_rank[dist.get_rank()], dense([1, 2, 3], "float32")
    piece = dense([1] * len(expected), "float32", grad=True)
    (
        dtx.full_tensor(dtx.dtensor_from_local(piece, mesh_of(), read_placements(placed))) * weights
    ).sum().backward()
    assert piece.grad.tolist() == expected


@pytest.mark.parametrize(
    ("placed", "label", "factor"),
    [("R", None, 1), ("R", "P", 2), ("P", None, 1), ("P", "P", 1), ("Pavg", None, 2)],
)
@pytest.mark.on_ranks
def test_to_local_hands_over_the_global_gradient(placed, label, factor):
    tensor, weights = leaf([0, 0, 0], *read_placements(placed)), dense([1, 2, 3], "float32")
    (dtx.dtensor_to_local(tensor, mesh_of(), label and read_placements(label)) * weights).sum().backward()
    assert placements_of(tensor.grad) == "[Replicate()]"
    assert local(tensor.grad).tolist() == (weights * factor).tolist()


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
