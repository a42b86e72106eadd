"""A save that cannot be right raises on every rank, and spares what is stored."""

import errno
import os
import subprocess
import sys

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from support import P, R, S, dense, mesh_of, sharded

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext import checkpoint
from paddle_dtensor_ext.checkpoint import per_rank
from paddle_dtensor_ext.storage.formats.native import folder
from paddle_dtensor_ext.testing import run_ranks

W = np.arange(35, dtype="float32").reshape(5, 7)


def rows():
    return sharded(W, mesh_of(), S(0))


def lazy_layer():
    with paddle.LazyGuard():
        return paddle.nn.Linear(2, 2)


# Each rank's state, by the error that it causes.
CONTRADICTIONS = {
    "'seed' is 0 on rank 0, but 1 on rank 1.*per_rank": lambda rank: {"seed": rank},
    "different values on rank 0 and on rank 1.*per_rank": lambda rank: {"w": dense(W + rank)},
    r"shape \[5, 7\] on rank 0, but .* \[4, 7\] on rank 1": lambda rank: {"w": dense(W[rank:])},
    r"Shard\(0\).* on rank 0, but .*Shard\(1\)": lambda rank: {"w": sharded(W, mesh_of(), S(rank))},
    "not in the state of rank 0": lambda rank: {"w": rows()} if rank else {},
    "only of ranks outside its mesh": lambda rank: {"w": sharded(W, mesh_of(ranks=[0]), R())} if rank else {},
    "cannot be per_rank": lambda rank: {"w": per_rank(rows())},
    r"holds an object at 'x'.*\(on rank 1\)": lambda rank: {"w": rows(), "x": object() if rank else 0},
    "plain numeric array": lambda rank: {"w": np.array(["text"])},
    "'model.weight' has no data": lambda rank: {"model": lazy_layer()},
}


@pytest.mark.parametrize("message", CONTRADICTIONS)
def test_ranks_that_contradict_each_other_save_nothing(tmp_path, message):
    def check():
        state = CONTRADICTIONS[message](dist.get_rank())
        with pytest.raises(dtx.DTensorError, match=message):
            checkpoint.save(state, tmp_path / "refused/run")
        checkpoint.save({"w": rows()}, tmp_path / "next")  # The ranks are still in step.

    (tmp_path / "refused").mkdir()
    run_ranks(check, 2)
    assert not os.listdir(tmp_path / "refused")


def test_under_a_check_replicas_that_drifted_are_not_saved(tmp_path):
    def check():
        drifted = dtx.dtensor_from_local(dense(W + dist.get_rank()), mesh_of(), [R()], check=False)
        with pytest.raises(dtx.DTensorError, match="'w' is placed Replicate.*differs"):
            checkpoint.save({"w": drifted}, tmp_path / "run")

    run_ranks(check, 2, env={"PADDLE_DTENSOR_CHECK": "1"})
    assert not os.listdir(tmp_path)


def test_a_full_disk_on_one_rank_is_raised_on_all_and_spares_the_old_checkpoint(tmp_path):
    def check():
        rank, write = dist.get_rank(), os.write
        state = {"w": sharded(W, mesh_of(), S(0)), "sum": sharded(W, mesh_of(), P())}
        checkpoint.save(state | {"step": 1}, tmp_path)
        files = sorted(os.listdir(tmp_path))

        def full(*_):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        os.write = full if rank else write
        message = r"-00001.safetensors cannot be written: No space left.*\(on rank 1\)"
        with pytest.raises(dtx.DTensorError, match=message):
            checkpoint.save(state | {"step": 2}, tmp_path)
        handle = checkpoint.save(state | {"step": 3}, tmp_path, blocking=False)
        with pytest.raises(dtx.DTensorError, match=message):
            handle.wait()
        checkpoint.save(state | {"step": 4}, tmp_path, blocking=False)
        with pytest.raises(dtx.DTensorError, match=f"non-blocking save.*{message}.*was not begun"):
            checkpoint.save(state | {"step": 5}, tmp_path)
        assert rank or sorted(os.listdir(tmp_path)) == files
        assert checkpoint.open(tmp_path).plain_values == {"step": 1}
        os.write = write
        checkpoint.save(state | {"step": 6}, tmp_path)
        assert checkpoint.open(tmp_path).plain_values == {"step": 6}

    run_ranks(check, 2)


def test_a_folder_that_the_ranks_do_not_share_is_explained(tmp_path, patch_on_ranks):
    patch_on_ranks(folder, "SECONDS_TO_APPEAR", 0.1)
    checkpoint.save({"step": 1}, tmp_path / "machine0/run/step-1")
    (tmp_path / "machine1").mkdir()

    def check():
        os.chdir(tmp_path / f"machine{dist.get_rank()}")
        with pytest.raises(dtx.DTensorError, match=r"do not share the folder.*all machines share.*on rank 1"):
            checkpoint.save({"w": sharded(W, mesh_of(), S(0))}, "run/step-2")
        with pytest.raises(dtx.DTensorError, match="rank 0 found run/step-1, which is not there for every"):
            checkpoint.latest("run")

    run_ranks(check, 2)
    assert (os.listdir(tmp_path / "machine0/run"), os.listdir(tmp_path / "machine1")) == (["step-1"], [])


