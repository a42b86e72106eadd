"""A shard_dataloader's batches get their true shapes, with no exchange while those stay."""

import os

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from support import R, mesh_of, whole

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext.comm import control
from paddle_dtensor_ext.testing import run_ranks

pytestmark = pytest.mark.skipif(
    not hasattr(dist, "shard_dataloader"), reason="this Paddle has no such loader"
)


class Rows(paddle.io.Dataset):
    def __init__(self, count, width=lambda index: 2):
        self.count, self.width = count, width

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return {"ids": np.full(self.width(index), index, "float32"), "labels": np.array([index])}


class Stream(paddle.io.IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return map(Rows(self.count).__getitem__, range(self.count))


def loader_of(dataset, batch_size, **options):
    dtx.shard_tensor(np.zeros(1), mesh_of(), [R()])
    plain = paddle.io.DataLoader(dataset, batch_size=batch_size)
    return dist.shard_dataloader(plain, mesh_of(), input_keys=["ids", "labels"], shard_dims="x", **options)()


@pytest.mark.core
@pytest.mark.parametrize("install", [False, True])
def test_only_the_first_batch_and_a_shorter_one_make_an_exchange(install):
    def check():
        if install:
            dtx.install()
        loader, exchanges, exchange, batches = loader_of(Rows(42), 4), [], control._exchange, []
        control._exchange = lambda *args: exchanges.append(len(batches)) or exchange(*args)
        for batch in loader:
            batches.append(batch["ids"])
        assert set(exchanges) == {0, 10}
        assert [batch.shape for batch in batches] == [[4, 2]] * 10 + [[2, 2]]
        assert sorted(np.concatenate(list(map(whole, batches)))[:, 0]) == list(range(42))

    run_ranks(check, 2)


@pytest.mark.parametrize("kind", [Rows, Stream])
def test_a_last_batch_that_is_short_on_one_rank_has_its_true_shape(kind):
    def check():
        loader = loader_of(kind(6 - dist.get_rank()), 2, is_dataset_splitted=True)
        return [float(batch["ids"].mean()) for batch in loader]

    assert run_ranks(check, 2) == [pytest.approx([0.5, 2.5, 13 / 3])] * 2


@pytest.mark.parametrize(("start", "message"), [(0, "may differ only along"), (2, "pad them all")])
def test_pieces_of_different_lengths_give_no_value(start, message):
    def check():
        os.environ["PADDLE_DTENSOR_TIMEOUT"] = "4" if dist.get_rank() else "8"
        dataset = Rows(8, lambda index: 2 + (index >= 2 * start and dist.get_rank()))
        means = []
        with pytest.raises(dtx.DTensorError) as caught:
            for batch in loader_of(dataset, 2, is_dataset_splitted=True):
                means.append(float(batch["ids"].mean()))
        return means, str(caught.value)

    (first, _), (second, error) = run_ranks(check, 2)
    assert first == second == [0.5, 2.5][:start] and message in error


def test_a_batch_that_is_marked_as_replicated_but_differs_raises():
    def check():
        dtx.shard_tensor(np.zeros(1), mesh_of(), [R()])
        plain = paddle.io.DataLoader(Rows(8), batch_sampler=paddle.io.DistributedBatchSampler(Rows(8), 2))
        with pytest.raises(dtx.DTensorError, match="differs between rank 0 and rank 1.*shard_dims"):
            next(dist.shard_dataloader(plain, mesh_of(), input_keys=["ids", "labels"])())

    run_ranks(check, 2)


def test_a_rank_that_runs_ahead_does_not_answer_for_an_earlier_batch():
    """No collective holds it back while gradients accumulate, or while batches are fetched ahead."""

    def check():
        dataset = Rows(8, lambda index: 2 + (index >= (2 if dist.get_rank() else 4)))
        with pytest.raises(dtx.DTensorError, match="pad them all"):
            list(loader_of(dataset, 2, is_dataset_splitted=True))

    run_ranks(check, 2)


def test_a_sampler_of_ones_own_may_shorten_a_batch_on_one_rank_at_any_time():
    class ByBudget(paddle.io.BatchSampler):
        def __iter__(self):
            return iter([[0, 1], [2, 3][: 2 - dist.get_rank()], [4, 5], [6, 7]])

    def check():
        dtx.shard_tensor(np.zeros(1), mesh_of(), [R()])
        plain = paddle.io.DataLoader(Rows(8), batch_sampler=ByBudget(Rows(8), batch_size=2))
        loader = dist.shard_dataloader(plain, mesh_of(), ["ids", "labels"], "x", is_dataset_splitted=True)
        return [batch["ids"].shape[0] for batch in loader()]

    assert run_ranks(check, 2) == [[4, 3, 4, 4]] * 2
