"""A device's current stream, and the host buffers that copies on it pass through.

Only GPUs and custom devices let Python at their streams. Copies to and from any other place block.
"""

import collections
import os
from typing import Any

import numpy as np
from paddle.base import core

from ..errors import UnsupportedError
from . import convert, devices, native
from .devices import Device

# One is being filled, one is being copied, and one absorbs the jitter between the two.
_BUFFERS_IN_ROTATION = 3


def handle(device: Device) -> int:
    """The current stream as the native module takes it, or 0."""
    stream = _current_stream(device)
    if stream is None:
        return 0
    return stream.cuda_stream if device.is_gpu else stream.raw_stream


def record_event(device: Device) -> Any:
    """An event behind the copy that was just enqueued, which made its GPU the thread's current one; or None."""
    stream = _current_stream(device)
    if stream is None:
        return None
    # Not paddle.device.Event, which Paddle 3.3 cannot make for a custom device.
    event = core.CUDAEvent() if device.is_gpu else core.CustomDeviceEvent(device.custom_name, device.number)
    event.record(stream)
    return event


def _current_stream(device: Device) -> Any:
    if device.is_gpu:
        return core._get_current_stream(device.number)
    if device.custom_name:
        return core._get_current_custom_device_stream(device.custom_name, device.number)
    return None


def refuse_in_graph(device: Device, what: str, remedy: str) -> None:
    """A replay repeats the device's work without the host's, so work that needs both would give stale values."""
    if not device.is_host and core.is_cuda_graph_capturing():
        raise UnsupportedError(f"{what} cannot be captured into a CUDA graph. {remedy}")


def refuse_draw_in_graph(device: Device) -> None:
    remedy = "Every replay would repeat its values. Draw them outside the graph, or set the probability to 0."
    refuse_in_graph(device, "a random draw for a DistTensor, such as dropout's,", remedy)


class Buffer:
    """Host bytes for copies to or from one device: pinned for a GPU, whose copies then overlap the host's work."""

    def __init__(self, device: Device, size: int) -> None:
        place = devices.PINNED if device.is_gpu else devices.HOST
        self.tensor = native.load().allocate([size], convert.DTYPE_CODES[np.dtype(np.uint8)], place)
        self._key = device, size
        self._event: Any = None

    @classmethod
    def take(cls, device: Device, size: int) -> "Buffer":
        """A buffer that no copy is using. Give it back with `release`, or else `wait` before dropping it."""
        remedy = (
            "Run the step once before the capture, and keep reads and assignments of host values outside it."
        )
        refuse_in_graph(device, "a copy between the host and the device", remedy)
        idle = _idle[device, size]
        try:
            buffer = idle.popleft() if len(idle) >= _BUFFERS_IN_ROTATION else cls(device, size)
        except IndexError:  # other threads were quicker
            buffer = cls(device, size)
        buffer.wait()
        return buffer

    def mark_busy(self) -> None:
        """Call this after enqueueing a copy to or from the buffer."""
        self._event = record_event(self._key[0])

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()
            self._event = None

    def release(self) -> None:
        _idle[self._key].append(self)


_idle: dict[tuple[Device, int], collections.deque[Buffer]] = collections.defaultdict(collections.deque)
os.register_at_fork(after_in_child=_idle.clear)
