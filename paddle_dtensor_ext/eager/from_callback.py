"""dtensor_from_callback: the user's code makes each rank's box."""

from collections.abc import Callable, Sequence
from typing import Any

import paddle

from ..comm import control
from ..comm.agreement import Piece, check_replicas
from ..errors import ArgumentTypeError, LayoutError
from ..runtime import convert, devices, memory, tensors, world
from ..runtime.modes import public
from .assigning import as_whole, dtype_of_whole


@public
def dtensor_from_callback(
    callback: Callable[[tuple[slice, ...]], Any],
    shape: Sequence[int],
    mesh: Any,
    placements: Sequence[Any],
    *,
    dtype: Any = None,
) -> paddle.Tensor:
    """A DistTensor whose shard is a copy of `callback(slices)`: that box of the value, as an array or a tensor.

    Without `dtype` the mesh's ranks compare their dtypes, and one rank's error is raised on all. With it, each
    checks its own and nothing is communicated. A rank outside the mesh does not call `callback`.

    >>> mesh = dist.ProcessMesh([0, 1], dim_names=["x"])
    >>> stored = np.arange(8).reshape(2, 4)
    >>> columns = dtx.dtensor_from_callback(lambda slices: stored[slices], [2, 4], mesh, [dist.Shard(1)])
    >>> dtx.dtensor_to_local(columns).tolist()
    [[0, 1], [4, 5]]
    """
    if not callable(callback):
        raise ArgumentTypeError(f"the callback is {tensors.describe(callback)}. Pass a function of slices.")
    layout = convert.as_layout(shape, mesh, placements)
    wanted = None if dtype is None else convert.as_dtype(dtype)
    spec = tensors.spec_for(layout)
    box = spec.box
    if box is None:
        return spec.unallocated(convert.as_dtype(paddle.get_default_dtype()) if wanted is None else wanted)
    result: Any = None

    def make_shard() -> str:
        nonlocal result
        piece = as_whole(_not_distributed(callback(box.slices)))
        found = dtype_of_whole(piece)
        if tuple(piece.shape) != box.shape:
            raise LayoutError(
                f"the callback returned shape {list(piece.shape)} for the box {box}, which has shape "
                f"{list(box.shape)}. Return just the part that the slices select."
            )
        if wanted is not None and found != wanted:
            raise LayoutError(f"the callback returned {found}, but dtype is {wanted}. Cast it with astype.")
        is_tensor = isinstance(piece, paddle.Tensor)
        result = spec.allocate(found, devices.device_of(piece) if is_tensor else None)
        identity = layout.identity_held_by(world.rank())
        if identity is not None:
            memory.fill(result, identity)
        elif is_tensor:
            tensors.check_has_data(piece)
            memory.copy_into(result, piece)
        else:
            memory.write_array(result, piece)
        return found.name

    def require_one_dtype(names: list[str]) -> None:
        for rank, name in zip(ranks, names, strict=True):
            if name != names[0]:
                raise LayoutError(
                    f"the callback returned {names[0]} on rank {ranks[0]}, but {name} on rank {rank}. "
                    "Return one dtype on every rank, for an empty box too."
                )

    ranks = layout.mesh.ranks if wanted is None and not world.is_single_process() else (world.rank(),)
    purpose = f"dtensor_from_callback({list(layout.shape)}, {list(layout.placements)})"
    control.exchange_outcome("tensors", ranks, make_shard, purpose=purpose, combine=require_one_dtype)
    if world.checks_replicas(None):
        piece = Piece("the callback's result", spec.unwrap(result), layout.placements)
        check_replicas(layout.mesh, [piece], "dtensor_from_callback", "Make it depend on the slices alone.")
    return result


def _not_distributed(value: Any) -> Any:
    if tensors.is_dist(value):
        raise ArgumentTypeError(
            "the callback returned a DistTensor. Return this rank's box as a dense tensor."
        )
    return value
