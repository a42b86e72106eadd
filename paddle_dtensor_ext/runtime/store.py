"""Connections to the job's key-value store, which rank 0 hosts."""

import atexit
import contextlib
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from paddle.base import core

from ..errors import CommunicationError
from . import world

_USERS = "dtx/users"
_connections = threading.local()
_job_store: list[Any] = []


def connection() -> Any:
    """This thread's connection. One is a bare socket, so threads cannot share it."""
    if not hasattr(_connections, "store"):
        host, port = _address()
        if threading.current_thread() is threading.main_thread():
            _connections.store = core.create_or_get_global_tcp_store()
        else:
            # A world size of 0 skips the roll call that the job's own connections take part in.
            _connections.store = core.TCPStore(host, port, False, 0)
        _send_without_delay(port)
        if not _job_store:
            _job_store.append(_connections.store)
            _connections.store.add(_USERS, 1)
    return _connections.store


def _address() -> tuple[str, int]:
    address = os.environ.get("PADDLE_MASTER") or os.environ.get("PADDLE_TRAINER_ENDPOINTS", "").split(",")[0]
    host, _, port = address.rpartition(":")
    if not port.isdigit():
        raise CommunicationError(
            "the job has several ranks, but PADDLE_MASTER does not give the host:port of rank 0. "
            "Start it with `python -m paddle.distributed.launch`."
        )
    return host, int(port)


def _send_without_delay(port: int) -> None:
    """Paddle's client sends a request in pieces, so Nagle's algorithm would hold each for 40 ms."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        # Stated as non-blocking, so that Python leaves the mode of Paddle's socket alone.
        with contextlib.suppress(OSError):
            borrowed = socket.socket(socket.AF_INET, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, 0, descriptor)
            try:
                if port in (*borrowed.getpeername()[1:2], *borrowed.getsockname()[1:2]):
                    borrowed.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            finally:
                borrowed.detach()


def poll(done: Callable[[], bool], seconds: float) -> bool:
    """Whether `done` came true in time. The store's own wait has no timeout per call."""
    start = time.monotonic()
    while not done():
        waited = time.monotonic() - start
        if waited > seconds:
            return False
        time.sleep(min(waited / 8, 0.05))
    return True


# Registered on import, so that it runs after the exit hooks of the modules that use the store.
@atexit.register
def _leave() -> None:
    """Rank 0 takes the store with it, so it stays until the others have read their last answers."""
    if not _job_store:
        return
    store = _job_store.pop()
    with contextlib.suppress(Exception):  # the host may be gone already
        store.add(_USERS, -1)
        if world.rank() == 0:
            failing = hasattr(sys, "last_value")
            poll(lambda: store.add(_USERS, 0) == 0, 2.0 if failing else min(world.timeout(), 30.0))


def _forget() -> None:
    _job_store.clear()
    vars(_connections).clear()


os.register_at_fork(after_in_child=_forget)
