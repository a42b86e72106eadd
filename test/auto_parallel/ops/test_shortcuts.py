"""From its second call on, a route runs in C++. Each program here runs three times, against dense Paddle."""

import gc
import sys
import weakref

import numpy as np
import paddle
import pytest
from support import dense, local, mesh_of, read_placements, whole

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext.ops import gate
from paddle_dtensor_ext.runtime import native

pytestmark = pytest.mark.core

VALUES = np.random.default_rng(0).standard_normal((5, 4)).astype("float32")
WEIGHT = np.random.default_rng(1).standard_normal((4, 4)).astype("float32")


def late_hook(x, w):
    hidden, seen = (x @ w).tanh(), []
    loss = (hidden * hidden + hidden.exp()).sum()
    hidden.register_hook(lambda gradient: seen.append(gradient * 1) or gradient * 3)
    loss.backward()
    return *seen, x.grad, w.grad


def retained(x, w):
    hidden = (x @ w).tanh()
    loss = (hidden + hidden.sin()).square().sum()
    hidden.retain_grads()
    loss.backward()
    return hidden.grad, x.grad


def of_intermediates(x, w):
    first = x @ w
    second = first.tanh()
    return paddle.grad((second * first).sum(), [first, second, x])


def with_a_constant(x, w):
    first = x @ w
    second = first.tanh()
    return paddle.grad((second * first).sum(), [x], no_grad_vars=[second])


def second_derivative(x, w):
    (gradient,) = paddle.grad((x @ w).tanh().sum(), x, create_graph=True)
    return paddle.grad(gradient.square().sum(), [x, w])


def two_backwards(x, w):
    hidden = (x @ w).tanh()
    (hidden + x).sum().backward(retain_graph=True)
    (hidden * x).sum().backward()
    return x.grad, w.grad


def written_after_use(x, w):
    hidden = x @ w
    before = hidden + 1
    hidden.scale_(3.0)
    (before * hidden).sum().backward()
    return x.grad, w.grad


def written_through_views(x, w):
    base = x.detach() * 1
    base.scale_(2.0)
    turned, (left, right) = base.transpose([1, 0]), paddle.chunk(base, 2, 1)
    base.scale_(2.0)
    turned[1:3] = 7.0
    return base, turned, left, right


def with_a_reused_list(x, w):
    base, order = x.detach().reshape([5, 2, 2]).clone(), [0, 2, 1]
    first = base.transpose(order)
    order[1:] = 1, 2
    second = base.transpose([0, 2, 1])
    second[:, 0] = -1.0
    return base, first, second


def after_a_cast(x, w):
    layer = paddle.nn.Layer()
    layer.w = w
    layer.to(dtype="float64")
    (x.astype("float64") @ layer.w).sum().backward()
    return x.grad, layer.w.grad


def adam_steps(x, w):
    optimizer = paddle.optimizer.AdamW(0.1, parameters=[w])
    for _ in range(3):
        (x.detach() @ w).tanh().sum().backward()
        optimizer.step()
        optimizer.clear_grad()
    return (w,)


PROGRAMS = [
    late_hook,
    retained,
    of_intermediates,
    with_a_constant,
    second_derivative,
    two_backwards,
    written_after_use,
    written_through_views,
    with_a_reused_list,
    after_a_cast,
    adam_steps,
]


def operands(layouts=None):
    x, w = dense(VALUES), paddle.nn.Linear(4, 4).weight
    w.set_value(WEIGHT)
    if layouts:
        x, w = (
            dtx.shard_tensor(each, mesh_of(), read_placements(words))
            for each, words in zip((x, w), layouts, strict=True)
        )
    x.stop_gradient = False
    return x, w


@pytest.mark.on_ranks(2)
@pytest.mark.parametrize("layouts", [("S0", "R"), ("R", "S1"), ("S1", "S0")])
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_repeated_program_equals_dense(program, layouts):
    expected = program(*operands())
    for _ in range(3):
        for found, each in zip(program(*operands(layouts)), expected, strict=True):
            assert found.dtype == each.dtype
            np.testing.assert_allclose(whole(found), local(each.detach().clone()), 2e-4, 2e-5)


@pytest.mark.on_ranks(2)
def test_a_run_of_operators_that_moves_nothing_calls_none_of_our_python():
    x, w = operands(("S0", "R"))
    w.stop_gradient, start, called = True, x.tanh(), []

    def run():
        y = ((start @ w).tanh() + start).reshape([5, 2, 2]).transpose([0, 2, 1])
        start.detach().exp().scale_(2.0)
        return y * y

    def note(frame, event, _):
        if event == "call" and "paddle_dtensor_ext/ops" in frame.f_code.co_filename:
            called.append(frame.f_code.co_name)

    run()
    sys.setprofile(note)
    result = run()
    sys.setprofile(None)
    assert called == []
    expected = (np.tanh(np.tanh(VALUES) @ WEIGHT) + np.tanh(VALUES)).reshape(5, 2, 2).transpose(0, 2, 1)
    np.testing.assert_allclose(whole(result), expected**2, 1e-4, 1e-6)


@pytest.mark.on_ranks(2)
def test_a_forgotten_route_is_freed():
    x, _ = operands(("S0", "R"))
    gate.routes.clear()
    x.transpose([1, 0]).reshape([2, 2, 5]).tanh()
    assert [route.shortcut is not None for route in gate.routes.values()] == [True] * 3
    references = list(map(weakref.ref, gate.routes.values()))
    gate.routes.clear()
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


@pytest.mark.on_ranks(1)
def test_a_long_chain_of_views_and_nodes_is_freed_without_recursion():
    x, _ = operands(("S0", "R"))
    x.stop_gradient, last = False, x
    for _ in range(100_000):
        last = last.transpose([1, 0])
    assert native.load().is_linked(x)
    del last
    assert not native.load().is_linked(x)


def test_packing_a_strided_tensor_keeps_every_byte():
    random = np.random.default_rng(0)
    for dtype in map(np.dtype, ("uint8", "float16", "float32", "int64", "complex128")):
        values = random.integers(0, 99, (3, 4, 5)).astype(dtype)
        for order, start in ([2, 0, 1], 0), ([1, 0, 2], 1), ([0, 1, 2], 2):
            strides = np.array([20, 5, 1])[order].tolist()
            expected = values[:, :, start:].transpose(order)
            view = paddle.as_strided(dense(values), expected.shape, strides, start * dtype.itemsize)
            assert local(native.load().packed(view)).tobytes() == expected.tobytes()
