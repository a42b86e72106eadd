"""Who reads remote bytes with whom, for more ranks than a test can start."""

import collections

import numpy as np
import pytest

from paddle_dtensor_ext.checkpoint.reading.read_teams import MAX_READERS, Shares, roles_in
from paddle_dtensor_ext.layout import REPLICATE, Box, Layout, Mesh, Shard
from paddle_dtensor_ext.storage.tensors.base import StoredTensor


class Saved(StoredTensor):
    def __init__(self, layout):
        super().__init__(layout.shape, np.dtype("float32"))
        self._cuts = [np.cumsum(layout.sizes(dim)).tolist() for dim in range(2)]

    def cuts(self):
        return self._cuts

    def _read(self, box, out, verify):
        raise AssertionError("planning reads nothing")


def teams(saved, loaded):
    stored, found = Saved(saved), collections.defaultdict(list)
    for rank in loaded.mesh.ranks:
        found[Shares(rank).of(stored, loaded)].append(rank)
    return found


def test_the_teams_tile_a_tensor_and_hold_their_members_shards():
    random = np.random.default_rng(0)

    def layout(shape):
        placements = [[REPLICATE, Shard(0), Shard(1)][each] for each in random.integers(3, size=2)]
        return Layout.of(shape, Mesh.of(random.integers(1, 10, 2).tolist()), placements)

    for _ in range(200):
        shape = random.choice([1, 5, 4096, 6000, 100_003], 2).tolist()
        found = teams(layout(shape), loaded := layout(shape))
        assert sum(share.box.size for share in found) == Box.whole(shape).size
        assert len({share.team for share in found}) == len(found)
        for share, ranks in found.items():
            for box in map(loaded.box, ranks):
                assert not box.size or box.overlap(share.box) == box
                assert not share.is_one_shard or box == share.box


@pytest.mark.parametrize(
    ("saved", "loaded", "largest"),
    [([128, 8], [128, 8], 1), ([128, 8], [256, 4], 2), ([16, 8], [128, 8], 8), ([1, 1], [128, 8], 16)],
)
def test_a_team_has_only_the_ranks_that_share_bytes(saved, loaded, largest):
    layouts = (Layout.of((8192, 28672), Mesh.of(shape), [Shard(0), Shard(1)]) for shape in (saved, loaded))
    assert max(map(len, teams(*layouts).values())) == largest


def test_every_replica_is_reached_from_a_reader_of_its_shard():
    layout = Layout.of((64, 64), Mesh.of([100, 3]), [REPLICATE, Shard(0)])
    roles = {rank: roles_in(layout.mesh.ranks, [layout], rank) for rank in layout.mesh.ranks}
    reached = list(roles[0].readers)
    assert len(reached) <= MAX_READERS and all(roles[rank].parent is None for rank in reached)
    for rank in reached:
        for child in roles[rank].children:
            assert roles[child].parent == rank and layout.box(child) == layout.box(rank)
            reached.append(child)
    assert sorted(reached) == list(layout.mesh.ranks)
