"""Keeping a split factor on the gradients that Paddle adds up and casts in C++. See private_abi/split_factors.cc."""

import functools
from typing import Any

import numpy as np
from paddle.base import core

from ..errors import SetupError
from ..layout import Shard
from . import convert, devices, hooks, memory, modes, native, version, world
from .patcher import Patcher


@hooks.SPLIT_FACTORS.implement
def _apply(patcher: Patcher) -> None:
    native.load().keep_split_factors(True)
    patcher.callback(native.load().keep_split_factors, False)


def keep_for(user: Any) -> None:
    """As long as `user` lives."""
    hooks.SPLIT_FACTORS.enable(user)
    if not _takes_effect():
        raise SetupError(
            f"{version.describe()} would drop the split_factor of a gradient, and its rules cannot be redirected. "
            "Use a supported release; or a plain Shard; or give the fused parts a dim of their own."
        )


@functools.cache
def _takes_effect() -> bool:
    module, codes = native.load(), convert.encode((Shard(0, factor=2),))
    values = memory.fill(memory.allocate([2], np.dtype(np.float32), devices.current()), 0)
    x = module.Spec([2], [1], [world.rank()], ["x"], codes, [2]).wrap(values)
    calls = [(core.eager.ops.add, (x, x)), (core.eager.ops.cast, (x, core.DataType.FLOAT64))]
    with modes.dygraph():
        return all(module.describe(module.call_stock(op, args, {}))[-1] == codes for op, args in calls)
