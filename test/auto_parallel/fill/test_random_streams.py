"""The random streams are a format: these tests pin their bits, their definition and their distributions."""

import hashlib
import math

import numpy as np
import paddle
import pytest
import stream_oracle as oracle
from scipy import stats

from paddle_dtensor_ext import dtypes
from paddle_dtensor_ext.fill import kernels, keys
from paddle_dtensor_ext.fill.formulas import Integers, Normal, TruncatedNormal, Uniform
from paddle_dtensor_ext.layout import Box
from paddle_dtensor_ext.runtime import devices, memory

KEY = 0xFEDCBA9876543210
FLOATS = ["float16", "bfloat16", "float32", "float64"]
# Each is rejected by a fair sample once in a thousand; the keys are fixed, so a test cannot flake.
LEAST_P_VALUE = 1e-3
# One for each way of drawing again: flat, tail and normal, some of them mirrored.
INTERVALS = [(-2, 2), (0.1, 0.2), (-7.1, -7), (3, math.inf), (-9, -0.5), (0, math.inf), (-3, 1)]


def drawn(formula, dtype, count, key=KEY):
    return drawn_box(formula, dtype, (count,), Box.whole((count,)), key)


def drawn_box(formula, dtype, shape, box, key=KEY):
    local = memory.allocate(box.shape, dtypes.BY_NAME[dtype], devices.HOST)
    kernels.fill_box(local, shape, box, formula, key)
    return memory.host_array(local)


