"""The start of a backward that has seeds, or both dense tensors and DistTensors.

If it is given one DistTensor, Paddle relabels all the others in place, and with seeds it may crash. So it gets none:
the backward starts from a dense token, whose node hands each output its seed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle.base import core

from ..eager.accumulation import accumulate_in_one_layout
from ..eager.boundary import whole_gradient
from ..eager.sharding import sharded_copy
from ..errors import ArgumentError
from ..mapping.graph import new_token
from ..runtime import backward_errors, hooks, memory, native, tensors
from ..runtime.autograd import without_data
from ..runtime.patcher import Patcher

_Tensors = Sequence[paddle.Tensor]
_Seeds = Sequence[paddle.Tensor | None]


@hooks.SEEDS.implement
def _apply(patcher: Patcher) -> None:
    patcher.wrap(core.eager, "run_backward", _backward)
    patcher.wrap(core.eager, "run_partial_grad", _grad)


def _backward(stock: Callable[..., Any], outputs: _Tensors, seeds: _Seeds, *options: Any) -> Any:
    if _needs_root(outputs, seeds):
        outputs, seeds = [_root(outputs, seeds, False)], []
    return stock(outputs, seeds, *options)


def _grad(
    stock: Callable[..., Any], outputs: _Tensors, inputs: _Tensors, seeds: _Seeds, *options: Any
) -> Any:
    retains, records, only_inputs, allows_unused, cut, *others = options
    if _needs_root([*outputs, *inputs, *cut], seeds):
        outputs, seeds = [_root(outputs, seeds, records)], []
        inputs, cut = ([without_data(x) if tensors.is_dist(x) else x for x in each] for each in (inputs, cut))
    return stock(outputs, inputs, seeds, retains, records, only_inputs, allows_unused, cut, *others)


def _needs_root(given: _Tensors, seeds: _Seeds) -> bool:
    kinds = set(map(tensors.is_dist, (*given, *(seeds or ()))))
    return True in kinds and (False in kinds or bool(seeds))


def _root(outputs: _Tensors, seeds: _Seeds, records: bool) -> paddle.Tensor:
    with paddle.set_grad_enabled(records):
        gradients = tuple(map(_seed_for, outputs, seeds or [None] * len(outputs)))
    # The second backward of a sum crashes if the seed was a constant.
    for gradient in gradients if records else ():
        gradient.stop_gradient = False
    token = new_token()
    native.load().record_call(list(outputs), [token], lambda *_: gradients, backward_errors.keep, None)
    return token


def _seed_for(output: paddle.Tensor, seed: paddle.Tensor | None) -> paddle.Tensor:
    """In the output's layout. It is a copy, since it may become a `.grad`."""
    spec = tensors.supported_spec(output)
    if spec:
        accumulate_in_one_layout(output)
    if seed is None:
        if spec is None or spec.box is not None:
            return paddle.ones_like(output)
        return spec.of_gradient.unallocated(memory.dtype_of(output))
    if seed.shape != output.shape and {*seed.shape, *output.shape} == {1}:
        seed = seed.reshape(output.shape)
    # A placeholder's sizes read -1, and cannot be compared.
    if seed.shape != output.shape and min([0, *seed.shape, *output.shape]) == 0:
        raise ArgumentError(
            f"a gradient of shape {list(seed.shape)} was passed for an output of shape {list(output.shape)}. "
            "Pass one of the output's whole shape."
        )
    if spec:
        return sharded_copy(seed, spec.layout.mesh, spec.layout.reduced.placements)
    return whole_gradient(seed) if tensors.is_dist(seed) and not tensors.is_dist(output) else seed.clone()
