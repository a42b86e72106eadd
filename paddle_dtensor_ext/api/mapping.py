"""local_map: per-shard code on DistTensors, with exact gradients."""

import functools
from collections.abc import Callable
from typing import Any

from ..mapping.call import call
from ..mapping.options import Options
from ..runtime.modes import in_each_mode
from ..static.programs import UNCONVERTED, leave_unconverted, swap_simulator

__all__ = ["local_map", "mapped"]


@in_each_mode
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

    >>> mesh = dist.ProcessMesh([0, 1], dim_names=["x"])
    >>> rows = dtx.shard_tensor(np.arange(4.0), mesh, [dist.Shard(0)])
    >>> doubled = dtx.local_map(lambda piece: piece * 2, [[dist.Shard(0)]])(rows)
    >>> list(doubled.shape), dtx.dtensor_to_local(doubled).tolist()
    ([4], [0.0, 2.0])
    """
    options = Options.of(
        out_placements, in_placements, process_mesh, reshard_inputs, in_grad_placements, out_shapes, check
    )
    return functools.partial(mapped, options=options) if func is None else mapped(func, options)


def mapped(func: Callable[..., Any], options: Options) -> Callable[..., Any]:
    identity = options.identify(func)

    # A plain function, so that it binds `self` when it stands in a class.
    def mapped_function(*args: Any, **kwargs: Any) -> Any:
        simulator = swap_simulator(None)
        try:
            return call(func, identity, options, args, kwargs)
        finally:
            if simulator is not None:
                swap_simulator(simulator)

    mapped_function.__dict__.update(UNCONVERTED)
    # Not its __dict__: a Layer's holds the whole layer's state.
    return functools.update_wrapper(mapped_function, func, updated=())


leave_unconverted(mapped)
leave_unconverted(call)
