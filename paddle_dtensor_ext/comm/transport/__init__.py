"""Moving tensor data between ranks, on Paddle's process groups."""

from ...runtime import devices
from .. import trace
from . import communicator
from .base import Transport
from .gloo import GlooTransport
from .nccl import NcclTransport
from .traced import TracedTransport

_GLOO = GlooTransport()
_NCCL = NcclTransport(through_host=_GLOO)


def current_transport() -> Transport:
    """The current device picks the backend, not a tensor's place, as the ranks must agree on it unasked."""
    chosen = _NCCL if communicator.reaches(devices.current()) else _GLOO
    return TracedTransport(chosen) if trace.active else chosen
