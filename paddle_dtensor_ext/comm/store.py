"""Connections to the job's key-value store, which rank 0 hosts."""

import atexit
import contextlib
import math
import os
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import paddle
from paddle.base import core

from ..errors import CommunicationError
from ..runtime import world

# Of the whole job, whatever its size: about a third of what the store's one thread can serve.
POLLS_PER_SECOND = 16_000
_USERS = "dtx/users"
_MIN_REPLY_SECONDS = 2
_PART_SIZE = 8 << 20
_opening = threading.Lock()
_connections = threading.local()
_job_store: list[Any] = []


class _Socket(NamedTuple):
    """As it was seen. The store's thread may close it at any moment, and its descriptor be used again."""

    descriptor: int
    inode: int
    is_server: bool

    def set_no_delay(self, enabled: bool) -> None:
        with contextlib.suppress(OSError), _borrowed(self.descriptor) as link:
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, enabled)


def connection() -> Any:
    """This thread's connection. One is a bare socket, so threads cannot share it."""
    if not hasattr(_connections, "store"):
        host, port = _address()
        _wait_for_host(host, port)
        if threading.current_thread() is threading.main_thread():
            core.create_or_get_global_tcp_store()
        # Ours is apart from Paddle's, whose gloo groups race without Nagle's delay, and whose waits are its own.
        with _opening:
            before = {link.inode for link in _sockets_on(port)}
            # A world size of 0 skips the roll call that the job's own connections take part in.
            _connections.store, _connections.timeout = core.TCPStore(host, port, False, 0), None
            for link in _sockets_on(port):
                if link.is_server or link.inode not in before:
                    # Paddle sends a message in pieces, so Nagle's algorithm would hold each for 40 ms.
                    link.set_no_delay(True)
                    if not link.is_server:
                        _connections.descriptor = link.descriptor
        if not _job_store:
            _job_store.append(_connections.store)
            _connections.store.add(_USERS, 1)
    if _connections.timeout != (timeout := world.timeout()):
        # A host that is frozen or cut off closes no socket, and Paddle's client would wait forever.
        _connections.timeout, seconds = timeout, max(math.ceil(timeout), _MIN_REPLY_SECONDS)
        with _borrowed(_connections.descriptor) as own:
            own.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, 0))
    return _connections.store


def _wait_for_host(host: str, port: int) -> None:
    """Paddle's client would try for a quarter of an hour, and hear no signal meanwhile."""
    has_been_up = paddle.distributed.is_initialized()

    def answers() -> bool:
        try:
            socket.create_connection((host, port), world.timeout()).close()
        except OSError:
            return False
        return True

    # Rank 0 is about to start it, if it has not yet.
    if world.rank() and not poll(answers, 0 if has_been_up else world.timeout()):
        raise CommunicationError(
            f"the job's store, which rank 0 hosts at {host}:{port}, does not answer. Rank 0 has probably ended; see "
            "its log."
        )


def write(key: str, text: str) -> None:
    """In parts, since the store drops a connection that brings more than 16 MiB at once."""
    count = len(text) // _PART_SIZE + 1
    for part in range(1, count):
        connection().set(f"{key}/{part}", text[part * _PART_SIZE : (part + 1) * _PART_SIZE] + " ")
    connection().set(key, f"{count} {text[:_PART_SIZE]}")


def read(key: str) -> bytes:
    count, _, first = connection().get(key).partition(b" ")
    return b"".join([first, *(connection().get(f"{key}/{part}")[:-1] for part in range(1, int(count)))])


def set_no_delay(port: int, enabled: bool) -> None:
    """For the store's clients, which send a request in pieces, so that Nagle's algorithm holds each for 40 ms."""
    for link in _sockets_on(port):
        if not link.is_server:
            link.set_no_delay(enabled)


def _address() -> tuple[str, int]:
    address = os.environ.get("PADDLE_MASTER") or os.environ.get("PADDLE_TRAINER_ENDPOINTS", "").split(",")[0]
    host, _, port = address.rpartition(":")
    if not port.isdigit():
        raise CommunicationError(
            "the job has several ranks, but PADDLE_MASTER does not give the host:port of rank 0. "
            "Start it with `python -m paddle.distributed.launch`."
        )
    return host, int(port)


def _sockets_on(port: int) -> Iterator[_Socket]:
    """This process's sockets that have `port` at either end, the listener among them."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError), _borrowed(descriptor) as link:
            # On another machine, the system may give a client's own end the number of the store's port.
            is_server = world.rank() == 0 and link.getsockname()[1:2] == (port,)
            if is_server or link.getpeername()[1:2] == (port,):
                yield _Socket(descriptor, os.fstat(descriptor).st_ino, is_server)


@contextlib.contextmanager
def _borrowed(descriptor: int) -> Iterator[socket.socket]:
    # Stated as non-blocking, so that Python leaves the mode of Paddle's socket alone.
    link = socket.socket(socket.AF_INET, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, 0, descriptor)
    try:
        yield link
    finally:
        link.detach()


def poll(done: Callable[[], bool], seconds: float) -> bool:
    """Whether `done` came true in time.

    The store's own wait has no timeout, hears no signal, and needs a new key each time, which it never frees.
    """
    start, shortest = time.monotonic(), (world.size() - 1) / POLLS_PER_SECOND
    while not done():
        waited = time.monotonic() - start
        if waited > seconds:
            return False
        time.sleep(max(min(waited / 8, 0.05), shortest))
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
