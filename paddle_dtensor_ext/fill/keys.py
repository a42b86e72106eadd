"""The keys of random formulas, drawn from Paddle's CPU generator."""

from collections.abc import Sequence

import numpy as np

from ..comm import control
from ..layout import Mesh
from ..runtime import devices, memory, native


def draw_key() -> int:
    """This rank's next key. Every rank draws it, in the mesh or not, so that generators stay in step."""
    (key,) = native.run_op("dtx_draw_key", memory.allocate((1,), np.dtype(np.int64), devices.HOST))
    return int(memory.host_array(key).view(np.uint64)[0])


def agree(keys: Sequence[int], mesh: Mesh, purpose: str, hint: str = "") -> list[int]:
    """The keys of the mesh's lowest rank. Its ranks call this together; any other gets its own back."""
    return control.exchange(
        "keys", control.peers_in(mesh), list(keys), purpose=purpose, combine=lambda all: all[0], hint=hint
    )


def draw_keys(meshes: Sequence[Mesh], purpose: str) -> list[int]:
    """One agreed key for each tensor on these meshes, with one exchange per distinct mesh."""
    keys = [draw_key() for _ in meshes]
    positions: dict[Mesh, list[int]] = {}
    for position, mesh in enumerate(meshes):
        positions.setdefault(mesh, []).append(position)
    for mesh, among in positions.items():
        for position, key in zip(among, agree([keys[p] for p in among], mesh, purpose), strict=True):
            keys[position] = key
    return keys
