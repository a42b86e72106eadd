"""Training a model twice, dense and on a mesh, and comparing the two."""

import numpy as np
import paddle
from numpy.testing import assert_allclose
from support import local, whole


def value_of(tensor):
    return whole(tensor) if tensor.is_dist() else local(tensor)


def adamw(model, rate=1e-2):
    # The clip is low enough to bite. With this epsilon, the rounding of a gradient near zero cannot flip a step.
    clip = paddle.nn.ClipGradByGlobalNorm(0.05)
    return paddle.optimizer.AdamW(rate, epsilon=1e-5, parameters=model.parameters(), grad_clip=clip)


def train(model, optimizer, loss_at, steps=3, micro_batches=1):
    """The losses, the first step's gradients, and the last weights and buffers, by name."""
    found = {}
    for step in range(steps):
        for micro in range(micro_batches):
            loss = loss_at(step * micro_batches + micro)
            loss.backward()
            found[f"loss {step}.{micro}"] = np.float32(loss.item())
        if not step:
            found |= {
                f"{key}.grad": value_of(p.grad) for key, p in model.named_parameters() if p.grad is not None
            }
        optimizer.step()
        optimizer.clear_grad()
    return found | {key: value_of(tensor) for key, tensor in model.state_dict().items()}


def assert_same_run(found, expected, tolerance=1e-4):
    assert found.keys() == expected.keys()
    for key, values in expected.items():
        assert_allclose(found[key], values, 0, tolerance * max(np.abs(values).max(), 1e-2), err_msg=key)
