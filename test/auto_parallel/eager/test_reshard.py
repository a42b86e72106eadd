import functools
import random

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from cases import naming
from numpy.testing import assert_allclose, assert_array_equal
from sampling import draw_mesh, draw_placements, gradient_of, spread, value_of
from support import (
    MIB,
    P,
    R,
    S,
    dense,
    local,
    mesh_from,
    mesh_of,
    peak_memory,
    placements_of,
    read_placements,
    sharded,
    whole,
)

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext import dtypes
from paddle_dtensor_ext.comm.transport import gloo, links
from paddle_dtensor_ext.runtime import convert, memory, tensors
from paddle_dtensor_ext.testing import run_ranks


@pytest.mark.core
@pytest.mark.parametrize("seed", range(2))
def test_any_two_layouts_give_the_same_value_and_gradient(seed, patch_on_ranks):
    patch_on_ranks(gloo, "_CHUNK_BYTES", 64)

    def worker():
        draw, rank = random.Random(seed), dist.get_rank()
        for case in range(120):
            numbers = np.random.default_rng(case)
            shape = [draw.choice([0, 1, 2, 3, 5, 6, 7, 9]) for _ in range(draw.randint(0, 3))]
            values, weights = (numbers.integers(-9, 9, shape).astype("float64") for _ in range(2))
            mesh = draw_mesh(draw)
            other = draw.choice([mesh, mesh, draw_mesh(draw)])
            before, after, arriving = (draw_placements(draw, on, len(shape)) for on in (mesh, other, other))
            label = f"{shape} from {before} on {mesh} to {after} on {other}"

            with naming(label):
                source = spread(values, mesh, before, numbers)
                source.stop_gradient = False
                result = dtx.reshard(source, other, after)
                layout = tensors.layout_of(result)
                assert layout.matches(convert.as_layout(shape, other, after))
                assert_allclose(value_of(result), values, atol=1e-9)

                backward_from(result, spread(weights, other, arriving, numbers))
                gradient = gradient_of(source)
                layout, expected = tensors.layout_of(gradient), tensors.layout_of(source).reduced
                assert layout.matches(expected)
                has_data = memory.has_data(gradient)
                assert has_data == (rank in mesh.process_ids or not values.size)
                assert_allclose(value_of(gradient), weights, atol=1e-9)

    run_ranks(worker, 4)


def backward_from(tensor, gradient):
    """Like `tensor.backward(gradient)`, which Paddle cannot run on a CPU rank outside the mesh."""

    class Seed(paddle.autograd.PyLayer):
        forward = staticmethod(lambda ctx, _: paddle.zeros([]))
        backward = staticmethod(lambda ctx, _: gradient)

    Seed.apply(tensor).backward()


@pytest.mark.core
def test_reshards_that_stock_lacks_on_a_cpu():
    def worker():
        rank, mesh, values = dist.get_rank(), mesh_of(), np.arange(15).reshape(5, 3)
        columns = dtx.reshard(sharded(values, mesh, S(0)), mesh, [S(1)])
        assert_array_equal(local(columns), values[:, :2] if rank == 0 else values[:, 2:])
        addends = dtx.dtensor_from_local(dense(values * (rank + 1), "float16"), mesh, [P()])
        assert_array_equal(
            local(dtx.reshard(addends, mesh, [S(0)])), 3 * (values[:3] if rank == 0 else values[3:])
        )
        assert_array_equal(local(dtx.reshard(addends, mesh, [R()])), 3 * values)
        largest = dtx.reshard(sharded([-3, 3], mesh, R()), mesh, [P("max")])
        return placements_of(largest), whole(largest).tolist()

    assert run_ranks(worker) == [("[Partial(max)]", [-3, 3])] * 2


