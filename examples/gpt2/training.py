"""One training step, the same for the sharded model and the dense one."""

import paddle


def make_optimizer(model, learning_rate):
    clip = paddle.nn.ClipGradByGlobalNorm(1.0)
    return paddle.optimizer.AdamW(learning_rate, parameters=model.parameters(), grad_clip=clip)


def train_step(model, optimizer, rows):
    """Returns the loss as a tensor: the step itself reads nothing back from the device."""
    loss = model.loss(rows)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return loss.detach()
