"""materialize: giving a lazy layer its values, or an optimizer its state."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import paddle

from ..comm.agreement import Piece, check_replicas
from ..eager.assigning import set_value
from ..errors import ArgumentError, ArgumentTypeError, DTensorError
from ..fill import initializers, kernels, lazy_parameters
from ..fill.initializers import Initial
from ..layout import REPLICATE
from ..params import lazy, masters, optimizers, parameters
from ..runtime import devices, memory, tensors
from ..runtime.modes import in_any_mode
from .sharding import require_dygraph
from .state import create_state

_Target = TypeVar("_Target")
Init = Callable[[str, paddle.Tensor], Any]


@in_any_mode
def materialize(target: _Target, *, init: Init | None = None) -> _Target:
    """Fill a layer's parameters that have no data, or create an optimizer's state. Returns `target`.

    All ranks of a mesh call it: each makes only its shards, and they exchange the random keys once. `init(name,
    parameter)` may return an initializer, a whole value, or None for the parameter's own initializer.

    >>> mesh = dist.ProcessMesh([0, 1], dim_names=["x"])
    >>> with paddle.LazyGuard():
    ...     layer = paddle.nn.Linear(2, 4)
    >>> layer = dtx.materialize(dtx.shard_parameters(layer, mesh, {"bias": [dist.Shard(0)]}))
    >>> dtx.dtensor_to_local(layer.bias).tolist()
    [0.0, 0.0]
    """
    require_dygraph()
    if init is not None and not callable(init):
        raise ArgumentTypeError(
            f"init is {tensors.describe(init)}. Pass a function of a name and a parameter."
        )
    if isinstance(target, paddle.nn.Layer):
        _fill_layer(target, (lambda *_: init) if initializers.is_initializer(init) else init)
    elif not optimizers.is_optimizer(target):
        raise ArgumentTypeError(
            f"expected a Layer or an optimizer, but got {tensors.describe(target)}. Pass one."
        )
    elif init is not None:
        raise ArgumentError("init applies to a layer's parameters. Leave it out for an optimizer.")
    else:
        _refuse_shared_names(optimizers.parameters_of(target))
        lazy.agree_on(((p, ()) for p in optimizers.parameters_of(target)), "materialize")
        create_state(target)
    return target


def _refuse_shared_names(trained: list[paddle.Tensor]) -> None:
    by_name: dict[str, paddle.Tensor] = {}
    for parameter in trained:
        if by_name.setdefault(parameter.name, parameter) is not parameter:
            raise ArgumentError(
                f"two of the optimizer's parameters are named {parameter.name!r}, so they would share one set of "
                "moments. Shard both with this package's shard_tensor or shard_parameters, which keep names apart."
            )


def _fill_layer(layer: paddle.nn.Layer, init: Init | None) -> None:
    named: dict[int, tuple[str, paddle.Tensor]] = {}
    for slot in parameters.slots_of(layer):
        if tensors.is_parameter(slot.tensor):
            lazy.record_padding_row(slot.layer)
            named.setdefault(id(slot.tensor), (slot.name, slot.tensor))
    lazy.agree_on(((p, ()) for _, p in named.values()), "materialize")
    waiting = {name: p for name, p in named.values() if lazy.is_lazy(p)}
    # Without `init` every rule is known, and so checked, before anything changes.
    initials = {name: _own_initial(name, p) for name, p in waiting.items() if init is None}
    # One key each, filled or not: loading some parameters must not change the values of the others.
    keys = kernels.draw_keys(
        [lazy_parameters.layout_or_own(p).mesh for _, p in named.values()], "materialize"
    )
    for (name, parameter), key in zip(named.values(), keys, strict=True):
        if name in waiting:
            initial = initials[name] if init is None else _users_initial(name, parameter, init)
            if initial is not None:
                with _naming(name):
                    lazy_parameters.fill(parameter, initial, key)


def _own_initial(name: str, parameter: paddle.Tensor) -> Initial:
    function = lazy.init_function_of(parameter)
    if function is None:
        raise ArgumentError(
            f"{name!r} has neither data nor an initializer. Load it first, or fill it with init=."
        )
    with _naming(name):
        return lazy_parameters.initial_of(parameter, function)


def _users_initial(name: str, parameter: paddle.Tensor, init: Init) -> Initial | None:
    """None once the parameter has its values."""
    chosen = init(name, parameter)
    if chosen is None or chosen is parameter:
        return _own_initial(name, parameter) if lazy.is_lazy(parameter) else None
    with _naming(name):
        if initializers.is_initializer(chosen):
            return lazy_parameters.initial_of(parameter, chosen)
        _take_value(parameter, chosen)
    return None


def _take_value(parameter: paddle.Tensor, value: Any) -> None:
    """A value that is refused leaves the parameter lazy."""
    spec = tensors.spec_for(lazy_parameters.layout_or_own(parameter))
    layout = spec.layout
    checked = spec.unallocated(memory.dtype_of(parameter), devices.device_of(parameter))
    set_value(checked, value)
    has_replicas = len(layout.mesh.ranks) > 1 and REPLICATE in layout.placements
    if has_replicas and spec.box is not None and not tensors.is_dist(value):
        remedy = "Return an initializer for random values, or seed the ranks alike."
        piece = Piece("the value from init", spec.unwrap(checked), layout.placements)
        check_replicas(layout.mesh, [piece], "materialize", remedy)
    parameters.replace_value(parameter, checked if tensors.is_dist(parameter) else spec.unwrap(checked))
    lazy.cancel(parameter)
    masters.sync(parameter)


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except DTensorError as error:
        raise type(error)(f"for {name!r}, {error}") from None
