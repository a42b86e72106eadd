"""What the tests of gradients share."""

import paddle
from support import R, mesh_of, sharded

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext.runtime import version


def leaf(values, *placements, mesh=None, **options):
    return sharded(values, mesh or mesh_of(), *placements, grad=True, **options)


def total(tensor):
    return dtx.full_tensor(tensor).sum()


def grad(loss, tensor, **options):
    """Asked about a DistTensor, Paddle 2.6 relabels a dense loss as one, and then fails in its backward."""
    if version.NUMBERS < (3,):
        loss = dtx.dtensor_from_local(loss, mesh_of(), [R()])
    return paddle.grad(loss, tensor, **options)[0]
