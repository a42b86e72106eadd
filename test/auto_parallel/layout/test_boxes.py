import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from layout_oracle import boxes_in, element_ids, seeded, shapes

from paddle_dtensor_ext.layout import Box


@seeded(100)
@given(shapes, st.data())
def test_an_overlap_holds_the_elements_of_both_boxes(shape, data):
    ids = element_ids(shape)
    first, second = data.draw(boxes_in(shape)), data.draw(boxes_in(shape))
    common = np.intersect1d(ids[first.slices], ids[second.slices])
    overlap = first.overlap(second)
    assert (overlap is None) == (common.size == 0)
    if overlap is not None:
        assert ids[overlap.view_index].ravel().tolist() == common.tolist()
        assert (overlap.shape, overlap.size) == (ids[overlap.view_index].shape, common.size)
        inner = overlap.relative_to(first)
        assert np.array_equal(ids[first.view_index][inner.view_index], ids[overlap.view_index])
        assert inner.placed_in(first) == overlap


@seeded(150)
@given(shapes, st.integers(0, 70), st.data())
def test_chunks_are_bounded_runs_of_the_box_in_row_major_order(shape, limit, data):
    ids = element_ids(shape)
    box = data.draw(st.just(Box.whole(shape)) | boxes_in(shape))
    runs = [ids[chunk.view_index].ravel().tolist() for chunk in box.chunks(limit)]
    assert [element for run in runs for element in run] == ids[box.view_index].ravel().tolist()
    assert all(1 <= len(run) <= max(limit, 1) for run in runs)
    # Tiny chunks would be right but slow: on average a chunk fills at least a third of the limit.
    assert len(runs) <= 1 + 3 * box.size / max(limit, 1)


@seeded(100)
@given(st.lists(st.integers(0, 4), min_size=1, max_size=5), st.integers(0, 1))
def test_a_split_gives_numpys_slabs(sizes, dim):
    ids = element_ids((30, 30))
    box = Box.at((2, 3), (sum(sizes), sum(sizes)))
    expected = np.split(ids[box.slices], np.cumsum(sizes)[:-1], dim)
    for slab, wanted in zip(box.split(dim, sizes), expected, strict=True):
        assert np.array_equal(ids[slab.slices], wanted)


def test_a_0d_box_indexes_a_writable_view():
    scalar = np.zeros(())
    scalar[Box.whole(()).view_index][...] = 3
    assert (scalar, Box.whole(()).size) == (3, 1)


def test_chunks_of_a_huge_box_come_lazily():
    assert next(Box.whole((2**40, 2**20)).chunks(2**21)) == Box((0, 0), (2, 2**20))
