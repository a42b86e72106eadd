"""Collectives and whole mapped functions against dense Paddle, on drawn meshes, placements and shapes."""

import random

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from cases import naming
from numpy.testing import assert_allclose, assert_array_equal
from sampling import draw_mesh, draw_placements, gradient_of, spread, value_of
from support import P, R, S, dense, local, mesh_of

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext import collectives
from paddle_dtensor_ext.runtime import convert, tensors, version
from paddle_dtensor_ext.testing import run_ranks


def draw_function(draw, mesh, placements):
    """A function of a matrix placed so and a replicated scalar, its dense twin, and its output's placements."""
    axes = [list(dim_axes) for dim_axes in convert.as_layout([1, 1], mesh, placements).dim_axes]
    dim = draw.randrange(2)
    along, across = axes[dim], axes[1 - dim]

    def placed(**by_role):
        result = list(placements)
        for role, placement in by_role.items():
            for axis in {"along": along, "across": across}[role]:
                result[axis] = placement
        return result

    def summed(x):
        return x.sum(dim, keepdim=True)

    def extreme(op):
        fill = paddle.full([1, 1], -99.0 if op == "max" else 99.0, "float64")
        pad = lambda x: paddle.concat([x, fill.expand([1, x.shape[1]] if dim == 0 else [x.shape[0], 1])], dim)  # noqa: E731
        return lambda x: (
            getattr(paddle, f"a{op}")(pad(x), dim, keepdim=True) if x.shape[1 - dim] else summed(x)
        )

    count = int(np.prod([mesh.shape[axis] for axis in along]))
    choices = [
        (lambda x: x, lambda x: x, placements),
        (summed, summed, placed(along=P())),
        (lambda x: summed(x) * count, summed, placed(along=P("avg"))),
        (lambda x: x * collectives.all_reduce(summed(x), along), lambda x: x * summed(x), placements),
        (lambda x: collectives.all_reduce(summed(x), along, "avg") * count, summed, placed(along=R())),
        (lambda x: collectives.all_gather(x, along, dim=dim) ** 2, lambda x: x**2, placed(along=R())),
        *(
            (
                lambda x, op=op: collectives.all_reduce(extreme(op)(x), along, op),
                extreme(op),
                placed(along=R()),
            )
            for op in ("max", "min")
        ),
    ]
    if not across and along == sorted(along):
        swapped = placed(along=S(1 - dim))
        choices += [
            (
                lambda x: collectives.reduce_scatter(summed(x), along, dim=1 - dim) ** 2,
                lambda x: summed(x) ** 2,
                swapped,
            ),
            (
                lambda x: collectives.reduce_scatter(summed(x), along, dim=1 - dim, op="avg") * count,
                summed,
                swapped,
            ),
            (
                lambda x: collectives.reduce_scatter(extreme("max")(x), along, dim=1 - dim, op="max"),
                extreme("max"),
                swapped,
            ),
            (
                lambda x: collectives.all_to_all(x, along, split_dim=1 - dim, concat_dim=dim) ** 2,
                lambda x: x**2,
                swapped,
            ),
        ]

    def around_the_ring(x):
        ring, result = [(index, (index + 1) % count) for index in range(count)], summed(x)
        passing = x
        for _ in range(count - 1):
            passing = collectives.permute(passing, along, ring)
            result = result + summed(passing)
        return x * result

    choices.append((around_the_ring, lambda x: x * summed(x), placements))
    mapped, twin, out_placements = draw.choice(choices)
    # The scalar feeds a second, replicated output too.
    return (
        lambda x, w: (mapped(paddle.sin(x * w)), w * w),
        lambda x, w: (twin(paddle.sin(x * w)), w * w),
        [out_placements, [R()]],
    )


