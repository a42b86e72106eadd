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
    box = spec.box
    if box is None:
        return spec.unallocated(convert.as_dtype(paddle.get_default_dtype()) if dtype is None else dtype)
    result: Any = None

    def make_shard() -> str:
        nonlocal result
        piece = _as_piece(callback(box.slices), box)
        found = memory.dtype_of_values(piece)
        if dtype is not None and found != dtype:
            raise LayoutError(f"the callback returned {found}, but dtype is {dtype}. Cast it with astype.")
        result = spec.allocate(found, devices.device_of(piece) if isinstance(piece, paddle.Tensor) else None)
        shards.fill(result, spec, piece, is_piece=True)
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
