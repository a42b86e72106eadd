"""checkpoint.save and latest on real ranks, against NumPy."""

import os
import random
import threading

import numpy as np
import paddle.distributed as dist
import pytest
import safetensors.numpy
from support import P, R, S, dense, local, mesh_of, sharded, whole

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext import checkpoint
from paddle_dtensor_ext.checkpoint import save_job
from paddle_dtensor_ext.layout import Box
from paddle_dtensor_ext.runtime import convert, memory, version
from paddle_dtensor_ext.storage.formats.native import planning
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


def test_a_single_process_saves_only_what_it_holds_whole(tmp_path):
    mesh = mesh_of(2)
    checkpoint.save({"w": sharded(W, mesh, R()), "view": dense(W).t()}, tmp_path)
    with pytest.raises(dtx.DTensorError, match="needs data from rank 1"):
        checkpoint.save({"w": sharded(-W, mesh, S(0))}, tmp_path)
    np.testing.assert_array_equal(checkpoint.open(tmp_path)["w"].numpy(), W)
    np.testing.assert_array_equal(checkpoint.open(tmp_path)["view"].numpy(), W.T)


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
