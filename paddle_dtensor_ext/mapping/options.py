"""The arguments of local_map, checked once and shared by all wrappers that state the same."""

import functools
import inspect
import os
import types
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle

from ..comm import stock_calls
from ..errors import ArgumentError, ArgumentTypeError, kind_of
from ..layout import Mesh, Shape
from ..runtime import convert, world
from . import placement_trees
from .placement_trees import PlacementTree


@dataclass(frozen=True, eq=False)
class Options:
    """Equal arguments give the same object, so what is remembered about calls outlives a wrapper."""

    out_placements: PlacementTree
    in_placements: PlacementTree
    mesh: Mesh | None
    reshard_inputs: bool
    in_grad_placements: PlacementTree
    out_shapes: str | tuple[Shape | None, ...] | None
    check: bool
    # Behind Paddle's own name, a flat list for an unsorted dict keeps Paddle's meaning, with a warning, and
    # Replicates beyond the mesh's axes are dropped.
    follows_paddle: bool
    plans: dict[Hashable, Any] = field(default_factory=dict, repr=False)
    cached_calls: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    @staticmethod
    def of(
        out_placements: Any,
        in_placements: Any = None,
        process_mesh: Any = None,
        reshard_inputs: bool = False,
        in_grad_placements: Any = None,
        out_shapes: Any = None,
        check: bool | None = None,
        *,
        follows_paddle: bool = False,
    ) -> "Options":
        check, out_shapes = world.checks_replicas(check), _parse_shapes(out_shapes)
        # Checking means not taking the caller's word that the pieces are even, or stay the same.
        out_shapes = "dynamic" if check and out_shapes in (None, "even") else out_shapes
        mesh = None if process_mesh is None else convert.as_mesh(process_mesh)
        stated = {
            "out_placements": out_placements,
            "in_placements": in_placements,
            "in_grad_placements": in_grad_placements,
        }
        key = (
            *map(placement_trees.spelling, stated.values()),
            mesh,
            bool(reshard_inputs),
            out_shapes,
            check,
            follows_paddle,
        )
        options = _shared.get(key)
        if options is None:
            stock_calls.start()
            outputs, inputs, gradients = (placement_trees.parse(tree, name) for name, tree in stated.items())
            options = Options(
                outputs, inputs, mesh, bool(reshard_inputs), gradients, out_shapes, check, follows_paddle
            )
            if len(_shared) >= _MAX_SHARED:
                del _shared[next(iter(_shared))]
            _shared[key] = options
        return options

    @functools.cached_property
    def is_manual(self) -> bool:
        return self.in_grad_placements is not None

    @staticmethod
    def identify(func: Any) -> Hashable:
        """What stays the same when a function is made anew in each forward: its code, integers and layers."""
        if not callable(func):
            raise ArgumentTypeError(
                f"the function is {kind_of(func)}. Pass the function first, or to use local_map as a "
                "decorator, pass out_placements by keyword."
            )
        if isinstance(func, functools.partial):
            return Options.identify(func.func), *shape_determinants((*func.args, *func.keywords.values()))
        inner = inspect.unwrap(func) if hasattr(func, "__wrapped__") else func
        code = getattr(inner, "__code__", None) or getattr(inner, "__qualname__", None) or repr(type(inner))
        cells = [cell for cell in getattr(inner, "__closure__", None) or () if cell != _EMPTY_CELL]
        return code, *shape_determinants(
            [inner, getattr(func, "__self__", None), *(cell.cell_contents for cell in cells)]
        )


def shape_determinants(values: Iterable[Any]) -> list[Hashable]:
    """What among `values` may decide an output's shape: integers, and which layer is meant."""
    layer = paddle.nn.Layer
    return [
        value.full_name() if isinstance(value, layer) else value
        for value in values
        if isinstance(value, (int, np.integer, layer))
    ]


_EMPTY_CELL = types.CellType()

_MAX_SHARED = 1024
_shared: dict[Hashable, Options] = {}


def _forget_calls() -> None:
    for options in _shared.values():
        options.plans.clear()
        options.cached_calls.clear()


os.register_at_fork(after_in_child=_forget_calls)


def _parse_shapes(out_shapes: Any) -> str | tuple[Shape | None, ...] | None:
    if out_shapes is None or (isinstance(out_shapes, str) and out_shapes in ("even", "dynamic")):
        return out_shapes
    if not isinstance(out_shapes, list | tuple) or any(isinstance(shape, int) for shape in out_shapes):
        raise ArgumentError(
            f'out_shapes is {out_shapes!r}. Pass "even", "dynamic", or a list with the global shape of each '
            "output, such as [[10, 4]]."
        )
    return tuple(None if shape is None else convert.as_shape(shape) for shape in out_shapes)
