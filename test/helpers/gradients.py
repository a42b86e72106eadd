"""What the tests of gradients share."""

import paddle
from support import mesh_of, sharded

import paddle_dtensor_ext as dtx


def leaf(values, *placements, mesh=None, **options):
    return sharded(values, mesh or mesh_of(), *placements, grad=True, **options)


def total(tensor):
    return dtx.full_tensor(tensor).sum()


def grad(loss, tensor, **options):
    return paddle.grad(loss, tensor, **options)[0]
