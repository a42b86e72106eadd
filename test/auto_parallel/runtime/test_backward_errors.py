"""An exception inside a backward comes out as itself."""

import ctypes
import os
import signal
import threading
import time
from unittest import mock

import numpy as np
import paddle
import pytest
from paddle.autograd import PyLayer
from support import R, S, mesh_of, sharded, whole

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext import collectives
from paddle_dtensor_ext.ops import crossing
from paddle_dtensor_ext.runtime import world
from paddle_dtensor_ext.testing import run_ranks

pytestmark = pytest.mark.core


def failing(place, x, fail):
    class Failing(PyLayer):
        forward = staticmethod(lambda ctx, value: value * 2)
        backward = staticmethod(lambda ctx, gradient: fail())

    if place == "a mapped function":
        return dtx.local_map(Failing.apply, [[S(0)]])(x)
    if place == "a PyLayer":
        return Failing.apply(x)
    result = x * 2
    result.register_hook(lambda _: fail())
    return result


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit, LookupError])
@pytest.mark.parametrize("place", ["a mapped function", "a PyLayer", "a hook"])
@pytest.mark.on_ranks(1)
def test_the_very_exception_comes_out_and_the_next_backward_works(kind, place):
    error, x = kind(3), sharded([1, 2], mesh_of(), S(0), grad=True)

    def fail():
        raise error

    for run in (lambda loss: loss.backward(), lambda loss: paddle.grad(loss, x)):
        with pytest.raises(kind) as caught:
            run(failing(place, x, fail).sum())
        assert caught.value is error
    (x * 3).sum().backward()
    assert whole(x.grad).tolist() == [3, 3]


@pytest.mark.on_ranks(1)
def test_so_does_that_of_a_signal_which_arrived_in_compiled_code():
    """Its handler runs as the next Python function is entered."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    x = sharded([1, 2], mesh_of(), S(0), grad=True)
    result, interrupt = dtx.local_map(paddle.tanh, [[S(0)]])(x), ctypes.pythonapi["PyErr_SetInterrupt"]
    interrupt.argtypes, interrupt.restype = [ctypes.py_object], None
    result.register_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        result.sum().backward()


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit, LookupError])
def test_so_does_one_while_an_operators_gradient_moves(kind):
    def worker():
        error, x = kind(3), sharded([1, 2], mesh_of(), S(0), grad=True)
        for run in (lambda loss: loss.backward(), lambda loss: paddle.grad(loss, x)):
            loss = paddle.diag(x).sum()
            with mock.patch.object(crossing, "transfer", side_effect=error), pytest.raises(kind) as caught:
                run(loss)
            assert caught.value is error

    run_ranks(worker, 2)


def test_a_weight_that_changed_before_it_is_gathered_again_raises():
    def worker():
        x = sharded(np.ones((64, 4)), mesh_of(), S(0), grad=True)
        layer = paddle.nn.Linear(4, 4, bias_attr=False)
        dtx.shard_parameters(layer, mesh_of(), {"weight": [S(0)]})
        loss = layer(x).sum()
        dtx.set_value(layer.weight, np.zeros((4, 4), "float32"))
        with pytest.raises(dtx.DTensorError, match="changed in place after the forward"):
            loss.backward()

    run_ranks(worker, 2)


def in_a_mapped_function(x, w):
    return dtx.local_map(lambda x, w: collectives.all_reduce((x @ w).sum(), "x"), [[R()]])(x, w)


def in_operators(x, w):
    return (w.tanh().t() @ x).sum()


@pytest.mark.parametrize("loss_of", [in_a_mapped_function, in_operators])
def test_ctrl_c_interrupts_a_backward_that_waits_and_the_job_can_save(tmp_path, loss_of):
    def worker():
        w, x = sharded(np.ones((4, 4)), mesh_of(), R(), grad=True), sharded(np.ones((4, 4)), mesh_of(), S(0))
        loss_of(x, w).backward()
        loss = loss_of(x, w)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
            time.sleep(20) if world.rank() else loss.backward()
        dtx.checkpoint.save({"w": w}, tmp_path)
        assert dtx.checkpoint.open(tmp_path)["w"].numpy().sum() == 16

    run_ranks(worker, 2, device="cpu")