RANDOM123 = [
    (0, 0, 0, "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
    (2**64 - 1, 2**64 - 1, 2**64 - 1, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
    (0x299F31D0A4093822, 0x85A308D3243F6A88, 0x0370734413198A2E, "d16cfe09 94fdcceb 5001e420 24126ea1"),
]


@pytest.mark.parametrize(("key", "position", "attempt", "words"), RANDOM123)
def test_the_oracle_gives_the_random123_vectors(key, position, attempt, words):
    assert " ".join(f"{word:08x}" for word in oracle.philox(key, position, attempt)) == words


def test_the_first_uniforms_of_key_zero_are_the_first_random123_vector():
    assert (drawn(Uniform(), "float32", 4, key=0) * 2**24).tolist() == [
        0x6627E8,
        0xE169C5,
        0xBC57AC,
        0x9B00DB,
    ]


# Never update these: saved seeds would give other models.
KNOWN_DIGESTS = [
    (Uniform(-0.1, 0.7), "float16", "b513c8673902e1e0"),
    (Uniform(-0.1, 0.7), "bfloat16", "377b359687d8ad06"),
    (Uniform(-0.1, 0.7), "float32", "c3a37a36ea79e69e"),
    (Uniform(-0.1, 0.7), "float64", "2fd33342fc15bda1"),
    (Normal(0.5, 3), "float16", "94234092aecdb345"),
    (Normal(0.5, 3), "bfloat16", "ac6ba72024ae4398"),
    (Normal(0.5, 3), "float32", "c62269af43485602"),
    (Normal(0.5, 3), "float64", "25af638052583261"),
    (TruncatedNormal(0, 0.02, -0.04, 0.04), "float16", "d36ed71899f745a4"),
    (TruncatedNormal(0, 0.02, -0.04, 0.04), "bfloat16", "f9b75977ceb92922"),
    (TruncatedNormal(0, 0.02, -0.04, 0.04), "float32", "aad6c5262871ae98"),
    (TruncatedNormal(0, 0.02, -0.04, 0.04), "float64", "59bf86ffabc97ac9"),
    (TruncatedNormal(1, 1, 1, math.inf), "float32", "049138318f8925e7"),
    (TruncatedNormal(1, 1, 1, math.inf), "float64", "0f1edcdecd33b812"),
    (TruncatedNormal(0, 1, -9, -6), "float32", "dc69fe4de5f2705c"),
    (TruncatedNormal(0, 1, -9, -6), "float64", "91824fcc308a63db"),
    (Integers(-7, 1000), "int32", "9b996e1fbf8fc61f"),
    (Integers(-7, 1000), "int64", "8f390bdb74479190"),
    (Integers(-(2**63), 2**62), "int64", "0effd71458cc27a7"),
]


@pytest.mark.core
@pytest.mark.parametrize("instruction_set", kernels.INSTRUCTION_SETS)
@pytest.mark.parametrize(("formula", "dtype", "digest"), KNOWN_DIGESTS, ids=str)
def test_every_stream_has_its_known_bits(instruction_set, monkeypatch, formula, dtype, digest):
    monkeypatch.setenv("PADDLE_DTENSOR_ISA", instruction_set)
    if kernels.instruction_set() != instruction_set:
        pytest.skip(f"this CPU lacks {instruction_set}; tools/check_kernels.sh emulates it")
    assert hashlib.sha256(drawn(formula, dtype, 50_001).tobytes()).hexdigest()[:16] == digest


@pytest.mark.core
def test_a_seed_gives_its_known_keys():
    paddle.seed(2024)
    assert [keys.draw_key(), keys.draw_key()] == [0xF0352FB7935B0243, 0x3C91B1E0B3CA4C7A]


BOXES = [
    ((), Box((), ())),
    ((3001,), Box((2,), (3001,))),
    ((300, 37), Box((1, 5), (300, 6))),
    ((5, 6, 7, 9), Box((1, 0, 2, 3), (4, 6, 7, 8))),
    ((2**40,), Box((2**34 - 50,), (2**34 + 50,))),
    ((2**30, 2**31 + 1), Box((2**30 - 7, 2**31 - 30), (2**30, 2**31 + 1))),
]


@pytest.mark.parametrize(("shape", "box"), BOXES)
@pytest.mark.parametrize(("dtype", "tolerance"), (("float32", 1e-6), ("float64", 1e-14)))
def test_any_box_holds_the_values_of_its_indices(shape, box, dtype, tolerance):
    index = oracle.indices(shape, box)
    np.testing.assert_array_equal(drawn_box(Uniform(), dtype, shape, box), oracle.unit(KEY, index, dtype))
    np.testing.assert_allclose(
        drawn_box(Normal(1, 2), dtype, shape, box),
        1 + 2 * oracle.normal(KEY, index, dtype),
        0,
        2 * tolerance,
    )


@pytest.mark.parametrize(("shape", "box"), BOXES)
def test_any_box_holds_the_integers_of_its_indices(shape, box):
    index = oracle.indices(shape, box)
    np.testing.assert_array_equal(
        drawn_box(Integers(-5, 1000), "int32", shape, box).ravel(),
        oracle.integers(KEY, index.ravel(), -5, 1000),
    )


@pytest.mark.parametrize(("low", "high"), INTERVALS)
@pytest.mark.parametrize(("dtype", "tolerance"), (("float32", 1e-6), ("float64", 1e-13)))
def test_truncated_normals_follow_their_definition(low, high, dtype, tolerance):
    shape, box = (2**40,), Box((2**33 + 1,), (2**33 + 301,))
    expected = oracle.truncated_normal(KEY, oracle.indices(shape, box), dtype, low, high)
    found = drawn_box(TruncatedNormal(1, 0.5, 1 + low / 2, 1 + high / 2), dtype, shape, box)
    np.testing.assert_allclose(found, 1 + expected / 2, 0, tolerance)


def test_rejected_integers_are_drawn_again_as_defined():
    expected = oracle.integers(KEY, np.arange(500), -(2**63), 2**62)
    np.testing.assert_array_equal(drawn(Integers(-(2**63), 2**62), "int64", 500), expected)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("formula", (Normal(0, 100), Normal(0, 1e-5)), ids=str)
def test_half_types_are_the_float32_values_rounded(dtype, formula):
    expected = drawn(formula, "float32", 100_000).astype(dtypes.BY_NAME[dtype])
    assert drawn(formula, dtype, 100_000).tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("low", "high"), [(0, 1), (-0.1, 0.1), (-3, 0), (1000, 1009), (-1e-6, 3e-6)])
def test_a_uniform_never_rounds_to_its_upper_bound_or_below_its_lower(dtype, low, high):
    values = drawn(Uniform(low, high), dtype, 200_000).astype(float)
    rounded_high = float(dtypes.BY_NAME[dtype].type(high))
    assert low <= values.min() < values.max() < min(high, rounded_high)


def test_a_uniform_one_step_wide_is_its_lower_bound():
    assert set(drawn(Uniform(1, 1 + 2**-23), "float32", 1000)) == {1}
    assert set(drawn(Uniform(1, 1 + 2**-52), "float64", 1000)) == {1}
    assert set(drawn(Uniform(0.5, 0.5), "float16", 1000)) == {0.5}


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_truncated_normal_stays_within_bounds_that_its_dtype_cannot_hold(dtype):
    values = drawn(TruncatedNormal(0, 0.02, -0.013, 0.031), dtype, 200_000).astype(float)
    assert -0.013 <= values.min() < -0.0128 and 0.0307 < values.max() <= 0.031


def assert_fits(values, distribution):
    """Overall, and in bins that narrow towards both tails until they expect 20 values."""
    values = values.astype(float)
    assert stats.kstest(values[:200_000], distribution.cdf).pvalue > LEAST_P_VALUE
    tail = np.geomspace(20 / values.size, 0.45, 20)
    edges = np.concatenate([distribution.ppf(tail), distribution.isf(tail[::-1])])
    counts = np.bincount(np.searchsorted(edges, values), minlength=edges.size + 1)
    shares = np.diff([0, *tail, *(1 - tail[::-1]), 1])
    assert stats.chisquare(counts, shares * values.size).pvalue > LEAST_P_VALUE


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_uniforms_and_normals_fit_their_distributions(dtype):
    assert_fits(drawn(Uniform(-2, 3), dtype, 1_000_000), stats.uniform(-2, 5))
    assert_fits(drawn(Normal(1, 3), dtype, 8_000_000), stats.norm(1, 3))


@pytest.mark.parametrize(("low", "high"), INTERVALS)
def test_truncated_normals_fit_their_distribution(low, high):
    assert_fits(drawn(TruncatedNormal(0, 1, low, high), "float32", 200_000), stats.truncnorm(low, high))


def test_the_fit_rejects_a_normal_without_its_tails():
    with pytest.raises(AssertionError):
        assert_fits(drawn(TruncatedNormal(0, 1, -4, 4), "float32", 4_000_000), stats.norm())


@pytest.mark.parametrize("lag", [0, 1, 2, 4], ids=["next key", "lag 1", "lag 2", "lag 4"])
def test_neighbouring_normals_and_neighbouring_keys_are_independent(lag):
    values, other = drawn(Normal(), "float32", 400_000), drawn(Normal(), "float32", 400_000, KEY + 1)
    first, second = (values[lag:], values[:-lag]) if lag else (values, other)
    assert stats.pearsonr(first, second)[1] > LEAST_P_VALUE
    assert stats.pearsonr(first**2, second**2)[1] > LEAST_P_VALUE


def test_integers_are_equally_likely():
    counts = np.bincount(drawn(Integers(-3, 997), "int32", 1_000_000) + 3)
    assert counts.size == 1000 and stats.chisquare(counts).pvalue > LEAST_P_VALUE


def test_a_range_of_three_quarters_of_all_integers_has_no_bias():
    # Without rejection, a remainder would favour the lowest third, and a product one residue of 3.
    values = drawn(Integers(-(2**63), 2**62), "int64", 300_000)
    assert stats.chisquare(np.bincount(values % 3)).pvalue > LEAST_P_VALUE
    assert stats.chisquare(np.bincount((values >> 62) + 2)).pvalue > LEAST_P_VALUE


def test_a_complex_tensor_is_pairs_of_reals_that_share_the_variance():
    pairs = drawn(Normal(1, 2 / math.sqrt(2)), "float32", 2000)
    assert drawn(Normal(1, 2), "complex64", 1000).tobytes() == pairs.tobytes()
    assert drawn(Uniform(), "complex128", 1000).tobytes() == drawn(Uniform(), "float64", 2000).tobytes()
