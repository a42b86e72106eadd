"""Moving tensor data between ranks, on Paddle's process groups."""

import paddle

from ...runtime import devices
from . import communicator
from .base import Transport
from .gloo import GlooTransport
from .nccl import NcclTransport
from .off_device import OffDeviceTransport

__all__ = ["Transport", "transport_for"]

_GLOO = GlooTransport()
_NCCL = NcclTransport(through_host=_GLOO)
_OFF_DEVICE = OffDeviceTransport(_NCCL)


def transport_for(tensor: paddle.Tensor) -> Transport:
    """The transport for `tensor`. The current device picks the backend, as ranks must agree on that unasked."""
    device = devices.current()
    if not communicator.reaches(device):
        return _GLOO
    return _NCCL if devices.device_of(tensor) == device else _OFF_DEVICE
