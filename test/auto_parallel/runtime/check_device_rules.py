"""What Paddle does only on a device: placing, graphs, generators and auto_cast. test_devices.py runs this file."""

import contextlib
import sys

import numpy as np
import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
import pytest
from fake_device import counters, reset_counters
from numpy.testing import assert_allclose, assert_array_equal
from paddle.device.cuda.graphs import CUDAGraph
from support import P, R, S, dense, local, mesh_of, read_placements, sharded, whole

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext.errors import UnsupportedError
from paddle_dtensor_ext.fill import draws
from paddle_dtensor_ext.runtime import memory
from paddle_dtensor_ext.testing import run_ranks

VALUES = np.arange(24, dtype="float32").reshape(4, 6)


def test_after_install_a_parameter_on_the_host_moves_to_the_device_as_in_paddle():
    def worker():
        paddle.set_device("cpu")
        paddle.seed(0)
        weight = paddle.nn.Linear(4, 6).weight
        paddle.set_device("fake:0")
        stock = dist.shard_tensor(weight, mesh_of(), [R()])
        dtx.install()
        ours = dist.shard_tensor(weight, mesh_of(), [S(1)])
        places = str(stock.place), str(ours.place)
        assert places == ("Place(fake:0)",) * 2
        assert_array_equal(whole(ours), weight.numpy())
        assert dist.shard_tensor(weight, mesh_of(), [S(1)], place="cpu").place.is_cpu_place()

    run_ranks(worker)


@contextlib.contextmanager
def capturing():
    graph = CUDAGraph()
    graph.capture_begin()
    try:
        yield graph
    finally:
        graph.capture_end()


def test_a_replayed_graph_follows_its_input_and_leaves_later_tensors_alone():
    def worker():
        mesh, source = mesh_of(), dense(VALUES)

        def step():
            between = dtx.shard_tensor(source, mesh, [R()])  # freed when the step ends
            return dtx.reshard(between, mesh, [S(1)]), dtx.shard_tensor(source, mesh, [P()])

        step()
        with capturing() as graph:
            columns, addends = step()
        later = [dense(np.full_like(VALUES, 7)) for _ in range(8)]
        memory.write_array(source, -VALUES)
        graph.replay()
        assert all((local(tensor) == 7).all() for tensor in later)
        assert_array_equal(whole(columns), -VALUES)
        assert_array_equal(whole(addends), -VALUES)

    run_ranks(worker)


def test_a_graph_refuses_work_whose_host_side_it_could_not_replay():
    def worker():
        mesh = mesh_of()
        x, addends = sharded(VALUES, mesh, S(0)), sharded(VALUES, mesh, P())
        F.dropout(x)
        for call, told in (
            (lambda: dtx.set_value(x, VALUES), "between the host and the device"),
            (lambda: F.dropout(x), "would repeat its values"),
            (lambda: dtx.dtensor_from_fn(paddle.rand, mesh, [S(0)], [4]), "would repeat its values"),
            (lambda: dtx.reshard(addends, mesh, [R()]), "once before"),
        ):
            with capturing(), pytest.raises(UnsupportedError, match=told):
                call()
        assert_array_equal(whole(addends), VALUES)

    run_ranks(worker)


def test_the_devices_generator_replays_dropout_and_its_mask_is_the_hosts():
    def worker():
        paddle.seed(3)
        x = sharded(VALUES + 1, mesh_of(), S(1), grad=True)
        state = paddle.get_rng_state()
        first = whole(F.dropout(x))
        paddle.set_rng_state(state)
        again = F.dropout(x)
        again.sum().backward()
        assert_array_equal(whole(again), first)
        assert_array_equal(whole(x.grad), 2 * (first != 0))
        paddle.seed(3)
        paddle.set_device("cpu")
        assert_array_equal(whole(F.dropout(sharded(VALUES + 1, mesh_of(), S(0)))), first)
        assert draws.position().count == 1

    run_ranks(worker)


def test_reading_a_shape_does_not_wait_for_the_device():
    def worker():
        x = sharded(VALUES, mesh_of(), S(0))
        reset_counters()
        assert paddle.shape(x).tolist() == [4, 6]
        assert (counters().waits, counters().uploaded) == (0, 0)

    run_ranks(worker)


@pytest.mark.parametrize(
    ("call", "placed", "level"),
    [
        ("F.softmax(half)", "S1", "O1"),
        ("F.log_softmax(half)", "S1", "O1"),
        ("F.layer_norm(half, 6)", "S1", "O1"),
        ("half[:3].mean()", "S0", "O1"),
        ("F.cross_entropy(half, labels, reduction='none')", "S1", "O1"),
        ("F.embedding(labels, half)", "S0", "O1"),
        ("F.embedding(labels, half)", "S0", "O2"),
        ("F.dropout(half, 0.5, training=False)", "S0", "O2"),
    ],
)
def test_auto_cast_gives_the_dense_dtype_across_a_split(call, placed, level):
    def worker():
        values, labels = np.sin(VALUES).astype("float16"), dense([0, 3, 2, 1])
        operands = sharded(values, mesh_of(), *read_placements(placed), dtype="float16"), dense(values)
        with paddle.amp.auto_cast(dtype="float16", level=level):
            expected = eval(call, {"F": F, "half": operands[1], "labels": labels})
            found = eval(call, {"F": F, "half": operands[0], "labels": labels})
        assert found.dtype == expected.dtype
        assert_allclose(whole(found), local(expected), 1e-5 if found.dtype == paddle.float32 else 4e-3)

    run_ranks(worker)


def test_auto_cast_gathers_a_weight_in_half_and_again_for_the_backward():
    def worker():
        sys.modules["paddle.amp.auto_cast"]._is_custom_device_bfloat16_supported = lambda: True
        mesh = mesh_of()
        x = sharded(VALUES, mesh, S(0), grad=True)
        weight = dtx.shard_tensor(
            paddle.base.framework.EagerParamBase.from_tensor(dense(VALUES[1])), mesh, [S(0)]
        )
        with dtx.trace() as moved:
            # Of the operators that could be listed, the CPU has this one in a half type.
            with paddle.amp.auto_cast(dtype="bfloat16", custom_white_list=["elementwise_mul"]):
                product = paddle.multiply(x, weight)
            product.astype("float32").sum().backward()
        assert product.dtype == paddle.bfloat16
        assert [event.bytes for event in moved.events if event.collective == "all_gather"] == [3 * 2] * 2
        assert_array_equal(whole(x.grad), np.tile(VALUES[1], (4, 1)))
        assert_array_equal(whole(weight.grad), VALUES.sum(0))

    run_ranks(worker)
