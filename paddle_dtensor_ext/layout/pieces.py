"""Working out a layout from the pieces that the ranks hold."""

from collections.abc import Sequence

from ..errors import LayoutError
from .box import Shape
from .layout import Layout
from .mesh import Mesh
from .placement import Placements
from .split import SplitRule


def even_shape(piece: Sequence[int], mesh: Mesh, placements: Placements) -> Shape:
    """The global shape if every rank's piece is like this one."""
    dim_axes = Layout.of(piece, mesh, placements).dim_axes
    return tuple(size * mesh.size(axes) for size, axes in zip(piece, dim_axes, strict=True))


def joined_shape(
    pieces: Sequence[Sequence[int]], mesh: Mesh, placements: Placements, rule: SplitRule
) -> Shape:
    """The global shape, given each rank's piece in mesh order. Pieces that break the split rule are refused."""
    by_rank = dict(zip(mesh.ranks, map(tuple, pieces), strict=True))
    first = mesh.ranks[0]
    for rank, piece in by_rank.items():
        if len(piece) != len(by_rank[first]):
            raise LayoutError(
                f"the piece on rank {first} has shape {list(by_rank[first])}, but that on rank {rank} has "
                f"{list(piece)}. Give every piece the same number of dims, an empty one too."
            )
    dim_axes = Layout.of(by_rank[first], mesh, placements).dim_axes
    sizes = [
        [by_rank[rank][dim] for rank in mesh.ranks_along(first, axes)] for dim, axes in enumerate(dim_axes)
    ]
    layout = Layout.of([sum(along_dim) for along_dim in sizes], mesh, placements, rule)
    for dim, axes in enumerate(dim_axes):
        if sizes[dim] != layout.sizes(dim):
            raise LayoutError(
                f"the pieces along dim {dim} have sizes {sizes[dim]} on {mesh.describe_axes(axes)}, but Paddle "
                f"splits {layout.shape[dim]} over {len(sizes[dim])} ranks as {layout.sizes(dim)}. Slice or pad "
                "the pieces to those sizes, or pass the whole tensor to shard_tensor."
            )
    for rank, piece in by_rank.items():
        if piece != layout.box(rank).shape:
            raise LayoutError(
                f"the piece on rank {rank} has shape {list(piece)}, but the other pieces make {layout}, where it "
                f"is {list(layout.box(rank).shape)}. Pieces may differ only along a dim that is sharded."
            )
    return layout.shape
