"""What runs inside a rank. Nothing here imports Paddle before a worker script does."""

import atexit
import contextlib
import faulthandler
import json
import os
import pickle
import runpy
import sys
import time
import traceback
import unittest
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NoReturn

from .files import STACK_SIGNAL, RankFiles, Report, open_lifeline, publish, tie_to_lifeline

OVERRIDES_VARIABLE = "PADDLE_DTENSOR_TEST_OVERRIDES"


def serve_function(folder: Path, load_call: Callable[[], Callable[[], Any]]) -> NoReturn:
    """Runs the call, reports, and waits to be killed: so no peer loses the store or a connection."""
    try:
        files = _enter(folder)
        try:
            from ..comm.startup import join_job

            join_job()
            _trace_crashes(files)  # Again, since importing Paddle takes over the fatal signals.
            _discard_output()
            result = load_call()()
            _report(files, "returned", _pickled(result))
        except BaseException as error:
            _report_error(files, error)
        while True:
            time.sleep(60)
    finally:
        os._exit(1)  # A fork must never return into its parent's test session.


def serve_script(folder: Path, script: str, arguments: list[str]) -> None:
    """Runs the script as `__main__`, and lets the interpreter exit as it would in a real job."""
    files = _enter(folder)
    os.environ.update(json.loads(os.environ.pop(OVERRIDES_VARIABLE)))
    # Registered first, it runs after the script's own exit hooks, which may still need rank 0's store.
    atexit.register(_leave_together, folder, files, os.getpid())
    sys.argv = [script, *arguments]
    sys.path.insert(0, os.path.dirname(script))
    try:
        runpy.run_path(script, run_name="__main__")
    except BaseException as error:
        if isinstance(error, SystemExit) and error.code in (None, 0):
            return
        _report_error(files, error)
        while True:
            time.sleep(60)


def _enter(folder: Path) -> RankFiles:
    files = RankFiles(folder, int(os.environ["PADDLE_TRAINER_ID"]))
    if os.getpgrp() != os.getpid():
        os.setpgid(0, 0)
    tie_to_lifeline(open_lifeline(folder), os.getpid())
    for descriptor, path in enumerate([Path(os.devnull), files.stdout, files.stderr]):
        opened = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND)
        os.dup2(opened, descriptor)
        if opened != descriptor:
            os.close(opened)
    sys.stdout, sys.stderr = (
        os.fdopen(descriptor, "w", buffering=1, errors="backslashreplace", closefd=False)
        for descriptor in (1, 2)
    )
    _trace_crashes(files)
    publish(files.pid, str(os.getpid()).encode())
    return files


def _trace_crashes(files: RankFiles) -> None:
    stacks = os.open(files.stacks, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.disable()
    faulthandler.enable(stacks)
    faulthandler.register(STACK_SIGNAL, stacks)


def _discard_output() -> None:
    """Paddle's chatter on joining matters only when joining fails."""
    _flush()
    os.ftruncate(1, 0)
    os.ftruncate(2, 0)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()


def _pickled(result: Any) -> bytes:
    try:
        return pickle.dumps(result)
    except Exception as error:
        raise TypeError(
            f"run_ranks: the function's result cannot be pickled ({error}). Return plain values or arrays."
        ) from None


def _report(files: RankFiles, kind: Literal["returned", "raised", "skipped"], value: Any) -> None:
    _flush()
    publish(files.report, pickle.dumps(Report(kind, value, time.monotonic())))


def _report_error(files: RankFiles, error: BaseException) -> None:
    pytest = sys.modules.get("pytest")
    if isinstance(error, unittest.SkipTest) or (pytest and isinstance(error, pytest.skip.Exception)):
        _report(files, "skipped", str(error))
        return
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        frames = frames.tb_next
    _report(files, "raised", "".join(traceback.format_exception(type(error), error, frames)))


def _leave_together(folder: Path, files: RankFiles, pid: int) -> None:
    if os.getpid() != pid:  # A fork of the script inherits the hook.
        return
    _report(files, "returned", None)
    peers = [RankFiles(folder, rank) for rank in range(int(os.environ["PADDLE_TRAINERS_NUM"]))]
    while not all(peer.report.exists() for peer in peers):
        time.sleep(0.02)


def main(folder: str, script: str | None = None, *arguments: str) -> None:
    if script is not None:
        serve_script(Path(folder), script, list(arguments))
    else:
        serve_function(Path(folder), lambda: pickle.loads(Path(folder, "call").read_bytes()))
