"""The least that each job could cost: the bare system call or copy, on one rank's share of the bytes."""

import os

import numpy as np
import paddle
import paddle.distributed as dist

from .measuring import MIB, timed


def _share(backend, mebibytes):
    return np.full(mebibytes * MIB // backend.size // 4, 1 + backend.rank, "float32")


def _require(condition):
    if not condition:
        raise AssertionError("a floor gave wrong values")


def _write(path, values):
    with open(path, "wb", buffering=0) as file:
        file.write(values)
        os.fsync(file.fileno())


def fill(backend, folder):
    return timed(
        backend, lambda: _share(backend, 1024), lambda values: _require(values[-1] == 1 + backend.rank)
    )


def preadv(backend, folder):
    folder.mkdir(exist_ok=True)
    path, values = folder / str(backend.rank), _share(backend, 512)
    _write(path, values)
    with open(path, "rb") as file:
        return timed(
            backend,
            lambda: os.preadv(file.fileno(), [values], 0),
            lambda _: _require(values.min() == 1 + backend.rank),
            before=lambda: values.fill(0),
        )


def write_and_fsync(backend, folder):
    folder.mkdir(exist_ok=True)
    path, values = folder / str(backend.rank), _share(backend, 512)
    return timed(
        backend,
        lambda: _write(path, values),
        lambda _: _require(path.stat().st_size == values.nbytes),
        before=lambda: path.unlink(missing_ok=True),
    )


def copy_in_place(backend, folder):
    source, target = _share(backend, 256), _share(backend, 256)
    return timed(
        backend,
        lambda: np.copyto(target, source),
        lambda _: _require(np.array_equal(target, source)),
        before=lambda: target.fill(0),
        repeats=5,
    )


def copy(backend, folder):
    source = _share(backend, 256)
    return timed(backend, source.copy, lambda result: _require(np.array_equal(result, source)), repeats=5)


def send_and_receive(backend, folder):
    outgoing, incoming = (paddle.to_tensor(_share(backend, 128)) for _ in range(2))
    steps = [(dist.send, outgoing), (dist.recv, incoming)]

    def swap():
        for step, tensor in reversed(steps) if backend.rank else steps:
            step(tensor, 1 - backend.rank)

    return timed(
        backend, swap, lambda _: _require(incoming.min().item() == 2 - backend.rank), before=incoming.zero_
    )
