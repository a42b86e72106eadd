"""What the tests of static mode share."""

import contextlib

import paddle
import pytest

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext.static import modes

needs_pir = pytest.mark.skipif(
    not modes.HAS_DISTRIBUTED_PIR, reason="this Paddle has no distributed PIR programs"
)


@contextlib.contextmanager
def building():
    """Static mode, with a new main program, which it yields, and a new startup program."""
    paddle.enable_static()
    try:
        with paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()):
            yield paddle.static.default_main_program()
    finally:
        paddle.disable_static()


def fed(name, array, mesh=None, placements=(), *, grad=False, shape=None):
    """A feed for `array`, distributed if it has a mesh."""
    value = paddle.static.data(name, shape or array.shape, array.dtype.name)
    value.stop_gradient = not grad
    return value if mesh is None else dtx.shard_tensor(value, mesh, list(placements))
