"""What `trace` says of the data that moves, and the notice of a large gather."""

import inspect
import warnings

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from sockets import bytes_sent
from support import P, R, S, mesh_of, sharded

import paddle_dtensor_ext as dtx


def this_line():
    return inspect.currentframe().f_back.f_lineno


@pytest.mark.core
@pytest.mark.on_ranks
def test_an_event_names_the_operator_the_line_the_layouts_and_a_remedy():
    x = sharded(np.ones((6, 4)), mesh_of(), S(0), grad=True)
    with dtx.trace() as moved:
        result, line = paddle.cumsum(x * 2, 0), this_line()
        result.sum().backward()
    first, *_, last = moved.events
    assert first[:5] == ("cumsum", __file__, line, "all_to_all", 24)
    assert (first.shape, first.source, first.target, first.ranks) == (
        (6, 4),
        "[Shard(0)]",
        "[Shard(1)]",
        (0, 1),
    )
    assert "dim 0" in first.reason and "Split dim 1 instead" in first.advice
    assert last[:3] == ("cumsum backward", __file__, line)
    table = str(moved).splitlines()
    assert table[0].split() == ["line", "operator", "collective", "calls", "bytes", "tensor", "reason"]
    assert table[1].split()[:5] == [f"test_trace.py:{line}", "cumsum", "all_to_all", "1", "24"]
    assert table[-1].startswith("cumsum: Split dim 1 instead")


@pytest.mark.on_ranks
def test_a_gather_for_want_of_a_rule_says_which_rule_would_avoid_it():
    with dtx.trace() as outer, dtx.trace() as moved:
        for _ in range(3):
            paddle.linalg.det(sharded(np.eye(4), mesh_of(), S(0)))
    assert outer.events == moved.events and "register_rule" in moved.events[0].advice
    assert str(moved).splitlines()[1].split()[1:5] == ["det", "all_gather", "3", "96"]


@pytest.mark.on_ranks
def test_the_steps_of_one_operator_and_our_own_functions_carry_their_names():
    x = sharded(np.ones((6, 4)), mesh_of(), S(0))
    with dtx.trace() as moved:
        F.softmax(x, 0), dtx.reshard(x, mesh_of(), [R()]), dtx.full_tensor(x)
    assert [event.operator for event in moved.events] == ["softmax", "softmax", "reshard", "full_tensor"]


@pytest.mark.parametrize(("source", "target"), [(0, "R"), (0, 1), ("P", "R"), ("P", 0)])
@pytest.mark.on_ranks(3)
def test_the_bytes_are_those_at_the_sockets(source, target):
    before, after = (
        {"P": P, "R": R}[each]() if isinstance(each, str) else S(each) for each in (source, target)
    )
    x = sharded(np.ones((501, 400)), mesh_of(), before)
    for _ in range(2):
        with bytes_sent() as sent, dtx.trace() as moved:
            dtx.reshard(x, mesh_of(), [after])
    assert moved.bytes == pytest.approx(sent.bytes, rel=0.02)


@pytest.mark.on_ranks
def test_a_large_gather_gives_one_notice_for_each_place_and_none_in_a_trace():
    large, small = (sharded(np.ones((rows, 1024)), mesh_of(), S(0)) for rows in (4097, 4096))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with dtx.trace():
            paddle.trace(large)
        for _ in range(2):
            _, first = paddle.trace(large), this_line()
            _, second = paddle.trace(large), this_line()
            paddle.trace(small), large.numpy(), dtx.full_tensor(large)
    assert [(each.filename, each.lineno) for each in caught] == [(__file__, first), (__file__, second)]
    assert "trace gathers 16 MiB" in str(caught[0].message)
