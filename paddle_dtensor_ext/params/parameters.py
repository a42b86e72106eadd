"""Distributed parameters: their names, and what they inherit from the parameter they were made from."""

import copy
import gc
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

import paddle
from paddle.base.framework import EagerParamBase

from ..runtime import tensors
from . import lazy, stale_optimizers

# Paddle's own passes parse this suffix, so every name ends in it.
SUFFIX = ".dist"
_live: "weakref.WeakValueDictionary[str, paddle.Tensor]" = weakref.WeakValueDictionary()
# Of the names that also got a number.
_original_names: dict[str, str] = {}
_last_name_was_taken = False


def stem(name: str) -> str:
    return name.removesuffix(SUFFIX)


def name_before(name: str) -> str:
    return _original_names.get(name, stem(name))


def distributed_name(parameter: paddle.Tensor, original_name: str) -> str:
    """`<name>.dist`, or `<name>_1.dist` and so on while that is taken: optimizers key their state by name."""
    base = stem(original_name)
    names = (f"{base}_{number}{SUFFIX}" if number else base + SUFFIX for number in itertools.count())
    return next(name for name in names if _live.get(name, parameter) is parameter)


def name_as_distributed(parameter: paddle.Tensor, original_name: str) -> None:
    global _last_name_was_taken
    plain = stem(original_name) + SUFFIX
    # A discarded model lingers for longer on some ranks than on others, and names must not depend on that.
    # Once for a run of clashes is enough, and a collection for each would be slow.
    if not _last_name_was_taken and distributed_name(parameter, original_name) != plain:
        gc.collect()
    parameter.name = distributed_name(parameter, original_name)
    _last_name_was_taken = parameter.name != plain
    _live[parameter.name] = parameter
    if _last_name_was_taken:
        _original_names[parameter.name] = stem(original_name)
    else:
        _original_names.pop(parameter.name, None)


def parameter_like(original: paddle.Tensor, value: paddle.Tensor, name: str | None = None) -> paddle.Tensor:
    """A new parameter that aliases `value`, with the settings of `original`, and its initializer if it is lazy."""
    parameter = EagerParamBase(list(value.shape), value.dtype, name=original.name)
    parameter._set_impl(value)
    vars(parameter).update(stale_optimizers.own_attributes(original), _init_op_creator=None)
    parameter.optimize_attr = copy.copy(original.optimize_attr)
    parameter.stop_gradient = original.stop_gradient
    if not lazy.is_lazy(original):
        tensors.cancel_initializer(parameter)
    if original.name.endswith(SUFFIX):
        _live.setdefault(original.name, original)  # Paddle may have named it
    name_as_distributed(parameter, name or original.name)
    return parameter


def convert_gradient(parameter: paddle.Tensor, convert: Callable[[paddle.Tensor], paddle.Tensor]) -> None:
    """Replace the gradient that `parameter` has gathered so far, if any, by `convert` of it."""
    if getattr(parameter, "main_grad", None) is not None:
        parameter.main_grad = convert(parameter.main_grad)
    if parameter.grad is not None:
        converted = convert(parameter.grad)
        parameter.clear_gradient(False)
        parameter._copy_gradient_from(converted)


class Slot(NamedTuple):
    """A place in a layer that holds a parameter or a buffer. A tied tensor has several."""

    name: str
    tensor: paddle.Tensor
    layer: paddle.nn.Layer
    attribute: str

    def put_buffer(self, tensor: paddle.Tensor) -> None:
        self.layer._buffers[self.attribute] = tensor


def slots_of(
    layer: paddle.nn.Layer, prefix: str = "", ancestors: tuple[paddle.nn.Layer, ...] = ()
) -> Iterator[Slot]:
    """In the order of `state_dict`. Paddle's own listings leave out the second name of a tied tensor."""
    for attribute, tensor in (*layer._parameters.items(), *layer._buffers.items()):
        if isinstance(tensor, paddle.Tensor):
            yield Slot(prefix + attribute, tensor, layer, attribute)
    ancestors = (*ancestors, layer)
    for attribute, child in layer._sub_layers.items():
        if child is not None and not any(child is ancestor for ancestor in ancestors):
            yield from slots_of(child, f"{prefix}{attribute}.", ancestors)
