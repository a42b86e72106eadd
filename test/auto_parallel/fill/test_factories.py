"""dtensor_from_fn in one process, which plays each rank of a mesh in turn by taking its place in the grid."""

import functools
import random
import warnings

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from cases import naming
from support import MIB, R, S, local, mesh_of, peak_memory, placements_of

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext import dtypes
from paddle_dtensor_ext.eager import from_fn as whole_route
from paddle_dtensor_ext.fill.factories import read_factory_call
from paddle_dtensor_ext.runtime import memory, tensors

NUMBERS = ["float32", "float64", "int32", "int64"]
EVERY_DTYPE = [*NUMBERS, "bool", "uint8", "int8", "int16", "float16", "bfloat16", "complex64", "complex128"]
ONE = mesh_of(1)
cpu_rounding = pytest.mark.skipif(paddle.get_device() != "cpu", reason="Paddle's GPU kernels round otherwise")


def joined(fn, *args, dim=0, ranks=3, **kwargs):
    """The shards of every position in a mesh, each made after the same seed, put together."""
    assert read_factory_call(fn, args, kwargs) is not None, "this would be built whole"
    shards = []
    for position in range(ranks):
        paddle.seed(5)
        mesh = mesh_of(ranks=np.roll(range(ranks), position).tolist())
        shards.append(local(dtx.dtensor_from_fn(fn, mesh, [S(dim)], *args, **kwargs)))
    return np.concatenate(shards, axis=dim)


def assert_same_bits(found, expected, what=""):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), what
    assert found.tobytes() == expected.tobytes(), what


def assert_equals_dense(fn, *args, dim=0, **kwargs):
    assert_same_bits(
        joined(fn, *args, dim=dim, **kwargs), local(fn(*args, **kwargs)), (fn.__name__, args, kwargs)
    )


@pytest.mark.core
@pytest.mark.parametrize("dtype", EVERY_DTYPE)
def test_constants_equal_the_dense_result(dtype):
    assert_equals_dense(paddle.zeros, [7, 3], dtype)
    assert_equals_dense(paddle.ones, shape=[2, 5], dtype=dtype, dim=1)
    empty = joined(paddle.empty, [7, 3], dtype)
    assert (empty.shape, empty.dtype.name) == ((7, 3), dtype)


@pytest.mark.core
@pytest.mark.parametrize("value", [1.00781, 100.3, True])
@pytest.mark.parametrize("dtype", EVERY_DTYPE)
def test_full_equals_the_dense_result(dtype, value):
    assert_equals_dense(paddle.full, [7, 3], value, dtype)


@pytest.mark.core
@pytest.mark.parametrize(
    "args",
    [
        [3],
        [True],
        [-0.0],
        [float("inf")],
        [float("nan")],
        [np.float32(0.1)],
        pytest.param([paddle.to_tensor(2.5)], id="tensor"),
        [2**62 + 1, "int64"],
    ],
)
def test_full_takes_paddles_default_dtypes_and_unusual_values(args):
    assert_equals_dense(paddle.full, [4], *args)


def test_like_forms_take_shape_and_dtype_from_a_dense_tensor_or_a_dist_tensor():
    x = paddle.zeros([5, 4], "float64")
    assert_equals_dense(paddle.zeros_like, x)
    assert_equals_dense(paddle.ones_like, x, "int32", dim=1)
    assert_equals_dense(paddle.full_like, x=x, fill_value=0.1)
    columns = dtx.shard_tensor(x, mesh_of(2), [S(1)])
    assert_same_bits(joined(paddle.full_like, columns, 0.1), local(paddle.full_like(x, 0.1)))
    assert joined(paddle.empty_like, columns).shape == (5, 4)


@pytest.mark.core
@pytest.mark.parametrize("dtype", [*NUMBERS, "bfloat16", "complex128", "bool"])
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("sizes", [(3,), (7, 4), (4, 7), (9, 1), (1, 9), (40, 40)])
def test_eye_equals_the_dense_result(sizes, dim, dtype):
    if dtype in NUMBERS:
        assert_equals_dense(paddle.eye, *sizes, dtype=dtype, dim=dim)
    else:
        assert_same_bits(
            joined(paddle.eye, *sizes, dtype=dtype, dim=dim), np.eye(*sizes).astype(dtypes.BY_NAME[dtype])
        )


