"""The calling convention of local_map, and its forward."""

import collections
import functools
import os

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from numpy.testing import assert_array_equal
from support import P, R, S, dense, local, mesh_of, placements_of, sharded, whole

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext import collectives
from paddle_dtensor_ext.runtime import memory, tensors
from paddle_dtensor_ext.testing import run_ranks


def rows(count=4, **options):
    return sharded(range(count), mesh_of(2), S(0), **options)


def weight():
    return sharded([10], mesh_of(2), R())


@pytest.mark.core
def test_an_uneven_output_gets_its_true_shape():
    def worker():
        result = dtx.local_map(lambda x: x * 2, [[S(0)]])(rows(5))
        return list(result.shape), whole(result).tolist()

    assert run_ranks(worker) == [([5], [0, 2, 4, 6, 8])] * 2


@pytest.mark.core
def test_placements_are_checked_or_resharded():
    def worker():
        values = np.arange(6).reshape(3, 2)
        tensor, elsewhere = sharded(values, mesh_of(), S(0)), sharded(values, mesh_of(ranks=[1, 0]), S(0))
        with pytest.raises(
            ValueError, match=r"local_map: argument 0 is placed \[Shard\(0\)\].*reshard_inputs"
        ):
            dtx.local_map(lambda x: x, [[S(1)]], [[S(1)]])(tensor)
        with pytest.raises(ValueError, match=r"argument 1 is on mesh\(x=2\) of ranks \[1, 0\]"):
            dtx.local_map(paddle.add, [[S(0)]])(tensor, elsewhere)
        result = dtx.local_map(paddle.add, [[S(1)]], [[S(1)], [S(-1)]], None, True)(tensor, elsewhere)
        assert_array_equal(whole(result), 2 * values)

    run_ranks(worker)


def test_pieces_alias_their_tensors_and_know_their_boxes():
    def worker():
        tensor = sharded(np.ones((5, 2)), mesh_of(), S(0))
        result, box = dtx.local_map(lambda x: (x, str(collectives.local_box(x))), [[S(0)], None])(tensor)
        assert memory.shares_memory(result, tensor)
        with pytest.raises(dtx.DTensorError, match="local_box: .*as it arrived"):
            dtx.local_map(lambda x: collectives.local_box(x * 2), [None])(tensor)
        return box

    assert run_ranks(worker) == [str((slice(*span), slice(0, 2))) for span in ((0, 3), (3, 5))]


@pytest.mark.parametrize(
    "in_placements",
    [
        None,
        [[S(0)], None, [S(0)], None],
        [{"x": [S(0)], "pair": [[S(0)], None]}, None, None],
        [[S(0)], None, None],
        {"bias": [R()], "inputs": [S(0)]},
    ],
    ids=["none", "flat", "mirrored", "one for an argument", "by name"],
)
def test_arguments_and_results_may_nest(in_placements):
    Pair = collections.namedtuple("Pair", "first second")
    log = []

    def function(inputs, scale, notes_list, *, bias):
        notes_list.append("ran")
        return Pair({"y": inputs["x"] * scale + bias, "label": "text"}, [inputs["pair"][0].sum(), None])

    arguments = ({"pair": (rows(), 7), "x": rows()}, 2, log)
    out_placements = [{"y": [S(0)], "label": None}, [[P()], None]]
    result = dtx.local_map(function, out_placements, in_placements)(*arguments, bias=weight())
    assert (type(result), log, result.first["label"], result.second[1]) == (Pair, ["ran"], "text", None)
    assert list(result.first) == ["y", "label"]
    assert (local(result.first["y"]).tolist(), placements_of(result.second[0])) == (
        [10, 12],
        "[Partial(sum)]",
    )


