"""What this process sends over TCP, as the kernel counts it."""

import contextlib
import os
import socket
import struct
from types import SimpleNamespace

import paddle.distributed as dist

# In Linux's struct tcp_info.
_SENT_AND_RESENT, _INFO_SIZE = 200, 232


def _sent():
    total = 0
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                with socket.socket(fileno=os.dup(int(descriptor))) as link:
                    info = link.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _INFO_SIZE)
                    sent, resent = struct.unpack_from("2Q", info, _SENT_AND_RESENT)
                    total += sent - resent
    return total


@contextlib.contextmanager
def bytes_sent():
    """Afterwards, `.bytes` is what this rank sent inside the block. Every rank of the job enters it."""
    dist.barrier()
    count, before = SimpleNamespace(bytes=None), _sent()
    yield count
    dist.barrier()
    count.bytes = _sent() - before
