"""Starting, watching and ending the processes of one run."""

import contextlib
import gc
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import ArgumentError, SetupError
from . import worker
from .files import STACK_SIGNAL, RankFiles, Report, lifeline_path, open_lifeline, tie_to_lifeline

HOST = "127.0.0.1"
# A dying rank's peers may report their broken connections before its death shows.
_SETTLE_SECONDS = 0.1
_ENTRY = """\
import sys
sys.path[:] = {path!r}
from paddle_dtensor_ext.testing.worker import main
main(*sys.argv[1:])
"""
# Every job's, since a fork that kept another thread's lifeline open would keep that job alive.
_lifelines: set[int] = set()


@dataclass
class Rank:
    index: int
    files: RankFiles
    pid: int | None = None
    is_child: bool = False
    report: Report | None = None
    ended_at: float | None = None
    exit_code: int | None = None  # Negative for a signal. Unknown for the launcher's children.

    @property
    def ended(self) -> bool:
        return self.ended_at is not None

    @property
    def died(self) -> bool:
        return self.ended and self.report is None

    def refresh(self) -> None:
        if self.pid is None and self.files.pid.exists():
            self.pid = int(self.files.pid.read_text())
        if self.pid is not None and not self.ended:
            if not self.is_child:
                if not _is_running(self.pid):
                    self.ended_at = time.monotonic()
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(self.pid, signal.SIGKILL)  # Its children, before its id can be reused.
            # Left unreaped, the process keeps its id, so that killing its group later hits nobody else.
            elif status := os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                self.ended_at = time.monotonic()
                self.exit_code = status.si_status if status.si_code == os.CLD_EXITED else -status.si_status
        self.report = self.report or self.files.read_report()


class Job:
    def __init__(self, folder: Path, port: int, size: int, use_gpus: bool, env: Mapping[str, str]) -> None:
        self.folder = folder
        self.ranks = [Rank(index, RankFiles(folder, index)) for index in range(size)]
        self.launcher: subprocess.Popen[bytes] | None = None
        self.launcher_log = folder / "launcher.log"
        self._port = port
        self._use_gpus = use_gpus
        self._env = env
        self._interpreters: dict[int, subprocess.Popen[bytes]] = {}

    def fork(self, call: Callable[[], Any], in_child: Callable[[], None]) -> None:
        for rank in self.ranks:
            environment = self._rank_environment(rank.index)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*fork.*", DeprecationWarning)
                pid = os.fork()
            if pid == 0:
                try:
                    in_child()
                    gc.freeze()  # A collection would copy every page of the parent's heap.
                    while _lifelines:
                        os.close(_lifelines.pop())
                    os.environ.clear()
                    os.environ.update(environment)
                    worker.serve_function(self.folder, lambda: call)
                finally:
                    os._exit(1)
            rank.pid, rank.is_child = pid, True

    def spawn(self, call: Callable[[], Any]) -> None:
        (self.folder / "call").write_bytes(_pickled_call(call))
        command = [sys.executable, str(self._write_entry()), str(self.folder)]
        for rank in self.ranks:
            with rank.files.stderr.open("ab") as log:
                process = subprocess.Popen(command, env=self._rank_environment(rank.index), stderr=log)
            self._interpreters[rank.index] = process
            rank.pid, rank.is_child = process.pid, True

    def launch(self, script: Path, arguments: Sequence[str]) -> None:
        size = len(self.ranks)
        command = [sys.executable, "-m", "paddle.distributed.launch", "--host", HOST]
        command += ["--nproc_per_node", str(size), "--log_dir", str(self.folder / "logs")]
        environment = self._environment()
        # The launcher picks a port and lets go of it, so that another job may take it. Ours is held.
        overrides = {"PADDLE_MASTER": f"{HOST}:{self._port}"}
        if not self._use_gpus:
            # The launcher fails unless it can name a device for each rank, so only the ranks see none.
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(size)))
            overrides |= {"CUDA_VISIBLE_DEVICES": "", "FLAGS_selected_gpus": "0"}
        environment[worker.OVERRIDES_VARIABLE] = json.dumps(overrides)
        command += [str(self._write_entry()), str(self.folder), str(script), *arguments]
        lifeline = open_lifeline(self.folder)
        try:
            with self.launcher_log.open("wb") as log:
                self.launcher = subprocess.Popen(
                    command,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=[lifeline],
                    start_new_session=True,
                )
            tie_to_lifeline(lifeline, self.launcher.pid)
        finally:
            os.close(lifeline)

    def wait(self, timeout: float, may_die: Collection[int]) -> bool:
        """Waits for every rank to finish or for one to fail. False when the time runs out first."""
        start = time.monotonic()
        while (elapsed := time.monotonic() - start) < timeout:
            launcher_ended = self.launcher is not None and self.launcher.poll() is not None
            self._refresh()
            if any(_failed(rank, may_die) for rank in self.ranks):
                time.sleep(_SETTLE_SECONDS)
                self._refresh()
                return True
            if launcher_ended if self.launcher else all(rank.report or rank.ended for rank in self.ranks):
                return True
            time.sleep(min(0.002 + elapsed / 50, 0.05))
        return False

    def collect_stacks(self) -> None:
        """Has each rank that is still at work write down where it is."""
        busy = [rank for rank in self.ranks if not (rank.ended or rank.report) and rank.files.pid.exists()]
        for rank in busy:
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(rank.files.pid.read_text()), STACK_SIGNAL)
        deadline = time.monotonic() + 2
        previous = None
        while busy and time.monotonic() < deadline:
            time.sleep(0.02)
            sizes = [rank.files.stacks.stat().st_size for rank in busy]
            if all(sizes) and sizes == previous:
                return
            previous = sizes

    def end(self) -> None:
        if self.launcher is not None and self.launcher.poll() is None:
            _kill_group(self.launcher.pid)
            self.launcher.wait()
        # All are stopped first, or the last to go would log the others' broken connections.
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for rank in self.ranks:
                if rank.pid is not None and (rank.is_child or not rank.ended):
                    _kill_group(rank.pid, number)
        for rank in self.ranks:
            if rank.index in self._interpreters:
                self._interpreters[rank.index].wait()
            elif rank.pid is not None and rank.is_child:
                os.waitpid(rank.pid, 0)
            elif rank.pid is not None and not rank.ended:
                while _is_running(rank.pid):
                    time.sleep(0.005)

    def _refresh(self) -> None:
        for rank in self.ranks:
            rank.refresh()

    def _write_entry(self) -> Path:
        entry = self.folder / "entry.py"
        package_parent = str(Path(__file__).parents[2])
        added = [path for path in self._env.get("PYTHONPATH", "").split(os.pathsep) if path]
        entry.write_text(_ENTRY.format(path=[*added, *sys.path, package_parent]), encoding="utf-8")
        return entry

    def _environment(self) -> dict[str, str]:
        # These would describe an enclosing job to Paddle.
        stale = ("PADDLE_TRAINER", "PADDLE_MASTER", "PADDLE_CURRENT_ENDPOINT", "MASTER_ADDR", "MASTER_PORT")
        environment = {"OMP_NUM_THREADS": "1"}
        environment |= {name: value for name, value in os.environ.items() if not name.startswith(stale)}
        environment.pop("POD_NAME", None)
        environment |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "POD_IP": HOST}
        if self._use_gpus:
            environment["PADDLE_DISTRI_BACKEND"] = "nccl"
        else:
            environment |= {"PADDLE_DISTRI_BACKEND": "gloo", "CUDA_VISIBLE_DEVICES": ""}
        return {**environment, **self._env}

    def _rank_environment(self, index: int) -> dict[str, str]:
        # Only the master's port is ever opened. The other endpoints are mere names.
        endpoints = [f"{HOST}:{self._port + rank.index}" for rank in self.ranks]
        return {
            **self._environment(),
            **({"FLAGS_selected_gpus": str(index)} if self._use_gpus else {}),
            "PADDLE_TRAINER_ID": str(index),
            "PADDLE_TRAINERS_NUM": str(len(self.ranks)),
            "PADDLE_LOCAL_RANK": str(index),
            "PADDLE_LOCAL_SIZE": str(len(self.ranks)),
            "PADDLE_GLOBAL_RANK": str(index),
            "PADDLE_GLOBAL_SIZE": str(len(self.ranks)),
            "PADDLE_RANK_IN_NODE": str(index),
            "PADDLE_CURRENT_ENDPOINT": endpoints[index],
            "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
            "PADDLE_MASTER": endpoints[0],
        }


