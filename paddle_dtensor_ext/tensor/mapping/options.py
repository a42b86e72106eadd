"""The arguments of local_map, checked once and shared by all wrappers that state the same."""

import functools
import inspect
import types
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import paddle

from ...errors import ArgumentError, ArgumentTypeError
from ...layout import Mesh, Shape
from ...runtime import convert, watch, world
from . import specs
from .specs import Spec


@dataclass(frozen=True, eq=False)
class Options:
    """Equal arguments give the same object, so what is remembered about calls outlives a wrapper."""

    out_placements: Spec
    in_placements: Spec
    mesh: Mesh | None
    reshard_inputs: bool
    in_grad_placements: Spec
    out_shapes: str | tuple[Shape | None, ...] | None
    check: bool
    # Behind Paddle's own name, a flat list for an unsorted dict keeps Paddle's meaning, with a warning.
    warn_of_order: bool
    plans: dict[Hashable, Any] = field(default_factory=dict, repr=False)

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
        warn_of_order: bool = False,
    ) -> "Options":
        watch.start()
        check, out_shapes = world.checks_replicas(check), _parse_shapes(out_shapes)
        return _shared(
            specs.parse(out_placements, "out_placements"),
            specs.parse(in_placements, "in_placements"),
            None if process_mesh is None else convert.as_mesh(process_mesh),
            bool(reshard_inputs),
            specs.parse(in_grad_placements, "in_grad_placements"),
            # Checking means not taking the caller's word that the pieces are even, or stay the same.
            "dynamic" if check and out_shapes in (None, "even") else out_shapes,
            check,
            warn_of_order,
        )

    @functools.cached_property
    def is_manual(self) -> bool:
        return self.in_grad_placements is not None

    @staticmethod
    def identify(func: Any) -> Hashable:
        """What stays the same when a function is made anew in each forward: its code, integers and layers."""
        if not callable(func):
            raise ArgumentTypeError(
                f"the function is a {type(func).__name__}. Pass the function first, or to use local_map as a "
                "decorator, pass out_placements by keyword."
            )
        if isinstance(func, functools.partial):
            return Options.identify(func.func), *telling_values((*func.args, *func.keywords.values()))
        inner = inspect.unwrap(func)
        code = getattr(inner, "__code__", None) or getattr(inner, "__qualname__", None) or repr(type(inner))
        cells = [cell for cell in getattr(inner, "__closure__", None) or () if cell != _EMPTY_CELL]
        return code, *telling_values(
            [inner, getattr(func, "__self__", None), *(cell.cell_contents for cell in cells)]
        )


def telling_values(values: Iterable[Any]) -> list[Hashable]:
    """What among `values` may decide an output's shape: integers, and which layer is meant."""
    layer = paddle.nn.Layer
    return [
        value if isinstance(value, int) else value.full_name()
        for value in values
        if isinstance(value, (int, layer))
    ]


_EMPTY_CELL = types.CellType()

_shared: Callable[..., Options] = functools.lru_cache(maxsize=1024)(Options)


def _parse_shapes(out_shapes: Any) -> str | tuple[Shape | None, ...] | None:
    if out_shapes is None or (isinstance(out_shapes, str) and out_shapes in ("even", "dynamic")):
        return out_shapes
    if not isinstance(out_shapes, list | tuple) or any(isinstance(shape, int) for shape in out_shapes):
        raise ArgumentError(
            f'out_shapes is {out_shapes!r}. Pass "even", "dynamic", or a list with the global shape of each '
            "output, such as [[10, 4]]."
        )
    return tuple(None if shape is None else convert.as_shape(shape) for shape in out_shapes)
