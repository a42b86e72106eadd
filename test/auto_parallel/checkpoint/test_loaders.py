"""A shard_dataloader resumes where it was, on any number of ranks."""

import itertools

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from programs import needs_pir
from support import R, S, mesh_of, placements_of, whole

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext import checkpoint
from paddle_dtensor_ext.testing import run_ranks

pytestmark = pytest.mark.skipif(
    not hasattr(dist, "shard_dataloader"), reason="this Paddle has no such loader"
)


class Numbers(paddle.io.Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return np.array([index], "float32"), np.array([-index], "float32")


def loader_of(count=47, mesh=None, shard_dims="x", seed=0, **options):
    dtx.shard_tensor(np.zeros(1), mesh_of(), [R()])
    np.random.seed(seed)
    plain = paddle.io.DataLoader(Numbers(count), **{"batch_size": 6, "shuffle": True, **options})
    return dist.shard_dataloader(plain, mesh or mesh_of(), shard_dims=shard_dims)


def taken(loader, count=None):
    """On Paddle 3.0, only calling the loader starts an epoch."""
    return [whole(inputs).ravel().astype(int).tolist() for inputs, _ in itertools.islice(loader(), count)]


@pytest.mark.core
@pytest.mark.parametrize(
    "options",
    [{}, {"shuffle": False}, {"drop_last": True}, {"num_workers": 1}, {"shard_dims": None}],
    ids=lambda options: str(options),
)
def test_on_the_same_ranks_it_follows_the_unbroken_run(tmp_path, options):
    def check():
        unbroken = loader_of(**options)
        epochs = [taken(unbroken) for _ in range(3)]
        for stop in (0, 3, len(epochs[1]), None):
            first = loader_of(**options)
            taken(first)
            before = taken(first, stop)
            checkpoint.save({"loader": first, "numpy": np.random}, tmp_path)
            second = loader_of(**options, seed=1)
            checkpoint.load({"loader": second, "numpy": np.random}, tmp_path)
            assert before + (taken(second) if stop is not None else []) == epochs[1]
            assert taken(second) == epochs[2]

    run_ranks(check, 2)


@pytest.mark.parametrize(("count", "legs"), [(47, (2, 3)), (49, (3, 2, 3)), (48, (2, 1, 4))])
def test_on_other_ranks_no_sample_is_repeated_or_lost(tmp_path, count, legs):
    def leg(number):
        state = {"loader": loader_of(count, batch_size=(6, 12, 8)[number])}
        if number:
            checkpoint.load(state, tmp_path)
        else:
            taken(state["loader"])
        batches = taken(state["loader"], 2 if number < len(legs) - 1 else None)
        checkpoint.save(state, tmp_path)
        return batches

    batches = [
        batch for number, ranks in enumerate(legs) for batch in run_ranks(leg, ranks, args=(number,))[0]
    ]
    samples = list(itertools.chain(*batches))
    assert sorted(samples) == list(range(count)) != samples


def test_the_batch_is_split_along_the_axis_that_was_named():
    def check():
        loader = loader_of(8, mesh_of(2, 2), "y", shuffle=False, batch_size=4)
        assert placements_of(next(loader())[0]) == placements_of(
            dtx.shard_tensor(np.ones(4), mesh_of(2, 2), [R(), S(0)])
        )
        assert taken(loader) == [[0, 1, 2, 3], [4, 5, 6, 7]]

    run_ranks(check, 4)


@needs_pir
def test_to_static_does_not_use_up_a_loaded_position(tmp_path):
    def check():
        first, second = loader_of(48), loader_of(48)
        taken(first)
        batches = first()
        next(batches)
        checkpoint.save({"loader": first}, tmp_path)
        checkpoint.load({"loader": second}, tmp_path)
        model = dtx.shard_parameters(paddle.nn.Linear(1, 1), mesh_of(), {})
        dist.to_static(
            model, second, paddle.nn.MSELoss(), paddle.optimizer.SGD(parameters=model.parameters())
        )
        rest = [whole(next(batches)[0]).ravel().tolist() for _ in range(7)]
        paddle.disable_static()
        assert taken(second) == rest

    run_ranks(check, 2)


def test_what_cannot_be_resumed_is_refused(tmp_path):
    class Own(paddle.io.BatchSampler):
        pass

    def check():
        checkpoint.save({"loader": loader_of(47)}, tmp_path)
        with pytest.raises(dtx.DTensorError, match="saved with 47 samples.*now has 50"):
            checkpoint.load({"loader": loader_of(50)}, tmp_path)
        own = paddle.io.DataLoader(Numbers(8), batch_sampler=Own(Numbers(8), batch_size=2))
        with pytest.raises(dtx.DTensorError, match="cannot be told.*per_rank"):
            checkpoint.save({"loader": dist.shard_dataloader(own, mesh_of())}, tmp_path)

    run_ranks(check, 2)
