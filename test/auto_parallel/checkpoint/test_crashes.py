"""Whatever interrupts a save, the folder holds the old checkpoint or the new one. And `latest`."""

import contextlib
import errno
import fcntl
import itertools
import os
import random
import shutil
import signal
import threading
import time
from unittest import mock

import numpy as np
import paddle.distributed as dist
import pytest
from cases import naming
from support import S, mesh_of, sharded

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext import checkpoint
from paddle_dtensor_ext.storage.formats.native.folder import claim_of
from paddle_dtensor_ext.testing import RankFailure, run_ranks

OPERATIONS = ("mkdir", "open", "write", "fsync", "close", "replace", "unlink", "rmdir")
SHAPE = (4, 10_000)


def state_at(step):
    return {"w": sharded(np.full(SHAPE, step), mesh_of(), S(0)), "b": np.full(3, step), "step": step}


def whole_step(folder):
    """The step of a checkpoint, all of which must be of that step."""
    stored = checkpoint.open(folder)
    step = stored.plain_values["step"]
    assert sorted(stored) == ["b", "w"]
    assert all((tensor.numpy() == step).all() for tensor in stored.values())
    return step


def has_no_debris(folder):
    named = [os.path.basename(file.path) for file in checkpoint.open(folder).files]
    return sorted(os.listdir(folder)) == sorted(["dtx-manifest.json", *named])


def kind_of_file(file):
    path = os.readlink(f"/proc/self/fd/{file}") if isinstance(file, int) else os.fspath(file)
    return os.path.splitext(path.removesuffix(" (deleted)"))[1] or "folder"


def around_each_operation(hook):
    """Run each file operation inside the context manager `hook(name, arguments)`, except the hook's own."""
    inside = threading.Lock()

    def watched(name, operation):
        def run(*args, **kwargs):
            if inside.locked():
                return operation(*args, **kwargs)
            with inside, hook(name, args) or contextlib.nullcontext():
                return operation(*args, **kwargs)

        return run

    return mock.patch.multiple(os, **{name: watched(name, getattr(os, name)) for name in OPERATIONS})


@pytest.mark.parametrize("target", ["step-2", "step-3"], ids=["overwriting", "pruning"])
def test_a_crash_before_any_file_operation_leaves_a_whole_checkpoint(tmp_path, target):
    """A crash leaves the files as they are at that moment, so one save yields a copy for every moment."""
    root = tmp_path / "run"

    def save():
        for step in (1, 2):
            checkpoint.save(state_at(step), root / f"step-{step}")
        moments, turn, state = itertools.count(), os.open(tmp_path, os.O_RDONLY), state_at(3)

        @contextlib.contextmanager
        def copy_first(*_):
            fcntl.flock(turn, fcntl.LOCK_EX)  # The other rank stands still meanwhile.
            try:
                shutil.copytree(root, tmp_path / f"crash-{dist.get_rank()}-{next(moments)}")
                yield
            finally:
                fcntl.flock(turn, fcntl.LOCK_UN)

        with around_each_operation(copy_first):
            checkpoint.save(state, root / target, keep=1)

    run_ranks(save, 2)
    crashes, steps = sorted(tmp_path.glob("crash-*")), set()
    assert len(crashes) > 30
    for crash in crashes:
        with naming(crash.name):
            steps.add(whole_step(checkpoint.latest(crash)))
            for folder in crash.glob("*/dtx-manifest.json"):
                whole_step(folder)
            checkpoint.save(state_at(4), crash / target, keep=1)
            assert has_no_debris(crash / target)
            assert {file.parent.name for file in crash.glob("*/*")} == {target}
    assert steps == {2, 3}