@pytest.mark.core
@cpu_rounding
def test_ranges_equal_the_dense_result_for_random_arguments():
    rng = random.Random(0)
    for _ in range(40):
        dtype, count = rng.choice(NUMBERS), rng.choice([2, 3, 10, 101, 5000])
        start, step = rng.uniform(-50, 50), rng.choice([-1, 1]) * rng.choice([0.1, 0.25, rng.random(), 3])
        if dtype.startswith("int"):
            start, step = round(start), round(step * 10) or 1
        with naming((dtype, count, start, step)):
            assert_equals_dense(paddle.arange, start, start + count * step, step, dtype)
            assert_equals_dense(paddle.linspace, start, rng.uniform(-900, 900), count, dtype)
            assert_equals_dense(
                paddle.logspace, rng.uniform(-2, 3), rng.uniform(0, 6), count, rng.uniform(1, 10), dtype
            )


@pytest.mark.core
@cpu_rounding
@pytest.mark.parametrize(
    "args",
    [
        (7,),
        (2, 9),
        (1.5,),
        (0, 1, 0.1),
        (3, 3),
        pytest.param((paddle.to_tensor(2), paddle.to_tensor(9)), id="tensors"),
    ],
)
def test_arange_takes_paddles_defaults_and_tensors(args):
    assert_equals_dense(paddle.arange, *args)


@pytest.mark.core
@cpu_rounding
def test_ranges_take_paddles_defaults_and_tensors():
    assert_equals_dense(paddle.arange, 0.5, 7.9, 2.5, "int32")
    assert_equals_dense(paddle.linspace, 3, 9, 1)
    assert_equals_dense(paddle.linspace, 3, 9, 10 / 2)
    assert_equals_dense(paddle.logspace, 0, 2, 10 / 2)
    assert_equals_dense(paddle.linspace, paddle.to_tensor([0.1]), 1, paddle.to_tensor([7], "int32"))
    assert_equals_dense(paddle.logspace, 0, 3, 7)
    assert_equals_dense(paddle.logspace, 0.3, 3, 1, dtype="float64")
    assert_same_bits(
        local(dtx.dtensor_from_fn(paddle.logspace, ONE, [], 0.3, 3, 1)), local(paddle.logspace(0.3, 3, 1))
    )
    assert joined(paddle.arange, 5, 0).shape == (0,)


@cpu_rounding
def test_a_long_float_arange_drifts_and_stalls_just_as_the_dense_one():
    assert_equals_dense(paddle.arange, -1000.0, 100_000, 0.1)
    assert_equals_dense(paddle.arange, 2.0**24 - 50, 2**24 + 50, 1)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_ranges_are_rounded_once(dtype):
    half = dtypes.BY_NAME[dtype]
    assert_same_bits(joined(paddle.arange, 0, 4096, 0.5, dtype), np.arange(0, 4096, 0.5).astype(half))
    assert_same_bits(joined(paddle.linspace, -1, 3, 1025, dtype), np.linspace(-1, 3, 1025).astype(half))
    assert_same_bits(joined(paddle.logspace, 0, 9, 10, 2, dtype), (2.0 ** np.arange(10)).astype(half))


def test_the_last_rank_makes_its_part_of_a_range_of_2_to_the_40():
    ranks = 2**15
    mesh = mesh_of(ranks=[*range(1, ranks), 0])
    shard = dtx.dtensor_from_fn(paddle.arange, mesh, [S(0)], 2**40, 2**41, 2**7, "int64")
    np.testing.assert_array_equal(local(shard), np.arange(2**41 - 2**25, 2**41, 2**7))
    shard = dtx.dtensor_from_fn(paddle.arange, mesh, [S(0)], 0, 2**33, 1, "float64")
    np.testing.assert_array_equal(local(shard), np.arange(2**33 - 2**18, 2**33))


