"""Moving tensor data between ranks, on Paddle's process groups."""

import paddle

from ...errors import UnsupportedError
from .. import devices
from .base import Transport
from .gloo import GlooTransport

__all__ = ["Transport", "transport_for"]

_GLOO = GlooTransport()


def transport_for(tensor: paddle.Tensor) -> Transport:
    """The transport that reaches the memory of `tensor`."""
    if not devices.device_of(tensor).is_host:
        raise UnsupportedError(f"no transport reaches {tensor.place}. Move the tensor to the CPU.")
    return _GLOO
