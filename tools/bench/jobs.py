"""The measured jobs, each written once against a backend. Every result is checked against NumPy."""

import os
import shutil
from collections.abc import Callable
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from . import llama_jobs
from .measuring import REPEATS, process_figure, timed

SIDE = 4096  # a square of float32 with this side is 64 MiB


def piece_of(backend, array, dim):
    return np.array_split(array, backend.size, dim)[backend.rank]


def pattern(shape, seed=0):
    """Values that differ between neighbours, rows and tensors, cheap enough to make by the gigabyte."""
    rows, columns = (np.arange(size, dtype="float32") for size in shape)
    return np.add.outer(rows * 3 + seed, columns / 4)


def require_equal(backend, tensor, whole, dim):
    if not np.array_equal(backend.local(tensor), piece_of(backend, whole, dim)):
        raise AssertionError(f"{backend.name} gave wrong values")


def create(kind, quantile):
    def job(backend, folder, scale):
        shape = [4 * SIDE * scale, 4 * SIDE]

        def check(tensor):
            values = backend.local(tensor)
            rows, levels = values[:: 64 * scale], (0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99)
            np.testing.assert_equal(values.shape, (shape[0] // backend.size, shape[1]))
            np.testing.assert_allclose([(rows < quantile(p)).mean() for p in levels], levels, atol=0.003)
            np.testing.assert_equal(len({row.tobytes() for row in rows}), len(rows))
            if backend.promises_distinct_shards:
                np.testing.assert_equal(len(set(backend.gather(rows[0].tobytes()))), backend.size)

        backend.random(kind, [8, 8])
        return timed(backend, lambda: backend.random(kind, shape), check, repeats=backend.repeats)

    return job


def make_state(backend, count, side, dim, *, blank=False):
    return {
        f"w{index}": backend.shard(
            np.full((side, side), -1, "float32") if blank else pattern((side, side), index), dim
        )
        for index in range(count)
    }


def check_state(backend, state, side, dim):
    for index, tensor in enumerate(state.values()):
        require_equal(backend, tensor, pattern((side, side), index), dim)


def load(count, side, dim, *, cold=False):
    def job(backend, folder, scale):
        backend.save(make_state(backend, count * scale, side, 0), folder)
        state = make_state(backend, count * scale, side, dim, blank=True)
        blank = np.full((side, side), -1, "float32")

        def erase():
            for tensor in state.values():
                backend.set_value(tensor, blank)
            for path in folder.iterdir() if cold else ():
                with open(path, "rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

        def check(_):
            check_state(backend, state, side, dim)

        before = {field: process_figure("io", field) for field in ("rchar", "read_bytes")}
        figures = timed(backend, lambda: backend.load(state, folder), check, before=erase)
        read = {field: (process_figure("io", field) - start) / REPEATS for field, start in before.items()}
        return figures | read

    return job


def save(backend, folder, scale):
    state = make_state(backend, 8 * scale, SIDE, 0)

    def remove():
        backend.barrier()
        if backend.rank == 0:
            shutil.rmtree(folder, ignore_errors=True)

    figures = timed(backend, lambda: backend.save(state, folder), lambda _: None, before=remove)
    restored = make_state(backend, 8 * scale, SIDE, 0, blank=True)
    backend.load(restored, folder)
    check_state(backend, restored, SIDE, 0)
    return figures


def local_map(records):
    def job(backend, folder, scale):
        first, second = pattern((8, 8)), pattern((8, 8), 1)
        inputs = [backend.shard(values, 0, records) for values in (first, second)]
        mapped = backend.local_map(lambda a, b: (b, a))

        def check(outputs):
            for output, whole in zip(outputs, (second, first), strict=True):
                require_equal(backend, output, whole, 0)
                if backend.needs_gradient(output) != records or tuple(output.shape) != whole.shape:
                    raise AssertionError(f"{backend.name} gave a wrongly labelled output")
            if records:
                for gradient, whole in zip(backend.gradients(outputs, inputs), (first, second), strict=True):
                    require_equal(backend, gradient, whole, 0)

        return timed(backend, lambda: mapped(*inputs), check, calls=2000)

    return job


def _operands(backend, records):
    """Rows that are split, and a frozen weight that every rank has, so that no contender communicates."""
    rows, weight = pattern((8, 8)) / 32, pattern((8, 8), -12) / 64
    return rows, weight, backend.shard(rows, 0, records), backend.replicate(weight)


def small_operator(backend, folder, scale):
    """The mean of three kinds."""
    rows, weight, x, w = _operands(backend, False)

    def check(result):
        np.testing.assert_allclose(
            backend.local(result), piece_of(backend, np.tanh(rows @ weight) + rows, 0), 1e-5
        )

    figures = timed(backend, lambda: (x @ w).tanh() + x, check, calls=2000)
    return figures | {"seconds": figures["seconds"] / 3}


def operator_chain(backend, folder, scale):
    """For each operator of a chain of 30, both directions together."""
    rows, weight, x, w = _operands(backend, True)

    def run():
        y = x
        for _ in range(10):
            y = (y @ w).tanh() + y
        return backend.gradients([y], [x])[0]

    values = [rows]
    for _ in range(10):
        values.append(np.tanh(values[-1] @ weight) + values[-1])
    expected = values.pop()
    for y in reversed(values):
        expected = expected + (expected / np.cosh(y @ weight) ** 2) @ weight.T

    def check(gradient):
        np.testing.assert_allclose(backend.local(gradient), piece_of(backend, expected, 0), 1e-3, 1e-4)

    figures = timed(backend, run, check, calls=100)
    return figures | {"seconds": figures["seconds"] / 30}


def dropout(backend, folder, scale):
    """Stock's is the dense operator, on a tensor of the shard's size."""
    values = pattern((SIDE * scale, SIDE), 1)
    own = piece_of(backend, values, 0)
    x = backend.dense(own) if backend.name == "stock" else backend.shard(values, 0)

    def check(result):
        found = backend.local(result)
        np.testing.assert_allclose((found == 0).mean(), 0.1, atol=0.002)
        np.testing.assert_allclose(found[found != 0], own[found != 0] / 0.9, 1e-6)

    backend.dropout(x, 0.1)
    return timed(backend, lambda: backend.dropout(x, 0.1), check, calls=3)


def set_value(backend, folder, scale):
    values = pattern((2 * SIDE * scale, 2 * SIDE))
    blank = np.full_like(values, -1)
    tensor = backend.shard(blank, 0)
    return timed(
        backend,
        lambda: backend.set_value(tensor, values),
        lambda _: require_equal(backend, tensor, values, 0),
        before=lambda: backend.set_value(tensor, blank),
    )


def shard_tensor(backend, folder, scale):
    values = pattern((2 * SIDE * scale, 2 * SIDE))
    backend.shard(values[:8], 0)
    return timed(
        backend,
        lambda: backend.shard(values, 0),
        lambda tensor: require_equal(backend, tensor, values, 0),
    )


def reshard(backend, folder, scale):
    values = pattern((2 * SIDE * scale, 2 * SIDE))
    backend.reshard(backend.shard(values[:8], 0), 1)
    tensor = backend.shard(values, 0)
    return timed(
        backend, lambda: backend.reshard(tensor, 1), lambda result: require_equal(backend, result, values, 1)
    )


class Job(NamedTuple):
    """`must` is how many times faster than each peer ours has to be. Without an entry, stock cannot do the job.

    For "floor", it is the most that ours may take over that. A job that times its own floor reports `over_floor`,
    which "torch over floor" compares. `aim` is a further goal, in the same terms, which fails no run.
    """

    title: str
    run: Callable
    must: dict[str, float]
    aim: dict[str, float]
    floor: str | None = None


JOBS = {
    "operator": Job(
        "A small operator, no gradient",
        small_operator,
        {"stock": 1.5, "torch": 1.5},
        {"stock": 3, "torch": 3},
    ),
    "operator-grad": Job(
        "A chain of them, with its backward",
        operator_chain,
        {"stock": 1, "torch": 1},
        {"stock": 2, "torch": 2},
    ),
    "tensor-step": Job(
        "Llama step, tensor parallel", llama_jobs.step("tensor"), {"floor": 1.1}, {"floor": 1.03}
    ),
    "data-step": Job(
        "Llama step, data parallel", llama_jobs.step("data"), {"torch over floor": 1}, {"floor": 1.05}
    ),
    "token": Job("Llama token, tensor parallel", llama_jobs.generation, {"stock": 1.5}, {"stock": 3}),
    "dropout": Job("Dropout, 64 MiB", dropout, {"stock": 1}, {"stock": 3}),
    "uniform": Job(
        "Uniform, 1 GiB", create("uniform", float), {"stock": 8, "torch": 2}, {"torch": 5}, "fill"
    ),
    "normal": Job(
        "Normal, 1 GiB",
        create("normal", NormalDist().inv_cdf),
        {"stock": 10, "torch": 1.5},
        {"torch": 4},
        "fill",
    ),
    "load": Job(
        "Load 512 MiB, same layout", load(8, SIDE, 0), {"stock": 3, "torch": 2}, {"floor": 1.3}, "preadv"
    ),
    "load-swapped": Job(
        "Load 512 MiB, S(0) as S(1)", load(8, SIDE, 1), {"stock": 5, "torch": 1.5}, {"floor": 2}, "preadv"
    ),
    "load-tiny": Job("Load 2,000 tensors of 8x8", load(2000, 8, 0), {"stock": 3, "torch": 5}, {"stock": 10}),
    "save": Job("Save 512 MiB, synced", save, {"torch": 1}, {"floor": 1.1}, "write_and_fsync"),
    "map": Job("local_map, no gradient", local_map(False), {"stock": 2, "torch": 5}, {"stock": 5}),
    "map-grad": Job("local_map, recording", local_map(True), {"stock": 1, "torch": 2}, {"stock": 3}),
    "set-value": Job(
        "set_value, 256 MiB", set_value, {"stock": 8, "torch": 3}, {"floor": 1.1}, "copy_in_place"
    ),
    "shard-tensor": Job(
        "shard_tensor, 256 MiB", shard_tensor, {"stock": 5, "torch": 1.5}, {"floor": 1.3}, "copy"
    ),
    "reshard": Job("reshard S(0) to S(1), 256 MiB", reshard, {"torch": 2}, {"floor": 2}, "send_and_receive"),
}
