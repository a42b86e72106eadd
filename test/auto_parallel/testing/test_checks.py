"""Users' own rules, and the two checks against dense Paddle."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from conformance import distribute
from numpy.testing import assert_allclose
from paddle import nn
from paddle.utils import cpp_extension
from programs import building, fed, needs_pir
from support import R, S, dense, local, mesh_of, placements_of, sharded, whole

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext.testing import check_against_dense, check_rule, run_ranks

X, W = (np.random.default_rng(0).normal(size=shape).astype("float32") for shape in ((5, 7), (7, 3)))


def product():
    return dtx.register_rule(lambda x, w: x @ w, "... i, i o -> ... o", summed="i", linear=[0])


@pytest.mark.core
@pytest.mark.parametrize(
    ("first", "second", "placed"),
    [
        ("S0", "R", "Shard(0)"),
        ("R", "S1", "Shard(1)"),
        ("S1", "S0", "Partial(sum)"),
        ("P", "R", "Partial(sum)"),
    ],
)
@pytest.mark.on_ranks(4)
def test_a_function_with_a_rule_runs_on_pieces_with_exact_gradients(first, second, placed):
    x, w = distribute(X, mesh_of(), first), distribute(W, mesh_of(), second)
    x.stop_gradient = w.stop_gradient = False
    with dtx.trace() as moved:
        result = product()(x, w=w)
    assert (moved.bytes, placements_of(result)) == (0, f"[{placed}]")
    (result * result).sum().backward()
    for found, expected in ((result, X @ W), (x.grad, 2 * X @ W @ W.T), (w.grad, 2 * X.T @ X @ W)):
        assert_allclose(whole(found), expected, atol=1e-4)
    assert not product()(dense(X), dense(W)).is_dist()


@needs_pir
@pytest.mark.on_ranks
def test_a_function_with_a_rule_in_a_program():
    with building() as program:
        result = product()(fed("x", X, mesh_of(), [S(1)]), fed("w", W, mesh_of(), [S(0)]))
        (found,) = dtx.static.run(program, {"x": X, "w": W}, [result])
    assert placements_of(found) == "[Partial(sum)]"
    assert_allclose(whole(found), X @ W, atol=1e-5)


@pytest.mark.parametrize("kind", ["dense", "distributed"])
@pytest.mark.on_ranks
def test_a_function_with_a_rule_must_not_close_over_what_trains(kind):
    scale = dense(X[0], grad=True) if kind == "dense" else sharded(X[0], mesh_of(), R(), grad=True)
    with pytest.raises(dtx.DTensorError, match="not among its arguments"):
        dtx.register_rule(lambda x: x * scale, "r c -> r c", whole="c")(sharded(X, mesh_of(), S(0)))


@pytest.mark.on_ranks
def test_it_is_refused_whenever_that_starts_to_train_and_so_is_a_write_to_an_argument():
    scale, x = dense(X[0]), sharded(X, mesh_of(), S(0))
    scaled = dtx.register_rule(lambda x: x * scale, "r c -> r c", whole="c")
    scaled(x), scaled(x)
    scale.stop_gradient = False
    with pytest.raises(dtx.DTensorError, match="not among its arguments"):
        scaled(x)
    with pytest.raises(dtx.DTensorError, match="in place"):
        dtx.register_rule(lambda x: x.scale_(2.0), "r c -> r c", whole="r")(x)


@pytest.mark.on_ranks
def test_keywords_may_come_in_any_order_and_results_in_a_dict():
    both = dtx.register_rule(lambda x, w: {"y": x @ w, "x": x + 0}, "b i, i o -> b o, b i")
    found = both(w=sharded(W, mesh_of(), S(1)), x=sharded(X, mesh_of(), S(0)))
    assert_allclose(whole(found["y"]), X @ W, atol=1e-5)
    assert_allclose(whole(found["x"]), X)


CUSTOM_OP = """
#include "paddle/extension.h"
std::vector<paddle::Tensor> Forward(const paddle::Tensor& x) { return {paddle::experimental::cumsum(x, 1)}; }
std::vector<paddle::Tensor> Backward(const paddle::Tensor& gradient) {
  return {paddle::experimental::cumsum(gradient, 1, false, false, true)};
}
PD_BUILD_OP(running_sum).Inputs({"X"}).Outputs({"Out"}).SetKernelFn(PD_KERNEL(Forward));
PD_BUILD_GRAD_OP(running_sum).Inputs({paddle::Grad("Out")}).Outputs({paddle::Grad("X")})
    .SetKernelFn(PD_KERNEL(Backward));
