"""The dense tensors that a mapped function reaches without being passed them, such as a Layer's running statistics.

All ranks are taken to share those, so a call must not drive them apart.
"""

import collections
import functools
import itertools
import math
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import paddle

from ..comm import control, replicas
from ..comm.agreement import digest
from ..comm.replicas import Replica
from ..layout import Mesh
from ..params.parameters import slots_of
from ..runtime import convert, memory, tensors

# Statistics are small, and hashing a frozen model at each first call would take long.
_MAX_ELEMENTS = 1 << 20
_MAX_OBJECTS, _MAX_ITEMS, _MAX_DEPTH = 4096, 256, 4
_LIBRARIES = ("paddle", "paddle_dtensor_ext", "numpy")
_CAUSE = (
    "The function changed it by this rank's data, as batch_norm does its running statistics. Update it from values "
    "that went through all_reduce, or run that layer outside local_map. If each rank is to have its own, pass it in."
)


class Watch:
    """Make one before a call, and `check` after it."""

    def __init__(self, func: Callable[..., Any], arguments: Sequence[Any]) -> None:
        self._holders = list(_holders(func, arguments))
        self._before = {name: digest(tensor) for name, tensor, _ in self._state()}
        layers = {id(layer): layer for _, _, layer in self._state() if layer is not None}
        # Those whose switch to training may start the changes.
        self.layers = list(map(weakref.ref, layers.values()))

    def check(self, mesh: Mesh, purpose: str, hint: str) -> None:
        now = {name: tensor for name, tensor, _ in self._state() if name in self._before}
        own = {name: (self._before[name], digest(tensor)) for name, tensor in now.items()}
        parted = control.exchange(
            "replicas", control.peers_in(mesh), own, purpose=purpose, combine=_parted, hint=hint
        )
        found = [
            Replica(
                f"the closed-over dense tensor {name!r}, which all ranks share,",
                now[name],
                convert.layout_from(memory.shape_of(now[name]), mesh, ()),
                _CAUSE,
                name,
            )
            for name in parted
        ]
        replicas.check(found, purpose, hint)

    def _state(self) -> Iterator[tuple[str, paddle.Tensor, Any]]:
        """Read anew each time, since assigning to a buffer replaces it."""
        for name, holder in self._holders:
            held: list[tuple[str, Any, Any]] = [(name, holder, None)]
            if isinstance(holder, paddle.nn.Layer):
                held = [
                    (slot.name, slot.tensor, slot.layer)
                    for slot in slots_of(holder, f"{name}.")
                    if slot.attribute not in slot.layer._non_persistable_buffer_names_set
                ]
            yield from (each for each in held if _is_statistic(each[1]))


def _is_statistic(tensor: Any) -> bool:
    is_fixed = tensors.is_dense(tensor) and tensor.stop_gradient and memory.has_data(tensor)
    return is_fixed and 0 < math.prod(memory.shape_of(tensor)) <= _MAX_ELEMENTS


def _parted(by_rank: list[dict[str, list[str]]]) -> list[str]:
    """The names of those that were equal on all ranks before the call, and are not after it."""
    shared = (name for name in by_rank[0] if all(name in own for own in by_rank))
    return [
        name
        for name in shared
        if len({own[name][0] for own in by_rank}) == 1 < len({own[name][1] for own in by_rank})
    ]


def _holders(func: Callable[..., Any], arguments: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """The Layers and tensors within a few references of the function, by the names that it knows them by."""
    seen = {id(each) for each in arguments if isinstance(each, paddle.Tensor)}
    pending = collections.deque([("self", func, 0)])
    pending += ((f"argument {at}", each, 0) for at, each in enumerate(arguments))
    while pending and len(seen) < _MAX_OBJECTS:
        name, value, depth = pending.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if issubclass(type(value), paddle.Tensor | paddle.nn.Layer):
            yield name, value
        elif depth < _MAX_DEPTH:
            pending += ((*each, depth + 1) for each in itertools.islice(_members(name, value), _MAX_ITEMS))


def _members(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)  # isinstance would wake a proxy
    prefix = "" if name == "self" else f"{name}."
    if kind is types.MethodType:
        yield from ((name, value.__self__), (name, value.__func__))
    elif kind is functools.partial:
        yield from ((name, value.func), (f"{prefix}args", value.args), (f"{prefix}keywords", value.keywords))
    elif kind is types.FunctionType:
        yield from ((prefix + key, item) for key, item in _variables(value))
    elif kind in (list, tuple, dict):
        yield from (
            (f"{name}[{key!r}]", item) for key, item in (value.items() if kind is dict else enumerate(value))
        )
    elif not issubclass(kind, type | types.ModuleType) and kind.__dictoffset__ and not _is_library(kind):
        yield from (
            (f"{name}.{key}", item) for key, item in object.__getattribute__(value, "__dict__").items()
        )


def _variables(function: Any) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    yield from ((f"default {at}", value) for at, value in enumerate(function.__defaults__ or ()))
    if not _is_library(function):
        yield from (
            (name, function.__globals__[name]) for name in code.co_names if name in function.__globals__
        )


def _is_library(definition: Any) -> bool:
    return str(definition.__module__).partition(".")[0] in _LIBRARIES