RANDOM_CALLS = [
    *((paddle.rand, ([9, 11], dtype), {}) for dtype in ("float16", "bfloat16", "float32", "complex64")),
    *((paddle.randn, ([9, 11], dtype), {}) for dtype in ("float16", "bfloat16", "float64", "complex128")),
    (paddle.standard_normal, (), {"shape": [9, 11]}),
    (paddle.uniform, ([9, 11],), {"min": -3, "max": 5}),
    (paddle.normal, (1.0, 2.0, [9, 11]), {}),
    (paddle.normal, (1 + 1j, 2.0, [9, 11]), {}),
    (paddle.randint, (-4, 9, [9, 11], "int32"), {}),
    (paddle.randint, (100,), {"shape": [9, 11]}),
]


@pytest.mark.core
@pytest.mark.parametrize(("fn", "args", "kwargs"), RANDOM_CALLS)
def test_random_values_ignore_the_mesh(fn, args, kwargs):
    alone = joined(fn, *args, ranks=1, **kwargs)
    assert len(set(alone.ravel().tolist())) > 10
    assert_same_bits(joined(fn, *args, ranks=4, **kwargs), alone)
    assert_same_bits(joined(fn, *args, dim=1, **kwargs), alone)


MANY = [100_000]


@pytest.mark.core
@pytest.mark.parametrize(
    ("fn", "args"),
    [
        (paddle.rand, (MANY,)),
        (paddle.uniform, (MANY,)),
        (paddle.uniform, (MANY, "float64", 2, 5)),
        (paddle.randn, (MANY,)),
        (paddle.normal, (3.0, 0.5, MANY)),
        (paddle.randint, (4, None, MANY)),
    ],
)
def test_random_factories_have_the_dtype_and_moments_of_the_dense_ones(fn, args):
    ours, theirs = joined(fn, *args), local(fn(*args))
    assert ours.dtype == theirs.dtype
    assert (ours.mean(), ours.std()) == pytest.approx((theirs.mean(), theirs.std()), abs=0.03)


@pytest.mark.skipif(paddle.get_device() != "cpu", reason="needs the state of the CPU's generator")
def test_each_call_draws_one_key_and_the_generators_state_replays_it():
    def draw():
        return local(dtx.dtensor_from_fn(paddle.rand, ONE, [R()], [8])).tolist()

    paddle.seed(1)
    state = paddle.get_rng_state()
    first, second = draw(), draw()
    paddle.set_rng_state(state)
    dtx.dtensor_from_fn(paddle.ones, ONE, [R()], [3])
    dtx.dtensor_from_fn(paddle.randn, ONE, [R()], [1000])
    assert draw() == second != first


def test_the_seed_argument_of_uniform_is_the_key_and_spares_the_generator():
    def draw(seed):
        return local(dtx.dtensor_from_fn(paddle.uniform, ONE, [R()], [8], seed=seed)).tolist()

    paddle.seed(1)
    plain, seeded = draw(0), draw(7)
    paddle.seed(1)
    assert (draw(7), draw(0)) == (seeded, plain)
    assert draw(8) != seeded


@pytest.mark.parametrize(
    ("fn", "args"),
    [
        (paddle.ones, [[3]]),
        (paddle.rand, [[3]]),
        (paddle.full, [[3], 1]),
        (paddle.arange, [3.0]),
    ],
)
def test_the_default_dtype_is_followed(fn, args):
    paddle.set_default_dtype("float64")
    try:
        assert joined(fn, *args).dtype == np.float64
    finally:
        paddle.set_default_dtype("float32")


