"""Figures of this package alone, which have no peer."""

import math
import sys
import time
import timeit
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext.params import drift

from ..write_large_checkpoint import shapes, write_large_checkpoint
from .jobs import SIDE, check_state, make_state
from .measuring import timed

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "examples"))
from gpt2 import model, weights
from llama import model as llama
from llama import plan as llama_plan
from llama.weights import SMALL_CONFIG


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


def share_of_checks(backend, folder):
    """The time in the default checks of replicas, over that of 500 steps of a small Llama with uneven shards."""
    spent, check, mesh = [], drift.check, llama_plan.make_mesh()

    def timed_check(*arguments):
        start = time.perf_counter()
        check(*arguments)
        spent.append(time.perf_counter() - start)

    drift.check = timed_check
    network = llama.Llama(SMALL_CONFIG | {"attention_dropout": 0.1})
    dtx.shard_parameters(network, mesh, llama_plan.plan_for(network))
    clip = paddle.nn.ClipGradByGlobalNorm(1.0)
    optimizer = paddle.optimizer.AdamW(parameters=network.parameters(), grad_clip=clip)
    start = time.perf_counter()
    for step in range(500):
        ids = paddle.to_tensor(np.random.default_rng(step).integers(0, SMALL_CONFIG["vocab_size"], (2, 17)))
        llama.loss_of(network(ids[:, :-1]), ids[:, 1:]).backward()
        optimizer.step()
        optimizer.clear_grad()
    np.testing.assert_equal(len(spent), 9)
    return {"share": sum(spent) / (time.perf_counter() - start)}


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
