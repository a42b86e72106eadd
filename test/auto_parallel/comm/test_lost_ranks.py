"""A rank that dies or stalls makes its peers fail within PADDLE_DTENSOR_TIMEOUT."""

import ctypes
import os
import signal
import threading
import time
from types import SimpleNamespace

import fake_device
import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from fake_device import strict_nccl
from support import P, R, S, dense, mesh_of, sharded, whole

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


@pytest.mark.core
@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_dies_before_the_first_call_makes_the_others_raise(rank, tmp_path):
    def worker():
        dist.barrier()
        os.environ["PADDLE_DTENSOR_TIMEOUT"] = str(TIMEOUT)
        if dist.get_rank() == rank:
            die(tmp_path)
        time.sleep(0.3)
        with pytest.raises(CommunicationError, match=f"[Rr]ank {rank}"):
            CALLS["a shape exchange"]()

    run_ranks(worker, 2, may_die=[rank], timeout=25, device="cpu")


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["Ctrl-C", "SIGTERM"])
def test_a_signal_interrupts_a_wait_and_its_handler_can_save(number, call, tmp_path):
    """The wait would last for the default 600 s."""

    def worker():
        x = sharded(np.arange(5), mesh_of(), S(0))
        CALLS[call]()

        def rescue(*_):
            dtx.checkpoint.save({"x": x}, tmp_path)
            raise KeyboardInterrupt

        signal.signal(number, rescue)
        threading.Timer(0.3, os.kill, [os.getpid(), number]).start()
        with pytest.raises(KeyboardInterrupt):
            time.sleep(20) if dist.get_rank() else CALLS[call]()

    run_ranks(worker, 2, timeout=25, device="cpu")
    assert dtx.checkpoint.open(tmp_path)["x"].numpy().tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("call", CALLS)
def test_a_handler_that_returns_lets_the_wait_go_on(call, tmp_path):
    def worker():
        expected = whole(CALLS[call]()).tolist()
        if dist.get_rank() == 0:
            signal.signal(signal.SIGTERM, lambda *_: (tmp_path / "handled").touch())
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGTERM]).start()
        while dist.get_rank() and not (tmp_path / "handled").exists():
            time.sleep(0.02)
        assert whole(CALLS[call]()).tolist() == expected

    run_ranks(worker, 2, timeout=25, device="cpu")


def test_a_process_exits_cleanly_from_an_interrupted_wait(tmp_path):
    (tmp_path / "job.py").write_text(
        "import os, signal, sys, threading, time, paddle, paddle.distributed as dist, paddle_dtensor_ext as dtx\n"
        "dist.init_parallel_env()\n"
        "x = dtx.shard_tensor(paddle.ones([4]), dist.ProcessMesh([0, 1]), [dist.Shard(0)])\n"
        "x.sum()\n"
        "signal.signal(signal.SIGTERM, lambda *_: (print('stopped'), sys.exit(0)))\n"
        "threading.Timer(0.3 + dist.get_rank(), os.kill, [os.getpid(), signal.SIGTERM]).start()\n"
        "time.sleep(20) if dist.get_rank() else x.sum()\n"
    )
    assert [text.strip() for text in run_ranks(tmp_path / "job.py", 2, timeout=60, device="cpu")] == [
        "stopped"
    ] * 2


def test_plain_values_over_the_stores_limit_are_saved(tmp_path):
    def worker():
        numbers, state = list(range(10_000_000, 12_200_000)), {"seen": []}
        dtx.checkpoint.save({"seen": numbers}, tmp_path)
        dtx.checkpoint.load(state, tmp_path)
        assert state["seen"] == numbers

    run_ranks(worker, 2, timeout=120)


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize(
    "alone",
    ["print(weight)", "paddle.save({'w': weight}, str(path))", "dtx.full_tensor(weight)", "weight.norm()"],
)
def test_a_call_on_one_rank_alone_raises_and_garbles_no_value(alone, ranks, tmp_path):
    def worker():
        # A shard has as many bytes as the sum that the other ranks go on to.
        weight = sharded(np.ones((2 * ranks, 3), "float32"), mesh_of(), S(0))
        addends = sharded(np.ones((2, 3), "float32"), mesh_of(), P())
        whole(weight), whole(addends)
        dist.barrier()
        os.environ["PADDLE_DTENSOR_TIMEOUT"] = str(TIMEOUT)
        names = {"paddle": paddle, "dtx": dtx, "weight": weight, "path": tmp_path / "w.pdparams"}
        with pytest.raises(CommunicationError) as caught:
            dtx.full_tensor(addends) if dist.get_rank() else eval(alone, names)
        return str(caught.value)

    first, *others = run_ranks(worker, ranks, timeout=25, device="cpu")
    assert ("every rank must call them" if alone.startswith("p") else "in a different call") in first
    assert all("in a different call" in message for message in others)
