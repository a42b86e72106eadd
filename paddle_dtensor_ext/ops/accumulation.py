"""A leaf's gradients from several backwards, which Paddle adds up in `.grad` whatever their placements.

The gate prepares each leaf that an operator takes. These are the other ways for a leaf to get a gradient.
"""

import functools
from typing import Any

import paddle
from paddle.autograd import PyLayer

from ..eager.accumulation import accumulate_in_one_layout, accumulate_last
from ..eager.boundary import to_local, whole_gradient
from ..runtime import backward_errors, hooks, tensors
from ..runtime.autograd import APPLY
from ..runtime.patcher import Patcher


@hooks.ACCUMULATION.implement
def _apply(patcher: Patcher) -> None:
    patcher.set(PyLayer, "apply", classmethod(_apply_layer))
    patcher.wrap(paddle.Tensor, "_register_grad_hook", _register_hook)


def _apply_layer(layer: type, *args: Any, **kwargs: Any) -> Any:
    for value in (*args, *kwargs.values()):
        if tensors.is_dist(value):
            accumulate_in_one_layout(value)
    return APPLY(layer, *args, **kwargs)


def _register_hook(stock: Any, self: paddle.Tensor, hook: Any) -> int:
    """A user's hook may return another layout, so ours must run after it."""
    number = stock(self, backward_errors.kept(functools.partial(_run_hook, hook)))
    accumulate_last(self)
    return number


def _run_hook(hook: Any, gradient: paddle.Tensor | None) -> Any:
    """A dense gradient stays dense, since the nodes that it goes on to do not pass the gate."""
    result = hook(gradient)
    if tensors.is_dist(result) and gradient is not None and tensors.is_dense(gradient):
        return whole_gradient(result) if result.shape == gradient.shape else to_local(result)
    return result