def test_a_failure_of_any_file_operation_on_any_rank_leaves_a_whole_checkpoint(tmp_path):
    def save(step, failing=None):
        """Returns this rank's operations, each as (rank, name, kind of file, how many such came before)."""
        state, seen = state_at(step), []

        def note(name, args):
            kind = kind_of_file(args[0])
            # Whichever rank finishes last reads the old manifest and writes the draft.
            rank = None if kind in (".json", ".draft") else dist.get_rank()
            seen.append((rank, name, kind, sum(each[1:3] == (name, kind) for each in seen)))
            if seen[-1] == failing:
                raise OSError(errno.EIO, "Input/output error")

        with around_each_operation(note):
            checkpoint.save(state, tmp_path)
        return seen

    def check(operations):
        outcomes = []
        for operation in operations:
            with naming(operation):
                old = 2 * len(outcomes)
                save(old)
                assert dist.get_rank() or has_no_debris(tmp_path)
                try:
                    save(old + 1, operation)
                    raised = False
                except dtx.DTensorError as error:
                    assert str(tmp_path) in str(error) and "Input/output error" in str(error)
                    raised = True
                outcomes.append((raised, whole_step(tmp_path) - old))
        return outcomes

    operations = sorted({*itertools.chain(*run_ranks(lambda: save(0) and save(1), 2))}, key=str)
    assert len(operations) > 20
    first, second = run_ranks(check, 2, args=(operations,), echo=False)
    assert first == second
    # It failed and the old one stands; it failed after the commit; only the cleaning failed.
    assert set(first) == {(True, 0), (True, 1), (False, 1)}


def test_everything_is_synced_before_the_commit_and_removed_only_after_it(tmp_path):
    checkpoint.save(state_at(1), tmp_path)
    events = []

    def record(name, args):
        if name in ("fsync", "replace", "unlink"):
            events.append(f"{name} {kind_of_file(args[0])}")

    with around_each_operation(record):
        checkpoint.save(state_at(2), tmp_path)
    assert events == [
        *("fsync .safetensors", "fsync .draft", "fsync folder", "replace .draft", "fsync folder"),
        *("unlink .safetensors", "unlink .lock"),
    ]


@pytest.mark.slow
def test_50_sigkills_at_random_moments_each_leave_a_whole_checkpoint(tmp_path):
    rng, folder, kills_with_debris, step = random.Random(0), tmp_path / "run", 0, 0
    checkpoint.save(state_at(step), folder)

    def save_until_killed(first, victim, fraction):
        start = time.monotonic()
        checkpoint.save(state_at(first), folder)
        assert dist.get_rank() or has_no_debris(folder)
        if dist.get_rank() == victim:
            delay = (time.monotonic() - start) * fraction
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
        for step in itertools.count(first + 1):
            with contextlib.suppress(dtx.DTensorError):  # The survivor fails too, if it has the time.
                checkpoint.save(state_at(step), folder)

    for _ in range(50):
        with pytest.raises(RankFailure, match="SIGKILL"):
            run_ranks(save_until_killed, 2, args=(step + 1, rng.randrange(2), rng.random()), echo=False)
        step, before = whole_step(folder), step
        assert step > before
        kills_with_debris += not has_no_debris(folder)
    assert kills_with_debris >= 10


@pytest.mark.parametrize("opened", ["folder", "piece"])
def test_the_pieces_of_an_unfinished_save_never_open(tmp_path, opened):
    checkpoint.save(state_at(1), tmp_path)
    (tmp_path / "dtx-manifest.json").unlink()
    claim_of(tmp_path).lock.touch()
    assert checkpoint.latest(tmp_path) is None
    (path,) = [tmp_path] if opened == "folder" else tmp_path.glob("*.safetensors")
    with pytest.raises(dtx.DTensorError, match="never finished"):
        checkpoint.open(path)


def test_a_folder_that_another_job_is_saving_into_is_refused(tmp_path):
    claim = claim_of(tmp_path)
    claim.take()

    def check():
        with pytest.raises(dtx.DTensorError, match="another process is saving into"):
            checkpoint.save({"step": 1}, tmp_path)

    run_ranks(check, 2)
    assert sorted(os.listdir(tmp_path)) == [claim.draft.name, claim.lock.name]
    claim.release()


def test_latest_goes_by_the_commit_and_passes_over_what_is_incomplete(tmp_path):
    assert checkpoint.latest(tmp_path / "absent") is None
    for name in ("step-900", "step-1000", "step-20", "step-30", "step-40"):
        checkpoint.save(state_at(1), tmp_path / name)
    next((tmp_path / "step-30").glob("*.safetensors")).unlink()
    (tmp_path / "step-40/dtx-manifest.json").write_text("{")
    (tmp_path / "step-50").mkdir()
    (tmp_path / "log.txt").touch()
    os.utime(tmp_path / "step-900/dtx-manifest.json")
    with pytest.warns(UserWarning, match=r"(?s)step-40.*is damaged.*step-30.*is missing"):
        assert checkpoint.latest(tmp_path) == tmp_path / "step-20"
    assert run_ranks(lambda: checkpoint.latest(str(tmp_path)), 2, echo=False) == [tmp_path / "step-20"] * 2


