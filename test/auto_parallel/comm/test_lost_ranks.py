"""A rank that dies or stalls makes its peers fail within PADDLE_DTENSOR_TIMEOUT."""

import ctypes
import os
import signal
import time
from types import SimpleNamespace

import fake_device
import numpy as np
import paddle.distributed as dist
import pytest
from fake_device import strict_nccl
from support import P, R, S, dense, mesh_of, sharded

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext.comm.transport import communicator, links
from paddle_dtensor_ext.errors import CommunicationError
from paddle_dtensor_ext.runtime import world
from paddle_dtensor_ext.testing import RankFailure, run_ranks

TIMEOUT = 0.5
# What a busy machine may add. Without our bound, gloo waits 30 s, and the store far longer.
SLACK = 8
CALLS = {
    "a shape exchange": lambda: dtx.dtensor_from_local(dense([1.0]), mesh_of(), [S(0)]),
    "an all-reduce": lambda: dtx.reshard(sharded(np.ones(3), mesh_of(), P()), mesh_of(), [R()]),
    "an all-to-all": lambda: dtx.reshard(sharded(np.ones((3, 3)), mesh_of(), S(0)), mesh_of(), [S(1)]),
}


def lose(rank, how, call, folder, *, connected=True):
    """Three ranks make `call`, but `rank` drops out. The others' errors, and how long they took."""

    def worker():
        if connected:
            call()
        dist.barrier()
        os.environ["PADDLE_DTENSOR_TIMEOUT"] = str(TIMEOUT)
        if dist.get_rank() == rank:
            return how(folder)
        time.sleep(0.1)
        start = time.monotonic()
        with pytest.raises(CommunicationError) as caught:
            call()
        (folder / str(dist.get_rank())).touch()
        return str(caught.value), time.monotonic() - start

    results = run_ranks(worker, 3, may_die=[rank], timeout=25, device="cpu")
    return [result for index, result in enumerate(results) if index != rank]


def die(_):
    time.sleep(0.05)  # so that the barrier is over for all
    os.kill(os.getpid(), signal.SIGKILL)


def stall(folder):
    while len(list(folder.iterdir())) < 2:
        time.sleep(0.02)


def freeze(folder):
    """Like a machine that lost power: its sockets stay open, and nothing answers, not even its store."""
    time.sleep(0.05)
    frozen = os.getpid()
    if os.fork() == 0:
        stall(folder)
        os.kill(frozen, signal.SIGKILL)
        os._exit(0)
    os.kill(frozen, signal.SIGSTOP)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(("rank", "how"), [(2, die), (0, die), (1, stall), (0, freeze)])
def test_the_others_fail_in_time_and_say_why(rank, how, call, tmp_path):
    for message, seconds in lose(rank, how, CALLS[call], tmp_path):
        assert seconds < TIMEOUT + SLACK
        assert "rank" in message and ("log" in message or "gave up" in message)


@pytest.mark.core
def test_a_rank_that_never_comes_to_open_a_group_is_named(tmp_path):
    messages, seconds = zip(*lose(2, stall, CALLS["an all-reduce"], tmp_path, connected=False), strict=True)
    assert any(f"waited {TIMEOUT} s for rank 2" in message for message in messages)
    assert TIMEOUT <= max(seconds) < TIMEOUT + SLACK


def test_an_interrupted_reshard_leaves_the_ranks_idle_and_able_to_save(tmp_path):
    values = np.arange(1 << 23, dtype="float32").reshape(2048, -1)

    def worker():
        start, chunks = links.Link.start, []

        def interrupted_start(*arguments):
            chunks.append(None)
            if len(chunks) == 2 + dist.get_rank():
                raise KeyboardInterrupt
            return start(*arguments)

        links.Link.start = interrupted_start
        x = sharded(values, mesh_of(), S(0))
        with pytest.raises(KeyboardInterrupt):
            dtx.reshard(x, mesh_of(), [S(1)])
        with pytest.raises(CommunicationError, match="cut short"):
            dtx.reshard(x, mesh_of(), [S(1)])
        dtx.checkpoint.save({"x": x}, tmp_path)
        before = time.process_time()
        time.sleep(0.3)
        assert time.process_time() - before < 0.15  # gloo's thread spins on a message that was dropped

    run_ranks(worker, device="cpu", timeout=25)
    np.testing.assert_array_equal(dtx.checkpoint.open(tmp_path)["x"].numpy(), values)


def test_an_nccl_call_that_never_completes_ends_the_process_and_completed_ones_do_not(capsys):
    fake_device.path()  # Compiled here, once for all ranks.

    def worker():
        strict_nccl.install(lambda device: True)
        CALLS["an all-reduce"]()
        communicator.world = SimpleNamespace(rank=world.rank, timeout=lambda: TIMEOUT)
        CALLS["an all-reduce"]()
        time.sleep(2 * TIMEOUT)
        print("still running")
        if dist.get_rank() == 1:
            fake_device.library().stall()
        CALLS["an all-reduce"]()
        if dist.get_rank() == 1:
            ctypes.PyDLL(None).sleep(20)  # with the GIL held, as Paddle waits for a stream

    with pytest.raises(RankFailure) as caught:
        run_ranks(worker, device="cpu", timeout=15)
    output = capsys.readouterr()
    assert caught.value.rank == 1 and "[rank 1] still running" in output.out
    assert f"rank 1 waited {TIMEOUT} s for an NCCL call among ranks 0, 1" in output.err
