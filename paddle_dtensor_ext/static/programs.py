"""Which kind of program is being built, and refusing the kinds that cannot hold a distributed value."""

from collections.abc import Callable
from typing import Any

import paddle
from paddle.base import framework
from paddle.base.dygraph.base import in_to_static_mode

from ..errors import UnsupportedError
from ..runtime import introspection, version


def is_legacy() -> bool:
    """Whether programs are built in the IR that came before PIR."""
    return not framework.in_pir_mode()


def is_converting() -> bool:
    """Whether dygraph code is being turned into a program, by either `to_static`."""
    return bool(in_to_static_mode())


def require_distributed_pir() -> None:
    """Refuse the programs in which a distributed value would not get lowered."""
    if not version.HAS_DISTRIBUTED_PIR:
        raise UnsupportedError(
            f"Paddle {version.NAME} has no distributed PIR programs. Use Paddle 3.0 or newer, or dygraph mode."
        )
    if is_legacy():
        raise UnsupportedError(
            "a legacy static program can only be annotated, with shard_tensor and dtensor_from_fn. "
            "Set FLAGS_enable_pir_api=1, or use dygraph mode."
        )
    refuse_plain_to_static()


def is_plain_to_static() -> bool:
    return is_converting() and not introspection.is_building_dist_model()


def refuse_plain_to_static() -> None:
    if is_plain_to_static():
        raise UnsupportedError(
            "paddle.jit.to_static(full_graph=True) drops placements, so the result would be a bare local shard. "
            "Use paddle.distributed.to_static, or full_graph=False, which leaves this call in dygraph mode."
        )


def converted(function: Callable[..., Any]) -> Callable[..., Any]:
    """A user's function as `to_static` would call it, had it not been reached through one of ours."""
    return paddle.jit.dy2static.convert_call_func.convert_call(function) if is_converting() else function
