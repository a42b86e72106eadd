"""Whether the GPUs have room for NCCL's buffers.

NCCL allocates them outside Paddle's pool, at the first call of each kind among a set of ranks. That may be a save or
an evaluation, when training has filled the card, and a rank that fails there leaves its peers waiting.
"""

import os
import warnings
from collections.abc import Sequence

from ...runtime import devices, streams, world
from .. import control
from . import communicator
from .groups import gloo_connects

# Estimates: a communicator takes some hundreds of MiB, and more with many peers and channels.
_AMPLE_BYTES = 2 << 30
_LEAST_BYTES = 512 << 20
_connected: set[tuple[str, tuple[int, ...]]] = set()


def suits_nccl(kind: str, ranks: Sequence[int]) -> bool:
    """False if this call must go through the host. All of `ranks` ask, and meet until the answer has been True."""
    members = tuple(sorted(rank for rank in ranks if rank < world.size()))
    if len(members) == 1 or (kind, members) in _connected:
        return True
    named = control.name_ranks(members)
    streams.refuse_in_graph(devices.current(), f"the first {kind} among {named}", "Run the step once before.")
    full = control.exchange(
        "groups",
        members,
        None if _makes_room() else world.rank(),
        purpose=f"the first {kind} over NCCL among {named}",
        combine=lambda found: [rank for rank in found if rank is not None],
    )
    if not full:
        _connected.add((kind, members))
        return True
    short = f"NCCL needs memory of its own, and under {_LEAST_BYTES >> 20} MiB is free on {control.name_ranks(full)}."
    if gloo_connects(members):
        warnings.warn(
            f"{short} Until more is, {named} exchange through the host, which is slower.", stacklevel=1
        )
        return False
    warnings.warn(
        f"{short} If it fails, set GLOO_SOCKET_IFNAME, so that the host can stand in.", stacklevel=1
    )
    _connected.add((kind, members))
    return True


def _makes_room() -> bool:
    free = communicator.free_bytes()
    if free is not None and free < _AMPLE_BYTES:
        communicator.release_cache()
        free = communicator.free_bytes()
    return free is None or free >= _LEAST_BYTES


os.register_at_fork(after_in_child=_connected.clear)
