"""The non-blocking save. There is at most one, so saves commit in the order of their calls."""

from __future__ import annotations

import atexit
import ctypes
import os
import sys
import threading
import traceback
from collections.abc import Callable

from ..errors import CheckpointError, DTensorError, LayoutError
from ..storage.paths import Place

_last: SaveHandle | None = None


class SaveHandle:
    """A save that goes on in the background. The process does not exit before it has ended."""

    def __init__(self, finish: Callable[[], None], path: Place) -> None:
        self.path = path
        self._failure: BaseException | None = None
        self._failure_seen = False
        self._ended = threading.Event()
        threading.Thread(target=self._run, args=(finish,), name="checkpoint.save", daemon=False).start()

    def done(self) -> bool:
        """Whether `wait` would return, or raise, at once."""
        return self._ended.is_set()

    def wait(self) -> None:
        """Return once the checkpoint is committed, or raise why it is not. Any rank may call it alone."""
        self._ended.wait()
        if self._failure is not None:
            self._failure_seen = True
            raise self._failure

    def _run(self, finish: Callable[[], None]) -> None:
        try:
            finish()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # They hold the copy of the state.
            kind = type(error) if isinstance(error, DTensorError) else CheckpointError
            outcome = "found a fault" if isinstance(error, LayoutError) else "failed"
            self._failure = kind(f"save: the non-blocking save to {self.path} {outcome}: {error}")
            self._failure.__cause__ = error
        finally:
            self._ended.set()


def start(finish: Callable[[], None], path: Place) -> SaveHandle:
    global _last
    _last = SaveHandle(finish, path)
    return _last


def wait() -> None:
    """Wait for the pending save. Its failure is left for its `wait` or the next save to raise."""
    if _last is not None:
        _last._ended.wait()


# Before Python shuts its thread pools down, which a store's client needs. Hooks run last in, first out.
threading._register_atexit(wait)  # type: ignore[attr-defined]


def raise_unseen_failure() -> None:
    wait()
    if _last is not None and _last._failure is not None and not _last._failure_seen:
        _last._failure_seen = True
        raise CheckpointError(f"{_last._failure} This save was not begun: call it again.") from _last._failure


@atexit.register
def _report_at_exit() -> None:
    try:
        if _last is not None and not _last._failure_seen:
            _last.wait()
    except DTensorError as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        _fail_at_exit()


def _fail_at_exit() -> None:
    """Python's exit handlers cannot set the exit code. One of the C library can, after they have all run."""
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


def _forget() -> None:
    global _last
    _last = None


os.register_at_fork(after_in_child=_forget)
