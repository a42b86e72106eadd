"""An operator on pieces in a program: a step into each operand's piece, the dense op, and a step out."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import paddle
from paddle.base import core

from ...comm.transfer import move_boxes, transfer
from ...layout import Layout, Mesh, Shape
from ...layout.blocks import in_blocks
from ...layout.rules import Operand, Plan, Port
from ...mapping import trees
from ...runtime import memory, native, world
from .. import crossing, moves, steps, values
from ..steps import Step, StepResult
from ..values import Operation, Value

# In a plan, this stands for a size that is known only when the program runs. Every small mesh divides it.
SOME_SIZE = 5040 * 11 * 13


class Call(NamedTuple):
    """`given` are the tensors among the arguments."""

    op: Any
    arguments: tuple[Any, Any]
    leaves: list[Any]
    given: list[Value]
    mesh: Any = None

    @classmethod
    def of(cls, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Call":
        leaves: list[Any] = []
        trees.flatten((args, kwargs), leaves)
        leaves = list(map(values.captured, leaves))
        return cls(op, (args, kwargs), leaves, list(filter(_is_tensor, leaves)))

    @property
    def name(self) -> str:
        return str(self.op.__name__)

    @property
    def layouts(self) -> list[Layout]:
        """A dense value counts as replicated."""
        return [values.layout_or_none(x) or values.static_layout(x.shape, self.mesh, ()) for x in self.given]

    def with_operands(self, operands: Sequence[Value | Operand]) -> Any:
        rest = iter(operands)
        return trees.rebuild(
            self.arguments, (next(rest) if _is_tensor(leaf) else leaf for leaf in self.leaves)
        )

    def stock(self, operands: Sequence[Value]) -> Any:
        return native.load().call_stock(self.op, *self.with_operands(operands))


def _is_tensor(item: Any) -> bool:
    return values.is_value(item) and item.initialized() and (values.is_dist(item) or values.is_dense(item))


def run_on_pieces(call: Call, plan: Plan | None, kernel: Any = None) -> Any:
    """Without a plan the pieces are the whole tensors. `kernel(pieces)` stands in for the operator."""
    ports = plan.operands if plan else [Port.plain(layout.replicated) for layout in call.layouts]
    ports = [_sized(port, layout.shape) for port, layout in zip(ports, call.layouts, strict=True)]
    pieces = [_enter(*each, call.name) for each in zip(call.given, call.layouts, ports, strict=True)]
    with values.recording_ops() as appended:
        if plan and plan.rule.attributes:
            result = _result_port(call.mesh, plan, 0, ()) if plan.rule.shape is not None else None
            found = call.op(pieces[0], *plan.rule.attributes(_piece_shape(result) if result else ()))
        else:
            found = kernel(pieces) if kernel else call.stock(pieces)
    _write_back(call, appended, pieces, ports)
    results: list[Any] = []
    trees.flatten(found, results)
    places = [at for at, result in enumerate(results) if _is_tensor(result)]
    for index, at in enumerate(places):
        if port := _result_port(call.mesh, plan, index, results[at].shape):
            results[at] = _leave(results[at], port, call.name)
    return trees.rebuild(found, iter(results))


def _sized(port: Port, shape: Shape) -> Port:
    layout, gradient = (values.static_layout(shape, each.mesh, each.placements) for each in port[:2])
    return port._replace(layout=layout, gradient=gradient)


def _result_port(mesh: Mesh, plan: Plan | None, index: int, piece: Sequence[int]) -> Port | None:
    if plan is None:
        return Port.plain(values.static_layout(piece, mesh, ()))
    port = plan.result(index, tuple(SOME_SIZE if size < 0 else size for size in piece))
    return port and _sized(port, tuple(-1 if size == SOME_SIZE else size for size in port.layout.shape))


def _piece_shape(port: Port) -> Shape:
    if not port.is_shifted:
        return values.local_shape(port.layout)
    mesh = port.layout.mesh
    return (
        in_blocks(port.layout, port.block).box(world.rank() if world.rank() in mesh else mesh.ranks[0]).shape
    )


def _step(source: Layout, target: Layout, block: Shape | None, inward: bool, x: Value, name: str) -> Step:
    """With `block`, the piece on the kernel's side is cut at whole blocks."""
    dtype = values.dtype_of(x)
    if block is None:
        return moves.step_between(source, target, dtype, name)

    def run(local: paddle.Tensor, _: paddle.Tensor) -> paddle.Tensor:
        if inward:
            return move_boxes(
                transfer(local, source, target, dtype), target, in_blocks(target, block), dtype, None
            )
        local = move_boxes(memory.contiguous(local), in_blocks(source, block), source, dtype, None)
        return transfer(local, source, target, dtype)

    return Step(name, run, peers=source.mesh.ranks, purpose=f"moving the edges of {source} for {name}")


def _enter(x: Value, layout: Layout, port: Port, name: str) -> Value:
    block = port.block if port.is_shifted else None

    def backward(x: Value, gradient: Value, token: Value) -> StepResult:
        step = _step(port.gradient, layout.reduced, block, False, gradient, name)
        result = layout.reduced if x.is_dist() else layout.shape
        return steps.append(step, gradient, result, layout.mesh, after=token)

    step = _step(layout, port.layout, block, True, x, name)
    step.backward = backward
    return steps.append(step, x, _piece_shape(port), layout.mesh).value


def _leave(piece: Value, port: Port, name: str) -> Value:
    layout = port.layout
    if not port.is_shifted:
        return crossing.from_piece(piece, "the result", layout, name)

    def backward(x: Value, gradient: Value, token: Value) -> StepResult:
        arrived = values.layout_or_none(gradient) or layout.replicated
        step = _step(arrived, layout.reduced, port.block, True, gradient, name)
        return steps.append(step, gradient, _piece_shape(port), layout.mesh, after=token)

    step = _step(layout, layout, port.block, False, piece, name)
    step.backward = backward
    return steps.append(step, piece, layout, layout.mesh).value


def _write_back(call: Call, appended: Sequence[Operation], pieces: list[Value], ports: list[Port]) -> None:
    """An op that overwrote a piece that had moved must overwrite the operand too. Gradients follow the op's result."""
    for op in appended if call.name.endswith("_") else ():
        for result, operand in core.pir.get_op_inplace_info(op).items():
            for x, layout, piece, port in zip(call.given, call.layouts, pieces, ports, strict=True):
                if piece.is_same(op.operand_source(operand)) and not layout.matches(port.layout):
                    shape, step = (
                        values.local_shape(layout),
                        moves.step_between(port.layout, layout, values.dtype_of(x), call.name),
                    )
                    new = steps.append(step, op.result(result).detach(), shape, call.mesh).value
                    paddle._C_ops.assign_out_(
                        new, steps.append(Step(call.name), x.detach(), shape, call.mesh).value
                    )
