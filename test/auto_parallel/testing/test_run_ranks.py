"""The runner itself, not the stand-in that conftest.py gives the other tests."""

import concurrent.futures
import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
import unittest
from pathlib import Path

import paddle
import paddle.distributed as dist
import pytest

from paddle_dtensor_ext import DTensorError
from paddle_dtensor_ext.testing import MultiRankTestCase, RankFailure
from paddle_dtensor_ext.testing.running import run_ranks


def sum_of_ranks():
    total = paddle.to_tensor([dist.get_rank() + 1])
    if dist.get_world_size() > 1:
        dist.all_reduce(total)
    return dist.get_rank(), dist.get_world_size(), total.item()


def is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    return False


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def note_own_processes(folder):
    child = subprocess.Popen(["sleep", "600"])
    for pid in (os.getpid(), child.pid):
        (folder / f"{pid}.pid").touch()


def noted_processes(folder):
    return [int(path.stem) for path in folder.glob("*.pid")]


def write_script(folder, text):
    script = folder / "my worker.py"
    script.write_text(textwrap.dedent(text))
    return script


@pytest.mark.core
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_results_come_back_in_rank_order(ranks):
    total = ranks * (ranks + 1) // 2
    assert run_ranks(sum_of_ranks, ranks) == [(rank, ranks, total) for rank in range(ranks)]


def test_closures_arguments_and_environment_reach_the_ranks():
    offset = 100
    results = run_ranks(
        lambda a, *, b: (offset + a + b, os.environ["COLOUR"]),
        args=(1,),
        kwargs={"b": 2},
        env={"COLOUR": "red"},
    )
    assert results == [(103, "red")] * 2
    assert "COLOUR" not in os.environ


def test_a_large_result_and_much_output_do_not_block(capsys):
    def chatter():
        print("x" * 1_000_000)
        print(f"from {dist.get_rank()}", file=sys.stderr)
        return bytes(5_000_000)

    assert [len(result) for result in run_ranks(chatter)] == [5_000_000] * 2
    output = capsys.readouterr()
    assert output.out.count("x") == 2_000_000
    assert output.err == "[rank 0] from 0\n[rank 1] from 1\n"
    run_ranks(chatter, echo=False)
    assert capsys.readouterr() == ("", "")


@pytest.mark.core
@pytest.mark.forks
def test_a_parent_that_has_used_paddle_does_not_confuse_the_ranks():
    mesh = dist.ProcessMesh([0, 1], dim_names=["x"])
    dist.shard_tensor(paddle.ones([4, 4]), mesh, [dist.Shard(0)])
    (paddle.rand([300, 300]) @ paddle.rand([300, 300])).sum().item()
    assert (dist.get_rank(), dist.get_world_size()) == (0, 1)

    def shard_and_sum():
        sharded = dist.shard_tensor(paddle.arange(4, dtype="float32"), mesh, [dist.Shard(0)])
        dist.barrier(dist.new_group([0, 1]))
        return sharded._local_value().tolist(), sum_of_ranks()

    release = threading.Event()
    threading.Thread(target=release.wait).start()
    try:
        assert run_ranks(shard_and_sum) == [([0, 1], (0, 2, 3)), ([2, 3], (1, 2, 3))]
    finally:
        release.set()


@pytest.mark.forks
def test_ranks_can_use_threads_after_another_thread_of_the_parent_freed_a_tensor():
    garbage, freed, finished = [paddle.ones([1 << 20])], threading.Event(), threading.Event()
    allocated = getattr(paddle.base.core, "host_memory_stat_current_value", None)
    if allocated is None:
        pytest.skip("this Paddle does not show its memory statistics")

    def free_and_stay():
        garbage.clear()
        freed.set()
        finished.wait()

    def on_rank():
        before = allocated("Allocated", 0)
        for _ in range(3):
            with concurrent.futures.ThreadPoolExecutor(3) as pool:
                assert list(pool.map(lambda size: paddle.ones([size]).sum().item(), (1, 2, 3))) == [1, 2, 3]
        return allocated("Allocated", 0) - before

    threading.Thread(target=free_and_stay).start()
    try:
        freed.wait()
        # The statistics are what a stale entry garbles every time; the crash comes now and then.
        assert run_ranks(on_rank, 1) == [0]
    finally:
        finished.set()


