"""What local_map remembers of a call, and when it asks again."""

import os

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from cases import naming
from support import S, dense, mesh_of, sharded, whole

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext import collectives
from paddle_dtensor_ext.comm import control
from paddle_dtensor_ext.mapping import output_shapes
from paddle_dtensor_ext.testing import run_ranks


def rows(count=4, **options):
    return sharded(range(count), mesh_of(2), S(0), **options)


def count_exchanges():
    exchanges, exchange = [], control._exchange
    control._exchange = lambda *args: (args[0] == "tensors" and exchanges.append(args)) or exchange(*args)
    return exchanges


def test_shapes_are_exchanged_once_per_signature():
    def worker():
        exchanges = count_exchanges()

        def first(k, x, **options):
            head = dtx.local_map(
                lambda x, k: x[: max(k - 3 * collectives.axis_index("x"), 0)][:3], [[S(0)]], **options
            )
            before = len(exchanges)
            return head(x, k).shape[0], len(exchanges) - before

        x = rows(6)
        return [
            *(first(k, x) for k in (5, 5, 6, 5, 6, *np.int64([5, 6, 5]))),
            *(first(5, x, out_shapes="dynamic") for _ in range(2)),
            *(first(6, x, out_shapes="even") for _ in range(2)),
            first(5, x, out_shapes=[[5]]),
        ]

    assert (
        run_ranks(worker)
        == [[(5, 1), (5, 0), (6, 1), *[(5, 0), (6, 0)] * 2, (5, 0), (5, 1), (5, 1), (6, 1), (6, 0), (5, 0)]]
        * 2
    )


def test_functions_that_share_their_code_do_not_share_their_shapes():
    class Head(paddle.nn.Layer):
        def __init__(self, k):
            super().__init__()
            self.k = k

        def forward(self, x):
            return x[: self.k - 3 * collectives.axis_index("x")]

    def head(k):
        return lambda x: x[: k - 3 * collectives.axis_index("x")]

    def worker():
        five = paddle.no_grad()(lambda x: head(5)(x))
        six = paddle.no_grad()(lambda x: head(6)(x))
        functions = [five, six, head(5), head(6), Head(5), Head(6), Head(5).forward, Head(6).forward]
        return [dtx.local_map(function, [[S(0)]])(rows(6)).shape[0] for function in functions]

    assert run_ranks(worker, timeout=30) == [[5, 6] * 4] * 2


def test_a_repeated_call_notices_whatever_has_changed():
    def worker():
        returns, closed_over = [], dense([2], "float32", grad=True)
        function = dtx.local_map(lambda x, scale: returns[-1](x * scale), [S(0)])
        cases = [
            (lambda y: y, rows(5), 2.0, [0, 2, 4, 6, 8]),
            (lambda y: y, rows(5), 3.0, [0, 3, 6, 9, 12]),
            (lambda y: y.astype("int64"), rows(5), 1.0, [0, 1, 2, 3, 4]),
            (lambda y: y[:1], rows(5), 1.0, [0, 3]),
            (lambda y: y, rows(3), 1.0, [0, 1, 2]),
            (lambda y: (y, y + 1), rows(3), 1.0, [1, 2, 3]),
            (lambda y: [y], rows(3), 1.0, [0, 1, 2]),
            (lambda y: y, rows(3, grad=True), 1.0, [0, 1, 2]),
        ]
        # Each case must follow the one before, so they are one test.
        for index, (inner, x, scale, expected) in [*enumerate(cases)] * 2:
            with naming(index):
                returns.append(inner)
                for _ in range(2):
                    result = function(x, scale)
                    assert type(result) is type(inner(dense([1.0], "float32")))
                    last = result if isinstance(result, paddle.Tensor) else result[-1]
                    assert (whole(last).tolist(), last.stop_gradient) == (expected, index < 7)
        returns.append(lambda y: y * closed_over)
        for x in (rows(3), rows(3, grad=True)):
            with pytest.raises(dtx.DTensorError, match="Pass it in"):
                function(x, 1.0)

    run_ranks(worker)


class MappedHead(paddle.nn.Layer):
    def __init__(self, k):
        super().__init__()
        self.k = k

    @dtx.local_map(out_placements=[[S(0)]])
    def forward(self, x, plus=0.0, minus=0.0):
        return (x + plus - minus)[: self.k - 3 * collectives.axis_index("x")]


def test_repeated_calls_tell_layers_and_keywords_apart():
    def worker():
        values, five, six = np.arange(6), MappedHead(5), MappedHead(6)
        for step in range(3):
            for head in (five, six):
                x, y = rows(6, grad=True), rows(6, grad=True)
                assert whole(head(x)).tolist() == values[: head.k].tolist()
                assert whole(head(x, plus=y)).tolist() == (2 * values)[: head.k].tolist()
                result = head(minus=y, x=x, plus=float(step))
                assert whole(result).tolist() == [step] * head.k
                assert whole(head(x, minus=y)).tolist() == [0] * head.k
                dtx.full_tensor(result).sum().backward()
                assert whole(x.grad).tolist() == whole(-y.grad).tolist() == (values < head.k).tolist()

    run_ranks(worker, timeout=30)


def test_the_memory_of_shapes_is_bounded(patch_on_ranks):
    patch_on_ranks(output_shapes, "_MAX_SIGNATURES", 8)

    def worker():
        for step in range(30):
            assert dtx.local_map(lambda x, step: x, [[S(0)]])(rows(5), step).shape[0] == 5
        return [len(cache.known) for cache in output_shapes._caches.values()]

    assert run_ranks(worker) == [[8]] * 2


def positives(**options):
    return dtx.local_map(lambda x: x[x > 0], [[S(0)]], **options)


def test_shapes_that_depend_on_data_are_right_or_refused():
    def worker():
        mesh = mesh_of()
        for values in ([1, 1, 0, 1, 1, 0], [1, 0, 0, 1, 0, 0], [1] * 6):
            assert positives()(sharded(values, mesh, S(0))).shape[0] == sum(values)
        for values in ([1] * 6, [1, 1, 1, 1, 1, 0]):
            assert positives(out_shapes="dynamic")(sharded(values, mesh, S(0))).shape[0] == sum(values)
        with pytest.raises(
            dtx.DTensorError, match=r"in output 0, the pieces along dim 0 have sizes \[1, 3\]"
        ):
            positives(out_shapes="dynamic")(sharded([1, 0, 0, 1, 1, 1], mesh, S(0)))
        with pytest.raises(dtx.DTensorError, match=r"in output 0, rank . has a piece of shape \[3\]"):
            positives(out_shapes=[[4]])(sharded([1] * 6, mesh, S(0)))

    run_ranks(worker)


@pytest.mark.parametrize("peer_exchanges_later", [False, True])
def test_a_shape_that_changes_on_one_rank_only_ends_in_an_error(peer_exchanges_later):
    def worker():
        mesh, advice = mesh_of(), 'out_shapes="dynamic"'
        positives()(sharded([1] * 6, mesh, S(0)))
        os.environ["PADDLE_DTENSOR_TIMEOUT"] = "60" if peer_exchanges_later else "0.3"
        changed = sharded([1, 1, 1, 1, 1, 0], mesh, S(0))
        if dist.get_rank() == 1:
            with pytest.raises(dtx.DTensorError, match=advice):
                positives()(changed)
        elif peer_exchanges_later:
            positives()(changed)
            with pytest.raises(dtx.DTensorError, match=advice):
                positives()(sharded([1, 1, 0, 1, 1, 0], mesh, S(0)))

    run_ranks(worker)
