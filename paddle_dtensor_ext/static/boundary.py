"""dtensor_from_local, dtensor_to_local, full_tensor and reshard in a program."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import paddle

from ..comm.agreement import Piece
from ..eager import boundary, resharding
from ..eager.gradients import GradientRule
from ..errors import LayoutError
from ..layout import Mesh, Placements, Shard
from ..layout.placement import normalize
from ..runtime import convert, world
from . import crossing, moves, programs, values
from .values import Value


def _or_eagerly(eager: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A concrete tensor, such as one that `static.run` returned, is no part of the program being built."""

    def decorate(traced: Callable[..., Any]) -> Callable[..., Any]:
        first = traced.__code__.co_varnames[0]

        @functools.wraps(traced)
        def choose(*args: Any, **kwargs: Any) -> Any:
            if (
                isinstance(args[0] if args else kwargs.get(first), paddle.Tensor)
                and not programs.is_converting()
            ):
                with programs.dygraph():
                    return eager(*args, **kwargs)
            programs.require_distributed_pir()
            return traced(
                *map(values.captured, args[:1]),
                *args[1:],
                **{key: values.captured(item) if key == first else item for key, item in kwargs.items()},
            )

        return choose

    return decorate


@_or_eagerly(boundary.dtensor_from_local)
def dtensor_from_local(
    local_tensor: Value, mesh: Any, placements: Sequence[Any], *, shape: Any = None, check: bool | None = None
) -> Value:
    mesh, placed = convert.as_mesh(mesh), convert.as_placements(placements)

    def pieces() -> list[Piece]:
        values.require_dense(local_tensor)
        return [Piece("", local_tensor, placed)]

    if shape is None:
        is_sharded = any(isinstance(placement, Shard) for placement in placed)
        (shape,) = crossing.joined_shapes(mesh, pieces, "the shape exchange of a local value", ask=is_sharded)
    values.require_dense(local_tensor)
    layout = values.static_layout(convert.as_shape(shape), mesh, placed)
    values.check_piece(layout, local_tensor.shape)
    return crossing.from_piece(
        local_tensor,
        "the tensor",
        layout,
        lambda: 1,
        "dtensor_from_local",
        check=world.checks_replicas(check),
    )


@_or_eagerly(boundary.dtensor_to_local)
def dtensor_to_local(dist_tensor: Value, mesh: Any = None, placements: Sequence[Any] | None = None) -> Value:
    layout = values.distributed_layout(dist_tensor)
    if mesh is not None and not convert.as_mesh(mesh).same_grid(layout.mesh):
        raise LayoutError(
            f"the value is on {layout.mesh}, not on {convert.as_mesh(mesh)}. Move it with reshard first."
        )
    label = layout.placements
    if placements is not None and values.needs_gradient(dist_tensor):
        label = normalize(convert.as_placements(placements), layout.mesh, len(layout.shape))
        GradientRule.of(layout.mesh, layout.placements, label)
    check = world.checks_replicas(None)
    return crossing.to_piece(
        dist_tensor,
        "the tensor",
        layout.mesh,
        layout.placements,
        lambda: label,
        "dtensor_to_local",
        check=check,
    ).value


@_or_eagerly(boundary.full_tensor)
def full_tensor(dist_tensor: Value) -> Value:
    layout = values.distributed_layout(dist_tensor)
    whole = values.static_layout(layout.shape, layout.mesh, ())
    return crossing.moved(dist_tensor, layout, whole, "full_tensor", as_piece=True)


@_or_eagerly(resharding.reshard)
def reshard(dist_tensor: Value, mesh: Any, placements: Sequence[Any]) -> Value:
    return reshard_to(dist_tensor, convert.as_mesh(mesh), convert.as_placements(placements), "reshard")


def reshard_to(value: Value, mesh: Mesh, placements: Placements, function: str) -> Value:
    source = values.distributed_layout(value)
    target = values.static_layout(source.shape, mesh, placements)
    if source.mesh.same_grid(mesh):
        return crossing.moved(value, source, target, function)
    moves.require_movable(source, target)
    # Paddle's own op, by which its passes cut a program into pipeline stages.
    return values.resharded_by_paddle(value, target)
