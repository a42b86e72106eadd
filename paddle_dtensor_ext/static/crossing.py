"""The steps into and out of a distributed value, with the gradients that dygraph mode gives."""

from collections.abc import Callable, Sequence

import paddle

from ..comm import replicas
from ..comm.agreement import Piece, check_replicas, even_shapes, global_shapes
from ..eager.gradients import GradientRule, averaged_over
from ..errors import about
from ..layout import Layout, Mesh, Shape
from ..runtime import memory, modes, world
from . import moves, steps, values
from .steps import Step, StepResult
from .values import Value


def moved(
    x: Value,
    source: Layout,
    target: Layout,
    function: str,
    *,
    as_piece: bool = False,
    run: steps.Run | None = None,
) -> Value:
    """`x` in another layout of its mesh. A dense `x` counts as replicated, and gets a dense gradient.

    `run` makes the piece in place of the usual transfer.
    """
    step = Step(function, run) if run else moves.step_between(source, target, values.dtype_of(x), function)

    def backward(x: Value, gradient: Value, token: Value) -> StepResult:
        averaged_over(source.mesh, source.placements, function)
        return moves.gradient_piece(gradient, source.reduced, token, function, as_piece=not x.is_dist())

    step.backward = backward
    return moves.append(step, x, source, target, as_piece=as_piece).value


def to_piece(
    x: Value,
    name: str,
    mesh: Mesh,
    rule_for: Callable[[], GradientRule],
    function: str,
    *,
    remedy: str | None = None,
    after: Value | None = None,
) -> StepResult:
    """This rank's piece of `x`, which is that piece already if it is dense.

    `rule_for` is asked when the backward is built. With a `remedy`, the gradient's replicas are compared.
    """
    layout = values.layout_or_none(x)

    def backward(x: Value, gradient: Value, token: Value) -> StepResult:
        rule = rule_for()
        factor = averaged_over(mesh, rule.own_partials, function)

        def run(local: paddle.Tensor, _: paddle.Tensor) -> paddle.Tensor:
            local = rule.apply(local, function)
            if remedy:
                rule.check(local, name, function, remedy)
            return local

        step = Step(function, run if rule.reductions or factor != 1 or remedy else None)
        if rule.reductions and not world.is_single_process():
            step.peers, step.purpose = mesh.ranks, f"summing the gradient of {name} in {function}"
        gradient, token = moves.dense_gradient(gradient, token, function)
        return steps.append(step, gradient, layout.reduced if layout else tuple(x.shape), mesh, after=token)

    shape = values.local_shape(layout) if layout else tuple(x.shape)
    return steps.append(Step(function, backward=backward), x, shape, mesh, after=after)


def from_piece(
    local: Value,
    name: str,
    layout: Layout,
    function: str,
    *,
    shares: Callable[[], int] | None = None,
    check: bool = False,
    check_once: replicas.Rounding | None = None,
    after: Value | None = None,
) -> Value:
    """The distributed value of which `local` is a piece. Its gradient is divided by `shares()` on the way back."""

    def run(piece: paddle.Tensor, _: paddle.Tensor) -> paddle.Tensor:
        nonlocal check_once
        with about(name):
            moves.sized(layout, piece) if check else values.check_piece(layout, memory.shape_of(piece))
        remedy = "Place it Partial() or Shard, or all_reduce it first."
        if check:
            check_replicas(layout.mesh, [Piece(name, piece, layout.placements)], function, remedy)
        elif check_once:
            rounding, check_once = check_once, None
            replicas.check(
                [replicas.Replica(name, piece, layout, remedy, "", rounding)], f"the first run of {function}"
            )
        return piece

    def backward(x: Value, gradient: Value, token: Value) -> StepResult:
        count = shares() if shares else averaged_over(layout.mesh, layout.placements, function)
        made = moves.gradient_piece(gradient, layout.reduced, token, function)
        if count == 1:
            return made
        step = Step(function, lambda piece, _: memory.scaled(piece, 1, count))
        return steps.append(step, made.value, tuple(made.value.shape), layout.mesh, after=made.token)

    is_unproven = any(built < 0 <= told for built, told in zip(local.shape, layout.shape, strict=True))
    step = Step(function, run if check or check_once or is_unproven else None, backward)
    return steps.append(step, local, layout, layout.mesh, after=after).value


def joined_shapes(
    mesh: Mesh, pieces: Callable[[], Sequence[Piece]], purpose: str, *, ask: bool
) -> list[Shape]:
    """The global shape of each piece of the program. Without `ask`, every rank's is taken to be like this one's.

    A dim that is dynamic in a piece is dynamic in the whole.
    """
    found: list[Piece] = []

    def stand_ins() -> list[Piece]:
        found.extend(pieces())
        with modes.dygraph():
            return [piece._replace(local=values.stand_in(piece.local)) for piece in found]

    is_asked = ask and world.rank() in mesh
    shapes = global_shapes(mesh, stand_ins, purpose) if is_asked else even_shapes(mesh, stand_ins())
    return [
        tuple(-1 if built < 0 else size for built, size in zip(piece.local.shape, shape, strict=True))
        for piece, shape in zip(found, shapes, strict=True)
    ]
