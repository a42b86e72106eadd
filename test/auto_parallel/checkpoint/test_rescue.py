"""A save that comes at a bad moment, or of a bad state, is whole or says why not."""

import contextlib
import signal

import numpy as np
import paddle
import pytest
from paddle import nn
from support import R, S, mesh_of, sharded

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext import checkpoint
from paddle_dtensor_ext.comm import store
from paddle_dtensor_ext.runtime import world
from paddle_dtensor_ext.testing import run_ranks


def backward(model):
    model(sharded(np.ones((2, 4)), mesh_of(), R())).sum().backward()


@pytest.mark.parametrize("kind", ["SGD", "Momentum", "AdamW"])
def test_ranks_that_are_at_different_steps_save_nothing_until_they_are_level(kind, tmp_path):
    def worker():
        model = dtx.shard_parameters(nn.Linear(4, 4, bias_attr=False), mesh_of(), {"weight": [S(1)]})
        optimizer = getattr(paddle.optimizer, kind)(0.01, parameters=model.parameters())
        state = {"model": model, "optimizer": optimizer}
        for number in (1, 2, 3):
            backward(model)
            if number < 3 or world.rank() == 0:
                optimizer.step()
            if number == 1:
                checkpoint.save(state, tmp_path / "good")
        for torn in (state, {"model": model}, *([] if kind == "SGD" else [{"optimizer": optimizer}])):
            with pytest.raises(dtx.CheckpointError, match="3 updates on rank 0, but 2 on rank 1"):
                checkpoint.save(torn, tmp_path / "torn")
        assert checkpoint.latest(tmp_path).name == "good"
        checkpoint.load(state, tmp_path / "good")
        checkpoint.save(state, tmp_path / "resumed")
        assert checkpoint.latest(tmp_path).name == "resumed"

    run_ranks(worker, 2)


@pytest.mark.parametrize("kind", ["Momentum", "AdamW"])
def test_a_step_that_stopped_between_two_groups_is_not_saved(kind, tmp_path):
    def worker():
        model = dtx.shard_parameters(nn.Linear(4, 4), mesh_of(), {})
        optimizer = getattr(paddle.optimizer, kind)(
            0.01, parameters=[{"params": [p]} for p in model.parameters()]
        )
        backward(model)
        optimizer.step()
        checkpoint.save({"model": model}, tmp_path)
        apply = optimizer._apply_optimize

        def interrupted(**arguments):
            if arguments["params_grads"]["params"][0][0] is model.bias:
                raise KeyboardInterrupt
            return apply(**arguments)

        optimizer._apply_optimize = interrupted
        with pytest.raises(KeyboardInterrupt):
            optimizer.step()
        with pytest.raises(dtx.CheckpointError, match="interrupted in its update"):
            checkpoint.save({"model": model}, tmp_path)

    run_ranks(worker, 2)


def signal_at_the_next_wait():
    poll = store.poll

    def interrupted(*arguments):
        store.poll = poll
        signal.raise_signal(signal.SIGTERM)

    store.poll = interrupted


def wait_for(path):
    assert store.poll(path.exists, 20)


@pytest.mark.parametrize("where", ["in the handler", "after the handler"])
def test_a_save_that_interrupts_a_save_raises_at_once_on_every_rank(where, tmp_path):
    """A wait would last for the default 600 s."""

    def worker():
        state = {"x": sharded(np.arange(5), mesh_of(), S(0))}
        checkpoint.save(state, tmp_path / "step-1")

        def rescue(*_):
            if where == "in the handler":
                checkpoint.save(state, tmp_path / "rescue")
            raise KeyboardInterrupt

        signal.signal(signal.SIGTERM, rescue)
        with pytest.raises(dtx.DTensorError, match="in the middle of a checkpoint.save|was interrupted"):
            if world.rank():
                wait_for(tmp_path / "raised")
            else:
                signal_at_the_next_wait()
                with contextlib.suppress(KeyboardInterrupt):
                    checkpoint.save(state, tmp_path / "step-2")
            checkpoint.save(state, tmp_path / "rescue")
        (tmp_path / "raised").touch()

    run_ranks(worker, 2, timeout=30, device="cpu")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["raised", "step-1"]


def test_a_handler_can_save_in_the_middle_of_a_steps_check(tmp_path):
    def worker():
        model = dtx.shard_parameters(nn.Linear(4, 4, nn.initializer.Constant(1)), mesh_of(), {})
        backward(model)

        def rescue(*_):
            (tmp_path / "signalled").touch()
            checkpoint.save({"model": model}, tmp_path / "rescue")
            raise KeyboardInterrupt

        signal.signal(signal.SIGTERM, rescue)
        with pytest.raises(KeyboardInterrupt):
            if world.rank():
                wait_for(tmp_path / "signalled")
                rescue()
            signal_at_the_next_wait()
            paddle.optimizer.SGD(parameters=model.parameters()).step()
        assert checkpoint.open(tmp_path / "rescue")["model.weight"].numpy().sum() == 16

    run_ranks(worker, 2, timeout=30, device="cpu")


@pytest.mark.parametrize("beside", ["a mask", "a huge parameter"])
def test_a_large_tensor_does_not_hide_a_weight_that_differs(beside, tmp_path):
    def worker():
        paddle.seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
        if beside == "a mask":
            model.register_buffer("mask", paddle.triu(paddle.full([8, 8], -1e4), 1))
        else:
            model.scale = model.create_parameter([1], default_initializer=nn.initializer.Constant(1e4))
        dtx.shard_parameters(model, mesh_of(), {})
        dtx.dtensor_to_local(model[0].weight.detach()).scale_(1.0 - 2 * world.rank())
        with pytest.raises(dtx.DTensorError, match="'model.0.weight' is placed Replicate"):
            checkpoint.save({"model": model}, tmp_path)

    run_ranks(worker, 2)


def test_a_small_difference_raises_where_no_step_has_rounded_differently(tmp_path):
    def worker():
        with pytest.raises(dtx.DTensorError, match="'t' is placed Replicate"):
            checkpoint.save({"t": sharded(np.ones(8) + 0.04 * world.rank(), mesh_of(), R())}, tmp_path)

    run_ranks(worker, 2, device="cpu")
