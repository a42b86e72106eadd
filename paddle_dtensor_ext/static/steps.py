"""Steps: ops of a static program that run the package's own code on local tensors.

Paddle's static collectives lack CPU kernels, and its boundary ops mislabel uneven shards and give wrong gradients
for a Partial. A step runs what dygraph mode runs instead, and builds its own backward out of more steps. Its code
stays in this process, so a program with steps cannot be saved.

Each step also passes on a token, a scalar with no meaning. A chain of them makes a backward reach every step on
it, even on a rank that has no use for that step's result.
"""

import contextlib
import itertools
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle.autograd import ir_backward
from paddle.base import core, executor, framework
from paddle.base.libpaddle import pir

from ..comm import control
from ..eager.gradients import needs_gradient
from ..errors import ArgumentError, DTensorError, GradientError, name_in
from ..layout import Layout, Mesh, Shape
from ..runtime import convert, devices, hooks, memory, modes, native, version, world
from ..runtime.patcher import Patcher
from . import values
from .values import Operation, Value

_OP = "dtx_step"
_IN_PROGRAM_ORDER = "FLAGS_new_executor_sequential_run"
# A weight's gradient goes through these as a Partial, to be reduced once.
_PASS_PARTIALS = ("add", "assign", "cast", "reshape", "scale", "transpose")
Run = Callable[[paddle.Tensor, paddle.Tensor], paddle.Tensor]


class StepResult(NamedTuple):
    value: Value
    token: Value


@dataclass(eq=False)
class Step:
    """`function` is the public function that errors name.

    `run(x, saved)` gives the result. Without it the step only relabels `x`, and lowering drops it.
    `backward(x, gradient, token)` appends the steps that make the gradient of `x`.
    `peers` run the step together, and check the first time that they agree on `purpose`.
    """

    function: str
    run: Run | None = None
    backward: Callable[[Value, Value, Value], StepResult] | None = None
    peers: Sequence[int] = ()
    purpose: str = ""
    is_random: bool = False


_steps: dict[int, Step] = {}
# From a random start, so that a program of another process finds none of its steps.
_numbers = itertools.count(secrets.randbits(62))
# What the last step that failed raised.
_failures: list[BaseException] = []


def append(
    step: Step,
    x: Value | None,
    result: Layout | Shape,
    mesh: Mesh | None,
    *,
    dtype: np.dtype | None = None,
    after: Value | None = None,
    saved: Value | None = None,
) -> StepResult:
    """Add `step` for the ranks of `mesh`. Its result is distributed if `result` is a layout, and else dense."""
    hooks.STEPS.enable(step)
    number = next(_numbers)
    _steps[number] = step
    # Paddle wants a sharding rule of a custom op with distributed operands, so they are put in afterwards.
    anchor = _new_token(mesh) if after is None or not values.is_dense(after) else after
    code = convert.DTYPE_CODES[values.dtype_of(x) if dtype is None else dtype]
    out, token = native.run_op(_OP, anchor, anchor, anchor, number, code)
    op = out.get_defining_op()
    for index, operand in enumerate((x, after, saved)):
        if operand is not None:
            op.operand(index).set_source(operand)
    out.set_type(pir.create_shaped_type(out.type(), result.shape if isinstance(result, Layout) else result))
    if isinstance(result, Layout):
        values.set_layout(out, result)
    if mesh is not None:
        if world.rank() not in mesh:
            # Paddle removes another rank's ops by their mesh, which the sum of dense tokens would lack.
            values.set_layout(token, values.static_layout([1], mesh, ()))
        values.place_on(op, mesh)
    is_tracked = any(operand is not None and needs_gradient(operand) for operand in (x, after))
    out.stop_gradient = token.stop_gradient = not is_tracked
    # Paddle crashes on reading an op's attributes if this one is set for only some of its results.
    out.persistable = token.persistable = False
    return StepResult(out, token)


@contextlib.contextmanager
def in_front_of(op: Operation) -> Iterator[None]:
    """New steps go just before `op`, and belong to its phase of a training step."""
    pir.set_insertion_point(op)
    with framework.pir_op_role_guard(op.op_role):
        yield


def step_of(op: Operation) -> Step | None:
    return _steps.get(op.attrs()["step"]) if op.name() == f"custom_op.{_OP}" else None


def _new_token(mesh: Mesh | None) -> Value:
    token = paddle._C_ops.full([1], 0.0, core.DataType.FLOAT32, devices.current_place())
    token.stop_gradient = True
    if mesh is not None:
        values.place_on(token.get_defining_op(), mesh)
    return token


def _run(number: int, x: paddle.Tensor, saved: paddle.Tensor) -> paddle.Tensor:
    step = _steps.get(number)
    if step is None:
        raise DTensorError("this program was built by another process. Build it again in this one.")
    try:
        if len(step.peers) > 1:
            control.meet("programs", sorted(step.peers), purpose=step.purpose)
            step.peers = ()
        with modes.dygraph():
            result = x if step.run is None else step.run(x, saved)
            # The executor overwrites values that it thinks are dead, and cannot see an alias.
            return memory.copy_of(result) if memory.shares_memory(result, x) else memory.contiguous(result)
    except BaseException as error:
        if isinstance(error, DTensorError):
            name_in(error, step.function)
        _failures[:] = [error]
        raise


