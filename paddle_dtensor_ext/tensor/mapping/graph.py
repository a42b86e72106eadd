"""The autograd nodes around a mapped function.

Each rank's local values count as independent, and each step is transposed as it is. A replicated output thus
hands each rank 1/n of its gradient, and the ranks' gradients for a replicated input are summed. On an axis where
nothing varies the two cancel, and both are skipped.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle

from ...errors import GradientError
from ...layout import REPLICATE, Partial, Placements
from ...layout.placement import without_partials
from ...runtime import devices, memory, watch
from ...runtime.autograd import Node
from ...runtime.tensors import Holding
from ..agreement import Piece, check_replicas
from ..gradients import (
    GradientRule,
    LocalMeta,
    averaged_over,
    local_gradient,
    refuse_second_derivative,
    unshared,
)
from .scope import Scope


class Tracked(NamedTuple):
    """An input that needs a gradient. `label` places its local gradients, in manual mode."""

    name: str
    held: Holding
    placements: Placements
    label: Placements | None


def enter(inputs: list[paddle.Tensor], tracked: list[Tracked], scope: Scope) -> Sequence[paddle.Tensor]:
    """The local tensors of `inputs`, from one node that reduces all their gradients in a fixed order."""
    pieces, metas = [], []
    for each, tensor in zip(tracked, inputs, strict=True):
        pieces.append(each.held.unwrap(tensor) if each.held.box else new_token())
        metas.append(LocalMeta.of(tensor))
    # One argument each: of a list, Paddle 2.6 gives the last tensor the first gradient, and the others none.
    entered = _Enter.record(*inputs, _Result((*pieces, new_token()), (tracked, metas, scope)))
    scope.token = entered[-1]
    return entered


def leave(
    local: paddle.Tensor, wrapped: paddle.Tensor, held: Holding, scope: Scope, stock_calls: int
) -> paddle.Tensor:
    """`wrapped`, which aliases `local`, as a node of the graph."""
    meta = None if local.stop_gradient else LocalMeta.of(local)
    return _Leave.record(
        local, scope.token, _Result(wrapped, (held, scope, stock_calls, scope.token is not None, meta))
    )


def placeholder(held: Holding, scope: Scope) -> paddle.Tensor:
    """An output on a rank outside the mesh. Its backward still reaches the inputs, which may be this rank's."""
    return (
        held.hollow(_FLOAT32)
        if scope.token is None
        else _Placeholder.record(scope.token, _Result(held.hollow(_FLOAT32), None))
    )


_FLOAT32 = np.dtype(np.float32)


@functools.cache
def _token_memory() -> paddle.Tensor:
    return memory.fill(memory.allocate((), _FLOAT32, devices.HOST), 0)


def new_token() -> paddle.Tensor:
    return memory.detached(_token_memory())


def _refuse_stock_calls(when: str) -> None:
    raise GradientError(
        f"local_map: the function called paddle.distributed {when}, so its gradients cannot be derived. "
        "Use this package's collectives instead. Or state how each input's local gradient is placed with "
        "in_grad_placements: one entry per input, the same as in in_placements, but with Partial() on each axis "
        "over which your code leaves that gradient unsummed."
    )


@functools.lru_cache(maxsize=4096)
def _input_rule(each: Tracked, varying_axes: frozenset[int], is_manual: bool) -> GradientRule:
    if is_manual:
        label = each.placements if each.label is None else each.label
    else:
        placements = enumerate(each.placements)
        label = tuple(Partial() if p == REPLICATE and axis in varying_axes else p for axis, p in placements)
    return GradientRule.of(each.held.layout.mesh, each.placements, label)


class _Result:
    """An object, since Paddle would take the tensors in a tuple for inputs."""

    __slots__ = ("state", "value")

    def __init__(self, value: Any, state: Any) -> None:
        self.value, self.state = value, state


class _Given(Node):
    """A node whose last argument is its result, made beforehand, with what its backward needs."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        result = arguments[-1]
        ctx.materialize_grads, ctx.state = False, result.state
        return result.value


class _Enter(_Given):
    @staticmethod
    def backward(ctx: Any, *gradients: paddle.Tensor | None) -> tuple[paddle.Tensor, ...]:
        tracked, metas, scope = ctx.state
        at_start, scope.stock_calls = scope.stock_calls, -1
        if not scope.is_manual and 0 <= at_start != watch.stock_calls:
            _refuse_stock_calls("in its backward")
        results = []
        for each, meta, gradient in zip(tracked, metas, gradients, strict=False):
            if each.held.box is None:
                results.append(each.held.of_gradient.hollow(meta.dtype))
                continue
            rule = _input_rule(each, scope.varying_axes, scope.is_manual)
            local = unshared(rule.apply(meta.or_zeros(gradient), "local_map"), gradient)
            if scope.check:
                _check_gradient(each, local, scope)
            results.append(each.held.of_gradient.wrap(local))
        return tuple(results)


def _check_gradient(each: Tracked, local: paddle.Tensor, scope: Scope) -> None:
    remedy = (
        "If each rank's gradient is an addend, say Partial() for that axis in in_grad_placements."
        if scope.is_manual
        else "The function must be linear in a Partial input, and learn its rank only from collectives.axis_index."
    )
    piece = Piece(f"local_map: the gradient of {each.name}", local, without_partials(each.placements))
    check_replicas(each.held.layout.mesh, [piece], f"the backward of {each.name} of a local_map", remedy)


class _Leave(_Given):
    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor | None) -> Any:
        held, scope, stock_calls, has_token, meta = ctx.state
        layout = held.layout
        refuse_second_derivative("local_map")
        if stock_calls and not scope.is_manual:
            _refuse_stock_calls("in its forward")
        if scope.stock_calls < 0:
            scope.stock_calls = watch.stock_calls
        shares = averaged_over(layout.mesh, layout.placements, "local_map")
        if not scope.is_manual:
            shares *= layout.mesh.size([axis for axis in layout.replica_axes if axis in scope.varying_axes])
        # Even a rank that has no use for the gradient takes part in resharding it.
        local = None if gradient is None else local_gradient(gradient, layout)
        local = meta and unshared(memory.scaled(meta.or_zeros(local), 1, shares), gradient)
        return (local, None) if has_token else local


class _Placeholder(_Given):
    @staticmethod
    def backward(ctx: Any, _: paddle.Tensor | None) -> None:
        return None
