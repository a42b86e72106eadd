"""Every rule that the conformance suite reaches, tried with no ranks, and the planner's choices."""

import numpy as np
import paddle
import pytest
from conformance import OPERANDS, SCOPE, dense_abilities, operands_of
from operator_calls import CALLS

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext.layout import REPLICATE, Layout, Mesh, Partial, Shard
from paddle_dtensor_ext.layout.rules import Operand, catalog
from paddle_dtensor_ext.ops import gate, writing
from paddle_dtensor_ext.runtime import native
from paddle_dtensor_ext.testing.rules import verify

WORDS = {"R": REPLICATE, "P": Partial(), **{f"S{dim}": Shard(dim) for dim in range(3)}}


@pytest.mark.on_ranks(1)
def test_pieces_put_together_equal_the_whole():
    mesh, tried = paddle.distributed.ProcessMesh([0]), {}

    def try_rule(op, given, args, kwargs):
        name = op.__name__
        is_pure = not writing.is_in_place(name) and name not in (
            "empty_like",
            "_setitem_dygraph",
            "__setitem__",
        )
        if (rule := catalog.RULES.get(name)) and is_pure and all(value is None for value in kwargs.values()):
            dense = [dtx.full_tensor(x.detach()) if x.is_dist() else x for x in given]
            try:
                count = verify(rule, op, native.load().substitute(args, {}, dense)[0])
            except AssertionError as error:
                raise AssertionError(f"{name} in {call}: {error}") from None
            except catalog.UNKNOWN_ARGUMENTS:
                return
            tried[name] = tried.get(name, 0) + count

    for call in filter(lambda call: dense_abilities(call)[0], CALLS):
        operands = {name: dtx.shard_tensor(OPERANDS[name], mesh, []) for name in operands_of(call)}
        with gate.watching(try_rule):
            eval(call, SCOPE | operands)
    assert sum(map(bool, tried.values())) > 180 and sum(tried.values()) > 5000, (
        len(tried),
        sum(tried.values()),
    )


def planned(name, *operands, grid=(2,), more=()):
    """Each operand is a shape and placements, with "weight" after those of a parameter."""
    given = []
    for shape, text in operands:
        placements = [WORDS[word] for word in text.removesuffix(" weight").split()]
        given.append(
            Operand(Layout.of(shape, Mesh.of(grid), placements), np.dtype("float32"), "weight" in text)
        )
    names = {placement: word for word, placement in WORDS.items()}
    plan = catalog.plan_by_name(name, given, [*given, *more], {}, True)
    return [" ".join(names[placement] for placement in port.layout.placements) for port in plan.operands]


@pytest.mark.parametrize(
    ("activation", "weight", "expected"),
    [
        pytest.param("R", "S1", ["R", "S1"], id="columns"),
        pytest.param("R", "S0", ["S2", "S0"], id="rows: the activation is cut"),
        pytest.param("S1", "S1", ["R", "S1"], id="a split sequence is gathered, and the weight stays"),
        pytest.param("S0", "S0", ["S0", "R"], id="stage 3: the weight is gathered, and the batch stays"),
        pytest.param("P", "S0", ["S2", "S0"], id="a Partial is scattered"),
    ],
)
def test_the_planner_moves_an_activation_and_not_a_weight_except_in_stage_3(activation, weight, expected):
    assert planned("matmul", ((8, 512, 16), activation), ((16, 16), f"{weight} weight")) == expected


def test_the_planner_moves_the_smaller_operand():
    assert planned("add", ((64, 64), "S0"), ((64,), "S0")) == ["S0", "R"]


def test_only_a_linear_operator_leaves_a_partial():
    assert planned("add", ((4,), "P"), ((4,), "P")) == ["P", "P"]
    assert planned("add", ((4,), "P"), ((4,), "R")) == ["R", "R"]
    assert planned("tanh", ((4,), "P")) == ["R"]


def test_a_dim_that_must_be_whole_hands_its_split_to_another():
    assert planned("cumsum", ((4, 6), "S0 R"), grid=(2, 2), more=(0, False)) == ["S1 R"]