def test_a_rank_that_dies_in_a_save_fails_the_others_and_spares_the_old_checkpoint(tmp_path):
    def check():
        checkpoint.save({"w": sharded(W, mesh_of(), S(0))}, tmp_path)
        os.environ["PADDLE_DTENSOR_TIMEOUT"] = "1.5"
        if dist.get_rank() == 1:
            os.fsync = lambda _: os.kill(os.getpid(), 9)
        with pytest.raises(dtx.DTensorError, match="waited 1.5 s for rank 1"):
            checkpoint.save({"w": sharded(-W, mesh_of(), S(0))}, tmp_path)

    run_ranks(check, 2, may_die=[1])
    np.testing.assert_array_equal(checkpoint.open(tmp_path)["w"].numpy(), W)


@pytest.mark.parametrize(
    ("path", "keep", "message"),
    [
        ("file", None, "exists and is not a folder"),
        ("file/inside", None, "file/inside cannot be written"),
        ("s3:/bucket/run", None, "a URL that was taken for a local path"),
        (None, None, "the path is None"),
        ("run", 0, "keep is 0"),
        ("run", True, "keep is True"),
    ],
)
def test_bad_arguments_are_named(tmp_path, monkeypatch, path, keep, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text("mine")
    with pytest.raises(dtx.DTensorError, match=message):
        checkpoint.save({"step": 1}, path, keep=keep)
    assert os.listdir() == ["file"]


def test_a_failed_save_that_nobody_waited_for_fails_the_process(tmp_path):
    script = (
        "import atexit, os, sys, paddle_dtensor_ext as dtx\n"
        "atexit.register(print, 'other exit handlers ran')\n"
        "def fail(*paths): raise OSError(28, 'No space left on device')\n"
        "save = dtx.checkpoint.save\n"
        "save({'step': 1}, sys.argv[1])\n"
        "os.replace = fail\n"
        "save({'step': 2}, sys.argv[1], blocking=False)\n"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, tmp_path], capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stdout) == (1, "other exit handlers ran\n")
    assert "the non-blocking save" in done.stderr and "No space left" in done.stderr


def test_ranks_that_differ_in_blocking_are_told_so(tmp_path):
    def check():
        with pytest.raises(dtx.DTensorError, match="blocking is False only on rank 1"):
            checkpoint.save({"step": 1}, tmp_path, blocking=dist.get_rank() == 0)

    run_ranks(check, 2)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize("on_mesh", [[0, 1, 2], [1, 2]])
def test_replicas_that_differ_are_saved_and_then_raise_on_every_rank(tmp_path, blocking, on_mesh):
    def check():
        drifted = dtx.dtensor_from_local(dense(W * 2 ** dist.get_rank()), mesh_of(ranks=on_mesh), [R()])
        with pytest.raises(dtx.DTensorError, match="'w' is placed Replicate.*differs.*saved all the same"):
            handle = checkpoint.save({"w": drifted, "step": 7}, tmp_path, blocking=blocking)
            handle.wait()

    run_ranks(check, 3)
    stored = checkpoint.open(tmp_path)
    assert stored.plain_values["step"] == 7
    assert stored["w"].numpy().tolist() in [(W * 2**rank).tolist() for rank in on_mesh]


def test_replicas_that_differ_by_rounding_are_saved_in_silence(tmp_path):
    def check():
        rounded = dtx.dtensor_from_local(dense(W * (1 + 1e-6 * dist.get_rank())), mesh_of(), [R()])
        checkpoint.save({"w": rounded}, tmp_path)

    run_ranks(check, 2)
    np.testing.assert_allclose(checkpoint.open(tmp_path)["w"].numpy(), W, rtol=1e-5)


def test_an_optimizer_that_was_interrupted_in_its_update_is_not_saved(tmp_path):
    def check():
        model = dtx.shard_parameters(paddle.nn.Linear(4, 4), mesh_of(), {"weight": [S(0)]})
        optimizer = paddle.optimizer.AdamW(0.1, parameters=model.parameters())
        state = {"model": model, "optimizer": optimizer}
        checkpoint.save(state, tmp_path)
        update = optimizer._append_optimize_op

        def interrupted(block, pair):
            if pair[0] is model.bias:
                raise KeyboardInterrupt
            return update(block, pair)

        optimizer._append_optimize_op = interrupted
        model(sharded(np.ones((2, 4), "float32"), mesh_of(), S(0))).sum().backward()
        with pytest.raises(KeyboardInterrupt):
            optimizer.step()
        with pytest.raises(dtx.CheckpointError, match="interrupted in its update"):
            checkpoint.save(state, tmp_path)
        checkpoint.load(state, tmp_path)
        checkpoint.save(state, tmp_path)

    run_ranks(check, 2)
