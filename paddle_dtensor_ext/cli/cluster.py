"""What `doctor` tries under the launcher: the real ranks, devices, network and shared folder, against NumPy."""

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
from .output import counted

_TIMEOUT = "30"
# A tensor, and what this rank should hold of it. A check compares only after its last collective.
_Results = list[tuple[paddle.Tensor, np.ndarray]]


def check_cluster(say: Callable[[str, str], None]) -> bool:
    """Whether every check passed on every rank. All ranks call this, and get the same answer."""
    native.load()
    os.environ.setdefault("PADDLE_DTENSOR_TIMEOUT", _TIMEOUT)
    dist.init_parallel_env()
    job, passed = _Job(), True
    places = job.share([socket.gethostname(), build.module_path().name], "the job")
    machines, modules = (set(column) for column in zip(*places, strict=True))
    transport = current_transport().name
    say("job", f"{counted(job.size, 'rank')} on {counted(len(machines), 'machine')}, over {transport}")
    if len(modules) > 1:
        say("builds", f"FAILED: the ranks differ in Paddle, Python or this package: {sorted(modules)}")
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


def _compare(check: Callable[[], _Results]) -> None:
    for tensor, expected in check():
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

    def share(self, value: Any, purpose: str) -> list[Any]:
        return control.exchange("doctor", self.ranks, value, purpose=purpose)

    def checks(self) -> Iterator[tuple[str, Callable[[], _Results]]]:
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
        yield "random bits", self._random_bits
        yield "checkpoint", self._checkpoint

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

    def _random_bits(self) -> _Results:
        def draw(function: Callable[..., Any], mesh: Any) -> paddle.Tensor:
            paddle.seed(0)
            return api.dtensor_from_fn(function, mesh, [dist.Shard(1)], list(self.values.shape))

        functions, device = (paddle.rand, paddle.randn), paddle.get_device()
        paddle.set_device("cpu")
        try:
            # Whole on each rank's own CPU, so that the bits are also compared across layouts and machines.
            alone = dist.ProcessMesh([self.rank])
            expected = [_array(draw(function, alone)) for function in functions]
        finally:
            paddle.set_device(device)
        found = [api.full_tensor(draw(function, self.mesh)) for function in functions]
        return list(zip(found, expected, strict=True))

    def _checkpoint(self) -> _Results:
        folder = Path(self.share(f"paddle-dtensor-doctor-{secrets.token_hex(4)}", "naming a folder")[0])
        loaded = api.dtensor_from_fn(paddle.zeros, self.mesh, [dist.Shard(1)], list(self.values.shape))
        try:
            checkpoint.save({"values": api.shard_tensor(self.values, self.mesh, [dist.Shard(0)])}, folder)
            checkpoint.load({"values": loaded}, folder)
        finally:
            # Save and load both end with all ranks done, also when they fail.
            shutil.rmtree(folder, ignore_errors=True)
        return [(api.full_tensor(loaded), self.values)]


def _array(tensor: paddle.Tensor) -> np.ndarray:
    return memory.host_array(memory.on_device(tensor, devices.HOST))