@pytest.mark.parametrize("seed", range(3))
def test_mapped_functions_have_the_values_and_gradients_of_dense_paddle(seed):
    def worker():
        draw = random.Random(seed)
        # Paddle 2.6's operators refuse empty tensors, so there every rank gets something.
        sizes = [1, 2, 3, 5, 6] if version.NUMBERS >= (3,) else [4, 5, 6, 7]
        for case in range(70):
            numbers, mesh = np.random.default_rng(case), draw_mesh(draw)
            values = [numbers.normal(size=[draw.choice(sizes) for _ in range(2)]), np.array(0.7)]
            placements = draw_placements(draw, mesh, 2, partial=False)
            function, twin, out_placements = draw_function(draw, mesh, placements)
            stated = [placements, [R()]]
            starts = [
                draw.choice([placements, draw_placements(draw, mesh, 2)]),
                draw_placements(draw, mesh, 0),
            ]
            label = f"case {case}: {values[0].shape} as {placements} on {mesh}"

            with naming(label):
                inputs = [
                    spread(value, mesh, start, numbers) for value, start in zip(values, starts, strict=True)
                ]
                dense_inputs = [dense(value) for value in values]
                for each in inputs + dense_inputs:
                    each.stop_gradient = False
                # Functions that differ only in their closure share a signature, so the shapes are dynamic.
                mapped = dtx.local_map(function, out_placements, stated, mesh, True, out_shapes="dynamic")
                outputs = [dtx.full_tensor(dtx.reshard(each, mesh_of(), [R()])) for each in mapped(*inputs)]
                expected = twin(*dense_inputs)
                weights = [dense(numbers.normal(size=tuple(each.shape))) for each in expected]
                for results in (outputs, expected):
                    sum(
                        (each * weight).sum() for each, weight in zip(results, weights, strict=True)
                    ).backward()
                for ours, theirs in zip(outputs, expected, strict=True):
                    assert_allclose(local(ours), local(theirs), atol=1e-10)
                for ours, theirs in zip(inputs, dense_inputs, strict=True):
                    layout, own = tensors.layout_of(gradient_of(ours)), tensors.layout_of(ours)
                    assert layout.matches(own.reduced)
                    assert_allclose(value_of(gradient_of(ours)), local(theirs.grad), atol=1e-10)

    run_ranks(worker, 4)


TABLE = np.array([[1, 0, 2, 0], [0, 0, 1, 1], [2, 0, 0, 1]])
every_dtype = pytest.mark.parametrize("dtype", sorted(convert.DTYPE_CODES, key=str))


def exactly(values):
    return values.astype("complex128" if values.dtype.kind == "c" else "float64")


def assert_bits(result, expected, dtype):
    assert local(result).dtype == dtype
    assert local(result).tobytes() == np.asarray(expected).astype(dtype).tobytes()


@pytest.mark.core
@pytest.mark.parametrize(
    ("op", "oracle"), [("sum", np.sum), ("max", np.max), ("min", np.min), ("avg", np.mean)]
)
@every_dtype
@pytest.mark.on_ranks(3)
def test_all_reduce_takes_every_dtype(dtype, op, oracle):
    values = TABLE.astype(dtype)
    expected = oracle(exactly(values), 0)
    result = collectives.all_reduce(dense(values[dist.get_rank()]), "x", op, mesh=mesh_of())
    assert_bits(result, np.trunc(expected) if dtype.kind in "biu" else expected, dtype)


@pytest.mark.core
@every_dtype
@pytest.mark.on_ranks(3)
def test_every_other_collective_takes_every_dtype(dtype):
    mesh, rank, values = mesh_of(), dist.get_rank(), TABLE.astype(dtype)
    x = dense(values[rank])
    start, stop = np.cumsum([0, *version.SPLIT_RULE.sizes(4, [3])])[rank : rank + 2]
    assert_bits(collectives.reduce_scatter(x, "x", mesh=mesh), exactly(values).sum(0)[start:stop], dtype)
    assert_bits(collectives.all_gather(x, 0, mesh=mesh), values.ravel(), dtype)
    assert_bits(collectives.all_to_all(x, -1, mesh=mesh), values[:, start:stop].ravel(), dtype)
    assert_bits(
        collectives.permute(x, "x", [(0, 1), (1, 0)], mesh=mesh), [*values[1::-1], [0] * 4][rank], dtype
    )


