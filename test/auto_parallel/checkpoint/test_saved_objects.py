"""State that is not a tensor comes back too: per_rank entries, generators and a GradScaler."""

import random

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from support import dense, local

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext import checkpoint
from paddle_dtensor_ext.checkpoint import per_rank
from paddle_dtensor_ext.runtime import version
from paddle_dtensor_ext.testing import run_ranks


class Loader:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_per_rank_state_returns_to_its_rank_and_is_missing_on_another_count(tmp_path):
    def fresh():
        loader = Loader(position=0, pending={"x": 1})
        return {"step": 0, "seen": per_rank(0), "loader": per_rank(loader), "noise": per_rank(dense([0.0]))}

    def save_and_resume():
        rank = dist.get_rank()
        saved = {"position": 10 + rank, "pending": {rank: [1.5]}, "added_later": {"a": b"\0"}}
        own = {"seen": rank + 1, "loader": Loader(**saved), "noise": dense([rank + 0.5])}
        checkpoint.save({"step": 7} | {key: per_rank(value) for key, value in own.items()}, tmp_path)
        state = fresh()
        assert checkpoint.load(state, tmp_path) == ([], [])
        assert state["seen"] == per_rank(rank + 1)
        assert state["loader"].value.state == saved
        assert local(state["noise"].value) == rank + 0.5

    run_ranks(save_and_resume, 2)
    state = fresh()
    with pytest.raises(dtx.DTensorError, match="'seen.rank0of1' is missing. It is per_rank.* by 2 ranks"):
        checkpoint.load(state, tmp_path)
    assert len(checkpoint.load(state, tmp_path, strict=False).missing) == 4
    assert (state["step"], state["seen"].value) == (7, 0)
    assert state["loader"].value.state == {"position": 0, "pending": {"x": 1}}


def test_generators_go_on_where_they_were_saved(tmp_path):
    state = {
        "python": random.Random(1),
        "numpy": [np.random.default_rng(2), np.random.RandomState(3)],
        "global": (random, np.random),
    }

    def draw():
        return [generator.random() for generator in (state["python"], *state["numpy"], *state["global"])]

    draw()
    checkpoint.save(state, tmp_path)
    expected = draw()
    checkpoint.load(state, tmp_path)
    assert draw() == expected
    with pytest.raises(dtx.DTensorError, match="not the state of this kind of generator"):
        checkpoint.load({"python": random.Random()}, {"python": 5})


@pytest.mark.skipif(version.NUMBERS < (3,), reason="this Paddle has no state for its CPU generator")
def test_paddles_generator_goes_on_where_it_was_saved(tmp_path):
    generator = paddle.seed(5)
    generator.random()
    checkpoint.save({"states": paddle.get_rng_state("cpu"), "generator": generator}, tmp_path)
    expected = generator.random()
    state = {"states": paddle.get_rng_state("cpu")}
    checkpoint.load(state, tmp_path)
    generator.set_state(*state["states"])  # Paddle 3.0's set_rng_state raises when it is given a device.
    assert generator.random() == expected
    checkpoint.load({"generator": generator}, tmp_path)
    assert generator.random() == expected


def test_a_grad_scaler_gets_its_scale_back(tmp_path):
    def scaler(scale, count):
        made = paddle.amp.GradScaler(enable=False)
        # Paddle disables a scaler on a CPU, so this sets what it would hold on a GPU.
        vars(made).update(_enable=True, _scale=paddle.to_tensor([scale]), _incr_count=count, _decr_count=0)
        vars(made).update(_incr_ratio=2.0, _decr_ratio=0.5, _use_dynamic_loss_scaling=True)
        vars(made).update(_incr_every_n_steps=10, _decr_every_n_nan_or_inf=1)
        return made

    checkpoint.save({"on": scaler(512.0, 7), "off": paddle.amp.GradScaler(enable=False)}, tmp_path)
    state = {"on": scaler(1.0, 0), "off": paddle.amp.GradScaler(enable=False)}
    assert checkpoint.load(state, tmp_path) == ([], [])
    assert (state["on"].state_dict()["scale"], state["on"].state_dict()["incr_count"]) == ([512.0], 7)
