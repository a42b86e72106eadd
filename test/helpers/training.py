"""One linear layer and its optimizers, for the tests that train it sharded and dense."""

import numpy as np
import paddle
from paddle import nn, optimizer
from support import local, sharded, whole

import paddle_dtensor_ext as dtx

BATCH = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")
OPTIMIZERS = {
    "SGD": lambda parameters, **more: optimizer.SGD(0.1, parameters, **more),
    "Momentum": lambda parameters, **more: optimizer.Momentum(0.1, parameters=parameters, **more),
    "Adam": lambda parameters, **more: optimizer.Adam(0.1, parameters=parameters, **more),
    "AdamW": lambda parameters, **more: optimizer.AdamW(0.1, parameters=parameters, **more),
}


def linear(dtype="float32", shape=(4, 6)):
    paddle.seed(3)
    layer = nn.Layer()
    with paddle.LazyGuard():
        layer.weight = layer.create_parameter(list(shape), dtype=dtype)
        layer.bias = layer.create_parameter([shape[1]], dtype=dtype, is_bias=True)
    return layer


def backward(layer):
    batch = sharded(BATCH, layer.weight.process_mesh) if layer.weight.is_dist() else paddle.to_tensor(BATCH)
    # Stage 3 splits the rows, whose product a CPU rank cannot scatter without install().
    weight = dtx.reshard(layer.weight, batch.process_mesh, []) if batch.is_dist() else layer.weight
    result = paddle.matmul(batch, weight) + layer.bias
    (result * result).sum().backward()


def train(layer, opt, steps):
    for _ in range(steps):
        backward(layer)
        opt.step()
        opt.clear_grad()
    return whole(layer.weight) if layer.weight.is_dist() else local(layer.weight)


def dense_run(kind, steps=3, shape=(4, 6)):
    layer = dtx.materialize(linear(shape=shape))
    return train(layer, OPTIMIZERS[kind](layer.parameters()), steps)