def test_a_keyword_is_unwrapped_and_checked_by_its_position_in_the_signature():
    def function(x, unused=None, w=None):
        return x + w

    assert local(dtx.local_map(function, [[S(0)]], [[S(0)]])(rows(), w=weight())).tolist() == [10, 11]
    with pytest.raises(ValueError, match="argument 'w' is placed"):
        dtx.local_map(function, [[S(0)]], [[S(0)], None, [S(0)]])(rows(), w=weight())
    with pytest.raises(ValueError, match=r"names \['v'\]"):
        dtx.local_map(function, [[S(0)]], {"v": [R()]})(rows(), w=weight())


def test_a_flat_list_for_an_unsorted_dict_is_refused():
    def function(x):
        return {"z": x, "a": x.sum()}

    with pytest.raises(ValueError, match=r"as in \{'z': \[Shard\(0\)\], 'a': \[Partial\(sum\)\]\}"):
        dtx.local_map(function, [[S(0)], [P()]])(rows())
    result = dtx.local_map(function, {"z": [S(0)], "a": [P()]})(rows())
    assert (placements_of(result["z"]), placements_of(result["a"])) == ("[Shard(0)]", "[Partial(sum)]")
    assert list(dtx.local_map(lambda x: {"z": x, "a": x}, [[S(0)], [S(0)]])(rows())) == ["z", "a"]


def test_it_decorates_functions_and_methods():
    @dtx.local_map(out_placements=[[S(0)]])
    def double(x):
        """Twice."""
        return x * 2

    class Scale(paddle.nn.Layer):
        factor = 3

        @dtx.local_map(out_placements=[[S(0)]], in_placements=[[S(0)]])
        def forward(self, x):
            return x * self.factor

        @functools.partial(dtx.local_map, out_placements=[[S(0)]], in_placements=[None, [S(0)]])
        def counting_self(self, x):
            return x * self.factor

    assert (double.__name__, double.__doc__, local(double(rows())).tolist()) == ("double", "Twice.", [0, 2])
    assert local(Scale()(rows())).tolist() == local(Scale().counting_self(rows())).tolist() == [0, 3]
    assert local(dtx.local_map(paddle.nn.ReLU(), [S(0)])(rows())).tolist() == [0, 1]
    with pytest.raises(ValueError, match="argument 1 is placed"):
        Scale()(weight())


def test_without_a_mesh_the_function_just_runs():
    def function(x):
        assert (collectives.axis_size("x"), collectives.axis_index("x")) == (1, 0)
        assert collectives.local_box(x) == (slice(0, 2),)
        return collectives.all_reduce(x * x, "x")

    x = dense([1.0, 2.0], grad=True)
    result = dtx.local_map(function, [[R()]], [[S(0)]])(x)
    result.sum().backward()
    assert (result.is_dist(), result.tolist(), x.grad.tolist()) == (False, [1, 4], [2, 4])
    assert list(dtx.local_map(lambda x: x, [[S(0)]], None, mesh_of(2))(paddle.ones([2])).shape) == [4]


def test_a_rank_outside_the_mesh_gets_placeholders_and_does_not_run_the_function():
    def worker():
        ran, tensor = [], sharded(range(5), mesh_of(ranks=[0, 1]), S(0))

        def function(x):
            ran.append(True)
            return x, collectives.all_reduce(x.sum(), "x"), "text"

        first, total, text = dtx.local_map(function, [[S(0)], [R()], None], out_shapes=[[5], None, None])(
            tensor
        )
        chained = dtx.local_map(lambda x: {"y": x + 1}, {"y": [S(0)]})(first)["y"]
        fetched = dtx.local_map(lambda x: x, [[R()]], [[R()]], mesh_of(ranks=[2]), True)(chained)
        held = local(fetched).tolist() if memory.has_data(fetched) else None
        return bool(ran), memory.has_data(total), list(first.shape), text, held

    inside = (True, True, [5], "text", None)
    assert run_ranks(worker, 3) == [inside, inside, (False, False, [5], None, [1, 2, 3, 4, 5])]


