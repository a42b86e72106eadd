"""One training step: in dygraph mode, for the sharded model and the dense one alike, or as a program."""

import paddle
import paddle.distributed as dist

import paddle_dtensor_ext as dtx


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


def to_static(model, optimizer, rows):
    """The model's forward, backward and update as one program, for batches of the shape of `rows`.

    The DistModel takes over the weights' memory. Call it with `model.ids_and_labels(rows)`.
    """
    # Imported here, since Paddle 2.6 lacks it.
    from paddle.distributed.auto_parallel.static.dist_input_spec import DistributedInputSpec

    named = zip(model.ids_and_labels(rows), ("ids", "labels"), strict=True)
    inputs = [DistributedInputSpec.from_dtensor(part, name) for part, name in named]
    program = dist.to_static(model, None, lambda loss: loss, optimizer, input_spec=[inputs, []])
    program.train()
    return program


def share_weights(program, model):
    """Let the dygraph model use the DistModel's weights, without a copy."""
    weights = program.state_dict("param")
    for key, parameter in model.state_dict().items():
        dtx.get_tensor(parameter)._share_data_with(dtx.get_tensor(weights[key]))
