"""The files through which ranks and their supervisor talk. Unlike a pipe, a file never blocks a writer."""

import fcntl
import os
import pickle
import signal
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

# Asks a rank for its Python stacks. A real-time signal leaves SIGUSR1 and SIGUSR2 to the test.
STACK_SIGNAL = signal.SIGRTMIN + 5


@dataclass(frozen=True)
class Report:
    """How a rank's target ended. `value` is the pickled result, the traceback or the reason to skip."""

    kind: Literal["returned", "raised", "skipped"]
    value: Any
    time: float


class RankFiles:
    def __init__(self, folder: Path, rank: int) -> None:
        self.pid = folder / f"{rank}.pid"
        self.report = folder / f"{rank}.report"
        self.stacks = folder / f"{rank}.stacks"
        self.stdout = folder / f"{rank}.stdout"
        self.stderr = folder / f"{rank}.stderr"

    def read_report(self) -> Report | None:
        return pickle.loads(self.report.read_bytes()) if self.report.exists() else None


def publish(path: Path, data: bytes) -> None:
    """Writes a file so that its reader sees all of it or nothing."""
    draft = path.with_name(path.name + ".draft")
    draft.write_bytes(data)
    draft.replace(path)


def read_text(path: Path) -> str:
    return path.read_text(errors="replace") if path.exists() else ""


def lifeline_path(folder: Path) -> Path:
    """A FIFO that the supervisor alone holds open for writing, and never writes to."""
    return folder / "lifeline"


def open_lifeline(folder: Path) -> int:
    return os.open(lifeline_path(folder), os.O_RDONLY | os.O_NONBLOCK)


def tie_to_lifeline(lifeline: int, group: int) -> None:
    """Has the kernel kill a whole process group when the supervisor ends, however it ends."""
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -group)
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_NONBLOCK | os.O_ASYNC)
    try:
        os.read(lifeline, 1)
    except BlockingIOError:
        return
    os.killpg(group, signal.SIGKILL)  # The supervisor was gone already.