def test_all_to_all_with_sizes_that_differ_by_rank():
    def worker():
        rank, sizes = dist.get_rank(), [[1, 0, 3], [0, 0, 0], [2, 1, 1]]
        x = dense(10 * rank + np.arange(sum(sizes[rank])), "float32", grad=True)
        received = collectives.all_to_all(x, "x", send_sizes=sizes[rank], mesh=mesh_of())
        received.backward(paddle.full(received.shape, rank + 1.0))
        return local(received).tolist(), local(x.grad).tolist()

    assert run_ranks(worker, 3) == [([0, 20, 21], [1, 3, 3, 3]), ([22], []), ([1, 2, 3, 23], [1, 1, 2, 3])]


@pytest.mark.parametrize(("axes", "order"), [(["x", "y"], [3, 1, 0, 2]), (("y", 0), [3, 0, 1, 2])])
@pytest.mark.on_ranks(4)
def test_several_axes_are_ordered_as_given(axes, order):
    mesh, x = mesh_of(2, 2, ranks=[3, 1, 0, 2]), dense([dist.get_rank()])
    assert collectives.axis_size(axes, mesh=mesh) == 4
    assert collectives.axis_index(axes, mesh=mesh) == order.index(dist.get_rank())
    assert_array_equal(local(collectives.all_gather(x, axes, mesh=mesh)), order)


def test_ranks_that_tie_for_a_max_share_its_gradient():
    def worker():
        x = dtx.shard_tensor([[1.0, 5.0], [1.0, 2.0]], mesh_of(), [S(0)], stop_gradient=False)
        dtx.full_tensor(
            dtx.local_map(lambda x: collectives.all_reduce(x, "x", "max"), [[R()]])(x)
        ).sum().backward()
        return local(x.grad).tolist()

    assert run_ranks(worker) == [[[0.5, 1]], [[0.5, 0]]]


FAULTS = {
    "cannot be joined": lambda ones, mesh, rank: collectives.all_gather(
        paddle.ones([2, 1 + rank]), "x", mesh=mesh
    ),
    "2-d float64": lambda ones, mesh, rank: collectives.all_gather(
        ones.astype("float64") if rank else ones, "x", mesh=mesh
    ),
    "other arguments": lambda ones, mesh, rank: collectives.permute(ones, "x", [(rank, 0)], mesh=mesh),
    "send_sizes of rank 1": lambda ones, mesh, rank: collectives.all_to_all(
        ones, "x", send_sizes=[1] * (2 + rank), mesh=mesh
    ),
    "no destination twice": lambda ones, mesh, rank: collectives.permute(
        ones, "x", [(0, 1), (1, 1)], mesh=mesh
    ),
    "Use one of": lambda ones, mesh, rank: collectives.all_reduce(ones, "x", "mean", mesh=mesh),
    "no dim 2": lambda ones, mesh, rank: collectives.reduce_scatter(ones, "x", dim=2, mesh=mesh),
    "pass mesh=": lambda ones, mesh, rank: collectives.all_reduce(ones, "x"),
    "twice": lambda ones, mesh, rank: collectives.all_reduce(ones, ["x", 0], mesh=mesh),
    "got a list": lambda ones, mesh, rank: collectives.all_reduce([1], "x", mesh=mesh),
}


@pytest.mark.parametrize("message", FAULTS)
@pytest.mark.on_ranks
def test_mismatched_pieces_are_refused_on_every_rank(message):
    mesh, ones = mesh_of(), paddle.ones([2, 2])
    with pytest.raises(dtx.DTensorError, match=message):
        FAULTS[message](ones, mesh, dist.get_rank())
    assert collectives.all_reduce(ones, "x", mesh=mesh).sum().item() == 8