def test_fresh_ranks_import_paddle_under_the_given_flags():
    name = "FLAGS_check_nan_inf"
    results = run_ranks(lambda: (paddle.get_flags(name)[name], sum_of_ranks()), env={name: "1"})
    assert results == [(True, (0, 2, 3)), (True, (1, 2, 3))]


def test_the_store_outlives_the_function_on_rank_0():
    def use_store_late():
        if dist.get_rank() == 1:
            time.sleep(0.3)
            return paddle.base.core.create_or_get_global_tcp_store().add("late", 7)
        return None

    assert run_ranks(use_store_late) == [None, 7]


def test_jobs_that_start_together_do_not_mix():
    def total_of(value):
        total = paddle.to_tensor([value])
        dist.all_reduce(total)
        return total.item()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        totals = list(pool.map(lambda value: run_ranks(total_of, args=(value,)), range(4)))
    assert totals == [[2 * value] * 2 for value in range(4)]


@pytest.mark.core
def test_a_failure_shows_the_failing_ranks_traceback_first():
    def fail_on_one():
        if dist.get_rank() == 2:
            raise KeyError("the first cause")
        dist.barrier()

    with pytest.raises(RankFailure, match="rank 2 of 3 failed") as caught:
        run_ranks(fail_on_one, 3)
    message = str(caught.value)
    assert caught.value.rank == 2
    assert message.index("KeyError: 'the first cause'") < message.index("had not finished")
    assert "in fail_on_one" in message
    assert "gloo" not in message


def test_pytests_own_outcomes_cross_from_the_ranks():
    def expect_an_error():
        with pytest.raises(ValueError):
            pass

    with pytest.raises(RankFailure, match="DID NOT RAISE"):
        run_ranks(expect_an_error)
    with pytest.raises(unittest.SkipTest, match="not today"):
        run_ranks(lambda: pytest.skip("not today"))


@pytest.mark.parametrize(
    ("die", "told"),
    [
        (lambda: ctypes.string_at(0), r"(?s)died of SIGSEGV.*in crash_on_one"),
        (lambda: os._exit(0), "exited with status 0"),
        (lambda: sys.exit(0), "SystemExit"),
    ],
)
def test_a_crash_is_blamed_and_not_the_peer_that_lost_its_connection(die, told):
    def crash_on_one():
        if dist.get_rank() == 1:
            die()
        dist.barrier()

    with pytest.raises(RankFailure, match=told) as caught:
        run_ranks(crash_on_one)
    assert caught.value.rank == 1


def test_a_rank_may_be_allowed_to_die():
    def outlive_a_peer():
        if dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.3)
        return "alive"

    assert run_ranks(outlive_a_peer, may_die=[1]) == ["alive", None]


def test_a_hang_shows_where_each_rank_was_and_leaves_no_process(tmp_path):
    def stuck_asleep():
        time.sleep(600)

    def hang():
        note_own_processes(tmp_path)
        dist.barrier() if dist.get_rank() == 0 else stuck_asleep()

    with pytest.raises(RankFailure, match=r"(?s)within 3 s.*Rank 0 .*in barrier.*Rank 1 .*in stuck_asleep"):
        run_ranks(hang, timeout=3)
    assert len(noted_processes(tmp_path)) == 4
    assert eventually(lambda: not any(map(is_running, noted_processes(tmp_path))), 5)


@pytest.mark.forks  # The caller is a fork.
@pytest.mark.parametrize("kind", ["function", "script"])
def test_killing_the_caller_leaves_no_process(tmp_path, kind):
    script = write_script(
        tmp_path,
        f"""
        import os, pathlib, subprocess, time
        for pid in (os.getpid(), os.getppid(), subprocess.Popen(["sleep", "600"]).pid):
            pathlib.Path({str(tmp_path)!r}, f"{{pid}}.pid").touch()
        time.sleep(600)
        """,
    )
    target = script if kind == "script" else lambda: exec(script.read_text(), {})
    caller = os.fork()
    if caller == 0:
        try:
            sys.modules["tempfile"].tempdir = str(tmp_path)
            run_ranks(target)
        finally:
            os._exit(1)
    try:
        assert eventually(lambda: len(noted_processes(tmp_path)) == 5)
    finally:
        os.kill(caller, signal.SIGKILL)
        os.waitpid(caller, 0)
    assert eventually(lambda: not any(map(is_running, noted_processes(tmp_path))), 5)


