"""materialize: giving a lazy layer its values, or an optimizer its state."""

from collections.abc import Callable
from typing import Any

import paddle

from ..comm.agreement import Piece, check_replicas
from ..eager.assigning import set_value
from ..errors import ArgumentError, about
from ..fill import initializers, keys, lazy_parameters
from ..fill.initializers import Initial
from ..layout import REPLICATE
from ..params import lazy, masters, optimizers, parameters
from ..runtime import devices, memory, tensors
from .optimizer_state import create_state

Init = Callable[[str, paddle.Tensor], Any]


def fill_optimizer(optimizer: Any) -> None:
    _refuse_shared_names(optimizers.parameters_of(optimizer))
    lazy.agree_on(((p, ()) for p in optimizers.parameters_of(optimizer)), "materialize")
    create_state(optimizer)


def _refuse_shared_names(trained: list[paddle.Tensor]) -> None:
    by_name: dict[str, paddle.Tensor] = {}
    for parameter in trained:
        if by_name.setdefault(parameter.name, parameter) is not parameter:
            raise ArgumentError(
                f"two of the optimizer's parameters are named {parameter.name!r}, so they would share one set of "
                "moments. Shard both with this package's shard_tensor or shard_parameters, which keep names apart."
            )


def fill_layer(layer: paddle.nn.Layer, init: Init | None) -> None:
    named: dict[int, tuple[str, paddle.Tensor]] = {}
    for slot in parameters.slots_of(layer):
        if tensors.is_parameter(slot.tensor):
            lazy.record_padding_row(slot.layer)
            named.setdefault(id(slot.tensor), (slot.name, slot.tensor))
    lazy.agree_on(((p, ()) for _, p in named.values()), "materialize")
    waiting = {name: p for name, p in named.values() if lazy.is_lazy(p)}
    # Without `init` every initializer is known, and so checked, before anything changes.
    initials = {name: _own_initial(name, p) for name, p in waiting.items() if init is None}
    # One key each, filled or not: loading some parameters must not change the values of the others.
    drawn = keys.draw_keys([tensors.own_spec(p).layout.mesh for _, p in named.values()], "materialize")
    for (name, parameter), key in zip(named.values(), drawn, strict=True):
        if name in waiting:
            initial = initials[name] if init is None else _users_initial(name, parameter, init)
            if initial is not None:
                with about(repr(name), "for"):
                    lazy_parameters.fill(parameter, initial, key)


def _own_initial(name: str, parameter: paddle.Tensor) -> Initial:
    function = lazy.init_function_of(parameter)
    if function is None:
        raise ArgumentError(
            f"{name!r} has neither data nor an initializer. Load it first, or fill it with init=."
        )
    with about(repr(name), "for"):
        return lazy_parameters.initial_of(parameter, function)


def _users_initial(name: str, parameter: paddle.Tensor, init: Init) -> Initial | None:
    """None once the parameter has its values."""
    chosen = init(name, parameter)
    if chosen is None or chosen is parameter:
        return _own_initial(name, parameter) if lazy.is_lazy(parameter) else None
    with about(repr(name), "for"):
        if initializers.is_initializer(chosen):
            return lazy_parameters.initial_of(parameter, chosen)
        _take_value(parameter, chosen)
    return None


def _take_value(parameter: paddle.Tensor, value: Any) -> None:
    """A value that is refused leaves the parameter lazy."""
    spec = tensors.own_spec(parameter)
    layout = spec.layout
    checked = spec.unallocated(memory.dtype_of(parameter), devices.device_of(parameter))
    set_value(checked, value)
    has_replicas = len(layout.mesh.ranks) > 1 and REPLICATE in layout.placements
    if has_replicas and spec.box is not None and not tensors.is_dist(value):
        remedy = "Return an initializer for random values, or seed the ranks alike."
        piece = Piece("the value from init", spec.unwrap(checked), layout.placements)
        check_replicas(layout.mesh, [piece], "materialize", remedy)
    parameter._set_impl(checked if tensors.is_dist(parameter) else spec.unwrap(checked))
    tensors.cancel_initializer(parameter)
    masters.sync(parameter)
