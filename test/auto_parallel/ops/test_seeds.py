"""A backward may start from any mix of dense tensors and DistTensors, with seeds of either kind."""

import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose
from support import S, dense, mesh_of, read_placements, sharded

import paddle_dtensor_ext as dtx

VALUES, WEIGHTS = np.arange(9.0).reshape(3, 3), np.arange(9.0).reshape(3, 3) % 4
KINDS = ["dense", "S0", "S1", "R"]


def made(values, words, grad=False):
    if words == "dense":
        return dense(values, "float32", grad=grad)
    return sharded(values, mesh_of(), *read_placements(words), grad=grad)


def full(x):
    return dtx.full_tensor(x) if x.is_dist() else x


def tripled(x):
    return dtx.local_map(lambda x: x * 3, [[S(0)]], [[S(0)]], mesh_of(), True)(x) if x.is_dist() else x * 3


class Returning(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, x, gradients):
        ctx.gradients = gradients
        return x * 1

    @staticmethod
    def backward(ctx, _):
        return ctx.gradients()


FUNCTIONS = {
    "square": (lambda x: x * x, 2 * VALUES * WEIGHTS),
    "product": (lambda x: x @ x.t(), (WEIGHTS + WEIGHTS.T) @ VALUES),
    "full": (lambda x: full(x * 2), 2 * WEIGHTS),
    "itself": (lambda x: x, WEIGHTS),
    "mixed": (lambda x: x * made(VALUES, "S1"), VALUES * WEIGHTS),
    "mapped": (tripled, 3 * WEIGHTS),
}


@pytest.mark.core
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("seeded", [*KINDS, "P"])
@pytest.mark.parametrize("placed", KINDS)
@pytest.mark.on_ranks(2)
def test_a_seed_may_be_dense_or_in_any_layout_and_nothing_is_relabelled(placed, seeded, name):
    x, seed, (function, expected) = made(VALUES, placed, True), made(WEIGHTS, seeded), FUNCTIONS[name]
    output = function(x)
    kinds = [each.is_dist() for each in (x, seed, output)]
    for records in (False,) if name == "mapped" else (False, True):
        (found,) = paddle.grad(output, x, seed, retain_graph=True, create_graph=records)
        assert_allclose(found.numpy(), expected)
        assert found.is_dist() == x.is_dist()
    output.backward(seed, retain_graph=True)
    paddle.autograd.backward([output], [seed])
    assert_allclose(x.grad.numpy(), 2 * expected)
    assert_allclose(seed.numpy(), WEIGHTS)
    assert [each.is_dist() for each in (x, seed, output)] == kinds


@pytest.mark.parametrize("seeded", ["S0", "R", "P"])
@pytest.mark.parametrize("placed", ["dense", "S0"])
@pytest.mark.on_ranks(2)
def test_a_hook_or_a_custom_backward_may_give_a_dense_tensor_a_distributed_gradient(placed, seeded):
    x = made(VALUES, placed, True)
    hooked = full(x * 2)
    hooked.register_hook(lambda _: made(WEIGHTS, seeded))
    hooked.sum().backward()
    assert_allclose(x.grad.numpy(), 2 * WEIGHTS)
    if x.is_dist():
        Returning.apply(full(x), lambda: made(WEIGHTS, seeded)).sum().backward()
        assert_allclose(x.grad.numpy(), 3 * WEIGHTS)


LOSSES = [
    "(x * x * y).sum()",
    "(full(x * y) ** 3).sum()",
    "(full(x) ** 3).sum()",
    "(x[:1] ** 3 * y[:1]).sum()",
]


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("placed", KINDS)
@pytest.mark.on_ranks(2)
def test_second_derivatives_equal_dense(placed, loss):
    def second(x, y):
        (first,) = paddle.grad(eval(loss, {"x": x, "y": y, "full": full}), x, create_graph=True)
        (first * first).sum().backward()
        return x.grad.numpy()

    expected = second(made(VALUES, "dense", True), made(WEIGHTS, "dense", True))
    assert_allclose(second(made(VALUES, placed, True), made(WEIGHTS, "S0", True)), expected, 1e-5)


@pytest.mark.on_ranks(2)
def test_outputs_and_inputs_of_both_kinds_share_a_backward():
    x, y = made(VALUES, "dense", True), made(WEIGHTS, "S0", True)
    cut = y * 5
    found = paddle.grad([(x * x).sum(), x * y + cut], [x, y], [None, made(WEIGHTS, "S1")], no_grad_vars=[cut])
    assert_allclose(found[0].numpy(), 2 * VALUES + WEIGHTS**2)
    assert_allclose(found[1].numpy(), VALUES * WEIGHTS)


@pytest.mark.on_ranks(3)
def test_a_rank_outside_the_mesh_goes_through_a_seeded_backward():
    x = sharded(VALUES, mesh_of(ranks=[2, 0]), S(0), grad=True)
    paddle.autograd.backward([x * x, x * 2], [made(WEIGHTS, "dense"), None])
    if paddle.distributed.get_rank() != 1:
        assert_allclose(x.grad.numpy(), 2 * VALUES * WEIGHTS + 2)


@pytest.mark.on_ranks(2)
def test_a_seed_of_another_shape_is_refused():
    x = made(VALUES, "S0", True)
    with pytest.raises(dtx.DTensorError, match=r"shape \[1, 3\] was passed for an output of shape \[3, 3\]"):
        paddle.grad(x * x, x, made(WEIGHTS[:1], "S1"))


@pytest.mark.on_ranks(2)
def test_a_seed_of_one_element_serves_a_scalar():
    x = made(VALUES, "S0", True)
    assert_allclose(paddle.grad(x.sum(), x, dense([3.0], "float32"))[0].numpy(), 3)


@pytest.mark.on_ranks(2)
def test_the_gradient_of_a_piece_may_be_given_as_that_of_its_tensor():
    x = made(VALUES, "S0", True)
    hooked = dtx.dtensor_to_local(x)
    hooked.register_hook(lambda _: made(WEIGHTS, "S0"))
    hooked.sum().backward()
    Returning.apply(dtx.dtensor_to_local(x), lambda: made(WEIGHTS, "S1")).sum().backward()
    assert_allclose(x.grad.numpy(), 2 * WEIGHTS)
