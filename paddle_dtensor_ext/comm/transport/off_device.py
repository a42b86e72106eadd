"""A device's transport, for a tensor that is somewhere else: on the CPU in a job on GPUs, say."""

from collections.abc import Callable
from typing import Any

import paddle

from ...runtime import devices, memory
from .base import Transport


class OffDeviceTransport(Transport):
    """Collectives run on a copy on the current device, and their results go back to the input's place."""

    def __init__(self, inner: Transport) -> None:
        self.name, self._inner = inner.name, inner

    def move(self, *args: Any, **kwargs: Any) -> None:
        self._inner.move(*args, **kwargs)

    def share_integers(self, *args: Any, **kwargs: Any) -> list[list[int]]:
        return self._inner.share_integers(*args, **kwargs)

    def all_reduce(self, *args: Any, **kwargs: Any) -> paddle.Tensor:
        return _on_current_device(self._inner.all_reduce, *args, **kwargs)

    def reduce_scatter(self, *args: Any, **kwargs: Any) -> paddle.Tensor:
        return _on_current_device(self._inner.reduce_scatter, *args, **kwargs)

    def all_gather(self, *args: Any, **kwargs: Any) -> paddle.Tensor:
        return _on_current_device(self._inner.all_gather, *args, **kwargs)

    def all_to_all(self, *args: Any, **kwargs: Any) -> paddle.Tensor:
        return _on_current_device(self._inner.all_to_all, *args, **kwargs)


def _on_current_device(
    collective: Callable[..., paddle.Tensor], local: paddle.Tensor, *args: Any, **kwargs: Any
) -> paddle.Tensor:
    result = collective(memory.on_device(local, devices.current()), *args, **kwargs)
    return memory.on_device(result, devices.device_of(local))
