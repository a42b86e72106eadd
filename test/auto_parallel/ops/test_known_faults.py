"""Operators whose sharding rules in Paddle give wrong values, against dense Paddle."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from numpy.testing import assert_allclose
from paddle import nn
from programs import batches, building, fed, needs_pir, to_static
from support import P, R, S, dense, local, mesh_of, placements_of, read_placements, sharded, whole

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext.runtime import version
from paddle_dtensor_ext.testing import run_ranks

VALUES = np.random.default_rng(0).normal(size=(5, 6)).astype("float32")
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


def loss_of(result):
    return (result * result).sum()


def assert_as_dense(name, result, gradient):
    x = dense(VALUES, grad=True)
    expected = OPERATORS[name](x)
    loss_of(expected).backward()
    assert_allclose(whole(result), local(expected), atol=1e-5, err_msg=name)
    assert_allclose(whole(gradient), local(x.grad), atol=1e-4, err_msg=name)


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("placed", ["S1 S0", "P S1"])
@pytest.mark.on_ranks(4)
def test_operators_equal_dense_on_uneven_rows_and_even_columns(name, placed):
    x = sharded(VALUES, mesh_of(2, 2), *read_placements(placed), grad=True)
    result = OPERATORS[name](x)
    loss_of(dtx.full_tensor(result)).backward()
    assert_as_dense(name, result, x.grad)


def test_a_transpose_stays_sharded():
    def on_rank():
        assert placements_of(sharded(VALUES, mesh_of(2, 2), S(1)).t()) == "[Shard(0), Replicate()]"

    run_ranks(on_rank, 4)


def normal(*shape, seed=1):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def constant(*shape):
    return dense(normal(*shape))


def rows(*numbers):
    return dense(numbers, "int64")


def placed(values, mesh, placements):
    """A leaf. The addends of a Partial one differ and none is zero, so that a nonlinear step on them shows."""
    x = sharded(values, mesh, *placements)
    for axis, placement in enumerate(placements):
        if placement.is_partial():
            index = np.argwhere(mesh.mesh == paddle.distributed.get_rank())[0][axis]
            piece = local(x) + np.float32(index - (mesh.shape[axis] - 1) / 2) * normal(*local(x).shape)
            x = dtx.dtensor_from_local(dense(piece), mesh, placements, shape=values.shape)
    x.stop_gradient = False
    return x


def check(name, function, mesh, *inputs):
    """Compare the result and gradients with dense Paddle's. An input is a shape and placements."""
    arrays = [normal(*shape, seed=seed) for seed, (shape, _) in enumerate(inputs, 2)]
    ours = [placed(values, mesh, placements) for values, (_, placements) in zip(arrays, inputs, strict=True)]
    theirs = [dense(values, grad=True) for values in arrays]
    result, expected, name = function(*ours), function(*theirs), f"{name} of {inputs}"
    assert list(result.shape) == list(expected.shape), name
    assert_allclose(whole(result), local(expected.clone()), atol=1e-4, err_msg=name)
    if not expected.stop_gradient:
        (dtx.full_tensor(result) * constant(*expected.shape)).sum().backward()
        (expected * constant(*expected.shape)).sum().backward()
        for found, wanted in zip(ours, theirs, strict=True):
            assert_allclose(whole(found.grad), local(wanted.grad), atol=1e-4, err_msg=name)


def changed(operate):
    """The tensor after an in-place operator, not what that returns."""

    def function(x):
        y = x.clone()
        operate(y)
        return y

    return function


