"""Our graph nodes under Paddle's autograd features: retained graphs, hooks, paddle.grad, recompute, and freeing."""

import gc

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from gradients import grad, leaf, total
from numpy.testing import assert_allclose
from paddle.distributed.fleet.utils import recompute
from support import MIB, P, R, S, dense, local, mesh_of, resident_bytes, whole

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext import collectives
from paddle_dtensor_ext.mapping.graph import Tape
from paddle_dtensor_ext.testing import run_ranks


@pytest.mark.core
def test_one_graph_serves_several_backwards():
    def worker():
        piece, w = dense([1, 2], "float32", grad=True), leaf([3], R())
        x = dtx.reshard(dtx.dtensor_from_local(piece, mesh_of(), [S(0)]), mesh_of(ranks=[1, 0]), [S(0)])
        function = dtx.local_map(
            lambda x, w: (x * w, collectives.all_reduce(x, "x")), [[S(0)], [R()]], None, mesh_of(), True
        )
        first, second = map(total, function(x, w))
        for loss in (first, second, first):
            loss.backward(retain_graph=True)
        return piece.grad.tolist(), local(w.grad).item()

    assert run_ranks(worker) == [([7, 7], 12)] * 2


@pytest.mark.core
def test_a_hook_runs_once_and_its_result_counts():
    def hooked(tensor, calls):
        tensor.register_hook(lambda gradient: calls.append(1) or gradient + gradient)
        return tensor

    def worker():
        calls, x = [], leaf([1, 2], S(0))
        y = hooked(dtx.local_map(lambda x: hooked(x, calls) * 1, [[S(0)]])(x), calls)
        y = hooked(dtx.reshard(y, mesh_of(), [R()]), calls)
        hooked(dtx.full_tensor(y), calls).sum().backward()
        return len(calls), whole(x.grad).tolist()

    assert run_ranks(worker) == [(4, [16, 16])] * 2


@pytest.mark.core
def test_each_of_many_results_sends_its_gradient_to_its_own_input():
    def worker():
        inputs = [leaf([1, 2], S(0)) for _ in range(20)]
        function = dtx.local_map(lambda *xs: tuple(x * 1 for x in reversed(xs)), [[S(0)]] * 20)
        for _ in range(2):  # the second call is a cached one
            sum(total(y) * number for number, y in enumerate(function(*inputs))).backward()
        return [whole(x.grad).tolist() for x in inputs]

    assert run_ranks(worker) == [[[2 * number] * 2 for number in reversed(range(20))]] * 2


def test_a_long_chain_of_calls_is_freed_without_recursion():
    def worker():
        function, last = dtx.local_map(lambda x: x, [[S(0)]]), leaf([1], S(0), mesh=mesh_of(1))
        for _ in range(30_000):
            last = function(last)
        before = sum(type(each) is Tape for each in gc.get_objects())
        del last
        return before, sum(type(each) is Tape for each in gc.get_objects())

    assert run_ranks(worker, 1) == [(30_000, 0)]


def test_a_backward_frees_the_local_graph_while_the_loss_lives():
    def worker():
        x = leaf(np.ones(16 * MIB), S(0))
        before = resident_bytes()
        loss = total(dtx.local_map(lambda x: paddle.tanh(paddle.tanh(x)).sum(), [[P()]])(x))
        during = resident_bytes() - before
        loss.backward()
        x.clear_gradient(False)
        return during / MIB, (resident_bytes() - before) / MIB

    ((during, after),) = run_ranks(worker, 1)
    assert during > 120 > 32 > after


def test_paddle_grad_may_ask_for_any_of_the_inputs():
    def worker():
        inputs = [leaf([1, 2, 3], S(0)), leaf([2], R()), leaf([5], R())]
        function = dtx.local_map(lambda x, a, b: collectives.all_reduce((x * a).sum(), "x") * b, [[R()]])
        found = [whole(grad(total(function(*inputs)), each)).tolist() for each in inputs]
        assert all(each.grad is None for each in inputs)
        return found

    assert run_ranks(worker) == [[[10, 10, 10], [30], [12]]] * 2


@pytest.mark.core
@pytest.mark.on_ranks(2)
def test_and_for_any_of_the_results():
    function = dtx.local_map(lambda x: (x * 2, x * 5), [[S(0)]] * 2)
    for names in ("a", "b", "ab", "bax", "abx"):
        x = leaf([1, 2], S(0))
        a, b = function(x)
        found = paddle.grad((a * 3 + b * 7).sum(), [{"a": a, "b": b, "x": x}[name] for name in names])
        assert [whole(each).tolist() for each in found] == [[{"a": 3, "b": 7, "x": 41}[n]] * 2 for n in names]


