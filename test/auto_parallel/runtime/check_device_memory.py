"""Device memory, on the fake device. test_devices.py runs this file in a pytest that has it."""

import random

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from cases import naming
from fake_device import counters, reset_counters
from numpy.testing import assert_array_equal
from support import MIB, P, S, dense, local, mesh_from, mesh_of, read_placements

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext import dtypes
from paddle_dtensor_ext.comm.transport import communicator
from paddle_dtensor_ext.layout import Box
from paddle_dtensor_ext.runtime import convert, devices, memory
from paddle_dtensor_ext.testing import run_ranks

DTYPES = sorted(convert.DTYPE_CODES, key=str)


@pytest.fixture(params=["dygraph", "static"])
def any_mode(request):
    if request.param == "static":
        paddle.enable_static()
    assert devices.current().custom_name == "fake"
    yield
    paddle.disable_static()


def on(device, values):
    tensor = memory.allocate(values.shape, values.dtype, device)
    memory.write_array(tensor, values)
    return tensor


def test_tensors_are_on_the_device_and_have_no_host_view():
    tensor = dtx.shard_tensor(np.arange(4), mesh_of(2), [S(0)])
    assert tensor.place.is_custom_place()
    with pytest.raises(ValueError, match="not a host buffer"):
        memory.host_array(tensor)


@pytest.mark.filterwarnings("ignore:Casting complex")
def test_boxes_are_copied_and_cast_between_any_places_as_numpy_does(any_mode, monkeypatch):
    monkeypatch.setattr(memory, "STAGING_BYTES", 64)
    draw, device = random.Random(0), devices.current()
    for _ in range(300):
        shape = [draw.randint(0, 5) for _ in range(draw.randint(0, 4))]
        dtype = draw.choice(DTYPES)
        places = draw.choice([(device, device), (device, devices.HOST), (devices.HOST, device)])
        arrays, boxes = [], []
        for kind in (dtype, draw.choice([dtype, draw.choice(DTYPES)])):
            boxes.append(Box.at([draw.choice([0, 0, 2]) for _ in shape], shape))
            outer = [stop + draw.choice([0, 0, 1]) for stop in boxes[-1].stop]
            arrays.append(np.random.default_rng(len(boxes)).integers(0, 8, outer).astype(kind))
        with naming((places, boxes, [array.dtype for array in arrays])):
            target, source = map(on, places, arrays)
            memory.copy_box(target, boxes[0], source, boxes[1])
            np.copyto(arrays[0][boxes[0].view_index], arrays[1][boxes[1].view_index], casting="unsafe")
            assert local(target).tobytes() == arrays[0].tobytes()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [0, 1, 70_001])
def test_fill_gives_the_bits_of_the_host(any_mode, size, dtype):
    filled = memory.fill(memory.allocate([size], dtype, devices.current()), 3)
    assert local(filled).tobytes() == np.full(size, 3).astype(dtype).tobytes()


@pytest.mark.parametrize("ratio", [(3, 1), (1, 3), (1, 4)])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("size", [0, 1, 70_001])
def test_scaled_gives_the_bits_of_the_host(any_mode, size, dtype, ratio):
    values = np.random.default_rng(0).normal(size=size).astype(dtype)
    ours, theirs = (
        local(memory.scaled(on(device, values), *ratio)) for device in (devices.current(), devices.HOST)
    )
    assert_array_equal(ours, theirs, strict=True)


def test_set_value_streams_the_shard_through_small_buffers_and_overlaps_the_copies():
    values = np.random.default_rng(0).random((4096, 4096), "float32")
    tensor = dtx.dtensor_from_fn(paddle.empty, mesh_of(2), [S(1)], values.shape)
    reset_counters()
    dtx.set_value(tensor, values)
    assert (counters().uploaded, counters().downloaded) == (32 * MIB, 0)
    assert counters().largest_transfer == memory.STAGING_BYTES
    assert counters().most_uploads_in_flight > 1
    assert_array_equal(local(tensor), values[:, :2048])


def test_a_read_has_the_next_run_under_way_and_may_be_left_early(monkeypatch):
    monkeypatch.setattr(memory, "STAGING_BYTES", 80)
    tensor = dense(np.arange(100))
    reset_counters()
    _, first = next(memory.read(tensor))
    assert counters().downloaded == 2 * 80
    assert_array_equal(local(dense(-np.arange(100))), -np.arange(100))
    assert first.tolist() == list(range(10))


def test_a_tensor_on_the_device_is_sharded_without_a_visit_to_the_host():
    values, mesh = dense(np.arange(12).reshape(3, 4), dtypes.BFLOAT16), mesh_of(2)
    reset_counters()
    columns = dtx.shard_tensor(values, mesh, [S(1)])
    dtx.set_value(columns, values)
    dtx.shard_tensor(values, mesh, [P()])
    assert (counters().waits, counters().uploaded, counters().downloaded) == (0, 0, 0)
    assert local(columns).astype(int).tolist() == [[0, 1], [4, 5], [8, 9]]


@pytest.mark.parametrize(
    ("before", "grid", "after"),
    [("P", [0, 1], "R"), ("P", [0, 1], "S1"), ("S0", [0, 1], "S1"), ("S1", [1, 0], "S0")],
)
@pytest.mark.parametrize(("current", "nccl"), [("fake:0", True), ("fake:0", False), ("cpu", False)])
def test_ranks_whose_tensors_are_on_different_places_still_meet(current, nccl, before, grid, after):
    def worker():
        communicator.reaches = lambda device: nccl
        paddle.set_device(current)
        values, place = np.arange(15, dtype="float32").reshape(5, 3), ["cpu", "fake:0"][dist.get_rank()]
        source = dtx.shard_tensor(values, mesh_of(), read_placements(before), place=place)
        result = dtx.reshard(source, mesh_from(grid), read_placements(after))
        assert devices.device_of(result) == devices.as_device(place)
        assert_array_equal(local(dtx.full_tensor(result)), values)

    run_ranks(worker)


def test_a_steady_local_map_neither_waits_for_the_device_nor_visits_the_host():
    def function(x, w):
        whole = dtx.collectives.all_reduce(dtx.collectives.all_gather(x, "x", dim=1), "x")
        rows = dtx.collectives.reduce_scatter(whole, "x", dim=1)
        turned = dtx.collectives.all_to_all(rows, "x", split_dim=0, concat_dim=1)
        return dtx.collectives.permute(turned, "x", [(0, 1)]), w

    def worker():
        mesh = mesh_of()
        x, w = (dtx.shard_tensor(np.ones((4, 5), "float32"), mesh, [p]) for p in (S(1), S(0)))
        for _ in range(2):
            reset_counters()
            first, _ = dtx.local_map(function, [[S(0)], [S(0)]])(x, w)
        steady = counters().waits, counters().uploaded, counters().downloaded
        return steady, local(first)[0, 0]

    assert run_ranks(worker) == [((0, 0, 0), 0), ((0, 0, 0), 4)]
