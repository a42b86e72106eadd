import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from layout_oracle import REDUCTIONS, boxes_in, element_ids, meshes, requests, rules, seeded, split

from paddle_dtensor_ext.errors import LayoutError
from paddle_dtensor_ext.layout import REPLICATE, Layout, Mesh, Partial, Shard, SplitRule


@pytest.mark.parametrize(
    ("rule", "length", "parts", "sizes"),
    [
        (SplitRule.CEIL, 10, [4], [3, 3, 3, 1]),
        (SplitRule.CEIL, 9, [4], [3, 3, 3, 0]),
        (SplitRule.CEIL, 5, [4], [2, 2, 1, 0]),
        (SplitRule.CEIL, 6, [2, 2], [2, 1, 2, 1]),
        (SplitRule.CEIL, 5, [2, 2], [2, 1, 1, 1]),
        (SplitRule.BALANCED, 10, [4], [3, 3, 2, 2]),
        (SplitRule.BALANCED, 9, [4], [3, 2, 2, 2]),
        (SplitRule.BALANCED, 5, [4], [2, 1, 1, 1]),
    ],
)
def test_the_rules_give_paddles_sizes(rule, length, parts, sizes):
    assert Layout.of([length], Mesh.of(parts), [Shard(0)] * len(parts), rule).sizes(0) == sizes


@seeded(100)
@given(rules, st.integers(0, 60), st.integers(1, 20))
def test_a_rule_finds_the_part_of_every_position(rule, length, parts):
    for index in range(parts):
        for position in split(np.arange(length), parts, 0, rule, index).tolist():
            assert rule.part_at(length, parts, position) == index


@seeded(150)
@given(requests(ops=["sum"]))
def test_boxes_are_numpys_pieces_and_tile_the_tensor(request_):
    layout, ids = request_.layout, element_ids(request_.shape)
    holders = np.zeros(request_.shape, int)
    for rank in layout.mesh.ranks:
        box = layout.box(rank)
        assert np.array_equal(ids[box.view_index], request_.piece(ids, rank))
        assert box.shape == request_.piece(ids, rank).shape
        holders[box.view_index] += 1
    copies = [
        size for size, p in zip(layout.mesh.shape, request_.placements, strict=True) if type(p) is not Shard
    ]
    assert (holders == np.prod(copies)).all()


@seeded(100)
@given(requests(), st.data())
def test_overlaps_tile_a_box_with_pieces_that_their_ranks_hold(request_, data):
    ids, box = element_ids(request_.shape), data.draw(boxes_in(request_.shape))
    found, holders = [], []
    for piece, rank in request_.layout.overlaps(box):
        assert piece.size > 0
        assert np.isin(ids[piece.view_index], request_.piece(ids, rank)).all()
        found += ids[piece.view_index].ravel().tolist()
        holders.append(rank)
    assert sorted(found) == ids[box.view_index].ravel().tolist()
    assert len(set(holders)) == len(holders)


@seeded(100)
@given(st.sampled_from([*([op] for op in REDUCTIONS), ["sum", "avg"]]).flatmap(lambda ops: requests(ops=ops)))
def test_a_value_spread_over_partial_axes_reduces_to_itself(request_):
    value = element_ids(request_.shape) - 10.0
    held = {}
    for rank in request_.mesh.ranks:
        piece, identity = request_.piece(value, rank), request_.layout.identity_held_by(rank)
        held[rank] = piece if identity is None else np.full_like(piece, identity)
    np.testing.assert_allclose(request_.value(held), value, atol=1e-12)


@seeded(100)
@given(meshes(), st.data())
def test_a_mesh_line_is_numpys_slice_of_the_grid(mesh, data):
    grid = np.reshape(mesh.ranks, mesh.shape)
    axes = data.draw(st.lists(st.integers(0, grid.ndim - 1), unique=True))
    others = [axis for axis in range(grid.ndim) if axis not in axes]
    for coordinates, rank in np.ndenumerate(grid):
        assert (mesh.coordinates(rank), mesh.rank_at(coordinates)) == (coordinates, rank)
        line = grid.transpose(others + axes)[tuple(coordinates[axis] for axis in others)]
        assert mesh.ranks_along(rank, axes) == tuple(np.ravel(line))


@pytest.mark.parametrize("rule", SplitRule)
def test_boxes_tile_the_tensor_on_thousands_of_ranks(rule):
    mesh = Mesh.of([12, 17, 20], np.random.default_rng(0).permutation(4080).tolist())
    layout = Layout.of([301, 33], mesh, [Shard(0, 1), Shard(1), Shard(0, 0)], rule)
    holders = np.zeros(layout.shape, int)
    for rank in mesh.ranks:
        holders[layout.box(rank).slices] += 1
    assert (holders == 1).all()


def test_spellings_of_one_layout_are_equal():
    mesh = Mesh.of([2, 2, 2])
    plain = Layout.of([4, 4], mesh, [Shard(1), Shard(1), REPLICATE])
    spelled = Layout.of((4, 4), mesh, [Shard(-1, 3), Shard(1, 7)])
    assert (spelled, hash(spelled)) == (plain, hash(plain))
    assert not plain.matches(Layout.of([4, 4], mesh, [Shard(1, 1), Shard(1, 0)]))
    assert plain.matches(Layout.of([4, 4], Mesh.of([2, 2, 2], names="abc"), plain.placements))


@pytest.mark.parametrize(
    ("build", "told"),
    [
        (lambda: Layout.of([4], Mesh.of([2]), [Shard(0), Shard(0)]), "one placement per mesh axis"),
        (lambda: Layout.of([4, 4], Mesh.of([2]), [Shard(2)]), "Shard a dim from -2 to 1"),
        (lambda: Layout.of([], Mesh.of([2]), [Shard(0)]), "Use Replicate"),
        (lambda: Layout.of([-1], Mesh.of([2]), []), "negative size"),
        (lambda: Layout.of([4], Mesh.of([2, 2]), [Partial("max"), Partial("sum")]), "mixes reductions"),
        (lambda: Mesh.of([2], [1, 1]), "repeated or negative"),
        (lambda: Mesh.of([2], [0, 1, 2]), "one rank per cell"),
        (lambda: Mesh.of([2]).axes("y"), "no axis 'y'"),
        (lambda: Mesh.of([2]).axes([0, "d0"]), "twice"),
    ],
)
def test_an_impossible_layout_is_refused_with_the_remedy(build, told):
    with pytest.raises(LayoutError, match=told):
        build()
