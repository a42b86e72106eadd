"""What the tests of static mode share."""

import contextlib

import numpy as np
import paddle
import paddle.distributed as dist
import pytest

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext.runtime import version

needs_pir = pytest.mark.skipif(
    not version.HAS_DISTRIBUTED_PIR, reason="this Paddle has no distributed PIR programs"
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


def batches(count, mesh=None):
    """Pairs of inputs and labels with 8 rows of 4, split over the first axis of `mesh`."""
    arrays = np.random.default_rng(1).normal(size=(count, 2, 8, 4)).astype("float32")
    make = paddle.to_tensor if mesh is None else lambda array: dtx.shard_tensor(array, mesh, [dist.Shard(0)])
    return [list(map(make, pair)) for pair in arrays]


def to_static(model, data, loss, optimizer, strategy=None, *, train=True):
    """A DistModel for batches like the first of `data`."""
    from paddle.distributed.auto_parallel.static.dist_input_spec import DistributedInputSpec

    specs = [
        [DistributedInputSpec.from_dtensor(part, name)] for part, name in zip(data[0], "xy", strict=True)
    ]
    static = dist.to_static(model, None, loss, optimizer, strategy, input_spec=specs)
    if train:
        static.train()
    return static
