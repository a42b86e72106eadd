"""Gradients of several backwards, which Paddle adds up in `.grad` whatever their placements."""

from typing import Any

import paddle
from paddle.base import core
from paddle.tensor import creation

from ..eager.gradients import accumulate_in_one_layout
from ..runtime import hooks, introspection, tensors
from ..runtime.autograd import STOP_GRADIENT
from ..runtime.patcher import Patcher


@hooks.ACCUMULATION.implement
def _apply(patcher: Patcher) -> None:
    # A graph does not tell its leaves, so each is recorded when it comes to need a gradient.
    waiting = introspection.instances_of(paddle.Tensor)

    def set_flag(tensor: paddle.Tensor, stop_gradient: bool) -> None:
        STOP_GRADIENT.__set__(tensor, stop_gradient)
        if not stop_gradient:
            waiting[id(tensor)] = tensor

    def to_tensor(stock: Any, *args: Any, **kwargs: Any) -> paddle.Tensor:
        tensor = stock(*args, **kwargs)
        if not tensor.stop_gradient:
            waiting[id(tensor)] = tensor
        return tensor

    def run_backward(stock: Any, *args: Any, **kwargs: Any) -> Any:
        # Dense ones keep waiting. When they meet a DistTensor, they become one, or on Paddle 2.6 their gradient does.
        for identity, tensor in list(waiting.items()):
            if tensors.is_dist(tensor) or tensors.is_dist(tensor.grad):
                accumulate_in_one_layout(tensor)
                waiting.pop(identity, None)
        return stock(*args, **kwargs)

    patcher.set(
        paddle.Tensor, "stop_gradient", property(STOP_GRADIENT.__get__, set_flag, doc=STOP_GRADIENT.__doc__)
    )
    patcher.wrap(creation, "_to_tensor_non_static", to_tensor)
    patcher.wrap(core.eager, "run_backward", run_backward)
