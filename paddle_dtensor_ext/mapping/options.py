"""The arguments of local_map, and what tells one mapped function from another."""

import functools
import inspect
import types
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle

from ..errors import ArgumentTypeError, kind_of
from ..layout import Mesh, Shape
from .placement_trees import PlacementTree


@dataclass(frozen=True, eq=False)
class Options:
    """Equal arguments give the same object, so what is remembered about calls outlives a wrapper."""

    out_placements: PlacementTree
    in_placements: PlacementTree
    in_grad_placements: PlacementTree
    mesh: Mesh | None
    reshard_inputs: bool
    out_shapes: str | tuple[Shape | None, ...] | None
    check: bool
    # Behind Paddle's own name, a flat list for an unsorted dict keeps Paddle's meaning, with a warning, and
    # Replicates beyond the mesh's axes are dropped.
    follows_paddle: bool
    plans: dict[Hashable, Any] = field(default_factory=dict, repr=False)
    cached_calls: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    @functools.cached_property
    def is_manual(self) -> bool:
        return self.in_grad_placements is not None


def shape_determinants(values: Iterable[Any]) -> list[Hashable]:
    """What among `values` may decide an output's shape: integers, and which layer is meant."""
    layer = paddle.nn.Layer
    return [
        value.full_name() if isinstance(value, layer) else value
        for value in values
        if isinstance(value, (int, np.integer, layer))
    ]


_EMPTY_CELL = types.CellType()


def identify(func: Any) -> Hashable:
    """What stays the same when a function is made anew in each forward: its code, integers and layers."""
    if not callable(func):
        raise ArgumentTypeError(
            f"the function is {kind_of(func)}. Pass the function first, or to use local_map as a "
            "decorator, pass out_placements by keyword."
        )
    if isinstance(func, functools.partial):
        return identify(func.func), *shape_determinants((*func.args, *func.keywords.values()))
    inner = inspect.unwrap(func) if hasattr(func, "__wrapped__") else func
    code = getattr(inner, "__code__", None) or getattr(inner, "__qualname__", None) or repr(type(inner))
    cells = [cell for cell in getattr(inner, "__closure__", None) or () if cell != _EMPTY_CELL]
    return code, *shape_determinants(
        [inner, getattr(func, "__self__", None), *(cell.cell_contents for cell in cells)]
    )