@pytest.mark.on_ranks(2)
def test_the_hook_of_a_result_that_is_not_used_does_not_run():
    x, calls = leaf([1, 2], S(0)), []
    a, b = dtx.local_map(lambda x: (x * 2, x * 5), [[S(0)]] * 2)(x)
    a.register_hook(calls.append)
    b.register_hook(lambda gradient: gradient * 3)
    b.sum().backward()
    assert (calls, whole(x.grad).tolist()) == ([], [15, 15])


def test_a_retained_gradient_is_not_overwritten_by_the_local_backward():
    def worker():
        x = leaf([-1, 2, -3, 4], S(0))
        y = dtx.local_map(lambda x: paddle.nn.functional.relu(x) + x, [[S(0)]])(x)
        z = dtx.local_map(paddle.nn.functional.relu, [[S(0)]])(x)
        for output in (y, z):
            output.retain_grads()
        loss = ((y + z) * 3).sum()
        loss.backward(retain_graph=True)
        assert whole(y.grad).tolist() == whole(z.grad).tolist() == [3] * 4
        loss.backward()
        return whole(x.grad).tolist()

    assert run_ranks(worker) == [[6, 18, 6, 18]] * 2


@pytest.mark.parametrize("mapped", [False, True])
def test_one_local_gradient_may_go_to_two_inputs(mapped):
    class Add(paddle.autograd.PyLayer):
        forward = staticmethod(lambda ctx, a, b: a + b)
        backward = staticmethod(lambda ctx, gradient: (gradient, gradient))

    def worker():
        a, b = leaf([-1, 1, -1, 1], S(0)), leaf([1, -1, 1, -1], S(0))
        inputs = [paddle.nn.functional.relu(each) for each in (a, b)]
        if mapped:
            total(dtx.local_map(Add.apply, [[S(0)]])(*inputs)).backward()
        else:
            Add.apply(*map(dtx.dtensor_to_local, inputs)).sum().backward()
        return local(a.grad).tolist(), local(b.grad).tolist()

    assert run_ranks(worker) == [([0, 1], [1, 0])] * 2


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("inside", [False, True])
def test_recompute(inside, reentrant):
    def worker():
        mesh = mesh_of()

        def block(x, w):
            return paddle.tanh(x * collectives.all_reduce((x * w).sum(), "x", mesh=mesh))

        def checkpointed(function):
            return lambda *args: recompute(function, *args, use_reentrant=reentrant, preserve_rng_state=False)

        x, w = leaf([0.1, 0.2, 0.3], S(0)), leaf([2], R())
        mapped = dtx.local_map(checkpointed(block) if inside else block, [[S(0)]])
        total((mapped if inside else checkpointed(mapped))(x, w)).backward()
        dense_x, dense_w = dense([0.1, 0.2, 0.3], "float32", grad=True), dense([2], "float32", grad=True)
        paddle.tanh(dense_x * (dense_x * dense_w).sum()).sum().backward()
        assert_allclose(whole(x.grad), dense_x.grad.numpy(), rtol=1e-5)
        assert_allclose(whole(w.grad), dense_w.grad.numpy(), rtol=1e-5)

    run_ranks(worker)


def test_second_derivatives_cross_the_boundary():
    def worker():
        mesh, rank = mesh_of(), dist.get_rank()
        piece = dense([[1, 2], [3]][rank], "float32", grad=True)
        tensor = dtx.reshard(dtx.dtensor_from_local(piece, mesh, [S(0)]), mesh, [R()])
        (first,) = paddle.grad((dtx.full_tensor(tensor) ** 3).sum(), piece, create_graph=True)
        (first * first).sum().backward()
        assert_allclose(piece.grad.numpy(), 36 * piece.numpy() ** 3)

    run_ranks(worker)


WITHOUT_SECOND_DERIVATIVES = {
    "local_map": lambda x: dtx.local_map(lambda x: x**3, [[S(0)]])(x),
    "relabelled": lambda x: dtx.dtensor_from_local(dtx.dtensor_to_local(x), mesh_of(), [P()]),
}


@pytest.mark.parametrize("name", WITHOUT_SECOND_DERIVATIVES)
@pytest.mark.on_ranks
def test_second_derivatives_that_would_be_wrong_raise(name):
    x = leaf([1, 2], S(0))
    output = WITHOUT_SECOND_DERIVATIVES[name](x)
    with pytest.raises(dtx.DTensorError, match="second derivatives"):
        grad(total(output), x, create_graph=True)


@pytest.mark.slow
def test_ten_thousand_steps_leave_memory_flat():
    def worker():
        # An axis of one rank keeps the graph's nodes and spares the test the sockets.
        mesh = mesh_of(1)
        x, w = leaf(np.ones(256), S(0), mesh=mesh), leaf([2], R(), mesh=mesh)

        def steps(count):
            for _ in range(count):
                function = dtx.local_map(lambda x, w: collectives.all_reduce(x * w, "x"), [[R()]])
                dtx.dtensor_to_local(function(x, w)).backward()
            return resident_bytes()

        before = steps(200)
        return steps(10_000) - before

    assert run_ranks(worker, 1)[0] < MIB
