"""Distributed parameters: their names, and what they inherit from the parameter they were made from."""

import copy
import itertools
import weakref

import paddle
from paddle.base.framework import EagerParamBase

# Paddle's own passes parse this suffix, so every name ends in it.
_SUFFIX = ".dist"
_live: "weakref.WeakValueDictionary[str, paddle.Tensor]" = weakref.WeakValueDictionary()


def name_as_distributed(parameter: paddle.Tensor, original_name: str) -> None:
    """Name it `<name>.dist`, or `<name>_1.dist` and so on while that is taken: optimizers key state by name."""
    stem = original_name.removesuffix(_SUFFIX)
    names = (f"{stem}_{number}{_SUFFIX}" if number else stem + _SUFFIX for number in itertools.count())
    parameter.name = next(name for name in names if _live.get(name, parameter) is parameter)
    _live[parameter.name] = parameter


def parameter_like(original: paddle.Tensor, value: paddle.Tensor) -> paddle.Tensor:
    """A new parameter that aliases the DistTensor `value`, with the settings of `original` and no initializer."""
    parameter = EagerParamBase(list(value.shape), value.dtype, name=original.name)
    parameter._set_impl(value)
    vars(parameter).update(vars(original), _init_func=None, _init_op_creator=None)
    parameter.optimize_attr = copy.copy(original.optimize_attr)
    parameter.stop_gradient = original.stop_gradient
    name_as_distributed(parameter, original.name)
    return parameter
