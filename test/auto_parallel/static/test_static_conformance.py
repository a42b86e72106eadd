"""The conformance suite through `dist.to_static`. `make conformance` runs all of it."""

import re

import pytest
import static_conformance
from operator_calls import CALLS, EVEN, WRONG_WHEN_DENSE
from programs import needs_pir
from support import poison_memory

from paddle_dtensor_ext.runtime import version

pytestmark = needs_pir
# Paddle crashes as it builds a dense program of these.
CRASH_WHEN_DENSE = ("x + np.arange(5, dtype='float32')", "changed(x, lambda v: v.pow_(2))")
# A dense program lacks these, or runs them unlike dygraph mode: reads of values, views, and changes in place.
NOT_FOR_PROGRAMS = re.compile(
    r"changed|put\(|equal_all|unique\(i|cpu\(|gammaincc|slogdet|item\(|numpy|tolist|^(float|bool|len)\(|view|strided\(|unfold\(0|narrow|"
    r"m\.T|matrix_rank|channel, False|rms_norm"
)


def pytest_generate_tests(metafunc):
    if "call" in metafunc.fixturenames:
        count = metafunc.config.getoption("layouts")
        calls = [call for call in CALLS if call not in CRASH_WHEN_DENSE]
        if count:
            cases = [(call, sample) for call in calls for sample in range(count if call in EVEN else 2)]
        else:
            cases = [(call, at % 2) for at, call in enumerate([*calls[::20], *EVEN[::3]])]
        cases = [case for case in cases if WRONG_WHEN_DENSE.get(case[0], ()) <= version.NUMBERS]
        # Programs take memory that a process never gives back, so a run of ranks takes a part of them.
        cases = [(f"{at // 30}", *case) for at, case in enumerate(cases)]
        metafunc.parametrize(("part", "call", "sample"), cases, indirect=["part"])


@pytest.fixture
def part():
    pass


@pytest.mark.usefixtures("part")
@pytest.mark.on_ranks(4, timeout=600)
def test_a_call_in_a_training_step_equals_dense(call, sample):
    poison_memory()
    if expected := static_conformance.run_dense(
        call, NOT_FOR_PROGRAMS.search(call) or version.NUMBERS < (3, 3)
    ):
        static_conformance.check(call, sample, expected)
