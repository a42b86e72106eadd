"""Where a tensor's memory is, as a plain value that crosses into the native module."""

from typing import Any, NamedTuple

import paddle
from paddle.base import core, framework

from ..errors import ArgumentError
from . import native

# Paddle's AllocationType.
_CPU, _GPU, _PINNED, _XPU = 1, 2, 3, 4


class Device(NamedTuple):
    kind: int
    number: int = 0
    custom_name: str = ""

    @property
    def is_host(self) -> bool:
        return self.kind in (_CPU, _PINNED)

    @property
    def is_gpu(self) -> bool:
        return self.kind == _GPU


HOST = Device(_CPU)
PINNED = Device(_PINNED)
# While static mode is on, Paddle 3's name without the last underscore gives an undefined place.
current_place = getattr(framework, "_current_expected_place_", framework._current_expected_place)


def current() -> Device:
    return as_device(None)


def as_device(place: Any) -> Device:
    """The device that a Paddle place or its name means; None means the current one."""
    if place is None:
        place = current_place()
    if isinstance(place, core.CPUPlace):
        return HOST
    try:
        generic = core.Place()
        generic.set_place(paddle.framework._get_paddle_place(place))
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"the place {place!r} cannot be used: {error}. Pass one such as 'cpu'.") from None
    if generic.is_custom_place():
        return Device(generic._type(), generic.custom_device_id(), generic.custom_device_type())
    if generic.is_gpu_place():
        return Device(_GPU, generic.gpu_device_id())
    if generic.is_xpu_place():
        return Device(_XPU, generic.xpu_device_id())
    return PINNED if generic.is_cuda_pinned_place() else HOST


def device_of(tensor: paddle.Tensor) -> Device:
    """The device of a dense tensor or a DistTensor; the current one while it has no memory."""
    found = native.load().device_of(tensor)
    return current() if found is None else Device(*found)


def generator_of(device: Device) -> Any:
    """The generator from which Paddle's kernels draw there."""
    if device.custom_name:
        return core.default_custom_device_generator(core.CustomPlace(device.custom_name, device.number))
    if device.is_host:
        return core.default_cpu_generator()
    return (core.default_cuda_generator if device.is_gpu else core.default_xpu_generator)(device.number)
