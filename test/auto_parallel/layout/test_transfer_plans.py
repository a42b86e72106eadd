import collections

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from layout_oracle import REDUCTIONS, Request, element_ids, requests, seeded

from paddle_dtensor_ext.errors import LayoutError
from paddle_dtensor_ext.layout import REPLICATE, Layout, Mesh, Partial, Shard, SplitRule, plan_transfer

mixable_ops = st.sampled_from([*([op] for op in REDUCTIONS), ["sum", "avg"]])


@st.composite
def pairs(draw, ops=()):
    source = draw(requests())
    return source, draw(requests(source.shape, draw(st.sampled_from([None, source.mesh])), ops=ops))


def carry_out(source, target, held):
    """Plays every rank's plan. Gives the target's local arrays, and the arrays sent by (sender, receiver)."""
    source_layout, target_layout = source.layout, target.layout
    plans = {rank: plan_transfer(source_layout, target_layout, rank) for rank in {*held, *target.mesh.ranks}}
    sent = {}
    for rank, plan in plans.items():
        for receiver, box in plan.sends:
            assert box.size and (rank, receiver) not in sent
            sent[rank, receiver] = held[rank][box.view_index]
    unclaimed, results = dict(sent), {}
    for rank in target.mesh.ranks:
        shape, plan = target_layout.box(rank).shape, plans[rank]
        results[rank] = np.full(shape, np.nan if plan.fill is None else plan.fill, float)
        writes = np.zeros(shape, int)
        for sender, box in plan.receives:
            message = unclaimed.pop((sender, rank))
            assert message.shape == box.shape
            results[rank][box.view_index] = message
            writes[box.view_index] += 1
        assert (writes == 1).all() if plan.fill is None else (writes <= 1).all()
    assert not unclaimed
    assert not any(plan.receives for rank, plan in plans.items() if rank not in results)
    return results, sent


def pieces(request, value):
    return {rank: request.piece(value, rank) for rank in request.mesh.ranks}


def assert_nothing_held_is_sent(held, sent):
    for (sender, receiver), message in sent.items():
        assert sender == receiver or not np.isin(message, held.get(receiver, [])).any()


@seeded(150)
@given(pairs())
def test_each_rank_gets_each_of_its_elements_once_and_none_that_it_holds(pair):
    source, target = pair
    ids = element_ids(source.shape)
    held = pieces(source, ids)
    results, sent = carry_out(source, target, held)
    for rank, wanted in pieces(target, ids).items():
        assert np.array_equal(results[rank], wanted)
    assert_nothing_held_is_sent(held, sent)


@seeded(150)
@given(mixable_ops.flatmap(pairs))
def test_a_partial_target_reduces_to_the_sources_value(pair):
    source, target = pair
    value = element_ids(source.shape) - 10.0
    held = pieces(source, value)
    results, sent = carry_out(source, target, held)
    np.testing.assert_allclose(target.value(results), value, atol=1e-12)
    assert_nothing_held_is_sent(held, sent)


@seeded(100)
@given(mixable_ops, st.data())
def test_partial_axes_that_the_target_keeps_carry_their_addends_over(ops, data):
    source = data.draw(requests(ops=ops))
    target = data.draw(requests(source.shape, source.mesh, ops=ops))
    partial_axes = [axis for axis, p in enumerate(source.placements) if type(p) is Partial]
    for axis in partial_axes:
        target.placements[axis] = source.placements[axis]
    held = {}
    for coordinates, rank in np.ndenumerate(source.grid):
        addend = np.random.default_rng([0, *(coordinates[axis] for axis in partial_axes)])
        held[rank] = source.piece(np.asarray(addend.normal(size=source.shape)), rank)
    results, _ = carry_out(source, target, held)
    np.testing.assert_allclose(target.value(results), source.value(held), atol=1e-12)


@pytest.mark.parametrize("op", ["sum", "prod"])
def test_shards_become_addends_without_any_traffic(op):
    source = Request((7, 3), Mesh.of([4]), [Shard(0)], SplitRule.CEIL)
    _, sent = carry_out(
        source, source._replace(placements=[Partial(op)]), pieces(source, element_ids((7, 3)))
    )
    assert set(sent) == {(rank, rank) for rank in range(4)}


def test_replicas_share_the_work_of_serving_another_mesh():
    source = Request((8,), Mesh.of([2]), [REPLICATE], SplitRule.CEIL)
    target = Request((8,), Mesh.of([4], [2, 3, 4, 5]), [Shard(0)], SplitRule.CEIL)
    _, sent = carry_out(source, target, pieces(source, element_ids((8,))))
    assert collections.Counter(sender for sender, _ in sent) == {0: 2, 1: 2}


@pytest.mark.parametrize("rule", SplitRule)
def test_a_plan_between_overlapping_meshes_of_thousands_of_ranks_is_exact(rule):
    shuffled = np.random.default_rng(0).permutation(3000).tolist()
    source = Request((301, 45), Mesh.of([32, 2, 32], shuffled[:2048]), [Shard(0), REPLICATE, Shard(1)], rule)
    target = Request(
        (301, 45), Mesh.of([13, 20, 8], shuffled[-2080:]), [Shard(0, 1), Shard(1), Shard(0, 0)], rule
    )
    ids = element_ids(source.shape)
    results, sent = carry_out(source, target, pieces(source, ids))
    for rank, wanted in pieces(target, ids).items():
        assert np.array_equal(results[rank], wanted)
    assert sum(message.size for message in sent.values()) == ids.size


@pytest.mark.parametrize(("shape", "placement"), [([5], REPLICATE), ([4], Partial("sum"))])
def test_another_shape_or_an_unreduced_partial_is_refused(shape, placement):
    mesh = Mesh.of([2])
    with pytest.raises(LayoutError, match="moving boxes cannot"):
        plan_transfer(Layout.of(shape, mesh, [placement]), Layout.of([4], mesh, [Shard(0)]), 0)
