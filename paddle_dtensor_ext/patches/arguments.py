"""Telling the arguments that we handle from those that stay Paddle's."""

from typing import Any

from paddle.base import core

from ..runtime import version


def trimmed(placements: Any, mesh: Any) -> Any:
    """Without the surplus Replicates that Paddle's own code passes, one per tensor dim."""
    if not isinstance(placements, list | tuple) or not isinstance(mesh, core.ProcessMesh):
        return placements
    axes = len(mesh.shape)
    is_padding = all(isinstance(placement, core.Replicate) for placement in placements[axes:])
    return placements[:axes] if is_padding else placements


def can_place(placements: Any) -> bool:
    """False for valid placements that we lack. Invalid ones are ours to refuse, as Paddle may crash on them."""
    shards = (
        [p for p in placements if isinstance(p, core.Shard)] if isinstance(placements, list | tuple) else []
    )
    return version.HAS_NESTED_SHARDS or len({shard.get_dim() for shard in shards}) == len(shards)
