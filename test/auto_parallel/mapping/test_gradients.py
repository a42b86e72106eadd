"""Gradients through local_map, against values worked out by hand or by dense Paddle."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from gradients import grad, leaf, total
from numpy.testing import assert_array_equal
from support import P, R, S, dense, local, mesh_of, placements_of, read_placements, sharded, whole

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext import collectives, dtypes
from paddle_dtensor_ext.comm import control
from paddle_dtensor_ext.comm.transport import gloo, links
from paddle_dtensor_ext.runtime import version
from paddle_dtensor_ext.testing import run_ranks


@pytest.mark.core
def test_a_replicated_weight_gets_the_sum_over_sharded_rows():
    def worker():
        x, w = sharded(np.arange(8).reshape(4, 2), mesh_of(), S(0)), leaf(np.ones((2, 1)), R())
        dtx.local_map(paddle.matmul, [[S(0)]])(x, w).sum().backward()
        scale = leaf(3, R())
        y = dtx.local_map(lambda w, x: w * x, [[S(0)]])(scale, sharded(range(8), mesh_of(), S(0)))
        (y * y).sum().backward()
        return placements_of(w.grad), local(w.grad).ravel().tolist(), local(scale.grad).item()

    assert run_ranks(worker) == [("[Replicate()]", [12, 16], 840)] * 2


@pytest.mark.core
def test_partial_outputs():
    def worker():
        x = leaf(range(8), S(0))
        total(dtx.local_map(lambda x: (x * x).sum(), [[P()]])(x)).backward()
        assert_array_equal(whole(x.grad), 2 * np.arange(8))

        x = leaf(range(8), S(0))
        total(dtx.local_map(paddle.mean, [[P("avg")]])(x)).backward()
        assert_array_equal(whole(x.grad), [0.125] * 8)

    run_ranks(worker)


@pytest.mark.core
@pytest.mark.parametrize("op", ["sum", "avg"])
def test_partial_inputs(op):
    def worker():
        x = dtx.dtensor_from_local(dense([[1, 2], [3, 4]][dist.get_rank()], "float32"), mesh_of(), [P(op)])
        x.stop_gradient = False
        (dtx.full_tensor(dtx.local_map(lambda x: x, [[P(op)]])(x)) ** 2).sum().backward()
        return placements_of(x.grad), local(x.grad).tolist()

    assert run_ranks(worker) == [("[Replicate()]", {"sum": [8, 12], "avg": [4, 6]}[op])] * 2


@pytest.mark.core
def test_an_all_reduce_inside_with_a_replicated_output():
    def worker():
        w, d = leaf([1], R()), sharded([0, 1], mesh_of(), S(0))
        total(
            dtx.local_map(lambda w, d: collectives.all_reduce((w * w + 1) * d, "x"), [[R()]])(w, d)
        ).backward()
        return local(w.grad).item()

    assert run_ranks(worker) == [2, 2]


def test_unused_outputs_constant_inputs_and_accumulation():
    def worker():
        x, w, constant = leaf([0, 1, 4], S(0)), leaf([2], R()), sharded([1, 1, 1], mesh_of(), S(0))
        function = dtx.local_map(
            lambda x, w, c: (x * w * c, paddle.sqrt(x), x.argmax()), [[S(0)], [S(0)], None]
        )
        for _ in range(2):
            total(function(x, w, constant)[0]).backward()
        assert constant.grad is None
        return whole(x.grad).tolist(), local(w.grad).item()

    assert run_ranks(worker) == [([4, 4, 4], 10)] * 2


def test_a_stopped_gradient_stays_stopped():
    def function(x):
        stopped = paddle.sqrt(x)
        stopped.stop_gradient = True
        return x * collectives.all_reduce(stopped, "x"), stopped

    def worker():
        x = leaf([1, 4], S(0))
        loss = sum(map(total, dtx.local_map(function, [S(0)])(x)))
        asked = grad(loss, x, retain_graph=True)
        loss.backward()
        return whole(asked).tolist(), whole(x.grad).tolist()

    assert run_ranks(worker) == [([3, 3], [3, 3])] * 2


def test_ranks_whose_graphs_differ_stay_in_step():
    def function(x, w):
        # On the second rank this needs no gradient, and w goes unused.
        first = x * w if collectives.axis_index("x") == 0 else paddle.zeros([1])
        shared = collectives.all_reduce(first, "x")
        passed = collectives.permute(x * 3, "x", [(0, 1)])
        return x if collectives.axis_index("x") == 0 else shared + passed

    def worker():
        x, w = leaf([2, 5], S(0)), leaf([7], R())
        total(dtx.local_map(function, [[S(0)]])(x, w)).backward()
        return whole(x.grad).tolist(), local(w.grad).item()

    assert run_ranks(worker) == [([1 + 7 + 3, 0], 2)] * 2


def test_parallel_calls_whose_depth_differs_by_rank_keep_their_own_gradients():
    def deep_on(index):
        def function(x, w):
            y = x * w
            for _ in range(5 * (collectives.axis_index("x") == index)):
                y = y * 1.0
            return y.sum()

        return dtx.local_map(function, [[P()]])

    def worker():
        a, b = leaf([1], R()), leaf([1], R())
        first, second = (sharded(values, mesh_of(), S(0)) for values in ([1, 2], [10, 20]))
        (total(deep_on(0)(first, a)) + total(deep_on(1)(second, b))).backward()
        return local(a.grad).item(), local(b.grad).item()

    assert run_ranks(worker) == [(3, 30)] * 2


@pytest.mark.skipif(version.NUMBERS < (3,), reason="this Paddle's own matmul has no rule for this gradient")
@pytest.mark.parametrize("order", [1, -1])
def test_a_weight_accumulates_over_stock_operators_and_mapped_calls(order):
    def worker():
        x, w = sharded([[1], [3]], mesh_of(), S(0)), leaf([[1]], R())
        for multiply in (paddle.matmul, dtx.local_map(paddle.matmul, [[S(0)]]))[::order]:
            multiply(x, w).sum().backward()
        return whole(w.grad).item()

    assert run_ranks(worker) == [8, 8]


def test_writes_and_detours_that_would_lose_a_gradient_are_refused():
    def worker():
        x, w = leaf([1, 2], S(0)), leaf([3], R())
        with pytest.raises(ValueError, match="inplace"):
            dtx.local_map(lambda x: x.scale_(2), [[S(0)]])(x * 1)
        with pytest.raises(dtx.DTensorError, match="Pass that tensor in"):
            dtx.local_map(lambda x: x * dtx.full_tensor(w), [[S(0)]])(x)
        hidden = x * 2
        dtx.dtensor_to_local(dtx.reshard(hidden, mesh_of(), [S(0)])).detach().zero_()
        assert whole(hidden).tolist() == [2, 4]

        first, second = map(total, dtx.local_map(lambda x: (x * x, x), [S(0)])(x))
        first.backward()
        with pytest.raises(dtx.DTensorError, match="freed this call's graph.*retain_graph"):
            second.backward()

    run_ranks(worker)


@pytest.mark.skipif(not version.HAS_EMPTY_OPERANDS, reason="this Paddle's operators refuse empty tensors")
def test_constant_rows_may_leave_a_rank_empty():
    def worker():
        x, w = sharded([[2, 3]], mesh_of(), S(0)), leaf([[1], [1]], R())
        product, _ = dtx.local_map(lambda x, w: (x @ w, x.sum()), [[S(0)], None])(x, w)
        total(product).backward()
        return local(w.grad).tolist()

    assert run_ranks(worker) == [[[2], [3]]] * 2


def test_bfloat16_gradients():
    def worker():
        x = sharded(range(5), mesh_of(), S(0), dtype=dtypes.BFLOAT16)
        w = leaf([3], R(), dtype=dtypes.BFLOAT16)
        loss = dtx.local_map(lambda x, w: (x.astype("float32") * w.astype("float32")).sum(), [[P()]])(x, w)
        total(loss).backward()
        return local(w.grad).dtype.name, float(local(w.grad)[0])

    assert run_ranks(worker, 3) == [("bfloat16", 10)] * 3


THROUGH_MAX = {
    "output": lambda: dtx.local_map(paddle.max, [[P("max")]])(leaf([1, 2], S(0))),
    "input": lambda: dtx.local_map(lambda x: collectives.all_reduce(x, "x", "max"), [[R()]])(
        leaf([1, 2], P("max"))
    ),
    "from_local": lambda: dtx.dtensor_from_local(dense([1.0], grad=True), mesh_of(), [P("max")]),
    "leaf": lambda: leaf([1, 2], P("max")),
}


@pytest.mark.parametrize("way", THROUGH_MAX)
@pytest.mark.on_ranks
def test_a_gradient_through_partial_max_raises(way):
    output = THROUGH_MAX[way]()
    with pytest.raises(dtx.DTensorError, match=r"through Partial\(max\) cannot be exact"):
        total(output).backward()


class CopyToRegion(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        dist.all_reduce(gradient)
        return gradient


class ReduceFromRegion(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, x):
        x = x.clone()
        dist.all_reduce(x)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def both(x, w):
    return ReduceFromRegion.apply((CopyToRegion.apply(w) * x).sum())


def forward_only(x, w):
    return ReduceFromRegion.apply((w * x).sum())


def backward_only(x, w):
    return CopyToRegion.apply(w) * x


@pytest.mark.parametrize(
    ("function", "placed", "label"), [(both, "R", "R"), (forward_only, "R", "P"), (backward_only, "S0", "R")]
)
@pytest.mark.on_ranks
def test_a_function_with_its_own_collectives_must_state_its_gradients(function, placed, label):
    x, w, out_placements = leaf([1, 2, 3], S(0)), leaf([2], R()), [read_placements(placed)]
    with pytest.raises(dtx.DTensorError, match="called paddle.distributed.*in_grad_placements"):
        total(dtx.local_map(function, out_placements)(x, w)).backward()
    assert w.grad is None
    manual = dtx.local_map(
        function, out_placements, in_grad_placements=[[S(0)], read_placements(label)], check=True
    )
    total(manual(x, w)).backward()
    assert (whole(x.grad).tolist(), local(w.grad).item()) == ([2, 2, 2], 6)


def test_stated_gradients_are_checked_and_a_collective_between_the_passes_is_ignored():
    def worker():
        x, w = leaf([1, 2, 3], S(0)), leaf([2], R())
        wrong = dtx.local_map(forward_only, [[R()]], in_grad_placements=[None, None], check=True)
        with pytest.raises(dtx.DTensorError, match="gradient of argument 1 is placed Replicate"):
            total(wrong(leaf([1, 2, 4], S(0)), w)).backward()
        with pytest.raises(dtx.DTensorError, match="all_reduce: .*manual mode"):
            dtx.local_map(lambda x: collectives.all_reduce(x, "x"), [[R()]], in_grad_placements=[None])(w)

        # A call between the two passes, such as for logging, is none of the function's.
        loss = total(dtx.local_map(lambda x: x, [[S(0)]])(x))
        dist.all_reduce(paddle.ones([1]))
        loss.backward()

    run_ranks(worker)


@pytest.mark.parametrize("detached", [False, True])
def test_dense_tensors_that_need_a_gradient(detached):
    def worker():
        x = leaf([1, 2, 4], S(0))
        w, piece = (
            dense([2], "float32", grad=True),
            dense([[1, 1], [1]][dist.get_rank()], "float32", grad=True),
        )
        total(
            dtx.local_map(lambda x, w, p: x * w * p, [[S(0)]], [None, [R()], [S(0)]])(x, w, piece)
        ).backward()
        assert (w.is_dist(), w.grad.tolist(), piece.grad.tolist()) == (False, [7], (2 * local(x)).tolist())

        with pytest.raises(dtx.DTensorError, match="argument 1 is a dense tensor that needs a gradient"):
            dtx.local_map(paddle.multiply, [[S(0)]])(x, w)
        with pytest.raises(dtx.DTensorError, match="output 0 needs a gradient but is placed None"):
            dtx.local_map(lambda x: x * 2, [None])(x)

        with pytest.raises(dtx.DTensorError, match="only this rank's addend"):
            dtx.local_map(lambda x: x * w, [[S(0)]])(x.detach() if detached else x)
        constant = w.detach()
        checked = dtx.local_map(
            lambda x, c: collectives.all_reduce((x * c * constant).sum(), "x"), [[R()]], check=True
        )
        total(checked(x, x.detach())).backward()

    run_ranks(worker)


def test_gradients_flow_back_through_a_pipeline_of_two_meshes():
    def worker():
        first, second = mesh_of(ranks=[0, 1]), mesh_of(ranks=[2, 3])
        w1, w2 = leaf([2], R(), mesh=first), leaf([3], R(), mesh=second)
        hidden = dtx.local_map(paddle.multiply, [[S(0)]])(sharded([1, 2, 4], first, S(0)), w1)
        last = dtx.local_map(
            lambda h, w: (h * w).sum(), [[P()]], [[S(0)], [R()]], second, reshard_inputs=True
        )
        dtx.reshard(last(hidden, w2), mesh_of(), [R()]).backward()
        return local((w1 if dist.get_rank() < 2 else w2).grad).item()

    assert run_ranks(worker, 4) == [21, 21, 14, 14]


def test_no_collective_in_a_steady_forward_nor_in_a_replicated_backward():
    def worker():
        calls = []
        for module, name in ((control, "_exchange"), (gloo, "gloo_group"), (links, "gloo_group")):
            original = getattr(module, name)
            setattr(module, name, lambda *args, run=original: calls.append(args) or run(*args))

        def step(x, w, placements):
            calls.clear()
            y = dtx.local_map(lambda x, w: x * w, [placements])(x, w)
            forward = len(calls)
            dtx.dtensor_to_local(y).sum().backward()
            return forward, len(calls) - forward

        x, w = leaf(range(5), S(0)), leaf([2], R())
        step(x, w, [S(0)]), step(leaf(range(5), R()), w, [R()])
        return step(x, w, [S(0)]), step(leaf(range(5), R()), w, [R()])

    assert run_ranks(worker) == [((0, 1), (0, 0))] * 2