@contextlib.contextmanager
def new_job(size: int, use_gpus: bool, env: Mapping[str, str]) -> Iterator[Job]:
    with tempfile.TemporaryDirectory(prefix="dtx-ranks-") as name, socket.socket() as reservation:
        # Bound but not listening, this keeps the port from other jobs and still lets the store bind it.
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind((HOST, 0))
        os.mkfifo(lifeline_path(Path(name)))
        lifeline = os.open(lifeline_path(Path(name)), os.O_RDWR)
        _lifelines.add(lifeline)
        try:
            yield Job(Path(name), reservation.getsockname()[1], size, use_gpus, env)
        finally:
            _lifelines.discard(lifeline)
            os.close(lifeline)


def _failed(rank: Rank, may_die: Collection[int]) -> bool:
    return rank.report.kind != "returned" if rank.report else rank.ended and rank.index not in may_die


def _is_running(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] not in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return False


def _kill_group(pid: int, number: int = signal.SIGKILL) -> None:
    for kill in (os.killpg, os.kill):  # A process that has only just started leads no group yet.
        with contextlib.suppress(ProcessLookupError):
            kill(pid, number)


def _pickled_call(call: Callable[[], Any]) -> bytes:
    try:
        import cloudpickle  # type: ignore[import-untyped]
    except ModuleNotFoundError as error:
        raise SetupError(
            "run_ranks: ranks in fresh interpreters get their function through cloudpickle, which is not "
            "installed. Install it; this package's [test] extra does that."
        ) from error
    try:
        return bytes(cloudpickle.dumps(call))
    except Exception as error:
        raise ArgumentError(
            f"run_ranks: these ranks start in fresh interpreters, and the function or its arguments cannot "
            f"be pickled ({error}). Create that object inside the function."
        ) from error
