"""checkpoint.save and latest on real ranks, against NumPy."""

import errno
import os
import random
import subprocess
import sys
import threading

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
import safetensors.numpy
from support import P, R, S, dense, local, mesh_of, sharded, whole

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext import checkpoint
from paddle_dtensor_ext.checkpoint import per_rank, save_job
from paddle_dtensor_ext.layout import Box
from paddle_dtensor_ext.runtime import convert, memory, version
from paddle_dtensor_ext.storage.formats.native import folder, planning
from paddle_dtensor_ext.testing import run_ranks

W = np.arange(35, dtype="float32").reshape(5, 7)


def pieces_by_file(path):
    files = map(safetensors.numpy.load_file, sorted(path.glob("*.safetensors")))
    return [{name: piece for name, piece in file.items() if name != "dtx.hashes"} for file in files]


def random_layout(rng, ndim):
    ranks = rng.sample(range(dist.get_world_size()), rng.randint(1, dist.get_world_size()))
    mesh = mesh_of(*((2, 2) if len(ranks) == 4 and rng.random() < 0.8 else (len(ranks),)), ranks=ranks)
    choices = [R(), P(), *map(S, range(ndim))]
    if version.HAS_NESTED_SHARDS:
        return mesh, rng.choices(choices, k=mesh.ndim)
    return mesh, rng.sample(choices, mesh.ndim)


@pytest.mark.core
def test_any_layout_on_4_ranks_comes_back_in_any_layout_on_3(tmp_path, patch_on_ranks):
    patch_on_ranks(planning, "MIN_SLAB_BYTES", 8)
    patch_on_ranks(planning, "BLOCK_BYTES", 32)
    patch_on_ranks(save_job, "_REDUCED_BYTES", 24)
    rng, arrays = random.Random(0), {}
    kinds = [dtype for dtype in convert.DTYPE_CODES if dtype.name != "uint16"]
    for number in range(100):
        shape = rng.choices([0, 1, 2, 3, 5, 5, 9, 9], k=rng.randint(0, 3))
        values = np.arange(int(np.prod(shape))).reshape(shape) % 13 + number % 3
        arrays[f"张量 {number}"] = np.asarray(values).astype(rng.choice(kinds) if number % 2 else "float32")

    def place(seed, make):
        rng, state = random.Random(seed), {}
        for key, array in arrays.items():
            mesh, placements = random_layout(rng, array.ndim)
            if array.dtype != "float32":
                placements = [R() if p.is_partial() else p for p in placements]
            state[key] = dtx.shard_tensor(make(array), mesh, placements)
        return state

    def resume():
        state, expected = place(2, np.zeros_like), place(2, np.asarray)
        assert checkpoint.load(state, tmp_path) == ([], [])
        held = [key for key in arrays if memory.has_data(expected[key])]
        assert [key for key in held if local(state[key]).tobytes() != local(expected[key]).tobytes()] == []

    run_ranks(lambda: checkpoint.save(place(1, np.asarray), tmp_path), 4)
    for key, stored in checkpoint.open(tmp_path).items():
        assert (stored.dtype, stored.numpy().tobytes()) == (arrays[key].dtype, arrays[key].tobytes()), key
    run_ranks(resume, 3)


@pytest.mark.parametrize("blocking", [True, False])
def test_a_partial_is_saved_as_its_value(tmp_path, blocking):
    def check():
        piece = dense([dist.get_rank() + 1.0])
        state = {op: dtx.dtensor_from_local(piece, mesh_of(), [P(op)]) for op in ("sum", "avg", "max")}
        handle = checkpoint.save(state, tmp_path, blocking=blocking)
        assert local(piece) == dist.get_rank() + 1
        return handle and handle.wait()

    run_ranks(check, 2)
    assert {op: value.numpy().item() for op, value in checkpoint.open(tmp_path).items()} == {
        "sum": 3,
        "avg": 1.5,
        "max": 2,
    }


def test_replicas_and_ties_are_written_once_and_evenly_as_plain_safetensors(tmp_path, patch_on_ranks):
    patch_on_ranks(planning, "MIN_SLAB_BYTES", 1024)
    large = np.arange(4096, dtype="float32").reshape(64, 64)

    def save():
        state = {f"r{n}": sharded(W + n, mesh_of(), R()) for n in range(4)}
        state |= {f"d{n}": dense(W + n) for n in range(4)} | {"large": sharded(large, mesh_of(), R())}
        checkpoint.save(state | {"tied": state["large"]}, tmp_path)

    run_ranks(save, 4)
    files = pieces_by_file(tmp_path)
    assert [sum(piece.size for piece in pieces.values()) for pieces in files] == [2 * 35 + 1024] * 4
    np.testing.assert_array_equal(files[1]["large[16:32, 0:64]"], large[16:32])
    np.testing.assert_array_equal(checkpoint.open(tmp_path)["tied"].numpy(), large)


