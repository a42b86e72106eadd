import gc

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from numpy.testing import assert_array_equal
from support import (
    MIB,
    P,
    R,
    S,
    dense,
    local,
    mesh_of,
    peak_memory,
    placements_of,
    read_placements,
    sharded,
    whole,
)

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext.runtime import memory
from paddle_dtensor_ext.testing import run_ranks

VALUES = np.arange(15, dtype="float32").reshape(5, 3)


SOURCES = {
    "array": lambda: VALUES,
    "list": VALUES.tolist,
    "Fortran array": lambda: np.asfortranarray(VALUES),
    "dense": lambda: dense(VALUES),
    "strided": lambda: dense(VALUES.T).t(),
    **{
        placed: lambda placed=placed: sharded(VALUES, mesh_of(), *read_placements(placed))
        for placed in ("S0", "S1", "R", "P", "Pmax")
    },
    "reversed mesh": lambda: sharded(VALUES, mesh_of(ranks=[1, 0]), S(0)),
    "smaller mesh": lambda: sharded(VALUES, mesh_of(ranks=[1]), S(0)),
}


@pytest.mark.core
@pytest.mark.parametrize("kind", SOURCES)
@pytest.mark.parametrize("placed", ["S0", "R", "P"])
@pytest.mark.on_ranks
def test_set_value_takes_the_global_value_of_any_source(placed, kind):
    source, placements = SOURCES[kind](), read_placements(placed)
    target = sharded(np.full((5, 3), 7), mesh_of(), *placements)
    alias = dtx.dtensor_to_local(target)
    # Twice, so that a source which the first call damaged would show.
    for _ in range(2):
        dtx.set_value(target, source)
        assert target.placements == placements
        assert_array_equal(whole(target), VALUES)
        assert memory.shares_memory(alias, target)
        assert not isinstance(source, paddle.Tensor) or not memory.shares_memory(source, target)


def test_a_partial_set_from_a_partial_keeps_its_addends():
    def worker():
        target = sharded([0], mesh_of(), P())
        dtx.set_value(
            target, dtx.dtensor_from_local(paddle.full([1], dist.get_rank() + 1.0), mesh_of(), [P()])
        )
        return placements_of(target), local(target).item(), whole(target).item()

    assert run_ranks(worker) == [("[Partial(sum)]", 1, 3), ("[Partial(sum)]", 2, 3)]


def test_set_value_from_a_view_of_the_target_itself():
    def worker():
        target = sharded(np.arange(8), mesh_of(), S(0))
        dtx.set_value(
            target, dtx.dtensor_from_local(dtx.dtensor_to_local(target), mesh_of(ranks=[1, 0]), [S(0)])
        )
        return whole(target).tolist()

    assert run_ranks(worker) == [[4, 5, 6, 7, 0, 1, 2, 3]] * 2


@pytest.mark.core
@pytest.mark.parametrize(
    "through", [lambda tensor: tensor, dtx.dtensor_to_local], ids=["itself", "its shard"]
)
def test_set_value_between_forward_and_backward_makes_the_backward_raise(through):
    def worker():
        weight = sharded([1, 2], mesh_of(), S(0), grad=True)
        loss = (through(weight) * through(weight)).sum()
        dtx.set_value(weight, [5, 6])
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            loss.backward()

    run_ranks(worker)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (lambda: np.ones(2, "int32"), r"shape \[2\].*global shape \[4\]"),
        (lambda: np.ones(4, "float32"), "float32, but the target is int32"),
        (lambda: [0.5] * 4, "float64, but the target is int32"),
        (lambda: [2**40] * 4, "int64, but the target is int32"),
        (lambda: sharded(range(6), mesh_of(2), S(0), dtype="int32"), r"shape \[6\]"),
        (lambda: sharded(range(4), mesh_of(2), P(), dtype="int32"), "only 1 process"),
        (lambda: "text", "str"),
    ],
)
def test_a_refused_value_leaves_the_target_unchanged(value, message):
    target = sharded(range(4), mesh_of(2), S(0), dtype="int32")
    with pytest.raises(dtx.DTensorError, match=f"set_value: .*{message}"):
        dtx.set_value(target, value())
    assert (local(target).tolist(), target.inplace_version) == ([0, 1], 0)


