"""dtensor_from_local, dtensor_to_local, full_tensor and reshard in a program."""

from ..comm.agreement import Piece
from ..eager.boundary import ADDEND_REMEDY, gradient_rule, require_mesh
from ..eager.gradients import needs_gradient
from ..layout import Mesh, Placements, Shape
from ..layout.placement import is_sharded
from ..runtime import convert, world
from . import crossing, moves, values
from .values import Value


def from_local(local: Value, mesh: Mesh, placements: Placements, shape: Shape | None, check: bool) -> Value:
    def pieces() -> list[Piece]:
        values.require_dense(local)
        return [Piece("", local, placements)]

    if shape is None:
        purpose = "the shape exchange of a local value"
        (shape,) = crossing.joined_shapes(mesh, pieces, purpose, ask=is_sharded(placements))
    values.require_dense(local)
    layout = values.static_layout(convert.as_shape(shape), mesh, placements)
    values.check_piece(layout, local.shape)
    return crossing.from_piece(local, "the tensor", layout, "dtensor_from_local", check=check)


def to_local(value: Value, mesh: Mesh | None, label: Placements | None) -> Value:
    layout, function = values.distributed_layout(value), "dtensor_to_local"
    require_mesh(layout, mesh)
    rule = gradient_rule(layout, label if needs_gradient(value) else None)
    remedy = ADDEND_REMEDY if world.checks_replicas(None) else None
    return crossing.to_piece(value, "the tensor", layout.mesh, lambda: rule, function, remedy=remedy).value


def full_tensor(value: Value) -> Value:
    layout = values.distributed_layout(value)
    whole = values.static_layout(layout.shape, layout.mesh, ())
    return crossing.moved(value, layout, whole, "full_tensor", as_piece=True)


def reshard(value: Value, mesh: Mesh, placements: Placements, function: str = "reshard") -> Value:
    source = values.distributed_layout(value)
    target = values.static_layout(source.shape, mesh, placements)
    if source.mesh.same_grid(mesh):
        return crossing.moved(value, source, target, function)
    moves.require_movable(source, target)
    # Paddle's own op, by which its passes cut a program into pipeline stages.
    return values.resharded_by_paddle(value, target)