EVEN, UNEVEN, EMPTY = (6, 6, 6), (5, 5, 4), (2, 4, 4)
# Each with the shape and placement on which Paddle alone is wrong.
FAULTS = {
    "concat": (lambda x: paddle.concat([x, x * x]), UNEVEN, P),
    "unbind": (lambda x: x.unbind(1)[2], UNEVEN, P),
    "layer_norm": (lambda x: F.layer_norm(x, [4], constant(4), constant(4)), UNEVEN, P),
    "embedding": (lambda x: F.embedding(rows(0, 3, 3), x), (5, 4), P),
    "expand": (lambda x: x.expand([2, *UNEVEN]), UNEVEN, P),
    "uneven expand": (lambda x: x.expand([2, *UNEVEN]), UNEVEN, 1),
    "cast": (lambda x: x.detach().astype("int32"), UNEVEN, P),
    "put_along_axis": (lambda x: constant(1, 3).put_along_axis(rows([2, 0, 1]), x, 1), (1, 3), P),
    "take_along_axis": (lambda x: x.take_along_axis((x > 0).astype("int64"), -1), EVEN, 2),
    "index array": (lambda x: x[rows(4, 0, 2)], EVEN, 1),
    "index list": (lambda x: x[:, [0, 3]], UNEVEN, 1),
    "max": (lambda x: x.max(1) * constant(6), EVEN, 1),
    "min": (lambda x: x.min(1).reshape([-1]), UNEVEN, 1),
    "cumsum": (lambda x: x.cumsum(-1), EVEN, 2),
    "cumsum along a NumPy dim": (lambda x: x.cumsum(np.int64(-1)), EVEN, 2),
    "cumsum along a tensor": (lambda x: x.cumsum(dense(-1, "int64")), EVEN, 2),
    "view": (lambda x: x.view([36, 6]), EVEN, 0),
    "squeeze": (lambda x: x.squeeze(), UNEVEN, 0),
    "unsqueeze": (lambda x: x.unsqueeze([0, -1]), EVEN, 2),
    "stack": (lambda x: paddle.stack([x, constant(*EMPTY)], -1), EMPTY, 0),
    "pad": (lambda x: F.pad(x, [0, 0, 1, 1, 0, 0]), EVEN, 1),
    "label_smooth": (F.label_smooth, EVEN, 2),
    "scatter": (lambda x: paddle.scatter(constant(9, 6, 6), rows(*range(6)), x), EVEN, 0),
    "scatter_nd_add": (lambda x: paddle.scatter_nd_add(constant(2, 4), rows([0], [1], [0]), x), (3, 4), 0),
    "conv2d": (lambda x: F.conv2d(x, constant(3, 1, 3, 3), padding=1), (2, 1, 6, 6), 3),
    "grouped conv2d": (lambda x: F.conv2d(constant(1, 4, 3, 3), x, groups=2), (6, 2, 2, 2), 0),
    "broadcast matmul": (lambda x: x[:1] @ x, EVEN, 0),
    "softmax_": (changed(F.softmax_), UNEVEN, 0),
    "tril_": (changed(paddle.tril_), UNEVEN, P),
    "fill_": (lambda x: x.detach().clone().fill_(2), UNEVEN, P),
    "assign": (lambda x: changed(lambda y: paddle.assign(constant(*UNEVEN), y))(x.detach()), UNEVEN, P),
    "setitem": (changed(lambda y: y.__setitem__(1, 2.0)), UNEVEN, P),
    "sum": (lambda x: x.sum(1), UNEVEN, P),
    "slice": (lambda x: x[:, 1:], UNEVEN, P),
    "unsqueeze_": (changed(lambda y: y.unsqueeze_(0)), EVEN, 1),
}
if hasattr(paddle.incubate.nn.functional, "swiglu"):
    FAULTS["swiglu"] = (paddle.incubate.nn.functional.swiglu, EVEN, 2)


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.on_ranks(3)
def test_operators_equal_dense_where_paddle_alone_is_wrong(name):
    function, shape, dim = FAULTS[name]
    check(name, function, mesh_of(), (shape, [P() if dim is P else S(dim)]))


OF_REPLICAS = {
    "divide": lambda x: x / (x * x + 1),
    "normalize": F.normalize,
    "split": lambda x: paddle.add(*x.split(2)),
    "half of a split": lambda x: x.split([1, -1], 1)[1],
    "expand": lambda x: x.expand([2, 4, 6]),
    "scatter": lambda x: paddle.scatter(x, rows(1), constant(1, 6)),
    "exp": paddle.exp,
    "rsqrt": lambda x: paddle.rsqrt(x**2 + 1),
}


@pytest.mark.parametrize("name", OF_REPLICAS)
@pytest.mark.on_ranks
def test_a_replicated_result_that_meets_a_sharded_batch_has_the_dense_gradient(name):
    function = OF_REPLICAS[name]
    shape = (4, *function(constant(4, 6)).shape)
    check(name, lambda x, batch: function(x) * batch, mesh_of(), ((4, 6), [R()]), (shape, [S(0)]))


@pytest.mark.parametrize("placement", ["R", "P", "S0", "S1", "S2"])
@pytest.mark.parametrize("shape", [EVEN, UNEVEN])
@pytest.mark.on_ranks(3)
def test_transposing_in_place_equals_dense(shape, placement):
    transposed = changed(lambda y: paddle.transpose_(y, [2, 0, 1]))
    check("transpose_", transposed, mesh_of(), (shape, read_placements(placement)))


def test_transposing_in_place_returns_the_tensor_and_refuses_a_leaf():
    def on_rank():
        x = sharded(normal(6, 6), mesh_of(), S(0))
        assert paddle.t_(x) is x
        assert whole(x).tolist() == normal(6, 6).T.tolist()
        with pytest.raises(dtx.DTensorError, match="a leaf that needs a gradient"):
            paddle.t_(sharded(normal(6, 6), mesh_of(), S(0), grad=True))

    run_ranks(on_rank, 3)


def test_a_partial_tensor_that_is_written_stays_partial_and_its_aliases_follow():
    def on_rank():
        x = placed(normal(3, 3), mesh_of(), [P()]).detach()
        x.detach().fill_(2)
        assert placements_of(x) == "[Partial(sum)]"
        assert whole(x).tolist() == [[2] * 3] * 3

    run_ranks(on_rank, 2)


