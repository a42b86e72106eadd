"""Joining a job from a process that Paddle's launcher did not start."""

import os
import socket
import time
import warnings

import paddle
import paddle.distributed as dist

from . import store


def gpu_count() -> int:
    return int(paddle.device.cuda.device_count()) if paddle.is_compiled_with_cuda() else 0


def can_fork_ranks() -> bool:
    """Neither CUDA nor a store survives a fork. Counting GPUs is enough to start CUDA."""
    return gpu_count() == 0 and dist.collective._default_store is None


def join_job() -> None:
    """`init_parallel_env` by the environment, without the waits that make up most of its time."""
    paddle.disable_static()
    _forget_groups()
    if int(os.environ["PADDLE_TRAINERS_NUM"]) == 1:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Currently not a parallel execution environment")
            dist.init_parallel_env()
        return
    host, port = os.environ["PADDLE_MASTER"].split(":")
    if int(os.environ["PADDLE_TRAINER_ID"]) > 0:
        _wait_for_listener((host, int(port)))
    paddle.base.core.create_or_get_global_tcp_store()
    store.set_no_delay(int(port), True)
    dist.init_parallel_env()
    # Every gloo group reuses the keys of the first, and only the delay hides that race from new_group.
    store.set_no_delay(int(port), False)


def _forget_groups() -> None:
    """Drops the one-rank groups that Paddle made on demand in the process we were forked from."""
    dist.collective._group_map.clear()
    dist.collective._group_map_by_name.clear()
    dist.collective._group_map_backend.clear()
    dist.communication.group._GroupManager.group_map_by_id.clear()
    static_groups = dist.auto_parallel.static.process_group
    static_groups.clear_all_process_groups()


def _wait_for_listener(address: tuple[str, int]) -> None:
    """Paddle's client sleeps for seconds when its first attempt comes before rank 0 listens."""
    while True:
        with socket.socket() as probe:
            if probe.connect_ex(address) == 0:
                return
        time.sleep(0.002)