@contextlib.contextmanager
def own_errors() -> Iterator[None]:
    """Raise a step's own error, of which Paddle's executor passes on no more than the text."""
    _failures.clear()
    try:
        yield
    except Exception:
        if _failures:
            raise _failures.pop() from None
        raise


def _gradients(step: Step, inputs: Any, gradients: Any, unwanted: Any) -> list[list[Value | None]]:
    try:
        if step.backward is None:
            raise GradientError(
                "second derivatives through it are not supported. Take the first derivative inside a local_map."
            )
        (gradient,), (token,) = gradients
        made = step.backward(inputs[0][0], gradient, token)
    except DTensorError as error:
        name_in(error, step.function)
        raise
    return [[None if skipped else value] for value, (skipped,) in zip(made, unwanted, strict=True)]


def _call_vjp(stock: Any, op: Operation, inputs: Any, outputs: Any, gradients: Any, unwanted: Any) -> Any:
    if step := step_of(op):
        return _gradients(step, inputs, gradients, unwanted)
    passes = op.name().removeprefix("pd_op.") in _PASS_PARTIALS
    if op.name().startswith("pd_op."):
        gradients = [
            [_like_result(gradient, result, passes) for gradient, result in zip(group, results, strict=False)]
            or group
            for group, results in zip(gradients, outputs, strict=True)
        ]
    return stock(op, inputs, outputs, gradients, unwanted)


def _like_result(gradient: Value, result: Value, passes_partials: bool) -> Value:
    """Paddle's rules for gradients err, or raise, for one that is not laid out as the result is."""
    found, own = map(values.layout_or_none, (gradient, result))
    if found is None or own is None or not found.mesh.same_grid(own.mesh):
        return gradient
    is_alike = (found.reduced if passes_partials else found).placements == own.reduced.placements
    return gradient if is_alike else values.resharded_by_paddle(gradient, own.reduced)


def _keeps_order(stock: Any, ops: Sequence[Operation]) -> bool:
    """Otherwise a backward visits ops by depth, which may differ by rank, and so would its collectives' order.

    The same answer for a whole program also stops its pruning, which an earlier backward's ops need.
    """
    is_whole = bool(ops) and ops[0] == ops[0].get_parent_block().ops[0]
    if is_whole and any(op.name().endswith("_grad") and not core.has_vjp(op) for op in ops):
        return bool(stock(ops))
    return any(map(step_of, values.ops_in(ops))) or bool(stock(ops))


def _number_chunks(stock: Any, block: Any, state: Any) -> None:
    """Paddle asks each op on a list for its chunk of the pipeline, and raises for one that has only dense values."""
    for op in block.ops if any(map(step_of, block.ops)) else ():
        if (
            op.name() in ("builtin.combine", "builtin.split")
            and op.dist_attr is None
            and not op.has_attr("chunk_id")
        ):
            is_split = op.name() == "builtin.split"
            if not is_split or op.operand_source(0).get_defining_op().dist_attr is None:
                op.set_int_attr("chunk_id", -1)
    stock(block, state)


def _prepare_executor(stock: Any, self: Any, request: Any) -> Any:
    ops = values.ops_in(request.program.global_block().ops)
    ours = [op for op in ops if step_of(op) or op.has_attr(values.OUR_LEAF)]
    if any(op.dist_attr is not None for op in ours):
        raise ArgumentError(
            "Executor.run: this program has distributed values and is not lowered, so it would run on bare "
            "shards. Call paddle_dtensor_ext.static.run(program, feed, fetch_list) instead."
        )
    if any(map(step_of, ours)) and hooks.STEPS.patcher is not None:
        run_in_order(hooks.STEPS.patcher)
    return stock(self, request)


@hooks.STEPS.implement
def _hook_into_paddle(patcher: Patcher) -> None:
    """Have Paddle ask us about the ops that are ours. What it could do without us stays as it was."""
    if version.HAS_DISTRIBUTED_PIR:
        native.load().set_step_runner(_run)
        patcher.wrap(core, "call_vjp", _call_vjp)
        patcher.wrap(ir_backward, "is_inplace_net", _keeps_order)
        patcher.wrap(ir_backward, "_complete_grad_op_chunk_id", _number_chunks)
        patcher.wrap(executor._ExecutorCache, "_get_pir_program_and_executor", _prepare_executor)


@hooks.PROGRAM_ORDER.implement
def run_in_order(patcher: Patcher) -> None:
    """Otherwise the executor's threads would start collectives, and draw keys, in any order."""
    before = paddle.get_flags(_IN_PROGRAM_ORDER)
    if not before[_IN_PROGRAM_ORDER]:
        paddle.set_flags({_IN_PROGRAM_ORDER: True})
        patcher.callback(paddle.set_flags, before)
