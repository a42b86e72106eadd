"""local_map: per-shard code on DistTensors, with exact gradients."""

import functools
import os
from collections.abc import Callable, Hashable
from typing import Any

from paddle.base import core

from ..errors import ArgumentError, ArgumentTypeError, DTensorError, name_in
from ..layout import Shape
from ..mapping.call import call
from ..mapping.options import Options, identify
from ..mapping.placement_trees import Nested, PlacementTree
from ..runtime import convert, world
from ..runtime.modes import UNCONVERTED, entry_point, leave_unconverted, swap_simulator
from ..static.mapping import trace
from .dispatch import by_mode

_MAX_SHARED = 1024
_shared: dict[Hashable, Options] = {}


@entry_point
def local_map(
    func: Callable[..., Any] | None = None,
    out_placements: Any = None,
    in_placements: Any = None,
    process_mesh: Any = None,
    reshard_inputs: bool = False,
    *,
    in_grad_placements: Any = None,
    out_shapes: Any = None,
    check: bool | None = None,
) -> Callable[..., Any]:
    """A function that runs `func` on this rank's pieces of its DistTensor arguments, and wraps the results.

    Nothing is copied. The first call with given input layouts exchanges the shapes of sharded outputs; later
    ones communicate nothing. Gradients are derived, so they equal those of the dense computation, unless
    `in_grad_placements` states them. Without `func`, it is a decorator.

    - `process_mesh` is by default that of the first DistTensor. A rank outside it gets a placeholder for each entry
      of `out_placements`.
    - On a method, the placements for `self` may be left out. A list that runs past the positional arguments covers
      keywords too. A flat list for a dict is refused where sorting the keys changes its meaning.
    - Shapes are remembered by the function's code, these options, the inputs' layouts and dtypes, and the integers
      and Layers that it is passed or closes over, so a wrapper may be made anew in each forward. A list in a
      closure, or a dense argument's shape, does not count: if an output's shape follows from one, pass
      `out_shapes`.
    - A leaf that no rank uses gets no gradient. An unused argument gets zeros if it is no leaf, or if every rank
      used it at first and the ranks' work differs. An output that needs a gradient cannot be placed None.
    - Closed-over tensors of up to 2**20 elements are compared at the first call, and when their Layer changes
      between `train()` and `eval()`. `check=True` compares the bits of replicas, and all shapes, at every call.

    >>> mesh = dist.ProcessMesh([0, 1], dim_names=["x"])
    >>> rows = dtx.shard_tensor(np.arange(4.0), mesh, [dist.Shard(0)])
    >>> doubled = dtx.local_map(lambda piece: piece * 2, [[dist.Shard(0)]])(rows)
    >>> list(doubled.shape), dtx.dtensor_to_local(doubled).tolist()
    ([4], [0.0, 2.0])
    """
    stated = (out_placements, in_placements, in_grad_placements)
    return map_with(func, stated, process_mesh, reshard_inputs, out_shapes, check)


def map_with(
    func: Callable[..., Any] | None,
    stated: tuple[Any, Any, Any],
    mesh: Any,
    reshard_inputs: bool,
    out_shapes: Any,
    check: bool | None,
    follows_paddle: bool = False,
) -> Callable[..., Any]:
    """`stated` has the placements of the outputs, the inputs, and the inputs' gradients."""
    check, out_shapes = world.checks_replicas(check), _parse_shapes(out_shapes)
    # Checking means not taking the caller's word that the pieces are even, or stay the same.
    out_shapes = "dynamic" if check and out_shapes in (None, "even") else out_shapes
    mesh = None if mesh is None else convert.as_mesh(mesh)
    settings = (mesh, bool(reshard_inputs), out_shapes, check, follows_paddle)
    key = (*map(_spelling, stated), *settings)
    options = _shared.get(key)
    if options is None:
        outputs, inputs, gradients = map(
            _parse, stated, ("out_placements", "in_placements", "in_grad_placements")
        )
        if len(_shared) >= _MAX_SHARED:
            del _shared[next(iter(_shared))]
        options = _shared[key] = Options(outputs, inputs, gradients, *settings)
    return functools.partial(_mapped, options=options) if func is None else _mapped(func, options)


def _mapped(func: Callable[..., Any], options: Options) -> Callable[..., Any]:
    identity = identify(func)

    # A plain function, so that it binds `self` when it stands in a class. It is its own `entry_point`, since
    # Paddle would keep each of those for ever.
    def mapped_function(*args: Any, **kwargs: Any) -> Any:
        simulator = swap_simulator(None)
        try:
            return by_mode(call, trace)(func, identity, options, args, kwargs)
        except DTensorError as error:
            name_in(error, "local_map")
            raise
        finally:
            if simulator is not None:
                swap_simulator(simulator)

    mapped_function.__dict__.update(UNCONVERTED)
    # Not its __dict__: a Layer's holds the whole layer's state.
    return functools.update_wrapper(mapped_function, func, updated=())


def _parse(stated: Any, argument: str) -> PlacementTree:
    if stated is None:
        return None
    if isinstance(stated, dict):
        return Nested(tuple(stated), tuple([_parse(child, argument) for child in stated.values()]))
    if not isinstance(stated, list | tuple):
        raise ArgumentTypeError(
            f"{argument} holds {stated!r} where a list belongs. Give each tensor a list with one placement per "
            "mesh axis, as in [[Shard(0)], [Replicate()]], and anything else None."
        )
    if not stated or isinstance(stated[0], core.Placement):
        return convert.as_placements(stated)
    return Nested(None, tuple([_parse(child, argument) for child in stated]))


def _spelling(stated: Any) -> Hashable:
    """Equal for arguments that `_parse` reads alike, and several times quicker to make and to hash."""
    if isinstance(stated, (list, tuple)):
        return tuple(map(_spelling, stated))
    if isinstance(stated, dict):
        return dict, tuple(stated), tuple(map(_spelling, stated.values()))
    return stated if stated is None else (type(stated).__name__, str(stated))


def _parse_shapes(out_shapes: Any) -> str | tuple[Shape | None, ...] | None:
    if out_shapes is None or (isinstance(out_shapes, str) and out_shapes in ("even", "dynamic")):
        return out_shapes
    if not isinstance(out_shapes, list | tuple) or any(isinstance(shape, int) for shape in out_shapes):
        raise ArgumentError(
            f'out_shapes is {out_shapes!r}. Pass "even", "dynamic", or a list with the global shape of each '
            "output, such as [[10, 4]]."
        )
    return tuple(None if shape is None else convert.as_shape(shape) for shape in out_shapes)


def _forget_calls() -> None:
    for options in _shared.values():
        options.plans.clear()
        options.cached_calls.clear()


os.register_at_fork(after_in_child=_forget_calls)
leave_unconverted(_mapped)
leave_unconverted(call)
