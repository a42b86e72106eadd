"""The fill ops: threads, staging for devices, static programs, and their own guards."""

import os
import threading
import time
import warnings
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from support import S, local, mesh_of

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext.fill import kernels, shards
from paddle_dtensor_ext.fill.formulas import Arange, Constant, Eye, Integers, Normal, TruncatedNormal, Uniform
from paddle_dtensor_ext.layout import Box
from paddle_dtensor_ext.runtime import convert, devices, memory, native, tensors

FLOAT32 = np.dtype("float32")
SHAPE, BOX = (900, 1031), Box((2, 300), (892, 901))
FORMULAS = [Uniform(), Normal(), TruncatedNormal(), Eye(), Constant(2)]


def filled(formula, shape=SHAPE, box=BOX, dtype=FLOAT32, key=9):
    tensor = memory.allocate(box.shape, dtype, devices.current())
    kernels.fill_box(tensor, shape, box, formula, key)
    return local(tensor)


@pytest.mark.core
def test_the_thread_count_leaves_the_bits_alone(monkeypatch):
    def results(threads):
        monkeypatch.setattr(kernels, "thread_limit", lambda: threads)
        sums = filled(Arange(0.5, 0.1), (10**6,), Box((7,), (10**6,)))
        return [filled(formula).tobytes() for formula in FORMULAS] + [sums.tobytes()]

    assert results(1) == results(3) == results(64)


@pytest.mark.parametrize(
    ("environment", "threads"),
    [
        ({"OMP_NUM_THREADS": "3"}, 3),
        ({"OMP_NUM_THREADS": "4,2"}, 4),
        ({"OMP_NUM_THREADS": "999"}, 16),
        ({"OMP_NUM_THREADS": "many"}, 16),
        ({"PADDLE_TRAINERS_NUM": "64", "PADDLE_LOCAL_SIZE": "8"}, 2),
        ({"PADDLE_TRAINERS_NUM": "64"}, 1),
    ],
)
def test_a_rank_keeps_to_its_share_of_the_cores(environment, threads, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert kernels.thread_limit() == threads


@pytest.mark.core
def test_python_runs_and_threads_start_while_a_fill_is_under_way(monkeypatch):
    monkeypatch.setattr(kernels, "thread_limit", lambda: 3)
    tensor = memory.allocate((2**23,), FLOAT32, devices.HOST)
    values = memory.host_array(tensor)
    values[:] = 0
    formula = TruncatedNormal(0, 1, 3, 4)  # A slow one.
    worker = threading.Thread(target=kernels.fill_box, args=(tensor, (2**23,), Box.whole((2**23,)), formula))
    before, extra_threads = set(os.listdir("/proc/self/task")), set()
    worker.start()
    while worker.is_alive():
        if values[0] and not values[-1]:
            extra_threads.add(len(set(os.listdir("/proc/self/task")) - before))
        time.sleep(0.002)
    assert max(extra_threads) == 3


def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("PADDLE_DTENSOR_ISA", "sse9")
    with pytest.raises(dtx.DTensorError, match="portable, avx2, avx512"):
        filled(Uniform())


def test_a_gpu_without_kernels_gets_the_same_bits_in_bounded_pieces_after_one_notice(monkeypatch):
    expected = [filled(formula) for formula in FORMULAS]
    target = memory.allocate(BOX.shape, FLOAT32, devices.HOST)
    gpu, run_op, written = devices.Device(2, 99), native.run_op, []

    def record(name, tensor, *attributes):
        assert not memory.shares_memory(tensor, target), "a kernel was given device memory"
        written.append(memory.host_array(tensor).nbytes)
        return run_op(name, tensor, *attributes)

    # Only the fill takes it for a GPU's: a real upload would need pinned memory.
    monkeypatch.setattr(kernels, "devices", SimpleNamespace(HOST=devices.HOST, device_of=lambda _: gpu))
    monkeypatch.setattr(kernels, "_support", lambda _: -1)
    monkeypatch.setattr(native, "run_op", record)
    monkeypatch.setattr(memory, "STAGING_BYTES", 300_000)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for formula, values in zip(FORMULAS, expected, strict=True):
            kernels.fill_box(target, SHAPE, BOX, formula, 9)
            np.testing.assert_array_equal(memory.host_array(target), values)
    assert max(written) <= 300_000
    assert ["install nvcc" in str(warning.message) for warning in caught] == [True]


def test_a_strided_view_is_filled_in_place():
    base = paddle.zeros([6, 4])
    view = base.t()
    if not memory.shares_memory(view, base):
        pytest.skip("this Paddle has no strided views")
    kernels.fill_box(view, (4, 6), Box.whole((4, 6)), Uniform(), 9)
    np.testing.assert_array_equal(local(base).T, filled(Uniform(), (4, 6), Box.whole((4, 6))))


@pytest.mark.parametrize(
    ("size", "formula", "message"),
    [
        (8, Uniform(), r"shape \[4\]"),
        (4, Integers(0, 5), "cannot have the dtype float32"),
        (4, TruncatedNormal(0, 0), "positive std"),
        (4, TruncatedNormal(0, 1, 2, -2), "bounds in order"),
        (4, TruncatedNormal(0, 1e-30, 1, 2), "within reach"),
    ],
)
def test_fill_refuses_a_shard_of_the_wrong_shape_or_an_impossible_formula_and_changes_nothing(
    size, formula, message
):
    layout, tensor = convert.as_layout([8], mesh_of(2), [S(0)]), paddle.ones([size])
    with pytest.raises(dtx.DTensorError, match=message):
        shards.fill(tensor, tensors.spec_for(layout), formula)
    assert tensor.tolist() == [1] * size


@pytest.mark.core
@pytest.mark.parametrize(
    ("kind", "parameters", "shape", "corner", "message"),
    [
        ("uniform", [0, 0], [5], [2], "outside the tensor"),
        ("uniform", [0, 0], [4, 1], [0, 0], "same rank"),
        ("uniform", [0] * 9, [4], [0], "too many parameters"),
        ("integers", [0, 5], [4], [0], "element type"),
        ("poisson", [1], [4], [0], "no fill named"),
    ],
)
def test_the_op_itself_refuses_bad_attributes(kind, parameters, shape, corner, message):
    tensor = paddle.ones([4])
    with pytest.raises(Exception, match=message):
        native.run_op("dtx_fill_", tensor, 0, kind, parameters, shape, corner, 1, 2, 0)
    assert tensor.tolist() == [1] * 4
