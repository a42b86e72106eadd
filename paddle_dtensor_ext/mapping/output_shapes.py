"""The global shapes of a call's outputs.

Uneven outputs need the other ranks' sizes, but a training loop must not pay an exchange per call. So the answer is
remembered per signature, and a rank asks again only when its own shapes differ from those it remembers.
"""

import collections
import os
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from ..comm.agreement import Piece, global_shapes
from ..errors import about
from ..layout import Mesh
from ..layout.pieces import even_shape
from ..runtime import convert, memory, native, tensors
from ..runtime.tensors import ShardSpec
from .plans import Output

_MAX_SIGNATURES = 1024
_HINT = 'If the shape of an output depends on the data, pass out_shapes="dynamic" to local_map.'


@dataclass
class OutputSpecs:
    """Per output: its spec and its dtype's code, or None for one that is not placed."""

    specs: Sequence[ShardSpec | None]
    dtypes: Sequence[int | None]
    is_current: bool = True  # False once it has been replaced or forgotten


class ShapeCache:
    """One per mesh: its ranks make the same calls, so they also forget the same signatures."""

    def __init__(self) -> None:
        self.calls = 0
        self.known: dict[Hashable, OutputSpecs] = {}

    def update(
        self, signature: Hashable, mesh: Mesh, outputs: Sequence[Output], values: Sequence[Any], mode: object
    ) -> OutputSpecs:
        """Find the outputs' specs anew, and remember them. `mode` is `out_shapes`."""
        before = None if mode == "dynamic" else self.known.get(signature)
        specs = _find_specs(mesh, outputs, values, mode, before, self.calls)
        if signature in self.known:
            self.known[signature].is_current = False
        elif len(self.known) >= _MAX_SIGNATURES:
            self.known.pop(next(iter(self.known))).is_current = False
        dtypes = [
            native.load().dtype_of(value) if spec else None for spec, value in zip(specs, values, strict=True)
        ]
        found = self.known[signature] = OutputSpecs(specs, dtypes)
        return found


_caches: dict[Mesh, ShapeCache] = collections.defaultdict(ShapeCache)
shape_cache = _caches.__getitem__
os.register_at_fork(after_in_child=_caches.clear)


def is_placed(output: Output, value: Any) -> bool:
    return output.placements is not None and tensors.is_dense(value)


def fits(spec: ShardSpec | None, value: Any) -> bool:
    if spec is None or spec.box is None or not tensors.is_dense(value):
        return False
    return memory.shape_of(value) == spec.box.shape


def _find_specs(
    mesh: Mesh,
    outputs: Sequence[Output],
    values: Sequence[Any],
    mode: object,
    before: OutputSpecs | None,
    call_number: int,
) -> list[ShardSpec | None]:
    placed = {index: output for index, output in enumerate(outputs) if is_placed(output, values[index])}
    shapes = {index: output.shape for index, output in placed.items() if output.shape is not None}
    unknown = [index for index, output in placed.items() if output.differs_by_rank and index not in shapes]
    if before is not None and all(
        fits(before.specs[index], values[index])
        and native.load().dtype_of(values[index]) == before.dtypes[index]
        for index in unknown
    ):
        # Only a replicated output changed, which needs no other rank's sizes.
        shapes |= {index: spec.layout.shape for index in unknown if (spec := before.specs[index])}
    elif unknown and mode != "even":
        pieces = [
            Piece(outputs[index].name, values[index], outputs[index].placements or ()) for index in unknown
        ]
        # The number keeps a rank that asks again from pairing with its peers' exchange for a later call.
        purpose = f"the shape exchange of local_map call {call_number} on this mesh"
        found = global_shapes(mesh, lambda: pieces, purpose, "" if mode == "dynamic" else _HINT)
        shapes |= dict(zip(unknown, found, strict=True))
    specs: list[ShardSpec | None] = [None] * len(outputs)
    for index, output in placed.items():
        placements = output.placements or ()
        with about(output.name):
            shape = (
                shapes[index]
                if index in shapes
                else even_shape(memory.shape_of(values[index]), mesh, placements)
            )
            spec = specs[index] = tensors.spec_for(convert.layout_from(shape, mesh, placements))
            spec.check_piece(values[index])
    return specs
