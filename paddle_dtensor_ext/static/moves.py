"""The step that turns a value's layout into another."""

import numpy as np
import paddle

from ..comm.transfer import ranks_of, transfer
from ..comm.transport import current_transport
from ..errors import LayoutError, UnsupportedError
from ..layout import Layout, Mesh
from ..layout.pieces import even_shape, joined_shape
from ..runtime import convert, memory, tensors, world
from . import steps, values
from .steps import Step, StepResult
from .values import Value


def step_between(source: Layout, target: Layout, dtype: np.dtype, function: str) -> Step:
    """A step from this rank's piece under `source` to that under `target`, with no backward yet."""
    if source.matches(target):
        return Step(function)
    same_mesh = source.mesh.same_grid(target.mesh)
    require_movable(source, target)

    def run(local: paddle.Tensor, _: paddle.Tensor) -> paddle.Tensor:
        before = sized(source, local) if world.rank() in source.mesh else source
        after = convert.layout_from(before.shape, target.mesh, target.placements)
        result = transfer(local, before, after, dtype)
        return memory.allocate_like(local, [0]) if result is None else result

    communicates = not same_mesh or source.shard_axes or source.partials
    return Step(
        function,
        run,
        peers=ranks_of(source.mesh, target.mesh) if communicates and not world.is_single_process() else (),
        purpose=f"moving {dtype} {list(source.shape)} from {list(source.placements)} to {list(target.placements)}",
    )


def require_movable(source: Layout, target: Layout) -> None:
    if not source.mesh.same_grid(target.mesh) and values.is_dynamic(source):
        raise UnsupportedError(
            f"a value of shape {list(source.shape)} cannot move to another mesh, whose ranks would not know "
            "its size. Give every dim a size."
        )


def append(
    step: Step, x: Value, source: Layout, target: Layout, *, as_piece: bool, after: Value | None = None
) -> StepResult:
    """Add a step that gives `x` in `target`: as a distributed value, or as this rank's dense piece."""
    ranks, rank = ranks_of(source.mesh, target.mesh), world.rank()
    result = values.local_shape(target) if as_piece else target
    if source.mesh.same_grid(target.mesh):
        return steps.append(step, x, result, target.mesh, after=after)
    # A rank runs only the ops of its own meshes, so one that just receives has no `x`.
    if rank in target.mesh and rank not in source.mesh:
        return steps.append(step, None, result, target.mesh, dtype=values.dtype_of(x))
    return steps.append(step, x, result, source.mesh if rank in ranks else Mesh.of([len(ranks)], ranks))


def gradient_piece(
    gradient: Value, wanted: Layout, token: Value, function: str, *, as_piece: bool = True
) -> StepResult:
    """The gradient of a distributed value in the layout `wanted`, in whatever form it arrived."""
    found = values.layout_or_none(gradient)
    arrived = values.static_layout(
        wanted.shape, *((found.mesh, found.placements) if found else (wanted.mesh, ()))
    )
    step = step_between(arrived, wanted, values.dtype_of(gradient), function)
    return append(step, gradient, arrived, wanted, as_piece=as_piece, after=token)


def dense_gradient(gradient: Value, token: Value, function: str) -> StepResult:
    """The gradient of a dense value. It is distributed if that value went on to meet a distributed one."""
    found = values.layout_or_none(gradient)
    if found is None:
        return StepResult(gradient, token)
    return gradient_piece(gradient, values.static_layout(found.shape, found.mesh, ()), token, function)


def sized(layout: Layout, local: paddle.Tensor) -> Layout:
    """`layout` with the sizes that this run gives its dynamic dims. The mesh's ranks call it together."""
    mesh, placements, piece = layout.mesh, layout.placements, memory.shape_of(local)
    if len(piece) != len(layout.shape):
        raise LayoutError(f"a piece of {layout} has shape {list(piece)}. Feed one with the declared dims.")
    if not values.is_dynamic(layout):
        found = layout.shape
    elif world.is_single_process() or not layout.shard_axes:
        found = even_shape(piece, mesh, placements)
    else:
        pieces = current_transport().share_integers(piece, mesh.ranks)
        found = joined_shape(pieces, mesh, placements, layout.rule)
    shape = tuple(run if built < 0 else built for built, run in zip(layout.shape, found, strict=True))
    known = convert.layout_from(shape, mesh, placements)
    tensors.spec_for(known).check_piece(local)
    return known
