"""This process's place in the job, and the settings that the environment gives it."""

import math
import os
from collections.abc import Sequence

from ..errors import ArgumentError, CommunicationError

_DEFAULT_TIMEOUT = 600.0


def rank() -> int:
    # Paddle's C++ reads the same variables, so the two agree before and after init_parallel_env.
    return int(os.environ.get("PADDLE_TRAINER_ID", 0))


def size() -> int:
    return int(os.environ.get("PADDLE_TRAINERS_NUM", 1))


def is_single_process() -> bool:
    """A single process may use meshes of any size. It acts as their rank 0, and talks to nobody."""
    return size() == 1


def require_running(ranks: Sequence[int]) -> None:
    running = size()
    if max(ranks) >= running:
        raise CommunicationError(
            f"this needs data from rank {max(ranks)}, but the job has only {running} "
            f"{'process' if running == 1 else 'processes'}. Start it with `python -m paddle.distributed.launch "
            f"--nproc_per_node {max(ranks) + 1}`, or use a smaller mesh."
        )


def timeout() -> float:
    """How many seconds a rank waits for its peers."""
    text = os.environ.get("PADDLE_DTENSOR_TIMEOUT")
    try:
        seconds = float(text) if text else _DEFAULT_TIMEOUT
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise ArgumentError(f"PADDLE_DTENSOR_TIMEOUT is {text!r}. Set it to a positive number of seconds.")
    return seconds


def checks_replicas(check: bool | None) -> bool:
    """What a `check` argument means; None leaves it to PADDLE_DTENSOR_CHECK."""
    if check is not None:
        return bool(check)
    return os.environ.get("PADDLE_DTENSOR_CHECK", "").lower() not in ("", "0", "false", "no", "off")
