import sys

import numpy as np
import paddle
import pytest
from paths import EXAMPLES
from support import R, S, dense, mesh_of, sharded, whole

from paddle_dtensor_ext import full_tensor
from paddle_dtensor_ext.runtime import version
from paddle_dtensor_ext.testing import run_ranks

sys.path.insert(0, str(EXAMPLES))

import expert_routing
import ring_attention
import vocab_cross_entropy

needs_empty_tensors = pytest.mark.skipif(
    not version.HAS_EMPTY_OPERANDS, reason="this Paddle's operators refuse empty tensors"
)


def normal(*shapes):
    random = np.random.default_rng(0)
    return [random.normal(size=shape) for shape in shapes]


def assert_equals_dense(function, oracle, arrays, placements):
    """In float64, for the value and for the gradient of every float input."""
    mesh, is_float = mesh_of(), [array.dtype == np.float64 for array in arrays]
    ours = [
        sharded(array, mesh, placement, dtype=array.dtype, grad=grad)
        for array, placement, grad in zip(arrays, placements, is_float, strict=True)
    ]
    theirs = [dense(array, grad=grad) for array, grad in zip(arrays, is_float, strict=True)]
    result, expected = full_tensor(function(*ours)), oracle(*theirs)
    assert np.isfinite(expected.numpy()).all()
    np.testing.assert_allclose(result.numpy(), expected.numpy(), atol=1e-9)
    weights = dense(*normal(expected.shape))
    (result * weights).sum().backward()
    (expected * weights).sum().backward()
    for tensor, twin in zip(ours, theirs, strict=True):
        if not twin.stop_gradient:
            np.testing.assert_allclose(whole(tensor.grad), twin.grad.numpy(), atol=1e-9)


@pytest.mark.parametrize("ranks", [2, 3])
# Two words leave the third rank none, and a shift of 1000 overflows a plain exp.
@pytest.mark.parametrize(("words", "shift"), [(11, 0), (7, 1000), *[(2, 0)] * version.HAS_EMPTY_OPERANDS])
@pytest.mark.on_ranks
def test_vocabulary_parallel_cross_entropy_equals_dense(ranks, words, shift):
    def oracle(logits, labels):
        return -paddle.take_along_axis(paddle.nn.functional.log_softmax(logits), labels[:, None], 1)[:, 0]

    arrays = [normal((12, words))[0] * 5 + shift, np.arange(12) % words]
    assert_equals_dense(vocab_cross_entropy.cross_entropy, oracle, arrays, [S(1), R()])


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("length", [11, 6, 2])
@pytest.mark.on_ranks
def test_ring_attention_equals_dense(ranks, length):
    arrays = normal(*[(2, 3, length, 4)] * 3)
    assert_equals_dense(ring_attention.ring_attention, ring_attention.dense_attention, arrays, [S(2)] * 3)


@needs_empty_tensors
@pytest.mark.parametrize("ranks", [2, 3])
# Then a rank with no experts, one with no tokens, and every token choosing the first expert.
@pytest.mark.parametrize(("tokens", "experts", "bias"), [(23, 5, 0), (23, 2, 0), (2, 5, 0), (7, 5, 2)])
@pytest.mark.on_ranks
def test_expert_routing_equals_dense(ranks, tokens, experts, bias):
    arrays = normal((tokens, 4), (4, experts), (experts, 4, 6), (experts, 6, 4))
    if bias:
        arrays[0] = np.abs(arrays[0])
        arrays[1][:, 0] = bias
    functions = expert_routing.mixture_of_experts, expert_routing.dense_mixture
    assert_equals_dense(*functions, arrays, [S(0), R(), S(0), S(0)])


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize(
    "example", [vocab_cross_entropy, ring_attention, pytest.param(expert_routing, marks=needs_empty_tensors)]
)
def test_the_example_runs(example, ranks):
    run_ranks(example.main, ranks)
