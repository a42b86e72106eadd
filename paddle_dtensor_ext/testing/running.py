"""`run_ranks`."""

import functools
import os
import pickle
import sys
import unittest
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import ArgumentError, ArgumentTypeError, SetupError
from .failure import find_failure
from .files import read_text
from .job import Job, new_job

DEFAULT_TIMEOUT = 120.0
# Libraries read these as they load, so a fork would ignore them.
_READ_AT_STARTUP = ("CUDA_", "FLAGS_", "GLOG_", "LD_", "MALLOC_", "MKL_", "OMP_", "OPENBLAS_", "PYTHON")


def run_ranks(
    target: Callable[..., Any] | str | os.PathLike[str],
    ranks: int = 2,
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    env: Mapping[str, str] | None = None,
    device: str | None = None,
    fresh: bool = False,
    may_die: Collection[int] = (),
    echo: bool = True,
) -> list[Any]:
    """Runs `target` on `ranks` new processes of this machine, and returns one result per rank.

    A function is called as `target(*args, **kwargs)` after `init_parallel_env`, and its result is
    pickled back. A path is run with `args` under `python -m paddle.distributed.launch`, and a rank's
    result is what it printed. Raises `RankFailure` when a rank raises, dies (unless it is in `may_die`:
    its result is then None) or passes `timeout` seconds. No process outlives the call.

    `device` is "cpu", "gpu", or by default GPUs where there is one for each rank. CPU ranks are forks of
    the caller, unless `fresh` asks for new interpreters. With `echo`, the ranks' output is printed at the end.

    Ranks are new interpreters too if the caller sees a GPU or is itself a rank, or if `env` has a variable that is
    read at start-up, such as FLAGS_* or OMP_*. The function then travels through cloudpickle, from the [test]
    extra. A function's ranks are killed at the end, so exit hooks run only for a script, which calls
    `init_parallel_env` itself. A skip on any rank skips the test, unless another has failed.

    >>> dtx.testing.run_ranks(lambda: dist.get_rank() * 10, ranks=2)
    [0, 10]
    """
    __tracebackhide__ = True
    env = dict(env or {})
    _check_arguments(target, ranks, args, kwargs, timeout, env, may_die)
    # Not at the top: a rank imports this package, and its script must be free to import Paddle itself.
    from ..comm import startup
    from ..runtime import hooks, native

    use_gpus = _uses_gpus(device, ranks, startup.gpu_count())
    native.load()  # Once for all forks, and so that a first build does not count against the timeout.
    with new_job(ranks, use_gpus, env) as job:
        try:
            if not callable(target):
                job.launch(Path(target).resolve(), [str(argument) for argument in args])
            elif (
                fresh
                or any(name.startswith(_READ_AT_STARTUP) for name in env)
                or not startup.can_fork_ranks()
            ):
                job.spawn(functools.partial(target, *args, **(kwargs or {})))
            else:
                # Or each fork would import them anew.
                from .. import collectives  # noqa: F401
                from ..checkpoint import loading, saving  # noqa: F401

                forget_threads = hooks.FORKS.implement(native.load().forget_other_threads)
                job.fork(functools.partial(target, *args, **(kwargs or {})), forget_threads)
            finished = job.wait(timeout, may_die)
            failure = find_failure(job, may_die, None if finished else timeout)
        finally:
            job.end()
            if echo:
                _replay_output(job)
        if failure:
            raise failure
        return _results(job)


def _check_arguments(
    target: Any, ranks: Any, args: Any, kwargs: Any, timeout: Any, env: Mapping[Any, Any], may_die: Any
) -> None:
    if not callable(target):
        if not isinstance(target, str | os.PathLike):
            raise ArgumentTypeError(f"run_ranks: target is {target!r}. Pass a function or a script's path.")
        if not os.path.isfile(target):
            raise ArgumentError(f"run_ranks: there is no script at {os.fspath(target)!r}. Check the path.")
        if kwargs or may_die:
            raise ArgumentError(
                "run_ranks: kwargs and may_die are for functions. Give a script its command line in args."
            )
    if not isinstance(ranks, int) or ranks < 1:
        raise ArgumentError(f"run_ranks: ranks is {ranks!r}. Pass the number of processes, at least 1.")
    if not isinstance(args, list | tuple):
        raise ArgumentTypeError(f"run_ranks: args is {args!r}. Pass a tuple or a list.")
    if not isinstance(timeout, int | float) or not timeout > 0:
        raise ArgumentError(f"run_ranks: timeout is {timeout!r}. Pass a positive number of seconds.")
    for name, value in env.items():
        if not (isinstance(name, str) and isinstance(value, str)):
            raise ArgumentTypeError(f"run_ranks: env has {name!r}: {value!r}. Both must be strings.")
    if not isinstance(may_die, Collection) or any(rank not in range(ranks) for rank in may_die):
        raise ArgumentError(f"run_ranks: may_die is {may_die!r}. Pass a list of ranks below {ranks}.")


def _uses_gpus(device: str | None, ranks: int, gpus: int) -> bool:
    device = device or os.environ.get("PADDLE_DTENSOR_TEST_DEVICE") or None
    if device not in (None, "cpu", "gpu"):
        raise ArgumentError(
            f"run_ranks: the device is {device!r}. Set device or PADDLE_DTENSOR_TEST_DEVICE to cpu or gpu."
        )
    if device == "gpu" and gpus < ranks:
        raise SetupError(
            f"run_ranks: {ranks} ranks need a GPU each, and Paddle sees {gpus}. Use fewer ranks, or the cpu."
        )
    return device != "cpu" and gpus >= ranks


def _replay_output(job: Job) -> None:
    for rank in job.ranks:
        for path, stream in ((rank.files.stdout, sys.stdout), (rank.files.stderr, sys.stderr)):
            for line in read_text(path).splitlines():
                print(f"[rank {rank.index}] {line}", file=stream)


def _results(job: Job) -> list[Any]:
    __tracebackhide__ = True
    for rank in job.ranks:
        if rank.report and rank.report.kind == "skipped":
            raise unittest.SkipTest(rank.report.value)
    if job.launcher:
        return [read_text(rank.files.stdout) for rank in job.ranks]
    return [pickle.loads(rank.report.value) if rank.report else None for rank in job.ranks]
