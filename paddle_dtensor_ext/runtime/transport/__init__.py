"""Moving tensor data between ranks, on Paddle's process groups."""

import paddle

from .. import devices
from . import communicator
from .base import Transport
from .gloo import GlooTransport
from .nccl import NcclTransport

__all__ = ["Transport", "transport_for"]

_GLOO = GlooTransport()
_NCCL = NcclTransport(through_host=_GLOO)


def transport_for(tensor: paddle.Tensor) -> Transport:
    """The transport that reaches the memory of `tensor`. All ranks of a call must be on one kind of device."""
    return _NCCL if communicator.reaches(devices.device_of(tensor)) else _GLOO