@pytest.mark.parametrize("op", ["max", "min", "prod", "avg", "any", "all"])
@pytest.mark.on_ranks(3)
def test_every_reduction_equals_numpys(op):
    mesh, addends = mesh_of(), np.array([[2, -1, 0], [3, -4, 0], [1, 5, 7]], "float32")
    expected = getattr(np, "mean" if op == "avg" else op)(addends, 0)
    tensor = dtx.dtensor_from_local(dense(addends[dist.get_rank()]), mesh, [P(op)])
    assert_allclose(whole(tensor), expected)
    assert_allclose(whole(dtx.reshard(tensor, mesh, [S(0)])), expected)


def test_half_types_are_reduced_in_float32():
    def worker():
        # Added one at a time in bfloat16, the ones would vanish beside 256.
        piece = dense([[256] * 3, [1] * 3, [1] * 3][dist.get_rank()], dtypes.BFLOAT16)
        return whole(dtx.dtensor_from_local(piece, mesh_of(), [P()])).astype("float32").tolist()

    assert run_ranks(worker, 3) == [[258] * 3] * 3


def test_a_placeholder_learns_its_shape_and_dtype_from_the_other_mesh():
    def worker():
        first, second = mesh_of(ranks=[0, 1]), mesh_of(ranks=[2])
        piece = dense(np.full((2, 3), dist.get_rank()), "float64", grad=True)
        result = dtx.reshard(dtx.dtensor_from_local(piece, first, [S(1)]), second, [R()])
        backward_from(result, sharded(np.arange(12).reshape(2, 6), second, R(), dtype="float64"))
        return list(result.shape), local(result if dist.get_rank() == 2 else piece.grad)[0].tolist()

    assert run_ranks(worker, 3) == [([2, 6], [0, 1, 2]), ([2, 6], [3, 4, 5]), ([2, 6], [0, 0, 0, 1, 1, 1])]


@functools.cache
def count_sent_bytes():
    sent, start = [], links.Link.start

    def counting_start(link, outgoing, incoming):
        sent.append(0 if outgoing is None else outgoing.shape[0] * outgoing.element_size())
        return start(link, outgoing, incoming)

    links.Link.start = counting_start
    return sent


LINE, GRID = [0, 1, 2, 3], [[0, 1], [2, 3]]


@pytest.mark.parametrize(
    ("grid", "before", "other", "after", "mebibytes"),
    [
        (LINE, "S0", LINE, "S1", [12] * 4),
        (LINE, "R", LINE, "S1", [0] * 4),
        (LINE, "S0", LINE, "P", [0] * 4),
        (LINE, "P", LINE, "S1", [48] * 4),
        (LINE, "S0", LINE[::-1], "S0", [16] * 4),
        (GRID, "S0 S1", GRID, "S1 S0", [0, 16, 16, 0]),
        (GRID, "P S0", GRID, "R S1", [32 + 16] * 4),  # the sum of two addends, and then the boxes
    ],
)
@pytest.mark.on_ranks(4)
def test_only_the_missing_boxes_travel_and_memory_stays_near_the_shard(grid, before, other, after, mebibytes):
    mesh, other, before, after = (
        mesh_from(grid),
        mesh_from(other),
        read_placements(before),
        read_placements(after),
    )
    sent, values = count_sent_bytes(), np.ones((4096, 4096), "float32")
    dtx.reshard(dtx.shard_tensor(values[:8, :8], mesh, before), other, after)
    source = dtx.shard_tensor(values, mesh, before)
    sent.clear()
    with peak_memory() as peak:
        result = dtx.reshard(source, other, after)
    shards = [4 * dtx.get_tensor(tensor).numel() for tensor in (source, result)]
    assert sum(sent) == mebibytes[dist.get_rank()] * MIB
    assert peak.bytes - shards[1] < 2 * max(shards)
    assert P() in before or peak.bytes - shards[1] < 8 * MIB


def test_full_tensor_is_a_copy_even_of_a_replica():
    tensor = sharded([1, 2], mesh_of(2), R())
    dtx.full_tensor(tensor).zero_()
    assert local(tensor).tolist() == [1, 2]