def test_pieces_of_whole_cache_lines_start_on_one_and_the_others_are_aligned(tmp_path):
    shapes = {"int8": (6, 1), "float64": (2, 1), "float16": (4, 32), "float32": (6, 1), "uint8": (2, 64)}
    arrays = {name: np.arange(np.prod(shape), dtype=name).reshape(shape) for name, shape in shapes.items()}
    run_ranks(
        lambda: checkpoint.save(
            {k: sharded(v, mesh_of(), S(0), dtype=k) for k, v in arrays.items()}, tmp_path
        )
    )
    for rank, file in enumerate(sorted(tmp_path.glob("*.safetensors"))):
        for name, values in arrays.items():
            piece = np.split(values, 2)[rank].tobytes()
            (span,) = checkpoint.open(tmp_path)[name].spans(
                Box.whole(values.shape).split(0, [len(values) // 2] * 2)[rank], False
            )
            assert file.read_bytes()[span.start : span.stop] == piece
            assert span.start % (values.itemsize if len(piece) % 64 else 64) == 0


def test_2_ranks_save_over_a_checkpoint_of_4_and_leave_other_files(tmp_path):
    others = {"config.json", "manifest.json", "model.safetensors"}
    for name in others:
        (tmp_path / name).write_text("mine")
    run_ranks(lambda: checkpoint.save({"w": sharded(W.T, mesh_of(), S(0)), "old": 1}, tmp_path), 4)
    run_ranks(lambda: checkpoint.save({"w": sharded(-W.T, mesh_of(), S(0))}, tmp_path), 2)
    stored = checkpoint.open(tmp_path)
    np.testing.assert_array_equal(stored["w"].numpy(), -W.T)
    assert not stored.plain_values
    assert len(os.listdir(tmp_path)) == 6
    assert all((tmp_path / name).read_text() == "mine" for name in others)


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


def test_a_single_process_saves_only_what_it_holds_whole(tmp_path):
    mesh = mesh_of(2)
    checkpoint.save({"w": sharded(W, mesh, R()), "view": dense(W).t()}, tmp_path)
    with pytest.raises(dtx.DTensorError, match="needs data from rank 1"):
        checkpoint.save({"w": sharded(-W, mesh, S(0))}, tmp_path)
    np.testing.assert_array_equal(checkpoint.open(tmp_path)["w"].numpy(), W)
    np.testing.assert_array_equal(checkpoint.open(tmp_path)["view"].numpy(), W.T)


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


def test_a_non_blocking_save_holds_the_state_of_its_call_while_training_goes_on(tmp_path):
    def check():
        may_write, write_pieces = threading.Event(), save_job.write_pieces
        save_job.write_pieces = lambda *args: may_write.wait(60) and write_pieces(*args)
        state = {"w": sharded(W, mesh_of(), S(0)), "array": W.copy(), "losses": [1.0]}
        handle = checkpoint.save(state, tmp_path / "step-1", blocking=False)
        dtx.set_value(state["w"], -W)
        state["array"][:] = 0
        state["losses"].append(2.0)
        assert not handle.done()
        may_write.set()
        for _ in range(5):
            np.testing.assert_array_equal(whole(state["w"]), -W)
        checkpoint.load(state, checkpoint.latest(tmp_path))
        assert handle.done() and state["losses"] == [1.0]
        np.testing.assert_array_equal(whole(state["w"]), W)
        np.testing.assert_array_equal(state["array"], W)

    run_ranks(check, 2)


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


def test_a_save_in_flight_ends_before_the_process_does(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import os, sys, time, paddle, paddle.distributed as dist, paddle_dtensor_ext as dtx\n"
        "dist.init_parallel_env()\n"
        "fsync = os.fsync\n"
        "os.fsync = lambda descriptor: (time.sleep(0.2), fsync(descriptor))\n"
        "weight = dtx.shard_tensor(paddle.arange(5), dist.ProcessMesh([0, 1]), [dist.Shard(0)])\n"
        "print('done:', dtx.checkpoint.save({'w': weight}, sys.argv[1], blocking=False).done())\n"
    )
    assert all("done: False" in text for text in run_ranks(str(script), 2, args=[str(tmp_path / "run")]))
    assert checkpoint.open(tmp_path / "run")["w"].numpy().tolist() == [0, 1, 2, 3, 4]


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


@pytest.mark.parametrize("pattern", ["*.json", "*.safetensors"])
def test_latest_does_not_pass_over_a_checkpoint_that_it_may_not_read(pattern, tmp_path):
    for step in (1, 2):
        dtx.checkpoint.save({"w": np.full(2, step)}, tmp_path / f"step-{step}")
    (locked,), real_open = (tmp_path / "step-2").glob(pattern), os.open

    def guarded_open(path, *args, **kwargs):
        if os.fspath(path) == str(locked):
            raise PermissionError(errno.EACCES, "Permission denied")
        return real_open(path, *args, **kwargs)

    def worker():
        os.open = guarded_open
        with pytest.raises(dtx.DTensorError, match="step-2.*Permission denied"):
            dtx.checkpoint.latest(tmp_path)

    run_ranks(worker, 1)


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
