"""A small model and its optimizer, for the tests that resume them."""

import numpy as np
import paddle
from support import local, whole

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext.params import optimizers, saved_state
from paddle_dtensor_ext.runtime import memory

X = np.linspace(-1, 1, 24, dtype="float32").reshape(4, 6)


def network(seed=0, *, lazy=False, dtype="float32"):
    """Two layers of one shape, so that swapping their state would go unnoticed by a check of shapes."""
    paddle.seed(seed)
    paddle.set_default_dtype(dtype)
    try:
        with paddle.LazyGuard():
            model = paddle.nn.Sequential(paddle.nn.Linear(6, 6), paddle.nn.Tanh(), paddle.nn.Linear(6, 6))
    finally:
        paddle.set_default_dtype("float32")
    return model if lazy else dtx.materialize(model)


def adamw(model, **options):
    rate = paddle.optimizer.lr.LinearWarmup(paddle.optimizer.lr.StepDecay(0.1, 1, 0.5), 2, 0.01, 0.1)
    return paddle.optimizer.AdamW(rate, parameters=model.parameters(), **options)


def train(model, optimizer, steps):
    for _ in range(steps):
        # Gathered here, since stock operators on a CPU cannot take the shards of stage 3.
        w0, b0, w2, b2 = (dtx.full_tensor(p) if p.is_dist() else p for p in model.parameters())
        ((paddle.tanh(paddle.to_tensor(X) @ w0 + b0) @ w2 + b2) ** 2).sum().backward()
        optimizer.step()
        optimizer.clear_grad()
        if scheduler := optimizers.scheduler_of(optimizer):
            scheduler.step()


def all_tensors(model, optimizer):
    saved_state.restore_meshes(optimizer)
    return {
        f"{name} {kind}": tensor
        for name, parameter in model.named_parameters()
        for kind, tensor in {"": parameter, **optimizers.state_of(optimizer, parameter)}.items()
    }


def bits(model, optimizer):
    held = all_tensors(model, optimizer).items()
    return {key: (whole(t) if t.is_dist() else local(t)).tobytes() for key, t in held if memory.has_data(t)}


def scramble(model, optimizer):
    """Distinct values in every tensor. A CPU has no AdamW step for half types that could make them."""
    dtx.materialize(model)
    dtx.materialize(optimizer)
    for key, tensor in all_tensors(model, optimizer).items():
        values = np.random.default_rng(list(key.encode())).random(tensor.shape, "float32")
        dtx.set_value(tensor, values.astype(memory.dtype_of(tensor)))
