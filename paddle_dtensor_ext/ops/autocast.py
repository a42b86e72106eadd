"""The casts of `auto_cast`, made on DistTensors where the dense kernel's own would come too late, or never."""

import contextlib
import functools
from collections.abc import Iterator

import paddle
from paddle.base import core, framework

from ..layout.rules import catalog
from ..runtime import convert, memory
from .writing import is_in_place

_CAST = (paddle.float16, paddle.bfloat16, paddle.float32)
# Their scales and statistics stay as they are.
_NORMS = catalog.names("batch_norm layer_norm")
# Only these entry points run an operator that is listed under another name.
_LISTED_AS = {"__matmul__": "matmul", "__rmatmul__": "matmul", "linear": "matmul"}
# Sizes, and indexing, pass through no operator that casts.
_UNCAST = catalog.names("__getitem__ _getitem_dygraph is_empty numel shape shape64 view_shape")


def is_on() -> bool:
    return framework._dygraph_tracer()._amp_level != core.AmpLevel.O0


@contextlib.contextmanager
def off() -> Iterator[None]:
    tracer = framework._dygraph_tracer()
    level, tracer._amp_level = tracer._amp_level, core.AmpLevel.O0
    try:
        yield
    finally:
        tracer._amp_level = level


def cast_operands(name: str, given: list[paddle.Tensor]) -> list[paddle.Tensor]:
    if is_in_place(name) or name in _UNCAST or all(map(memory.on_host, given)):
        return given
    count = 1 if name in _NORMS else len(given)
    dtype = _dtype_for(_LISTED_AS.get(name, name), given[:count])
    with off():
        return [
            x.astype(dtype) if at < count and x.dtype in _CAST and x.dtype != dtype else x
            for at, x in enumerate(given)
        ]


def _dtype_for(name: str, given: list[paddle.Tensor]) -> paddle.dtype:
    tracer = framework._dygraph_tracer()
    white, black = (_operators_in(frozenset(listed)) for listed in tracer._get_amp_op_list())
    half = convert.to_paddle_dtype(convert.as_dtype(tracer._amp_dtype))
    if name in white:
        return half
    if name in black or tracer._amp_level == core.AmpLevel.OD:
        return paddle.float32
    promotes = tracer._amp_level != core.AmpLevel.O2 or tracer._use_promote
    return paddle.float32 if promotes and any(x.dtype == paddle.float32 for x in given) else half


@functools.lru_cache(maxsize=16)
def _operators_in(listed: frozenset[str]) -> frozenset[str]:
    """The lists hold operators' older names."""
    return frozenset(map(core._get_phi_kernel_name, listed))
