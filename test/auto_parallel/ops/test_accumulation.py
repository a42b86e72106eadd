"""`.grad` is the sum over several backwards, however each labels its gradient."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from numpy.testing import assert_allclose
from support import R, S, dense, local, mesh_of, read_placements, sharded, whole

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext.runtime import version
from paddle_dtensor_ext.testing import run_ranks

VALUES = np.random.default_rng(0).normal(size=(5, 4)).astype("float32")
WEIGHT = VALUES[:4].T.copy()
# The rows of each micro-batch, and what the weight goes through. Some give a Partial gradient and some a reduced one.
STEPS = [
    (4, lambda w: w),
    (4, lambda w: w.expand([4, 4])),
    (4, lambda w: w / 2),
    (5, lambda w: w.clone()),
    (4, lambda w: w.clone()),
]


def parameter():
    return paddle.create_parameter(
        [4, 4], "float32", default_initializer=paddle.nn.initializer.Assign(WEIGHT)
    )


def unfrozen():
    w = sharded(WEIGHT, mesh_of(), R()).clone()
    w.stop_gradient = False
    return w


LEAVES = {
    "parameter": lambda: dist.shard_tensor(parameter(), mesh_of(), [R()]),
    "dense parameter": parameter,
    "tensor": lambda: sharded(WEIGHT, mesh_of(), R(), grad=True),
    "unfrozen": unfrozen,
    "dense tensor": lambda: paddle.to_tensor(WEIGHT, stop_gradient=False),
}


def assert_accumulates(w, steps):
    reference = dense(WEIGHT, grad=True)
    for rows, change in steps:
        (dense(VALUES[:rows]) @ change(reference)).sum().backward()
        (sharded(VALUES[:rows], mesh_of(), S(0)) @ change(w)).sum().backward()
        assert_allclose(whole(w.grad) if w.is_dist() else local(w.grad), local(reference.grad), atol=1e-5)


@pytest.mark.parametrize("reduced_first", [False, True])
@pytest.mark.parametrize("leaf", LEAVES)
@pytest.mark.on_ranks(timeout=60)
def test_partial_and_reduced_gradients_add_up_on_every_kind_of_leaf(leaf, reduced_first):
    dtx.install()
    assert_accumulates(LEAVES[leaf](), [(4, lambda w: w / 2), *STEPS] if reduced_first else STEPS)


def test_they_add_up_on_a_parameter_that_was_made_before_install():
    def on_rank():
        early = parameter()
        dtx.install()
        assert_accumulates(early, STEPS)

    run_ranks(on_rank, 2, timeout=60)


@pytest.mark.skipif(not version.HAS_EMPTY_OPERANDS, reason="this Paddle's operators refuse empty tensors")
def test_a_rank_with_an_empty_shard_accumulates_in_step_with_the_others():
    def on_rank():
        dtx.install()
        mesh = mesh_of(2, 2)
        w = sharded(WEIGHT[:, :1], mesh, R(), S(1), grad=True)
        for rows in (4, 5, 4):
            dtx.full_tensor(sharded(VALUES[:rows], mesh, S(0), R()) @ w.clone()).sum().backward()
        assert_allclose(whole(w.grad)[:, 0], 2 * VALUES[:4].sum(0) + VALUES.sum(0), atol=1e-5)

    run_ranks(on_rank, 4, timeout=30)


def test_uninstall_gives_back_the_flag():
    def on_rank():
        flag = vars(paddle.Tensor)["stop_gradient"]
        dtx.install(), dtx.uninstall()
        return vars(paddle.Tensor)["stop_gradient"] is flag

    assert run_ranks(on_rank, 1) == [True]


@pytest.mark.core
@pytest.mark.parametrize("placement", ["R", "S0", "S1"])
@pytest.mark.parametrize(
    "new", ["w.grad.clip(-1, 1)", "w.grad * 2", "w.grad.t().t() + 1", "paddle.ones([4, 2])"]
)
@pytest.mark.on_ranks(3)
def test_a_gradient_can_be_replaced_by_one_in_any_layout(new, placement):
    def trained(x, w):
        optimizer = paddle.optimizer.SGD(0.1, [w])
        for _ in range(2):
            (x @ w).square().sum().backward()
            w.grad = eval(new, {"paddle": paddle, "w": w})
            (x @ w).sum().backward()
            optimizer.step(), optimizer.clear_grad()
        return w.numpy()

    x, w = (
        sharded(VALUES, mesh_of(), S(0)),
        sharded(VALUES[:2].T, mesh_of(), *read_placements(placement), grad=True),
    )
    assert_allclose(trained(x, w), trained(dense(VALUES), dense(VALUES[:2].T, grad=True)), 1e-4, 1e-5)


@pytest.mark.core
@pytest.mark.parametrize("new", ["S0", "S1", "R", "P", None])
@pytest.mark.parametrize("before", ["", "w.sum().backward()", "w.sum().backward(); w.clear_gradient(False)"])
@pytest.mark.on_ranks(3)
def test_an_assigned_gradient_is_no_larger_than_its_leafs_shard(before, new):
    w = sharded(VALUES, mesh_of(), S(0), grad=True)
    exec(before, {"w": w})
    value = w.grad = sharded(-VALUES, mesh_of(), *read_placements(new)) if new else dense(-VALUES)
    assert w.grad.placements == [S(0)]
    (w * 3).sum().backward()
    assert_allclose(whole(w.grad), 3 - VALUES, 1e-5)
    assert_allclose(value.numpy(), -VALUES, 1e-5)


@pytest.mark.core
@pytest.mark.on_ranks(2)
def test_a_gradient_that_is_set_to_none_is_skipped_by_the_optimizer():
    used, unused = (sharded(VALUES, mesh_of(), S(0), grad=True) for _ in range(2))
    (used * unused).sum().backward()
    used.grad = unused.grad = None
    assert unused.grad is None
    used.sum().backward()
    paddle.optimizer.SGD(1.0, [used, unused]).step()
    assert (whole(used).tolist(), whole(unused).tolist()) == ((VALUES - 1).tolist(), VALUES.tolist())


@pytest.mark.on_ranks(2)
def test_a_dense_leaf_takes_a_distributed_gradient_whole():
    w = dense(VALUES, grad=True)
    w.sum().backward()
    w.grad = sharded(-VALUES, mesh_of(), S(0))
    assert (w.grad.is_dist(), w.grad.tolist()) == (False, (-VALUES).tolist())


@pytest.mark.on_ranks(2)
def test_a_first_gradient_may_be_wider_than_its_leaf_but_no_later_one():
    w = sharded(VALUES, mesh_of(), S(0), dtype="float16", grad=True)
    w.grad = sharded(VALUES, mesh_of(), S(1))
    assert whole(w.grad).tolist() == VALUES.tolist()
    with pytest.raises(dtx.DTensorError, match="float64, but the gradient is paddle.float32"):
        w.grad = dense(VALUES, "float64")