def test_an_unpicklable_result_is_named():
    with pytest.raises(RankFailure, match="result cannot be pickled"):
        run_ranks(threading.Lock, 1)


@pytest.mark.core
def test_a_script_runs_under_the_launcher_with_its_exit_hooks_and_leaves_no_process(tmp_path):
    script = write_script(
        tmp_path,
        """
        import atexit, pathlib, subprocess, sys, time
        assert __name__ == "__main__" and "paddle" not in sys.modules
        import paddle, paddle.distributed as dist
        dist.init_parallel_env()
        def use_store_late():
            time.sleep(dist.get_rank())
            print(sys.argv[1], paddle.base.core.create_or_get_global_tcp_store().add("left", 1))
        dist.barrier()
        atexit.register(use_store_late)
        pathlib.Path(__file__).with_name(f"{subprocess.Popen(['sleep', '600']).pid}.pid").touch()
        """,
    )
    assert run_ranks(script, args=["two words"]) == ["two words 1\n", "two words 2\n"]
    assert len(noted_processes(tmp_path)) == 2
    assert eventually(lambda: not any(map(is_running, noted_processes(tmp_path))), 5)


@pytest.mark.parametrize(
    ("ending", "told"),
    [("1 / 0", r'(?s)my worker.py", line 4.*ZeroDivisionError'), ("os.abort()", "Aborted")],
)
def test_a_scripts_failure_names_its_rank(tmp_path, ending, told):
    script = write_script(
        tmp_path,
        f"""
        import os, time
        if os.environ["PADDLE_TRAINER_ID"] == "1":
            {ending}
        time.sleep(600)
        """,
    )
    with pytest.raises(RankFailure, match=told) as caught:
        run_ranks(script)
    assert caught.value.rank == 1


@pytest.mark.parametrize(
    ("target", "options", "told"),
    [
        (3, {}, "function or a script"),
        ("no/such/script.py", {}, "no script at"),
        (__file__, {"kwargs": {"a": 1}}, "command line in args"),
        (print, {"ranks": 0}, "at least 1"),
        (print, {"args": "abc"}, "tuple or a list"),
        (print, {"timeout": 0}, "positive number"),
        (print, {"env": {"A": 1}}, "must be strings"),
        (print, {"may_die": [2]}, "ranks below 2"),
        (print, {"device": "tpu"}, "cpu or gpu"),
        (print, {"device": "gpu", "ranks": 1000}, "need a GPU each"),
        (print, {"fresh": True, "args": [threading.Lock()]}, "cannot be pickled"),
    ],
)
def test_bad_arguments_are_refused(target, options, told):
    with pytest.raises(DTensorError, match=told):
        run_ranks(target, **options)


class TestCaseOnThreeRanks(MultiRankTestCase):
    ranks = 3

    def setUp(self):
        self.caller = os.getpid()

    def test_methods_run_on_the_ranks_after_set_up(self):
        self.assertNotEqual(os.getpid(), self.caller)
        self.assertEqual(sum_of_ranks(), (self.rank, 3, 6))


def test_unittest_sees_failures_subtests_and_skips_from_the_ranks():
    class Case(MultiRankTestCase):
        def test_fails_on_one_rank(self):
            self.assertEqual(self.rank, 0)

        def test_fails_in_a_subtest(self):
            with self.subTest(part=1):
                self.fail("inside a subtest")

        def test_skips_on_the_ranks(self):
            self.skipTest("asked on a rank")

        @unittest.skip("marked")
        def test_is_marked_to_skip(self):
            self.fail()

    result = unittest.defaultTestLoader.loadTestsFromTestCase(Case).run(unittest.TestResult())
    failures = {case._testMethodName: text for case, text in result.failures}
    assert not result.errors
    assert len(failures) == 2
    assert "rank 1 of 2 failed" in failures["test_fails_on_one_rank"]
    assert "inside a subtest" in failures["test_fails_in_a_subtest"]
    assert sorted(reason for _, reason in result.skipped) == ["asked on a rank", "marked"]
