"""The public functions in PIR programs that are built by hand, against NumPy and dygraph mode."""

import random
from types import SimpleNamespace

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from programs import building, fed, needs_pir
from support import MIB, P, R, S, local, mesh_of, peak_memory, placements_of, read_placements, sharded, whole

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext import collectives
from paddle_dtensor_ext.errors import CommunicationError, GradientError, LayoutError
from paddle_dtensor_ext.runtime import convert
from paddle_dtensor_ext.testing import run_ranks

pytestmark = needs_pir
gradients = paddle.static.gradients


def numbers(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


@pytest.mark.core
def test_factories_give_dygraphs_values_and_fresh_random_ones_on_each_run():
    def on_rank():
        mesh = mesh_of()

        def make():
            return [
                dtx.dtensor_from_fn(paddle.rand, mesh, [S(0)], [5, 3]),
                dtx.dtensor_from_fn(paddle.randn, dist.DistAttr(mesh, [None, "x"]), shape=[2, 3]),
                dtx.dtensor_from_fn(paddle.randint, mesh, [R()], 0, 99, [4]),
                dtx.dtensor_from_fn(paddle.ones, mesh, [P()], [3], "bfloat16"),
                dtx.dtensor_from_fn(paddle.arange, mesh, [S(0)], 1),
                dtx.dtensor_from_fn(paddle.zeros_like, mesh, [S(1)], paddle.ones([2, 3], "int32")),
                dtx.dtensor_from_fn(lambda: paddle.tril(paddle.ones([3, 3])), mesh, [S(1)]),
                dtx.dtensor_from_callback(lambda box: np.arange(7)[box], [7], mesh, [S(0)]),
                dtx.shard_tensor(np.arange(6.0).reshape(3, 2), mesh, [S(0)], dtype="float32"),
            ]

        paddle.seed(dist.get_rank())
        expected = [make(), make()]
        with building() as program:
            made = make()
            assert all(isinstance(value, paddle.pir.Value) and value.is_dist() for value in made)
            assert [value.shape for value in made] == [list(tensor.shape) for tensor in expected[0]]
            assert made[1].dist_attr().dims_mapping == [-1, 0]
            assert made[1].dist_attr().process_mesh == mesh
            with pytest.raises(AssertionError, match="dtensor_from_fn: the dist_attr describes 1 dims"):
                dtx.dtensor_from_fn(paddle.ones, dist.DistAttr(mesh, ["x"]), shape=[2, 3])
        paddle.seed(dist.get_rank())
        for run in expected:
            for got, wanted in zip(dtx.static.run(program, fetch_list=made), run, strict=True):
                assert (placements_of(got), got.dtype) == (placements_of(wanted), wanted.dtype)
                assert_array_equal(local(got), local(wanted))
        assert not np.array_equal(whole(expected[0][0]), whole(expected[1][0]))

        with building():
            (order,) = dtx.static.run(None, {}, [dtx.dtensor_from_fn(paddle.randperm, mesh, [S(0)], 9)])
        assert sorted(whole(order)) == list(range(9))

    run_ranks(on_rank, 2)


def test_creation_and_parameters_allocate_the_shard_only():
    def on_rank():
        mesh, shape = mesh_of(), [4096, 4096]
        with building() as program:
            weight = dtx.shard_tensor(paddle.nn.Linear(*shape, bias_attr=False).weight, mesh, [S(1)])
            with peak_memory() as peak:
                dtx.static.run(paddle.static.default_startup_program())
            assert 16 * MIB <= peak.bytes < 40 * MIB
            total = dtx.dtensor_from_fn(paddle.ones, mesh, [S(0)], shape).sum() + 0 * weight.sum()
            with peak_memory() as peak:
                (found,) = dtx.static.run(program, fetch_list=[total])
            assert peak.bytes < 40 * MIB
        assert whole(found) == 4096**2

    run_ranks(on_rank, 4)


@pytest.mark.core
def test_a_sharded_parameter_is_named_dist_and_trains_as_the_dense_one():
    x = numbers(5, 4).astype("float32")

    def on_rank():
        mesh = mesh_of(2)
        with building() as program:
            layer = paddle.nn.Linear(
                4, 3, paddle.ParamAttr("w"), paddle.nn.initializer.Assign(np.arange(3.0))
            )
            layer.weight = dtx.shard_tensor(layer.weight, mesh, [S(1)])
            layer.bias = dtx.shard_tensor(layer.bias, mesh, [S(0)])
            assert layer.weight.name == "w.dist"
            out = layer(fed("x", x, mesh, [R()]))
            loss = (out * out).sum()
            rate = paddle.optimizer.lr.ExponentialDecay(0.1, 0.5)
            with paddle.static.program_guard(reading := program.clone()):
                initial = reading.global_block().all_parameters()
            paddle.optimizer.Adam(rate).minimize(loss)
            dtx.static.run(paddle.static.default_startup_program())
            start = {
                value.name: whole(tensor)
                for value, tensor in zip(initial, dtx.static.run(reading, {"x": x}, initial), strict=True)
            }
            losses = []
            for _ in range(3):
                losses.append(whole(dtx.static.run(program, {"x": x}, [loss])[0]))
                rate.step()
        weight, bias = (
            paddle.create_parameter(list(v.shape), "float32")
            for v in sorted(start.values(), key=np.ndim)[::-1]
        )
        weight.set_value(start.pop("w.dist"))
        assert_array_equal(*start.values(), [0, 1, 2])
        bias.set_value(*start.values())
        assert 0.2 < weight.std() < 1
        rate = paddle.optimizer.lr.ExponentialDecay(0.1, 0.5)
        optimizer = paddle.optimizer.Adam(rate, parameters=[weight, bias])
        for found in losses:
            wanted = ((paddle.to_tensor(x) @ weight + bias) ** 2).sum()
            assert_allclose(found, wanted.item(), rtol=1e-5)
            wanted.backward(), optimizer.step(), optimizer.clear_grad(), rate.step()

    run_ranks(on_rank, 2)


def drawn_moves():
    draw, choices = random.Random(0), ["R", "S0", "S1", "P", "Pavg"]
    pairs = [
        f"{first} {second}"
        for first in choices
        for second in choices
        if not (first[0] == "S" and first == second)
    ]
    for before in pairs[::2]:
        after, shape = draw.choice(pairs), (draw.choice([1, 4, 5]), draw.choice([2, 3]))
        yield before, after, shape, draw.choice([shape, [-1, shape[1]]])


@pytest.mark.parametrize(("before", "after", "shape", "fed_shape"), list(drawn_moves()))
@pytest.mark.on_ranks(4)
def test_any_two_layouts_of_a_mesh_keep_the_value_and_the_gradient(before, after, shape, fed_shape):
    mesh = mesh_of(2, 2, ranks=[2, 0, 3, 1])
    before, after = read_placements(before), read_placements(after)
    array, weights = numbers(*shape), numbers(*shape, seed=1)
    with building() as program:
        x = fed("x", array, mesh, before, grad=True, shape=fed_shape)
        moved = dtx.reshard(x, mesh, after)
        gathered = dtx.full_tensor(dtx.dtensor_from_local(dtx.dtensor_to_local(moved), mesh, after))
        loss = (gathered * fed("weights", weights)).sum()
        feed = {"x": array, "weights": weights}
        moved, gathered, gradient = dtx.static.run(program, feed, [moved, gathered, *gradients(loss, x)])
    assert placements_of(moved) == str(list(convert.as_placements(after)))
    assert_allclose(whole(moved), array)
    assert_allclose(local(gathered), array)
    assert_allclose(whole(gradient), weights)


def mapped_cases():
    """Functions of rows `x` and a replicated `w`, their dense twins, and their outputs' placements."""

    def one_rank_only(x, w):
        total = collectives.all_reduce((x * w).sum(), "x")
        return total * 2 if collectives.axis_index("x") else paddle.zeros([], "float64")

    def by_box(x, w):
        return x * paddle.arange(5, dtype="float64")[collectives.local_box(x)[0]].unsqueeze(1) + w

    def branching(x, w):
        total = collectives.all_reduce((x * x).sum(), "x")
        return paddle.static.nn.cond(
            total > 0, lambda: collectives.all_reduce((x * w).sum(), "x"), lambda: total * 2
        )

    def shifted(x, w):
        return collectives.permute((x * w).sum(0), "x", [(0, 1)])

    def pieces_of(total):
        return collectives.reduce_scatter(total, "x")

    return {
        "elementwise": (lambda x, w: paddle.tanh(x * w), None, "S0"),
        "partial sum": (lambda x, w: (x * w).sum(0), None, "P"),
        "partial avg": (lambda x, w: (x * w).sum() * 2, lambda x, w: (x * w).sum(), "Pavg"),
        "replicated": (lambda x, w: w * w, None, "R"),
        "all_reduce": (
            lambda x, w: collectives.all_reduce((x * w).sum(0), "x") * w,
            lambda x, w: (x * w).sum(0) * w,
            "R",
        ),
        "all_reduce max": (
            lambda x, w: collectives.all_reduce((x * w).max(0), "x", "max"),
            lambda x, w: (x * w).max(0),
            "R",
        ),
        "all_gather": (lambda x, w: collectives.all_gather(x * x, "x") * w, lambda x, w: x * x * w, "R"),
        "reduce_scatter": (lambda x, w: pieces_of((x * w).sum(0)), lambda x, w: (x * w).sum(0), "S0"),
        "all_to_all": (
            lambda x, w: collectives.all_to_all(x * w, "x", split_dim=1),
            lambda x, w: x * w,
            "S1",
        ),
        "permute": (shifted, lambda x, w: (x * w)[:3].sum(0), "P"),
        "cond": (branching, lambda x, w: (x * w).sum(), "R"),
        "one rank only": (one_rank_only, lambda x, w: (x * w).sum() * 2, "P"),
        "local_box": (by_box, lambda x, w: x * paddle.arange(5, dtype="float64").unsqueeze(1) + w, "S0"),
    }


@pytest.mark.core
@pytest.mark.parametrize("name", mapped_cases())
@pytest.mark.on_ranks
def test_mapped_functions_have_the_dense_values_and_gradients_on_uneven_rows(name):
    feed = {"x": numbers(5, 3), "w": numbers(3, seed=1)}

    mesh = mesh_of()
    function, twin, placed = mapped_cases()[name]
    (placement,) = read_placements(placed)
    x, w = (paddle.to_tensor(array, stop_gradient=False) for array in feed.values())
    wanted = (twin or function)(x, w)
    (paddle.sin(wanted).sum() + 0 * x.sum()).backward()
    with building() as program:
        inputs = [
            fed("x", feed["x"], mesh, [S(0)], grad=True),
            fed("w", feed["w"], mesh, [R()], grad=True),
        ]
        out = dtx.local_map(function, [[placement]], check=placement.is_replicated())(*inputs)
        assert out.shape == wanted.shape
        found = dtx.static.run(program, feed, [out, *gradients(paddle.sin(out).sum(), inputs)])
    for got, dense_value in zip(found, (wanted, x.grad, w.grad), strict=True):
        assert_allclose(whole(got), dense_value.numpy(), atol=1e-12)


def test_manual_gradients_dense_arguments_and_trees():
    feed = {"x": numbers(4, 3), "w": numbers(3, seed=1)}
    x, w = feed.values()

    def summed_by_paddle(x, w):
        total = (x * w).sum(0)
        dist.all_reduce(total)
        return total

    def on_rank():
        mesh = mesh_of()
        with building() as program:
            rows, shared = fed("x", x, mesh, [S(0)], grad=True), fed("w", w, grad=True)
            both = dtx.local_map(
                lambda rows, w, count: {"z": rows * w, "a": (rows * w).sum(), "n": count},
                {"z": [S(0)], "a": [P()], "n": None},
                {"rows": [S(0)], "w": [R()]},
                reshard_inputs=True,
            )(dtx.reshard(rows, mesh, [S(1)]), w=shared, count=3)
            assert both["n"] == 3
            (gradient,) = dtx.static.run(program, feed, gradients(both["z"].sum() + both["a"], shared))
            assert_allclose(local(gradient), 2 * x.sum(0))

            weight = dtx.shard_tensor(shared * 1, mesh, [R()])
            manual = dtx.local_map(summed_by_paddle, [[R()]], in_grad_placements=[[S(0)], [P()]])(
                rows, weight
            )
            total, gradient = dtx.static.run(program, feed, [manual, *gradients(manual.sum(), shared)])
            assert_allclose(whole(total), (x * w).sum(0))
            assert_allclose(local(gradient), x.sum(0))
            with pytest.raises(GradientError, match="local_map: .*paddle.distributed.*in_grad_placements"):
                gradients(dtx.local_map(summed_by_paddle, [[R()]])(rows, weight).sum(), rows)

    run_ranks(on_rank, 2)


def test_one_program_takes_batches_of_any_size():
    def on_rank():
        mesh, w = mesh_of(), numbers(2)
        with building() as program:
            x, weight = (
                fed("x", numbers(1, 2), mesh, [S(0)], shape=[None, 2]),
                fed("w", w, mesh, [R()], grad=True),
            )
            y = dtx.local_map(lambda x, w: x * w, [[S(0)]])(x, weight)
            # The whole value is dense, and meets a distributed one.
            fetches = [y, *gradients((dtx.full_tensor(y) * weight).sum(), weight)]
        for rows in (numbers(5, 2), numbers(4, 2), numbers(1, 2)):
            y, gradient = dtx.static.run(program, {"x": rows, "w": w}, fetches)
            assert_allclose(whole(y), rows * w)
            assert_allclose(whole(gradient), 2 * rows.sum(0) * w)

    run_ranks(on_rank, 2)


def test_branches_whose_depth_differs_by_rank_keep_their_collectives_in_step():
    feed = {"a": numbers(4), "b": numbers(4, seed=1)}

    def total_after(scalings):
        def function(x):
            total = collectives.all_reduce(x, "x")
            for _ in range(scalings):
                total = total * 1.0
            return total

        return dtx.local_map(function, [[R()]])

    def on_rank():
        mesh, rank = mesh_of(), dist.get_rank()
        with building() as program:
            a, b = (fed(name, array, mesh, [S(0)], grad=True) for name, array in feed.items())
            loss = total_after(9 * rank)(a).sum() + 5 * total_after(9 - 9 * rank)(b).sum()
            found = dtx.static.run(program, feed, gradients(loss, [a, b]))
        assert [whole(gradient).tolist() for gradient in found] == [[1] * 4, [5] * 4]

    run_ranks(on_rank, 2)


def test_a_value_crosses_to_another_mesh_and_its_gradient_comes_back():
    x = numbers(4, 3)

    def on_rank():
        first, second, rank = mesh_of(ranks=[0, 1]), mesh_of(ranks=[2]), dist.get_rank()
        with building() as program:
            rows = fed("x", x, first, [S(0)], grad=True)
            halves = dtx.local_map(lambda x: paddle.concat(paddle.split(x * x, 3, 1)[::-1], 1), [[S(0)]])(
                rows
            )
            gathered = dtx.local_map(lambda x: collectives.all_gather(x, "x"), [[R()]])(halves)
            out = dtx.local_map(paddle.sin, [[S(1)]])(dtx.reshard(gathered, second, [S(1)]))
            out, gradient = dtx.static.run(program, {"x": x}, [out, *gradients(out.sum(), rows)])
        assert list(out.shape) == list(gradient.shape) == [4, 3]
        if rank == 2:
            assert_allclose(local(out), np.sin(x * x)[:, ::-1])
        elif rank < 2:
            assert_allclose(whole(gradient), 2 * x * np.cos(x * x))

    run_ranks(on_rank, 4)


def test_concrete_tensors_are_built_assigned_fed_and_read_while_static_mode_is_on():
    def on_rank():
        mesh, rank = mesh_of(), dist.get_rank()
        piece, source = paddle.full([3 - rank, 2], rank, "float32"), sharded(numbers(5, 2), mesh, S(1))
        piece.stop_gradient = False
        with building() as program:
            built = dtx.build_distributed_tensor(piece, dist.DistAttr(mesh, ["x", None]))
            assert whole(built)[:, 0].tolist() == [0, 0, 0, 1, 1]
            dtx.set_value(built, source)
            assert program.num_ops() == 0
            doubled = fed("x", numbers(5, 2).astype("float32"), mesh, [S(1)]) * 2
            (result,) = dtx.static.run(program, {"x": built}, [doubled])
            assert_allclose(whole(result), 2 * numbers(5, 2), rtol=1e-6)

    run_ranks(on_rank, 2)


REFUSALS = {
    "reshard: .*one dim over several mesh axes": lambda given: dtx.reshard(
        given.rows, mesh_of(2, 1), [S(0), S(0)]
    ),
    "reshard: .*cannot move to another mesh": lambda given: dtx.reshard(given.loose, mesh_of(1), [R()]),
    "all_gather: dim 0 .* is dynamic": lambda given: dtx.local_map(
        lambda x: collectives.all_gather(x, "x"), [[R()]]
    )(given.loose),
    "local_box: a dynamic dim": lambda given: dtx.local_map(collectives.local_box, [None])(given.loose),
    r"dtensor_from_local: .*sizes \[1, 4\]": lambda given: dtx.dtensor_from_local(
        paddle.ones([1 + 3 * given.rank]), given.mesh, [S(0)]
    ),
    "dtensor_from_local: .*piece of shape": lambda given: dtx.dtensor_from_local(
        paddle.ones([1]), given.mesh, [S(0)], shape=[5]
    ),
    "dtensor_from_local: expected a dense": lambda given: dtx.dtensor_from_local(
        given.rows, given.mesh, [S(0)]
    ),
    "dtensor_to_local: expected a distributed": lambda given: dtx.dtensor_to_local(paddle.ones([1])),
    "local_map: .*Pass that tensor in": lambda given: dtx.local_map(lambda x: x * given.weight, [[S(0)]])(
        given.rows
    ),
    "all_reduce: the ranks are in different calls": lambda given: collectives.all_reduce(
        paddle.ones([1 + given.rank]), "x", mesh=given.mesh
    ),
    r"local_map: a gradient through Partial\(max\)": lambda given: gradients(
        dtx.local_map(paddle.max, [[P("max")]])(given.rows), given.rows
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
@pytest.mark.on_ranks
def test_what_a_program_cannot_do_is_refused_by_name(message):
    mesh, x = mesh_of(), numbers(5, 2)
    with building():
        given = SimpleNamespace(mesh=mesh, rank=dist.get_rank(), rows=fed("x", x, mesh, [S(0)], grad=True))
        given.loose = fed("y", x, mesh, [S(0)], shape=[-1, 2])
        given.weight = dtx.dtensor_from_fn(paddle.ones, mesh, [R()], [2], "float64")
        with pytest.raises(dtx.DTensorError, match=message):
            REFUSALS[message](given)


@pytest.mark.parametrize("shape", [[5, 2], [None, 2]])
@pytest.mark.on_ranks
def test_a_mean_of_uneven_shards_is_the_dense_one(shape):
    x = numbers(5, 2)
    with building() as program:
        mean = fed("x", x, mesh_of(), [S(0)], shape=shape).mean()
        assert_allclose(whole(dtx.static.run(program, {"x": x}, [mean])[0]), x.mean())


@pytest.mark.parametrize("operator", ["mean", "logsumexp", "flatten", "t", "sum"])
def test_a_program_that_was_built_before_our_first_call_is_right_too(operator):
    def on_rank():
        x = numbers(5, 2)
        with building() as program:
            rows = dist.shard_tensor(paddle.static.data("x", x.shape, x.dtype.name), mesh_of(), [S(0)])
            result = getattr(paddle, operator)(rows)
        (found,) = dtx.static.run(program, {"x": x}, [result])
        assert_allclose(whole(found), getattr(paddle, operator)(paddle.to_tensor(x)).numpy(), 1e-6)

    run_ranks(on_rank, 2)


@pytest.mark.on_ranks
def test_a_batch_of_any_size_goes_through_ordinary_operators():
    x, weight = numbers(5, 4), numbers(4, 6)
    with building() as program:
        rows, columns = (
            fed("x", x, mesh_of(), [S(0)], shape=[None, 4]),
            fed("w", weight, mesh_of(), [R()], grad=True),
        )
        loss = paddle.log1p((rows @ columns).reshape([-1, 2, 3]).abs()).sum(1).mean()
        (gradient,) = paddle.static.gradients(loss, columns)
    for count in (5, 2):
        found = dtx.static.run(program, {"x": x[:count], "w": weight}, [loss, gradient])
        product = x[:count] @ weight
        assert_allclose(whole(found[0]), np.log1p(np.abs(product)).sum() / (3 * count), 1e-6)
        assert_allclose(
            whole(found[1]), x[:count].T @ (np.sign(product) / (1 + np.abs(product))) / (3 * count), 1e-5
        )


@pytest.mark.parametrize("flag", [True, False])
@pytest.mark.on_ranks
def test_branches_may_give_different_layouts(flag):
    x = numbers(4, 4)
    with building() as program:
        rows, choice = fed("x", x, mesh_of(), [S(0)]), fed("flag", np.array([flag]))
        result = paddle.static.nn.cond(choice, lambda: rows * 2, lambda: rows.t())
    (found,) = dtx.static.run(program, {"x": x, "flag": np.array([flag])}, [result])
    assert_allclose(whole(found), 2 * x if flag else x.T)


def test_a_run_that_cannot_be_right_is_refused_by_name():
    def on_rank():
        mesh, rank, x = mesh_of(), dist.get_rank(), numbers(5, 2)
        with building() as program:
            rows = fed("x", x, mesh, [S(0)])
            with pytest.raises(LayoutError, match=r"static.run: the feed 'x' .* global shape \[5, 2\]"):
                dtx.static.run(program, {"x": x[:3]}, [rows])
            with pytest.raises(ValueError, match=r"static.run: feed lacks .*'x'"):
                dtx.static.run(program, {}, [rows])
            with pytest.raises(LayoutError, match="local_map: output 0 is placed Replicate"):
                dtx.static.run(program, {"x": x}, [dtx.local_map(paddle.sum, [[R()]], check=True)(rows)])
        with building(), pytest.raises(ValueError, match="Executor.run: .*not lowered.*static.run"):
            paddle.static.Executor().run(feed={"x": x[:3]}, fetch_list=[fed("x", x, mesh, [S(0)]).sum()])
        with (
            building() as program,
            pytest.raises(CommunicationError, match="reshard: the ranks are in different"),
        ):
            dtx.static.run(
                program, {"x": x}, [dtx.reshard(fed("x", x, mesh, [S(0)]), mesh, [[R(), S(1)][rank]])]
            )

    run_ranks(on_rank, 2)
