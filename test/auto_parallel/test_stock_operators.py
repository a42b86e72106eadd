"""Operators whose sharding rules in Paddle give wrong values, against dense Paddle."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from numpy.testing import assert_allclose
from programs import batches, building, fed, needs_pir, to_static
from support import P, S, dense, local, mesh_of, placements_of, sharded, whole

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext.runtime import version
from paddle_dtensor_ext.testing import run_ranks

# Paddle 2.6 aborts when one of its operators gathers an uneven shard.
ROWS = 5 if version.NUMBERS >= (3,) else 4
VALUES = np.random.default_rng(0).normal(size=(ROWS, 6)).astype("float32")
OPERATORS = {
    "t": paddle.t,
    "T": lambda x: x.T,
    "flatten": paddle.flatten,
    "softmax": lambda x: F.softmax(x, 1),
    "log_softmax": lambda x: F.log_softmax(x, 1),
    "norm": paddle.linalg.norm,
    "logsumexp": lambda x: x.logsumexp(0),
    "logsumexp by keyword": lambda x: paddle.logsumexp(x=x, axis=1),
}
if version.NUMBERS < (3,):
    del OPERATORS["flatten"]  # Paddle 2.6 crashes in it, on a replicated tensor too


def loss_of(result):
    return (result * result).sum()


def assert_as_dense(name, result, gradient):
    x = dense(VALUES, grad=True)
    expected = OPERATORS[name](x)
    loss_of(expected).backward()
    assert_allclose(whole(result), local(expected), atol=1e-5, err_msg=name)
    assert_allclose(whole(gradient), local(x.grad), atol=1e-4, err_msg=name)


def test_operators_equal_dense_on_uneven_rows_and_even_columns():
    def on_rank():
        dtx.install()
        for placements in ([S(1), S(0)], [P(), S(1)]):
            for name, operator in OPERATORS.items():
                x = sharded(VALUES, mesh_of(2, 2), *placements, grad=True)
                result = operator(x)
                loss_of(dtx.full_tensor(result)).backward()
                assert_as_dense(name, result, x.grad)
        assert placements_of(sharded(VALUES, mesh_of(2, 2), S(1)).t()) == "[Shard(0), Replicate()]"

    run_ranks(on_rank, 4)


def test_dense_functions_with_these_operators_still_convert():
    def function(x):
        return paddle.logsumexp(F.softmax(x.t(), 1), 0).norm() + x.logsumexp()

    def on_rank():
        x = dense(VALUES)
        expected = function(x).item()
        dtx.install()
        assert function(x).item() == expected
        for full_graph in (True, False):
            assert_allclose(paddle.jit.to_static(function, full_graph=full_graph)(x).item(), expected, 1e-6)

    run_ranks(on_rank, 1)


@needs_pir
@pytest.mark.parametrize("dim", [0, 1])
def test_operators_equal_dense_in_a_program(dim):
    def on_rank():
        with building() as program:
            inputs = [fed(f"x{i}", VALUES, mesh_of(), [S(dim)], grad=True) for i in range(len(OPERATORS))]
            results = [operator(x) for operator, x in zip(OPERATORS.values(), inputs, strict=True)]
            gradients = [
                paddle.static.gradients(loss_of(y), x)[0] for x, y in zip(inputs, results, strict=True)
            ]
            found = dtx.static.run(program, {x.name: VALUES for x in inputs}, results + gradients)
        for name, result, gradient in zip(OPERATORS, found, found[len(results) :], strict=False):
            assert_as_dense(name, result, gradient)

    run_ranks(on_rank, 2)


class Tied(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        start = paddle.nn.initializer.Assign(VALUES[:, :4].copy())
        self.table = self.create_parameter([5, 4], default_initializer=start)

    def forward(self, x):
        return x * self.table.t().sum(1)


def squared_error(out, labels):
    return ((out - labels) * (out - labels)).sum() / 8


@needs_pir
def test_a_model_that_transposes_an_uneven_weight_trains_under_to_static():
    def on_rank():
        dtx.install()
        reference, model, mesh = Tied(), Tied(), mesh_of()
        optimizer = paddle.optimizer.SGD(0.05, parameters=reference.parameters())
        for x, labels in batches(2):
            squared_error(reference(x), labels).backward(), optimizer.step(), optimizer.clear_grad()
        dtx.shard_parameters(model, mesh, {"table": [S(0)]})
        data = batches(2, mesh)
        static = to_static(
            model, data, squared_error, paddle.optimizer.SGD(0.05, parameters=model.parameters())
        )
        for x, labels in data:
            static(x, labels)
        assert_allclose(whole(static.state_dict("param")["table"]), local(reference.table), atol=1e-5)

    run_ranks(on_rank, 2)
