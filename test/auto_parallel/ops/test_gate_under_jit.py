"""With the gate on, dense code still converts with paddle.jit, and its layers can be pickled."""

import pickle

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from numpy.testing import assert_allclose
from programs import needs_pir
from support import dense

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext.testing import run_ranks

VALUES = np.random.default_rng(0).normal(size=(5, 6)).astype("float32")


def of_many_operators(x):
    x = F.gelu(paddle.matmul(x, x, transpose_y=True) @ x)[1:].tanh()
    return paddle.logsumexp(F.softmax(x.t(), 1), 0).norm() + x.logsumexp()


@pytest.mark.parametrize("full_graph", [True, False])
def test_dense_functions_with_these_operators_still_convert(full_graph):
    def on_rank():
        x = dense(VALUES)
        expected = of_many_operators(x).item()
        dtx.install()
        assert of_many_operators(x).item() == expected
        assert_allclose(
            paddle.jit.to_static(of_many_operators, full_graph=full_graph)(x).item(), expected, 1e-6
        )

    run_ranks(on_rank, 1)


def test_a_layer_that_holds_a_gated_function_can_be_pickled():
    def on_rank():
        dtx.install()
        stored = pickle.dumps([paddle.tanh, F.sigmoid, paddle.matmul])
        assert pickle.loads(stored) == [paddle.tanh, F.sigmoid, paddle.matmul]
        dtx.uninstall()
        assert pickle.loads(stored) == [paddle.tanh, F.sigmoid, paddle.matmul]

    run_ranks(on_rank, 1)


@needs_pir
def test_a_gated_function_breaks_no_graph():
    from paddle.jit.sot.opcode_translator.executor.executor_cache import OpcodeExecutorCache

    def on_rank():
        dtx.install()
        convert = paddle.jit.to_static(full_graph=False)
        convert(lambda x: F.sigmoid(paddle.tanh(paddle.matmul(x, x + 1)) + 1) + 1)(dense(VALUES[:3, :3]))
        return OpcodeExecutorCache().translate_count

    assert run_ranks(on_rank, 1) == [1]
