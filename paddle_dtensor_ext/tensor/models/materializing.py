"""materialize: giving a lazy layer its values, or an optimizer its state."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import paddle

from ...errors import ArgumentError, ArgumentTypeError, DTensorError
from ...runtime import fills, initializers, lazy, memory, optimizers, parameters, tensors
from ...runtime.initializers import Rule
from .. import initializing
from ..entry import in_any_mode
from ..values import set_value
from .planning import require_dygraph
from .state import create_state

_Target = TypeVar("_Target")
Init = Callable[[str, paddle.Tensor], Any]


@in_any_mode
def materialize(target: _Target, *, init: Init | None = None) -> _Target:
    """Fill a layer's parameters that have no data, or create an optimizer's state. Returns `target`.

    Each rank makes only its shards, and the ranks of a mesh exchange the random keys once. `init(name,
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
        create_state(target)
    return target


def _fill_layer(layer: paddle.nn.Layer, init: Init | None) -> None:
    named: dict[int, tuple[str, paddle.Tensor]] = {}
    for slot in parameters.slots_of(layer):
        if tensors.is_parameter(slot.tensor):
            lazy.note_padding_row(slot.layer)
            named.setdefault(id(slot.tensor), (slot.name, slot.tensor))
    waiting = {name: p for name, p in named.values() if lazy.is_lazy(p)}
    # Without `init` every rule is known, and so checked, before anything changes.
    rules = {name: _own_rule(name, p) for name, p in waiting.items() if init is None}
    # One key each, filled or not: loading some parameters must not change the values of the others.
    keys = fills.draw_keys([initializing.layout_of(p).mesh for _, p in named.values()], "materialize")
    for (name, parameter), key in zip(named.values(), keys, strict=True):
        if name in waiting:
            rule = rules[name] if init is None else _users_rule(name, parameter, init)
            if rule is not None:
                with _naming(name):
                    initializing.fill(parameter, rule, key)


def _own_rule(name: str, parameter: paddle.Tensor) -> Rule:
    function = lazy.init_function_of(parameter)
    if function is None:
        raise ArgumentError(
            f"{name!r} has neither data nor an initializer. Load it first, or fill it with init=."
        )
    with _naming(name):
        return initializing.rule_of(parameter, function)


def _users_rule(name: str, parameter: paddle.Tensor, init: Init) -> Rule | None:
    """None once the parameter has its values."""
    chosen = init(name, parameter)
    if chosen is None or chosen is parameter:
        return _own_rule(name, parameter) if lazy.is_lazy(parameter) else None
    with _naming(name):
        if initializers.is_initializer(chosen):
            return initializing.rule_of(parameter, chosen)
        if tensors.is_dist(parameter):
            set_value(parameter, chosen)
        else:
            checked = tensors.holding(initializing.layout_of(parameter)).hollow(memory.dtype_of(parameter))
            set_value(checked, chosen)
            parameters.replace_value(parameter, tensors.local_of(checked))
            lazy.cancel(parameter)
    return None


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except DTensorError as error:
        raise type(error)(f"for {name!r}, {error}") from None