"""


@pytest.mark.slow
def test_a_custom_op_is_gathered_until_it_has_a_rule(tmp_path):
    (tmp_path / "op.cc").write_text(CUSTOM_OP)

    def load():
        return cpp_extension.load(
            "running", [str(tmp_path / "op.cc")], build_directory=str(tmp_path)
        ).running_sum

    def on_rank():
        running_sum, x = load(), sharded(X, mesh_of(), S(0), grad=True)
        for placed in ("[Replicate()]", "[Shard(0)]"):
            result = running_sum(x)
            assert placements_of(result) == placed
            assert_allclose(whole(result), X.cumsum(1), atol=1e-5)
            assert whole(paddle.grad(result.sum(), x)[0]).tolist() == [[7, 6, 5, 4, 3, 2, 1]] * 5
            dtx.register_rule("running_sum", "r c -> r c", whole="c")
        check_rule("running_sum", dense(X), call=running_sum)
        dtx.register_rule("running_sum", "r c -> r c")
        with pytest.raises(AssertionError, match=r"Shard\(1\)"):
            check_rule("running_sum", dense(X), call=running_sum)
        with pytest.raises(AssertionError, match="first operator that differs is running_sum"):
            check_against_dense(lambda x: running_sum(x.tanh()), dense(X), samples=8)

    run_ranks(lambda: load() and None, 1, timeout=600)
    run_ranks(on_rank, 2, timeout=600)


@pytest.mark.parametrize(
    ("equation", "options", "message"),
    [
        ("r c", {}, "one arrow"),
        ("r c -> r", {"summed": "k"}, "label 'k'"),
        ("r c -> r", {"linear": [1]}, "Count from 0"),
        ("r -> r", {}, "does not fit"),
        ("r c -> r c c", {}, "labels another number"),
        (3, {}, "must be text"),
    ],
)
@pytest.mark.on_ranks
def test_a_bad_rule_is_refused(equation, options, message):
    with pytest.raises(dtx.DTensorError, match=message):
        dtx.register_rule(lambda x: x + 1, equation, **options)(sharded(X, mesh_of(), S(0)))


@pytest.mark.parametrize(
    ("function", "equation", "options"),
    [
        (lambda x: F.softmax(x), "r c -> r c", {}),
        (lambda x: x.max(1), "r c -> r", {"summed": "c"}),
        (lambda x: x.abs(), "r c -> r c", {"linear": [0]}),
        (lambda x: x[:, :2], "r c -> r c", {}),
    ],
)
@pytest.mark.on_ranks(1)
def test_check_rule_finds_a_wrong_rule(function, equation, options):
    check_rule(product(), dense(X), dense(W))
    with pytest.raises(AssertionError, match="check_rule"):
        check_rule(dtx.register_rule(function, equation, **options), dense(X))


@pytest.mark.on_ranks(4)
def test_check_against_dense_passes_a_layer_and_leaves_it_as_it_was():
    paddle.seed(0)
    layer = nn.Sequential(nn.Linear(7, 6), nn.BatchNorm1D(6), nn.GELU(), nn.Linear(6, 3))
    before = local(layer[0].weight)
    check_against_dense(layer, dense(X, grad=True), mesh=mesh_of(2, 2), tolerance=1e-3)
    assert not layer[0].weight.is_dist() and layer[0].weight.grad is None
    assert local(layer[0].weight).tolist() == before.tolist()


@pytest.mark.on_ranks
def test_check_against_dense_names_the_first_operator_that_differs():
    def normalize(x):
        return F.softmax(x)

    wrong = dtx.register_rule(normalize, "r c -> r c")
    with pytest.raises(
        AssertionError, match=r"first operator that differs is normalize, at .*test_checks.py:\d+"
    ):
        check_against_dense(lambda x: wrong(x * 2).exp(), dense(X), samples=8)


@pytest.mark.on_ranks
def test_check_against_dense_takes_a_layer_with_dropout():
    paddle.seed(0)
    check_against_dense(nn.Sequential(nn.Linear(7, 6), nn.Dropout(0.5)), dense(X))
