"""Paddle's public calls on sampled layouts, against dense Paddle. `make conformance` runs them on many more."""

import re

import conformance
import paddle
import pytest
from cases import naming
from operator_calls import CALLS, WRONG_WHEN_DENSE
from support import dense, mesh_of

from paddle_dtensor_ext.runtime import version, world


def pytest_generate_tests(metafunc):
    if "call" in metafunc.fixturenames:
        calls = [call for call in CALLS if WRONG_WHEN_DENSE.get(call, ()) <= version.NUMBERS]
        samples = range(metafunc.config.getoption("layouts") or 1)
        # A run of ranks takes the cases of one part, so that the parts can run side by side.
        cases = [(f"{at % 4}", call, sample) for at, call in enumerate(calls) for sample in samples]
        metafunc.parametrize(("part", "call", "sample"), sorted(cases), indirect=["part"])


@pytest.fixture
def part():
    pass


@pytest.mark.core
@pytest.mark.usefixtures("part")
@pytest.mark.on_ranks(4, timeout=1200)
def test_a_call_equals_dense(call, sample):
    runs, has_backward = conformance.dense_abilities(call)
    assert runs or version.NUMBERS < (3, 3) or "rms_norm" in call  # which has no CPU kernel
    if runs:
        conformance.check(call, sample, has_backward and sample % 3 != 2)


@pytest.mark.skipif(not version.HAS_SPLIT_FACTOR, reason="this Paddle has no split_factor")
@pytest.mark.usefixtures("part")
@pytest.mark.on_ranks(4, timeout=1200)
def test_a_call_equals_dense_under_a_split_factor(call, sample):
    runs, has_backward = conformance.dense_abilities(call)
    assert runs or version.NUMBERS < (3, 3) or "rms_norm" in call
    if runs:
        conformance.check(call, sample, has_backward and sample % 3 != 2, has_factors=True)


# Their values, or their shapes, come from data that a rank outside the mesh lacks.
NEED_VALUES = re.compile(
    r"gammaincc|bincount|unique|nonzero|where\(m\)|float\(|rows % 2 \+|combinations|masked_s|segment_sum|accuracy|"
    r"use_softmax|^[xt]\[(:, )?m\b|rows\[0\] // 2"
)


@pytest.mark.skipif(version.NUMBERS < (3, 3), reason="older releases lack some of the calls")
@pytest.mark.on_ranks(3)
def test_a_rank_outside_the_mesh_goes_through_the_calls_and_learns_their_shapes():
    mesh = mesh_of(ranks=[0, 2])
    for call in CALLS if world.rank() == 1 else ():
        runs, has_backward = conformance.dense_abilities(call)
        arrays = {name: conformance.OPERANDS[name] for name in conformance.operands_of(call)}
        choices = [None, *arrays] if len(arrays) > 1 else [None]
        for left_dense in choices if runs and not NEED_VALUES.search(call) else ():
            operands = {
                name: dense(a)
                if name == left_dense
                else conformance.distribute(a, mesh, "S0" if a.ndim else "R")
                for name, a in arrays.items()
            }
            with naming(f"{call}, with {left_dense} dense"):
                found, _ = conformance.run(call, operands, has_backward)
                for ours, expected in zip(found, conformance.run_dense(call, False)[0], strict=False):
                    assert not isinstance(expected, paddle.Tensor) or ours.shape == expected.shape


def test_the_suite_is_large_and_reaches_every_kind_of_layout():
    assert len(set(CALLS)) >= 800
    drawn = [conformance.sample_layouts(call, 0) for call in CALLS]
    assert {repr(grid) for grid, _ in drawn} == set(map(repr, conformance.GRIDS))
    words = {word for _, layouts in drawn for each in layouts.values() for word in (each or "dense").split()}
    assert words == {"S0", "S1", "S2", "S3", "R", "P", "dense"}