PRODUCTS = {
    "@": (lambda x, y: x @ y, (3, 5, 7), (7, 3)),
    "transposed": (lambda x, y: paddle.matmul(x, y, True, transpose_y=True), (7, 5), (3, 7)),
    "broadcast": (lambda x, y: x.matmul(y=y), (1, 5, 7), (3, 7, 3)),
    "bmm": (paddle.bmm, (3, 5, 7), (3, 7, 3)),
}


def drawn_products():
    random = np.random.default_rng(0)
    for name, (_, *shapes) in PRODUCTS.items():
        choices = [["R", "P", *(f"S{dim}" for dim in range(len(shape)))] for shape in shapes]
        for _ in range(8):
            yield (
                name,
                *(" ".join(own[i] for i in random.choice(len(own), 2, replace=False)) for own in choices),
            )


@pytest.mark.parametrize(("name", "left", "right"), list(drawn_products()))
@pytest.mark.on_ranks(4)
def test_products_equal_dense_for_any_placements_of_uneven_factors(name, left, right):
    function, *shapes = PRODUCTS[name]
    check(name, function, mesh_of(2, 2), *zip(shapes, map(read_placements, (left, right)), strict=True))


def test_a_product_with_an_empty_piece_has_a_gradient_for_one_factor_alone():
    def on_rank():
        dtx.install()
        x, w = sharded(normal(1, 4), mesh_of(), S(0)), sharded(normal(4, 3), mesh_of(), R(), grad=True)
        dtx.full_tensor(F.linear(x, w)).sum().backward()
        assert_allclose(whole(w.grad), normal(1, 4).T @ np.ones((1, 3)), atol=1e-6)
        assert x.stop_gradient and x.grad is None

    run_ranks(on_rank, 2, timeout=30)


def perceptron(activation, hidden):
    paddle.seed(0)
    return nn.Sequential(("up", nn.Linear(8, hidden)), ("act", activation()), ("down", nn.Linear(hidden, 8)))


@pytest.mark.parametrize(("ranks", "shape", "hidden"), [(3, (3,), 32), (3, (3,), 2), (4, (2, 2), 7)])
@pytest.mark.parametrize("activation", [nn.GELU, nn.ReLU, nn.Silu, nn.Tanh, nn.Softmax])
@pytest.mark.on_ranks
def test_a_tensor_parallel_perceptron_trains_as_dense_on_uneven_shards(ranks, shape, hidden, activation):
    mesh, values = mesh_of(*shape), normal(5, 8)
    plan = {"up.weight": [S(1)], "up.bias": [S(0)], "down.weight": [S(0)]}
    x = sharded(values, mesh, R(), S(0)) if len(shape) == 2 else dense(values)
    reference = perceptron(activation, hidden)
    model = dtx.shard_parameters(perceptron(activation, hidden), mesh, plan)
    for layer, batch in ((reference, dense(values)), (model, x)):
        optimizer = dtx.materialize(paddle.optimizer.SGD(0.01, parameters=layer.parameters()))
        for _ in range(2):
            loss_of(layer(batch)).backward(), optimizer.step(), optimizer.clear_grad()
    for found, expected in zip(model.parameters(), reference.parameters(), strict=True):
        assert_allclose(whole(found), local(expected), atol=1e-5)
    if activation is nn.GELU:
        assert placements_of(model.act(model.up(x))).startswith("[Shard(1)")


def test_an_uneven_perceptron_runs_on_a_rank_outside_its_mesh():
    def on_rank():
        mesh, plan = mesh_of(ranks=[0, 1]), {"up.weight": [S(1)], "down.weight": [S(0)]}
        reference, model = perceptron(nn.GELU, 7), dtx.shard_parameters(perceptron(nn.GELU, 7), mesh, plan)
        loss_of(reference(constant(5, 8))).backward()
        loss_of(model(sharded(normal(5, 8), mesh, R()))).backward()
        if paddle.distributed.get_rank() < 2:
            assert_allclose(whole(model.up.weight.grad), local(reference.up.weight.grad), atol=1e-4)

    run_ranks(on_rank, 3)


@pytest.mark.skipif(version.NUMBERS < (3, 3), reason="older dense kernels refuse an empty batch")
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize(
    ("call", "shape"),
    [
        ("F.cross_entropy(x, labels, reduction='none')", [0]),
        ("F.cross_entropy(x, labels)", []),
        ("F.nll_loss(x, labels, reduction='sum')", []),
        ("paddle.concat([x, x], 1)", [0, 10]),
        ("x.split([2, 3], 1)[0]", [0, 2]),
        ("x.flatten()", [0]),
        ("x.var(0)", [5]),
    ],
)
@pytest.mark.on_ranks(3)
def test_an_empty_batch_passes_a_rank_outside_its_mesh(call, shape, dim):
    x = sharded(np.ones((0, 5)), mesh_of(ranks=[2, 0]), S(dim), grad=True)
    result = eval(call, {"paddle": paddle, "F": F, "x": x, "labels": paddle.zeros([0], "int64")})
    result.sum().backward()
    assert result.shape == shape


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
