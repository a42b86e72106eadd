"""The autograd node of a mapped call.

The function's own graph starts at local leaves, and its whole backward runs inside this one node. So the outer
graph is the same on every rank, however the local ones differ, and Paddle runs the calls' collectives in one order.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle

from ..comm import stock_calls
from ..eager.accumulation import accumulate_in_one_layout
from ..eager.gradients import (
    LocalMeta,
    local_gradient,
    refuse_second_derivative,
    unshared,
)
from ..errors import GradientError
from ..runtime import backward_errors, devices, memory, native
from ..runtime.autograd import Node, take_gradients, without_data
from ..runtime.tensors import ShardSpec
from . import final_hooks, usage
from .gradient_rule import InputGradient, input_rule, output_shares, refuse_stock_calls, remedy_for
from .scope import Scope


class Tracked(NamedTuple):
    """An input that needs a gradient."""

    spec: ShardSpec
    gradient: InputGradient


class Tape:
    """What the backward of one call needs. Its tensors are stand-ins without data."""

    __slots__ = ("inputs", "leaves", "outputs", "scope", "stock_calls", "token")

    def __init__(self, scope: Scope, stock_calls: int) -> None:
        self.scope = scope
        self.inputs: list[tuple[Tracked, weakref.ref[paddle.Tensor]]] = []
        self.leaves: list[paddle.Tensor] = []
        self.outputs: list[tuple[ShardSpec, paddle.Tensor]] = []
        self.token: paddle.Tensor | None = None
        # The count of paddle.distributed calls before the function; once recorded, of those that it made.
        self.stock_calls = stock_calls

    def enter(self, tensor: paddle.Tensor, piece: paddle.Tensor, tracked: Tracked) -> None:
        """Make `piece`, the piece of `tensor`, a leaf of the function's graph."""
        piece.stop_gradient = False
        self.inputs.append((tracked, weakref.ref(tensor)))
        self.leaves.append(without_data(piece))

    def leave(self, local: paddle.Tensor, spec: ShardSpec) -> None:
        self.outputs.append((spec, without_data(local)))

    def record(self, inputs: list[paddle.Tensor], results: list[paddle.Tensor]) -> None:
        """Make `results` outputs of one node, whose inputs are those that entered."""
        self.token = self.scope.token
        self.stock_calls = stock_calls.count() - self.stock_calls
        native.load().record_call(
            inputs or [new_leaf_token()], results, _backward, backward_errors.keep, self
        )


@functools.cache
def _token_memory() -> paddle.Tensor:
    return memory.fill(memory.allocate((), np.dtype(np.float32), devices.HOST), 0)


def new_token() -> paddle.Tensor:
    return memory.detached(_token_memory())


def new_leaf_token() -> paddle.Tensor:
    token = new_token()
    token.stop_gradient = False
    return token


def _backward(
    gradients: list[paddle.Tensor | None], creates_graph: bool, tape: Tape | None
) -> tuple[paddle.Tensor | None, ...]:
    with paddle.set_grad_enabled(creates_graph):
        refuse_second_derivative("local_map")
        if tape is None:
            raise GradientError(
                "local_map: an earlier backward has freed this call's graph. Pass it retain_graph=True, or add "
                "the losses up and run one backward."
            )
        if tape.outputs:
            _run_local_backward(tape, gradients)
        return _input_gradients(tape, _seeded(gradients))


def _seeded(gradients: Sequence[paddle.Tensor | None]) -> tuple[bool, ...]:
    return tuple(gradient is not None for gradient in gradients)


def _run_local_backward(tape: Tape, gradients: Sequence[paddle.Tensor | None]) -> None:
    scope, calls_before = tape.scope, stock_calls.count()
    refuse_stock_calls(tape.stock_calls, scope, "forward")
    roots, seeds = [], []
    for (spec, output), gradient in zip(tape.outputs, gradients, strict=True):
        if gradient is None:
            continue
        shares = output_shares(spec.layout, scope)
        # Even a rank that has no use for the gradient takes part in resharding it.
        local = local_gradient(gradient, spec.layout)
        if not output.stop_gradient:
            roots.append(output)
            seeds.append(unshared(memory.scaled(local, 1, shares), gradient))
    with paddle.enable_grad():
        start = _Seed.record(*roots, new_leaf_token() if tape.token is None else tape.token, _Seeds(seeds))
    # The outer backward frees this graph, by dropping the tape, unless it retains its own.
    with usage.without_unused_collectives(scope, _seeded(gradients), roots), final_hooks.postponed():
        start.backward(retain_graph=True)
    refuse_stock_calls(stock_calls.count() - calls_before, scope, "backward")


class _Seeds:
    """An object, since Paddle would take the tensors in a list for inputs."""

    def __init__(self, gradients: list[paddle.Tensor]) -> None:
        self.gradients = gradients


class _Seed(Node):
    """One root for the outputs and the token; Paddle refuses a root that is given twice."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> paddle.Tensor:
        ctx.seeds = arguments[-1]
        return new_token()

    @staticmethod
    def backward(ctx: Any, _: paddle.Tensor) -> tuple[paddle.Tensor | None, ...]:
        gradients, ctx.seeds.gradients = ctx.seeds.gradients, []
        return *gradients, None


def _input_gradients(tape: Tape, seeded: tuple[bool, ...]) -> tuple[paddle.Tensor | None, ...]:
    scope, addresses, gradients = tape.scope, set(), take_gradients(tape.leaves)
    results: list[paddle.Tensor | None] = []
    unused = usage.unused_arguments(scope, seeded, [gradient is not None for gradient in gradients])
    for (each, tensor), leaf, gradient, is_unused in zip(
        tape.inputs, tape.leaves, gradients, unused, strict=True
    ):
        if each.spec.box is None:
            results.append(each.spec.of_gradient.unallocated(memory.dtype_of(leaf)))
            continue
        # The nodes behind any other tensor run anyway, and cannot take None.
        if is_unused and getattr(tensor(), "is_leaf", False):
            results.append(None)
            continue
        if gradient is None:
            gradient = LocalMeta.of(leaf).or_zeros(None)
        rule = input_rule(each.gradient, each.spec.layout.mesh, scope.varying_axes, scope.is_manual)
        local = rule.apply(gradient, "local_map")
        # A custom backward may hand one gradient to two inputs, and Paddle would overwrite it for both.
        local = memory.copy_of(local) if local.data_ptr() in addresses else local
        addresses.add(local.data_ptr())
        if scope.check:
            rule.check(local, each.gradient.name, "local_map", remedy_for(scope))
        accumulate_in_one_layout(tensor())
        results.append(each.spec.of_gradient.wrap(local))
    return tuple(results)
