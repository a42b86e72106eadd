"""What `doctor` tries under the launcher: the real ranks, devices, network and shared folder, against NumPy."""

import contextlib
import functools
import os
import secrets
import shutil
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from .. import api, checkpoint, dtypes
from ..api import collectives as ops
from ..comm import control
from ..comm.transport import current_transport
from ..errors import CommunicationError, DTensorError
from ..runtime import build, devices, memory, native, world
from . import model_checks
from .output import counted

_TIMEOUT = "30"
# By name, since a report is made public, and the rest of an environment may hold secrets.
_SETTINGS = (
    "PADDLE_DTENSOR_TIMEOUT",
    "PADDLE_DTENSOR_CHECK",
    "PADDLE_DISTRI_BACKEND",
    "GLOO_SOCKET_IFNAME",
    "NCCL_SOCKET_IFNAME",
    "CUDA_VISIBLE_DEVICES",
    "FLAGS_allocator_strategy",
    "OMP_NUM_THREADS",
)
# A tensor, and what this rank should hold of it. A check compares only after its last collective.
_Results = list[tuple[paddle.Tensor, np.ndarray]]


def check_cluster(say: Callable[[str, str], None]) -> bool:
    """Whether every check passed on every rank. All ranks call this, and get the same answer."""
    native.load()
    os.environ.setdefault("PADDLE_DTENSOR_TIMEOUT", _TIMEOUT)
    dist.init_parallel_env()
    job, passed = _Job(), True
    machines, modules = control.exchange(
        "doctor",
        job.ranks,
        [socket.gethostname(), build.module_path().name],
        purpose="the job",
        combine=lambda told: [len({host for host, _ in told}), sorted({module for _, module in told})],
    )
    transport = current_transport().name
    say("job", f"{counted(job.size, 'rank')} on {counted(machines, 'machine')}, over {transport}")
    say("settings", " ".join(f"{name}={os.environ[name]}" for name in _SETTINGS if name in os.environ))
    if len(modules) > 1:
        say("builds", f"FAILED: the ranks differ in Paddle, Python or this package: {modules}")
        passed = False
    for name, check in job.checks():
        start = time.monotonic()
        try:
            control.exchange_outcome("doctor", job.ranks, functools.partial(_compare, check), purpose=name)
        except DTensorError as error:
            say(name, f"FAILED: {error}")
            if isinstance(error, CommunicationError):  # the ranks are out of step from here on
                return False
            passed = False
        else:
            say(name, f"ok, {time.monotonic() - start:.2f} s")
    return passed


def _compare(check: Callable[[], _Results | None]) -> None:
    for tensor, expected in check() or ():
        if devices.device_of(tensor) != devices.current():
            raise DTensorError(f"a result is on {tensor.place}, not on {paddle.get_device()}")
        found = _array(tensor)
        if (found.shape, found.dtype, found.tobytes()) != (
            expected.shape,
            expected.dtype,
            expected.tobytes(),
        ):
            raise DTensorError(f"wrong values in a result of {expected.dtype}")


