"""dtensor_from_callback: the user's code makes each rank's box."""

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from ..comm import control
from ..comm.agreement import Piece, check_replicas
from ..errors import ArgumentTypeError, LayoutError
from ..fill import shards
from ..layout import Box, Layout
from ..runtime import convert, devices, memory, tensors, world


def from_callback(
    callback: Callable[[tuple[slice, ...]], Any], layout: Layout, dtype: np.dtype | None
) -> paddle.Tensor:
    spec = tensors.spec_for(layout)
    if spec.box is None:
        return spec.unallocated(convert.as_dtype(paddle.get_default_dtype()) if dtype is None else dtype)
    result: Any = None

    def make_shard() -> str:
        nonlocal result
        wanted = dtype
        for chunk in spec.chunks:
            piece = _as_piece(callback(chunk.in_tensor.slices), chunk.in_tensor)
            found = memory.dtype_of_values(piece)
            if wanted is not None and found != wanted:
                raise LayoutError(
                    f"the callback returned {found}, but dtype is {wanted}. Cast it with astype."
                )
            if result is None:
                device = devices.device_of(piece) if isinstance(piece, paddle.Tensor) else None
                result, wanted = spec.allocate(found, device), found
            shards.fill_chunk(result, spec, chunk._replace(in_tensor=Box.whole(chunk.in_tensor.shape)), piece)
        return found.name

    def require_one_dtype(names: list[str]) -> None:
        for rank, name in zip(ranks, names, strict=True):
            if name != names[0]:
                raise LayoutError(
                    f"the callback returned {names[0]} on rank {ranks[0]}, but {name} on rank {rank}. "
                    "Return one dtype on every rank, for an empty box too."
                )

    ranks = control.peers_in(layout.mesh) if dtype is None else [world.rank()]
    purpose = f"dtensor_from_callback({list(layout.shape)}, {list(layout.placements)})"
    control.exchange_outcome("tensors", ranks, make_shard, purpose=purpose, combine=require_one_dtype)
    if world.checks_replicas(None):
        piece = Piece("the callback's result", result, layout.placements)
        check_replicas(layout.mesh, [piece], "dtensor_from_callback", "Make it depend on the slices alone.")
    return result


def _as_piece(value: Any, box: Box) -> Any:
    if tensors.is_dist(value):
        raise ArgumentTypeError(
            "the callback returned a DistTensor. Return this rank's box as a dense tensor."
        )
    piece = shards.as_whole(value)
    if tuple(piece.shape) != box.shape:
        raise LayoutError(
            f"the callback returned shape {list(piece.shape)} for the box {box}, which has shape "
            f"{list(box.shape)}. Return just the part that the slices select."
        )
    if isinstance(piece, paddle.Tensor):
        tensors.check_has_data(piece)
    return piece
