"""paddle.grad with `grad_outputs`.

Given as many outputs as inputs, Paddle asks whether each pair shares memory. It takes both for dense tensors, and
crashes on a DistTensor.
"""

from collections.abc import Callable
from typing import Any

import paddle
from paddle.base import core

from ..runtime import hooks, tensors
from ..runtime.patcher import Patcher


@hooks.SEEDS.implement
def _apply(patcher: Patcher) -> None:
    patcher.wrap(core.eager, "run_partial_grad", _with_seeds)


def _with_seeds(stock: Callable[..., Any], outputs: Any, inputs: Any, seeds: Any, *options: Any) -> Any:
    if seeds and len(outputs) == len(inputs) and any(map(tensors.is_dist, (*outputs, *inputs))):
        constant = paddle.zeros([])  # Paddle skips an output that needs no gradient
        outputs, seeds = [*outputs, constant], [*seeds, constant]
    return stock(outputs, inputs, seeds, *options)