NESTED = functools.partial(functools.partial(paddle.full, [4, 3], dtype="int32"), fill_value=1)
SPELLINGS = {
    "a tuple and a name": lambda: joined(paddle.ones, (4, 3), name="ignored"),
    "separate sizes": lambda: joined(paddle.ones, 4, 3),
    "size=": lambda: joined(paddle.ones, size=[4, 3]),
    "a tensor": lambda: joined(paddle.ones, paddle.to_tensor([4, 3]), paddle.float32),
    "a mixed list": lambda: joined(paddle.ones, [paddle.to_tensor(4), np.int64(3)], np.float32),
    "input=": lambda: joined(paddle.ones_like, input=paddle.zeros([4, 3])),
    "nested partials": lambda: joined(NESTED, dtype="float32"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_shapes_and_arguments_may_be_spelled_in_any_of_paddles_ways(spelling):
    assert_same_bits(SPELLINGS[spelling](), np.ones((4, 3), "float32"))


@pytest.mark.skipif("requires_grad" not in paddle.ones.__doc__, reason="this Paddle has no requires_grad")
def test_requires_grad_device_and_out_are_honoured():
    assert dtx.dtensor_from_fn(paddle.ones, ONE, [R()], [2]).stop_gradient
    made = dtx.dtensor_from_fn(paddle.ones, ONE, [R()], [2], requires_grad=True, device="cpu")
    assert not made.stop_gradient and made.is_leaf and made.place.is_cpu_place()
    out = paddle.zeros([2])
    assert (
        local(dtx.dtensor_from_fn(paddle.ones, ONE, [R()], [2], out=out)).tolist() == out.tolist() == [1, 1]
    )


def test_scalars_and_tensors_without_elements():
    assert local(dtx.dtensor_from_fn(paddle.full, mesh_of(2), [R()], [], 4.0)).tolist() == 4
    assert 0 <= local(dtx.dtensor_from_fn(paddle.rand, mesh_of(2), [R()], [])).tolist() < 1
    assert joined(paddle.randn, [4, 0]).shape == (4, 0)


COLUMNS = {
    "dist_attr": lambda mesh: dtx.dtensor_from_fn(paddle.ones, dist.DistAttr(mesh, [None, "x"]), [2, 6]),
    "keywords": lambda mesh: dtx.dtensor_from_fn(fn=paddle.ones, mesh=mesh, placements=[S(1)], shape=[2, 6]),
    "mixed": lambda mesh: dtx.dtensor_from_fn(paddle.ones, mesh, placements=[S(-1)], shape=[2, 6]),
    "callable": lambda mesh: dtx.dtensor_from_fn(
        lambda: paddle.ones([2, 6]), dist.DistAttr(mesh, [None, "x"])
    ),
}


@pytest.mark.core
@pytest.mark.parametrize("way", COLUMNS)
def test_the_target_is_a_mesh_and_placements_or_a_dist_attr(way):
    columns = COLUMNS[way](mesh_of(2))
    assert (placements_of(columns), local(columns).shape) == ("[Shard(1)]", (2, 3))


@pytest.mark.core
def test_a_dist_attr_may_be_a_keyword():
    replicated = dtx.dtensor_from_fn(paddle.ones, dist_attr=dist.DistAttr(mesh_of(2), [None]), shape=[16])
    assert (list(replicated.shape), placements_of(replicated)) == ([16], "[Replicate()]")


@pytest.mark.core
@pytest.mark.parametrize("fn", [paddle.ones, lambda shape: paddle.ones(shape)], ids=["factory", "callable"])
def test_a_dist_attr_describes_every_dim(fn):
    with pytest.raises(AssertionError, match="describes 1 dims"):
        dtx.dtensor_from_fn(fn, dist_attr=dist.DistAttr(mesh_of(2), ["x"]), shape=[2, 3])


@pytest.mark.parametrize(
    ("fn", "args", "message"),
    [
        (paddle.ones, (), "missing a required argument: 'shape'"),
        (paddle.ones, ([2, -1],), "negative size"),
        (paddle.ones, ([2.5],), "Pass an integer"),
        (paddle.ones, ("wide",), "list of integers"),
        (paddle.ones, ([],), "0-d tensor lacks"),
        (paddle.ones, ([2], "float99"), "no tensors of dtype"),
        (paddle.ones, ([2] * 10,), "at most 9 dims"),
        (paddle.ones, ([2**40, 2**40],), "too many elements"),
        (paddle.ones, ([2**50],), "cannot be allocated"),
        (paddle.ones_like, ([1, 2],), "x is a list"),
        (paddle.full, ([2], None), "refuses the value"),
        (paddle.rand, ([2], "int32"), "cannot have the dtype int32"),
        (paddle.uniform, ([2], "float32", 1, 0), "lower bound first"),
        (paddle.uniform, ([2], "float16", 0, 1e6), "finite in that dtype"),
        (paddle.normal, (0.0, -1.0, [2]), "std at least 0"),
        (paddle.normal, (float("nan"), 1.0, [2]), "finite"),
        (paddle.normal, (0.0, 1.0), "shape is None"),
        (paddle.randint, (5, 5), "low below high"),
        (paddle.randint, (0, 2**40, [2], "int32"), "no int32 can be drawn"),
        (paddle.arange, (0, 5, 0), "step of 0"),
        (paddle.arange, (0, 5, 0.5, "int32"), "is 0 in int32"),
        (paddle.arange, (0, float("inf")), "not all finite"),
        (paddle.arange, (0, 1e30, 1e-30), "too many elements"),
        (paddle.linspace, (0, 1, 5, "bool"), "cannot have the dtype bool"),
        (lambda: "text", (), "Pass a tensor"),
        (3, (), "Pass a factory"),
    ],
)
def test_bad_arguments_are_refused_by_name_and_draw_no_key(fn, args, message):
    expected = joined(paddle.rand, [4], ranks=1)
    paddle.seed(5)
    with pytest.raises(dtx.DTensorError, match=f"^dtensor_from_fn: (?s:.)*{message}"):
        dtx.dtensor_from_fn(fn, mesh_of(2), [S(0)], *args)
    assert_same_bits(local(dtx.dtensor_from_fn(paddle.rand, ONE, [R()], [4])), expected)


def test_a_missing_target_is_explained():
    with pytest.raises(dtx.DTensorError, match="`placements` is missing"):
        dtx.dtensor_from_fn(paddle.ones, ONE, shape=[2])
    with pytest.raises(dtx.DTensorError, match="mesh is a list"):
        dtx.dtensor_from_fn(paddle.ones, [2, 3], ONE, [R()])


def test_a_function_that_only_shares_a_factorys_name_is_called():
    def zeros(shape):
        return np.full(shape, 7)

    assert local(dtx.dtensor_from_fn(zeros, mesh_of(2), [S(0)], [4])).tolist() == [7, 7]


def test_normal_with_a_mean_per_element_is_left_to_paddle():
    mean = paddle.to_tensor([0.0, 100, 200, 300])
    found = local(dtx.dtensor_from_fn(paddle.normal, mesh_of(ranks=[1, 0]), [S(0)], mean, 0.01))
    np.testing.assert_allclose(found, [200, 300], atol=1)


def test_a_large_result_of_another_callable_warns_once():
    def build(size):
        return dtx.dtensor_from_fn(np.zeros, mesh_of(64), [S(0)], size, "int8")

    whole_route._warn_of_memory.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        build(MIB)
        assert not caught
        build(64 * MIB)
        build(64 * MIB)
    (warning,) = caught
    assert "dtensor_from_callback" in str(warning.message) and warning.filename == __file__


@pytest.mark.skipif(paddle.get_device() != "cpu", reason="measures host memory")
@pytest.mark.parametrize(
    ("fn", "args"),
    [
        (paddle.randn, ([2**21, 2**14], "bfloat16")),
        (paddle.rand, ([2**20, 2**14],)),
        (paddle.randint, (9, None, [2**20, 2**14], "int32")),
        (paddle.eye, (2**17,)),
        (paddle.arange, (2**33,)),
        (paddle.linspace, (0, 1, 2**34)),
    ],
)
def test_one_rank_of_1024_needs_memory_for_its_shard_only(fn, args):
    mesh = mesh_of(1024)
    dtx.dtensor_from_fn(paddle.arange, mesh, [S(0)], 1024)
    with peak_memory() as peak:
        made = dtx.dtensor_from_fn(fn, mesh, [S(-1)], *args)
    assert memory.host_array(tensors.local_of(made)).nbytes == 64 * MIB
    assert 60 * MIB < peak.bytes <= 1.1 * 64 * MIB + 16 * MIB


def test_a_factory_that_was_named_before_our_hooks_is_still_built_by_shards():
    dtx.shard_tensor(np.zeros(1), mesh_of(1), [S(0)])
    assert read_factory_call(paddle.normal.__wrapped__, (1.0, 2.0, [9]), {}) is not None