def test_partial_outputs_must_agree_in_shape_and_dtype():
    def worker():
        is_first = dist.get_rank() == 0
        with pytest.raises(dtx.DTensorError, match="float32 on rank 0, but int32 on rank 1"):
            dtx.local_map(lambda x: x.sum() if is_first else x.sum().astype("int32"), [[P()]])(rows())
        with pytest.raises(dtx.DTensorError, match=r"rank 1 has shape \[2\]"):
            dtx.local_map(lambda x: x, [[P()]])(rows(5))
        halved = dtx.local_map(paddle.mean, [[P("avg")]])(rows()) * 0.5
        return dtx.full_tensor(halved).item()

    assert run_ranks(worker) == [0.75] * 2


def test_check_names_the_output_and_the_ranks_that_are_not_replicas():
    def worker():
        tensor = sharded(range(4), mesh_of(2, 2), R(), S(0))

        def function(x):
            return {"total": collectives.all_reduce(x.sum(), "y"), "wrong": x.sum()}

        expected = (
            "output 'wrong' is placed Replicate on mesh axis 'y', but differs between rank 0 and rank 1"
        )
        with pytest.raises(dtx.DTensorError, match=expected):
            dtx.local_map(function, [R(), R()], check=True)(tensor)
        dtx.local_map(function, {"total": [R(), R()], "wrong": [R(), P()]}, check=True)(tensor)
        os.environ["PADDLE_DTENSOR_CHECK"] = "1"
        with pytest.raises(dtx.DTensorError, match=expected):
            dtx.local_map(function, [R(), R()])(tensor)
        with pytest.raises(dtx.DTensorError, match=r"different calls.*float32 \[1\].*float32 \[2\]"):
            dtx.local_map(lambda x: collectives.all_reduce(x[: 1 + collectives.axis_index("y")], "y"), None)(
                tensor
            )

    run_ranks(worker, 4)


@pytest.mark.parametrize(
    "use",
    [
        lambda x, outer: x * outer,
        lambda x, outer: outer,
        lambda x, outer: collectives.all_reduce(outer, "x"),
        lambda x, outer: paddle.matmul(x, outer),
    ],
    ids=["multiplied", "returned", "all_reduce", "matmul"],
)
def test_a_closed_over_dist_tensor_must_be_passed_in(use):
    outer, tensor = weight(), rows()
    with pytest.raises(dtx.DTensorError, match="Pass that tensor in"):
        dtx.local_map(lambda x: use(x, outer), [[S(0)]])(tensor)
    assert tensors.layout_of(tensor).shape == (4,)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dtx.local_map([[S(0)]]), "by keyword"),
        (lambda: dtx.local_map(paddle.abs, S(0)), "where a list belongs"),
        (lambda: dtx.local_map(paddle.abs, [[S(0)]], out_shapes="odd"), '"even", "dynamic"'),
        (lambda: dtx.local_map(paddle.abs, [[S(0)]], out_shapes=[4]), '"even", "dynamic"'),
        (
            lambda: dtx.local_map(paddle.abs, [[S(0)]], out_shapes=[[4], [4]])(rows()),
            "2 entries for 1 outputs",
        ),
        (
            lambda: dtx.local_map(paddle.abs, [[S(0)], [S(0)]])(rows()),
            "2 entries, but there is a single value",
        ),
        (lambda: dtx.local_map(lambda x: (x, x), [[S(0)]])(rows()), "1 entries, but there are 2 values"),
        (
            lambda: dtx.local_map(lambda x: x, [[S(0)]], [[S(0)], [R()]])(rows()),
            "in_placements has 2 entries",
        ),
        (lambda: dtx.local_map(paddle.abs, [[S(3)]])(rows()), r"in output 0, Shard\(3\)"),
        (
            lambda: dtx.local_map(paddle.abs, [[S(0)]], [[S(0), R()]])(rows()),
            "in argument 0, .*per mesh axis",
        ),
        (lambda: dtx.local_map(lambda x: 3, [[R()]])(rows()), "output 0 is an int"),
        (lambda: dtx.local_map(lambda x: collectives.axis_size("y"), None)(rows()), "no axis 'y'"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises(dtx.DTensorError, match=message):
        call()
