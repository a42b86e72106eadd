"""Checking what a mapped function returned, and wrapping it."""

from collections.abc import Hashable, Sequence
from typing import Any

import paddle

from ..comm.agreement import Piece, check_replicas
from ..eager.gradients import is_differentiable, needs_gradient
from ..errors import ArgumentTypeError, GradientError
from ..runtime import native
from ..runtime.autograd import reaches_other_leaves
from ..runtime.tensors import ShardSpec
from . import trees
from .gradient_rule import unplaced_input_error
from .graph import Tape
from .output_shapes import OutputSpecs, fits, is_placed, shape_cache
from .plans import CallPlan, Output
from .scope import Scope, closed_over_error


def finish(
    result: Any,
    plan: CallPlan,
    signature: tuple[Hashable, ...],
    running: Scope,
    tracked_inputs: list[paddle.Tensor],
    tape: Tape | None,
    own_leaves: Sequence[Any],
) -> tuple[Any, OutputSpecs]:
    """The result with its placed values wrapped and on the tape, and what is known of them."""
    options = plan.options
    values: list[Any] = []
    tree = trees.flatten(result, values)
    outputs = plan.outputs(tree)
    if options.check:
        check_outputs(outputs, values, running)
        _check_claims(outputs, values, running)
    known, wrapped = _wrap_outputs((signature, tree), outputs, values, running, _shape_mode(plan, running))
    if tape is not None:
        placed = [value for value, spec in zip(values, known.specs, strict=True) if spec]
        refuse_closed_over(placed, running, plan, own_leaves)
        running.varying_axes |= plan.varying_axes
        _record(tape, tracked_inputs, known.specs, values, wrapped)
    return trees.refill(result, tree, wrapped), known


def _shape_mode(plan: CallPlan, running: Scope) -> object:
    """The caller's word that the pieces are even is taken only after the first call."""
    return "dynamic" if running.is_first and plan.options.out_shapes == "even" else plan.options.out_shapes


def _record(
    tape: Tape,
    tracked_inputs: list[paddle.Tensor],
    specs: Sequence[ShardSpec | None],
    values: list[Any],
    wrapped: list[Any],
) -> None:
    results = []
    for spec, value, result in zip(specs, values, wrapped, strict=True):
        # Another rank's output may need a gradient where this one's does not, so the inputs decide too.
        if spec is not None and (not value.stop_gradient or (tracked_inputs and is_differentiable(value))):
            tape.leave(value, spec)
            results.append(result)
    if results:
        tape.record(tracked_inputs, results)


def _wrap_outputs(
    signature: Hashable, outputs: Sequence[Output], values: list[Any], running: Scope, mode: object
) -> tuple[OutputSpecs, list[Any]]:
    """What is known of the outputs, and the values with the placed ones wrapped. `mode` is `out_shapes`."""
    assert running.mesh is not None
    cache = shape_cache(running.mesh)
    cache.calls += 1
    known = None if mode == "dynamic" else cache.known.get(signature)
    wrapped = _wrap_as_before(known, outputs, values, running) if known else None
    if known is None or wrapped is None:
        check_outputs(outputs, values, running)
        known = cache.update(signature, running.mesh, outputs, values, mode)
        wrapped = _wrap_as_before(known, outputs, values, running)
        assert wrapped is not None
    return known, wrapped


def _wrap_as_before(
    known: OutputSpecs, outputs: Sequence[Output], values: list[Any], running: Scope
) -> list[Any] | None:
    """None if the values are not like those that were remembered."""
    wrapped, dtype_code = values.copy(), native.load().dtype_of
    for index, spec in enumerate(known.specs):
        value = values[index]
        if spec is None:
            check_outputs([outputs[index]], [value], running)
            if is_placed(outputs[index], value):
                return None
            continue
        result = spec.try_wrap(value)
        if (result is None and not fits(spec, value)) or dtype_code(value) != known.dtypes[index]:
            return None
        wrapped[index] = spec.wrap(value) if result is None else result
    return wrapped


def check_outputs(outputs: Sequence[Output], values: Sequence[Any], running: Scope) -> None:
    operands = running.operands
    for output, value in zip(outputs, values, strict=True):
        if not operands.is_dense(value):
            if operands.is_dist(value):
                raise closed_over_error(output.name)
            if output.placements is not None and (output.is_stated or hasattr(value, "stop_gradient")):
                raise ArgumentTypeError(
                    f"{output.name} is {operands.describe(value)}, but out_placements gives it "
                    f"{list(output.placements)}. Return a dense tensor, or place it None."
                )
        elif output.placements is None and not running.is_manual and needs_gradient(value):
            if running.has_empty_inputs:
                continue  # which need a gradient only here; if the output truly does, the other ranks say so
            raise GradientError(
                f"{output.name} needs a gradient but is placed None, so nothing says how the ranks' gradients "
                "combine. Give it placements in out_placements, or detach it."
            )


def _check_claims(outputs: Sequence[Output], values: Sequence[Any], running: Scope) -> None:
    assert running.mesh is not None
    pairs = zip(outputs, values, strict=True)
    pieces = [
        Piece(output.name, value, output.placements or ())
        for output, value in pairs
        if is_placed(output, value)
    ]
    remedy = "Place it Partial() or Shard, or all_reduce it inside the function."
    check_replicas(running.mesh, pieces, "checking the outputs of a local_map", remedy)


def refuse_closed_over(placed: Sequence[Any], running: Scope, plan: CallPlan, leaves: Sequence[Any]) -> None:
    """Where the ranks all do the same, such a tensor's gradient is whole."""
    assert running.mesh is not None
    if running.is_manual or not reaches_other_leaves(placed, leaves):
        return
    if running.check or running.mesh.size(sorted(running.varying_axes | plan.varying_axes)) > 1:
        raise unplaced_input_error()