def test_sharding_and_assigning_hold_no_more_than_the_shard():
    def worker():
        values = np.ones((4096, 4096), "float32")
        sharded([1], mesh_of(), R())
        with peak_memory() as creating:
            tensor = dtx.shard_tensor(values, mesh_of(), [S(1)])
        with peak_memory() as assigning:
            dtx.set_value(tensor, values)
        return creating.bytes, assigning.bytes

    for creating, assigning in run_ranks(worker):
        assert 30 * MIB < creating < 36 * MIB
        assert assigning < 4 * MIB


@pytest.mark.core
def test_set_aliases_a_source_of_the_same_layout():
    target, source = (sharded(values, mesh_of(2), S(0)) for values in (VALUES * 0, VALUES))
    dtx.get_tensor(target).set(dtx.get_tensor(source))
    assert memory.shares_memory(target, source)
    assert_array_equal(local(target), VALUES[:3])
    assert dtx.get_tensor(target).numel() == 9


@pytest.mark.parametrize(
    "source",
    [
        lambda: dtx.get_tensor(sharded(VALUES[:4], mesh_of(2), S(0))),
        lambda: dtx.get_tensor(sharded(VALUES, mesh_of(2), S(0), dtype="float64")),
        lambda: dtx.get_tensor(sharded(VALUES, mesh_of(2), S(1))),
        lambda: dtx.get_tensor(sharded(VALUES, mesh_of(ranks=[1, 0]), S(0))),
        lambda: VALUES,
        lambda: None,
    ],
    ids=["shape", "dtype", "placements", "mesh", "array", "None"],
)
def test_set_refuses_any_other_source(source):
    target = sharded(VALUES + 1, mesh_of(2), S(0))
    with pytest.raises(dtx.DTensorError, match="set: .*set_value"):
        dtx.get_tensor(target).set(source())
    assert_array_equal(local(target), VALUES[:3] + 1)


def test_a_backward_keeps_the_values_from_before_set_and_notices_later_writes_to_the_source():
    weight, source = (sharded(values, mesh_of(1), R(), grad=True) for values in ([1, 2], [5, 6]))
    loss = (weight * weight).sum()
    dtx.get_tensor(weight).set(dtx.get_tensor(source))
    loss.backward()
    assert (local(weight).tolist(), local(weight.grad).tolist()) == ([5, 6], [2, 4])

    weight = sharded([1, 2], mesh_of(1), R(), grad=True)
    dtx.get_tensor(weight).set(dtx.get_tensor(source))
    loss = (weight * weight).sum()
    dtx.set_value(source, [3, 4])
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


@pytest.mark.core
def test_share_data_with_adopts_the_whole_layout():
    def worker():
        target = sharded([0], mesh_of(), R(), dtype="int64")
        source = sharded(VALUES, mesh_of(ranks=[1, 0]), S(1))
        dtx.get_tensor(target)._share_data_with(dtx.get_tensor(source))
        assert memory.shares_memory(target, source)
        assert_array_equal(whole(target), VALUES)
        return list(target.shape), target.dtype == paddle.float32, target.process_mesh.process_ids

    assert run_ranks(worker) == [([5, 3], True, [1, 0])] * 2


def test_a_handle_keeps_its_tensor_alive():
    handle = dtx.get_tensor(sharded(VALUES, mesh_of(2), S(0)))
    gc.collect()
    target = sharded(VALUES * 0, mesh_of(2), S(0))
    dtx.get_tensor(target).set(handle)
    assert_array_equal(local(target), VALUES[:3])
