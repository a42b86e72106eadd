"""Figures of this package alone, which have no peer."""

import math
import sys
import timeit
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist

import paddle_dtensor_ext as dtx

from ..write_large_checkpoint import shapes, write_large_checkpoint
from .jobs import SIDE, check_state, make_state
from .measuring import timed

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "examples"))
from gpt2 import model, weights


def save_pause(backend, folder):
    state = make_state(backend, 8, SIDE, 0)
    figures = timed(
        backend, lambda: dtx.checkpoint.save(state, folder, blocking=False), lambda saving: saving.wait()
    )
    restored = make_state(backend, 8, SIDE, 0, blank=True)
    backend.load(restored, folder)
    check_state(backend, restored, SIDE, 0)
    return figures


def toll(backend, folder):
    """What the gate adds to a call on dense tensors: the least time with it, less the least without, in turn."""
    x, best = paddle.ones([8, 8]), {dtx.install: math.inf, dtx.uninstall: math.inf}
    for switch in [*best] * 15:
        switch()
        times = timeit.repeat(lambda: paddle._C_ops.add(paddle._C_ops.tanh(x), x) + x, number=2000, repeat=5)
        best[switch] = min(best[switch], min(times) / 6000)
    return {"seconds": max(best[dtx.install] - best[dtx.uninstall], 0), "peak": 0}


def first_token(source):
    def job(backend, folder):
        def run():
            config = weights.read_config(source)
            network = model.build(config, model.make_mesh(1))
            weights.load(network, source, config)
            return network.generate([464, 2068, 7586, 21831, 18045, 625, 262, 16931], 1)

        return timed(backend, run, lambda tokens: np.testing.assert_equal(tokens, [21831]), repeats=1)

    return job


def load_from_large_job(backend, folder):
    """One process as rank 0 of 1,024. The time is that of the whole load, which bounds its planning."""
    write_large_checkpoint(folder)
    mesh = dist.ProcessMesh(list(range(1024)))
    state = {
        key: dtx.dtensor_from_fn(paddle.ones, mesh, [dist.Shard(0)], shape)
        for key, shape in shapes(1024, 1000).items()
    }

    def check(_):
        np.testing.assert_equal([key for key, tensor in state.items() if backend.local(tensor).any()], [])

    return timed(backend, lambda: backend.load(state, folder), check, repeats=1)