def test_a_clock_that_went_back_does_not_make_a_new_checkpoint_old(tmp_path):
    with mock.patch("time.time_ns", return_value=time.time_ns() + 10**13):
        checkpoint.save({}, tmp_path / "step-1")
    checkpoint.save({}, tmp_path / "step-2")
    assert checkpoint.latest(tmp_path).name == "step-2"


def test_keep_prunes_only_our_older_checkpoints_of_the_same_series(tmp_path):
    root = tmp_path / "run"
    spared = ["best", "run1-step-100", "run1-step-400", "run2-step-100-ema"]
    for name in [*spared, "run2-step-50", "run2-step-100", "run2-step-200", "run2-step-300"]:
        checkpoint.save(state_at(1), root / name)
    checkpoint.export({"w": np.ones(1)}, root / "run2-step-1")
    checkpoint.save(state_at(1), tmp_path / "pretrained")
    (root / "run2-step-0").symlink_to(tmp_path / "pretrained")
    (root / "run2-step-50/notes.txt").write_text("mine")
    next((root / "run2-step-300").glob("*.safetensors")).unlink()
    checkpoint.save(state_at(2), root / "run2-step-400", keep=2)
    assert sorted(os.listdir(root)) == sorted(
        [*spared, *(f"run2-step-{n}" for n in (0, 1, 50, 200, 300, 400))]
    )
    assert os.listdir(root / "run2-step-50") == ["notes.txt"]
    assert os.listdir(root / "run2-step-1") == ["model.safetensors"]
    assert [whole_step(root / name) for name in (*spared, "run2-step-0", "run2-step-200")] == [1] * 6


@contextlib.contextmanager
def as_on_a_network_file_system():
    """A folder cannot be synced, and there are no locks."""
    fsync = os.fsync

    def sync_files_only(descriptor):
        if os.path.isdir(f"/proc/self/fd/{descriptor}"):
            raise OSError(errno.EINVAL, "Invalid argument")
        fsync(descriptor)

    no_locks = mock.patch("fcntl.lockf", side_effect=OSError(errno.ENOLCK, "No locks available"))
    with mock.patch("os.fsync", sync_files_only), no_locks:
        yield


def test_saving_works_without_locks_or_a_folders_fsync(tmp_path):
    def check():
        with as_on_a_network_file_system():
            for step in (1, 2, 2):
                checkpoint.save(state_at(step), tmp_path / f"run/step-{step}", keep=1)
            checkpoint.export(state_at(2), tmp_path / "hub")

    run_ranks(check, 2)
    assert os.listdir(tmp_path / "run") == ["step-2"] and has_no_debris(tmp_path / "run/step-2")
    assert (checkpoint.open(tmp_path / "hub")["w"].numpy() == whole_step(tmp_path / "run/step-2")).all()


@pytest.mark.slow
def test_without_locks_another_job_may_save_at_any_moment(tmp_path):
    def other_job(folder):
        with as_on_a_network_file_system():
            checkpoint.save(state_at(2), folder)

    def race(moment):
        """Which of the two is in the folder, and whether the first was told that it lost."""
        folder, count, state = tmp_path / f"{moment}/last", itertools.count(), state_at(1)
        checkpoint.save(state_at(0), folder)

        def interpose(*_):
            if next(count) == moment:
                run_ranks(other_job, 1, args=(folder,))

        try:
            with around_each_operation(interpose):
                checkpoint.save(state, folder)
        except dtx.CheckpointError as error:
            assert "another process saved into" in str(error)
            return whole_step(folder), "lost"
        return whole_step(folder), "committed" if next(count) > moment else "alone"

    outcomes = []
    with as_on_a_network_file_system():
        while (1, "alone") not in outcomes:
            with naming(len(outcomes)):
                outcomes.append(race(len(outcomes)))
    assert set(outcomes) == {(1, "committed"), (2, "lost"), (2, "committed"), (1, "alone")}
