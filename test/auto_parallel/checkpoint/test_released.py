"""A checkpoint that an earlier release wrote (fixtures/write_released.py) resumes bit for bit."""

from pathlib import Path

import numpy as np
import pytest
from auto_parallel.checkpoint.fixtures.write_released import SHARD_DIMS, arrays_of, build, train

from paddle_dtensor_ext import checkpoint
from paddle_dtensor_ext.testing import run_ranks

pytestmark = pytest.mark.core
RELEASED = Path(__file__).parent / "fixtures/03da7bd"
OTHER_DIMS = {"rows": 1, "bias": 0}


def bits(arrays):
    return {key: (array.dtype, array.shape, array.tobytes()) for key, array in arrays.items()}


def stored_bits(name):
    with np.load(RELEASED / name) as arrays:
        return bits(arrays)


@pytest.mark.parametrize(
    ("ranks", "shard_dims"), [([0, 1], SHARD_DIMS), ([1, 0], OTHER_DIMS)], ids=["same mesh", "another mesh"]
)
def test_it_loads_with_its_bits_and_trains_on_to_those_of_its_release(ranks, shard_dims):
    def resume():
        state = build(ranks, shard_dims)
        assert checkpoint.load(state, RELEASED / "checkpoint") == ([], [])
        loaded, seen = arrays_of(state), state["seen"].value
        train(state)
        return loaded, seen, arrays_of(state)

    for rank, (loaded, seen, resumed) in enumerate(run_ranks(resume, 2, device="cpu")):
        assert bits(loaded) == stored_bits("saved.npz")
        assert seen == [30, 33][rank]
        assert bits(resumed) == stored_bits("resumed.npz")


def test_three_ranks_get_its_bits_and_miss_only_the_per_rank_value():
    def load():
        state = build([0, 1, 2], OTHER_DIMS)
        return checkpoint.load(state, RELEASED / "checkpoint", strict=False).missing, arrays_of(state)

    for missing, loaded in run_ranks(load, 3):
        assert missing == [f"seen.rank{rank}of3" for rank in range(3)]
        assert bits(loaded) == stored_bits("saved.npz")
