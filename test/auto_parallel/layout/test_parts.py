"""Layouts with a split factor, without ranks."""

import numpy as np
import pytest
from cases import naming
from fused import dealt

from paddle_dtensor_ext.errors import LayoutError
from paddle_dtensor_ext.layout import REPLICATE, Box, Layout, Mesh, Shard, parts


def draw(random, shape, mesh):
    words = [str(random.choice(["R", "S0", "S1", "S1"])) for _ in mesh.shape]
    if (axis := random.integers(len(words))) is not None and words[axis] != "R":
        words[axis] += f"/{random.integers(1, 5)}"
    placements = [REPLICATE if w == "R" else Shard(int(w[1]), factor=int(w[3:] or 1)) for w in words]
    return " ".join(words), Layout.of(shape, mesh, placements)


def cases(count):
    random = np.random.default_rng(0)
    for _ in range(count):
        array = np.arange(np.prod(shape := random.integers(0, [7, 40]).tolist())).reshape(shape)
        meshes = [Mesh.of(random.integers(1, 4, random.integers(1, 4)).tolist()) for _ in range(2)]
        yield array, *(draw(random, shape, meshes[at * random.integers(2)]) for at in range(2))


def shards_of(array, words, mesh):
    return {rank: dealt(array, words, mesh.shape, mesh.coordinates(rank)) for rank in mesh.ranks}


def test_chunks_boxes_and_holders_tell_where_each_element_is():
    for array, (words, layout), _ in cases(500):
        with naming(layout):
            shards = shards_of(array, words, layout.mesh)
            held = array
            if layout.dealing:
                order = [at for run in parts.held_order(layout, layout.dealing.dim) for at in run]
                held = array.take(np.array(order, int), layout.dealing.dim)
            for rank, shard in shards.items():
                np.testing.assert_array_equal(held[layout.box(rank).slices], shard, strict=True)
                rebuilt = np.full_like(shard, -1)
                for in_tensor, in_shard in parts.chunks_of(layout, rank):
                    rebuilt[in_shard.slices] = array[in_tensor.slices]
                np.testing.assert_array_equal(rebuilt, shard)
            box, found = Box(tuple(size // 3 for size in array.shape), array.shape), np.full_like(array, -1)
            for rank, (in_tensor, in_shard) in parts.holders_of(layout, box):
                assert in_tensor.overlap(box) == in_tensor and (found[in_tensor.slices] == -1).all()
                found[in_tensor.slices] = shards[rank][in_shard.slices]
            np.testing.assert_array_equal(found[box.slices], array[box.slices])


def test_the_rounds_of_a_transfer_bring_each_element_once():
    for array, (before, source), (after, target) in cases(400):
        with naming(f"{source} to {target}"):
            held, wanted = shards_of(array, before, source.mesh), shards_of(array, after, target.mesh)
            found = {rank: np.full_like(shard, -1) for rank, shard in wanted.items()}
            ranks = sorted({*held, *wanted})
            for plans in zip(*(parts.plan_rounds(source, target, rank) for rank in ranks), strict=True):
                sent = {(rank, to): held[rank][box.slices] for rank in ranks for to, box in plans[rank].sends}
                for rank in ranks:
                    for sender, box in plans[rank].receives:
                        assert (found[rank][box.slices] == -1).all()
                        found[rank][box.slices] = values = sent.pop((sender, rank))
                        assert sender == rank or not np.isin(values, held.get(rank, [])).any()
                assert not sent
            for rank, shard in wanted.items():
                np.testing.assert_array_equal(found[rank], shard)


@pytest.mark.parametrize(
    ("placements", "message"),
    [
        ([Shard(0, factor=2), Shard(1, factor=2)], "several mesh axes"),
        ([Shard(0, 1), Shard(0, factor=2)], "a split_factor and a shard_order"),
    ],
)
def test_what_paddle_cannot_label_is_refused(placements, message):
    with pytest.raises(LayoutError, match=message):
        Layout.of([8, 8], Mesh.of([2, 2]), placements)
