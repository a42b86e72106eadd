"""The least that each job could cost: the bare system call or copy, on one rank's share of the bytes.

Where there are two ways, such as one call or many, the machine decides which is quicker, so a floor is the better.
"""

import mmap
import os

import numpy as np
import paddle
import paddle.distributed as dist

from paddle_dtensor_ext.comm.transport.links import Link

from .measuring import MIB, timed


def _page_aligned(nbytes):
    """NumPy's own arrays start 16 bytes into a page, where a read takes four times as long on some AMD CPUs."""
    raw = np.empty(nbytes + mmap.PAGESIZE, "uint8")
    return raw[-raw.ctypes.data % mmap.PAGESIZE :][:nbytes].view("float32")


def _share(backend, mebibytes):
    values = _page_aligned(mebibytes * MIB // backend.size)
    values.fill(1 + backend.rank)
    return values


def _require(condition):
    if not condition:
        raise AssertionError("a floor gave wrong values")


def _write(path, values, step):
    data = values.view("uint8").data
    with open(path, "wb", buffering=0) as file:
        for start in range(0, len(data), step):
            file.write(data[start : start + step])
            # Starts the disk on these pages while the next are copied.
            os.posix_fadvise(file.fileno(), start, step, os.POSIX_FADV_DONTNEED)
        os.fsync(file.fileno())


def _read(file, values, step):
    data = values.view("uint8").data
    for start in range(0, len(data), step):
        os.preadv(file.fileno(), [data[start : start + step]], start)


def _best(measure, ways):
    return min(map(measure, ways), key=lambda figures: figures["seconds"])


def fill(backend, folder):
    return timed(
        backend, lambda: _share(backend, 1024), lambda values: _require(values[-1] == 1 + backend.rank)
    )


def preadv(backend, folder):
    folder.mkdir(exist_ok=True)
    path, values = folder / str(backend.rank), _share(backend, 512)

    def measure(step):
        path.unlink(missing_ok=True)
        values.fill(1 + backend.rank)
        _write(path, values, step)
        with open(path, "rb") as file:
            _read(file, values, step)
            return timed(
                backend,
                lambda: _read(file, values, step),
                lambda _: _require(values.min() == 1 + backend.rank),
                before=lambda: values.fill(0),
            )

    return _best(measure, (MIB, values.nbytes))


def write_and_fsync(backend, folder):
    folder.mkdir(exist_ok=True)
    path, values = folder / str(backend.rank), _share(backend, 512)

    def measure(step):
        return timed(
            backend,
            lambda: _write(path, values, step),
            lambda _: _require(path.stat().st_size == values.nbytes),
            before=lambda: path.unlink(missing_ok=True),
        )

    return _best(measure, (16 * MIB, values.nbytes))


def copy_in_place(backend, folder):
    source, target = _share(backend, 256), _share(backend, 256)
    return timed(
        backend,
        lambda: np.copyto(target, source),
        lambda _: _require(np.array_equal(target, source)),
        before=lambda: target.fill(0),
    )


def copy(backend, folder):
    source = _share(backend, 256)

    def run():
        result = _page_aligned(source.nbytes)
        np.copyto(result, source)
        return result

    return timed(backend, run, lambda result: _require(np.array_equal(result, source)))


def send_and_receive(backend, folder):
    outgoing, incoming = (paddle.to_tensor(_share(backend, 128)) for _ in range(2))
    steps = [(dist.send, outgoing), (dist.recv, incoming)]

    def in_turn():
        for step, tensor in reversed(steps) if backend.rank else steps:
            step(tensor, 1 - backend.rank)

    def at_once():
        finish = Link(1 - backend.rank).start(outgoing, incoming)
        finish()

    def measure(swap):
        return timed(
            backend,
            swap,
            lambda _: _require(incoming.min().item() == 2 - backend.rank),
            before=incoming.zero_,
        )

    return _best(measure, (in_turn, at_once))