class _Job:
    def __init__(self) -> None:
        self.rank, self.size = world.rank(), world.size()
        self.ranks = list(range(self.size))
        self.mesh = dist.ProcessMesh(self.ranks, dim_names=["x"])
        # Neither dim divides evenly among several ranks, and the shards are large enough to go in rounds.
        shape = (self.size * -(-2048 // self.size) + 1, self.size * -(-1024 // self.size) + 1)
        self.values = np.random.default_rng(0).random(shape, np.float32)

    def checks(self) -> Iterator[tuple[str, Callable[[], _Results | None]]]:
        size, rank = self.size, self.rank
        ring = [(source, (source + 1) % size) for source in self.ranks]
        collectives: dict[str, tuple[Callable[..., Any], Callable[[np.ndarray], np.ndarray]]] = {
            "all_reduce": (ops.all_reduce, lambda every: every.sum(0)),
            "all_gather": (ops.all_gather, lambda every: every.reshape(-1, 3)),
            "reduce_scatter": (ops.reduce_scatter, lambda every: every.sum(0)[rank : rank + 1]),
            "all_to_all": (ops.all_to_all, lambda every: every[:, rank]),
            "permute": (functools.partial(ops.permute, pairs=ring), lambda every: every[rank - 1]),
        }
        for name, (collective, oracle) in collectives.items():
            yield name, functools.partial(self._collective, collective, oracle)
        yield "reshard", self._reshard
        yield "random bits", functools.partial(self._bits_of_the_cpu, self._random_values)
        yield "checkpoint", self._checkpoint
        yield "operators", functools.partial(model_checks.check_operators, self.mesh)
        yield "dropout", functools.partial(self._bits_of_the_cpu, self._dropped)
        yield "training", functools.partial(model_checks.check_training, self.mesh)
        yield "resume", self._resume

    def _collective(
        self, collective: Callable[..., Any], oracle: Callable[[np.ndarray], np.ndarray]
    ) -> _Results:
        every = np.random.default_rng(0).integers(0, 8, (self.size, self.size, 3), np.int8)
        return [
            (
                collective(memory.from_array(every[self.rank].astype(dtype)), "x", mesh=self.mesh),
                oracle(every).astype(dtype),
            )
            for dtype in (np.dtype(np.float32), dtypes.BFLOAT16, np.dtype(np.int64))
        ]

    def _reshard(self) -> _Results:
        rows = api.shard_tensor(self.values, self.mesh, [dist.Shard(0)])
        columns = api.reshard(rows, self.mesh, [dist.Shard(1)])
        turned = api.reshard(columns, dist.ProcessMesh(self.ranks[::-1], dim_names=["x"]), [dist.Shard(0)])
        addends = api.shard_tensor(self.values, self.mesh, [dist.Partial(dist.ReduceType.kRedSum)])
        scattered = api.reshard(addends, self.mesh, [dist.Shard(1)])
        return [(api.full_tensor(tensor), self.values) for tensor in (columns, turned, scattered)]

    def _bits_of_the_cpu(self, draw: Callable[[Any], list[paddle.Tensor]]) -> _Results:
        device = paddle.get_device()
        paddle.set_device("cpu")
        try:
            # Whole on each rank's own CPU, so that the bits are also compared across layouts and machines.
            paddle.seed(0)
            expected = list(map(_array, draw(dist.ProcessMesh([self.rank]))))
        finally:
            paddle.set_device(device)
        paddle.seed(0)
        return list(zip(map(api.full_tensor, draw(self.mesh)), expected, strict=True))

    def _random_values(self, mesh: Any) -> list[paddle.Tensor]:
        shape = list(self.values.shape)
        return [
            api.dtensor_from_fn(each, mesh, [dist.Shard(1)], shape) for each in (paddle.rand, paddle.randn)
        ]

    def _dropped(self, mesh: Any) -> list[paddle.Tensor]:
        x = api.shard_tensor(self.values, mesh, [dist.Shard(1)], stop_gradient=False)
        dropped = paddle.nn.functional.dropout(x, 0.5)
        dropped.sum().backward()
        return [dropped.detach(), x.grad]

    def _checkpoint(self) -> _Results:
        loaded = api.dtensor_from_fn(paddle.zeros, self.mesh, [dist.Shard(1)], list(self.values.shape))
        with self._shared_folder() as folder:
            checkpoint.save({"values": api.shard_tensor(self.values, self.mesh, [dist.Shard(0)])}, folder)
            checkpoint.load({"values": loaded}, folder)
        return [(api.full_tensor(loaded), self.values)]

    def _resume(self) -> None:
        with self._shared_folder() as folder:
            model_checks.check_resume(self.mesh, folder)

    @contextlib.contextmanager
    def _shared_folder(self) -> Iterator[Path]:
        token = control.exchange(
            "doctor", self.ranks, secrets.token_hex(4), purpose="naming a folder", combine=min
        )
        try:
            yield Path(f"paddle-dtensor-doctor-{token}")
        finally:
            # Save and load both end with all ranks done, also when they fail.
            shutil.rmtree(f"paddle-dtensor-doctor-{token}", ignore_errors=True)


def _array(tensor: paddle.Tensor) -> np.ndarray:
    return memory.host_array(memory.on_device(tensor, devices.HOST))
