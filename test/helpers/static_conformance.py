"""One call of the conformance suite in a training step of `dist.to_static`, against a dense program."""

import sys

import numpy as np
import paddle
from conformance import OPERANDS, SCOPE, flat, operands_of, sample_layouts
from programs import to_static
from support import R, S, mesh_from, read_placements, sharded, whole

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext.runtime import world
from paddle_dtensor_ext.static.programs import converted

GRIDS = [[0, 1, 2, 3], [[0, 1], [2, 3]], [[0, 1], [2, 3]], [[0, 2], [1, 3]]]


def put(tensor, index, value):
    """Spelled so that `to_static` follows the assignment, as it does in a model."""
    copy = tensor.clone()
    copy[index] = value
    return copy


class Call(paddle.nn.Layer):
    """The floating-point operands are parameters. The loss weighs each element of each result differently."""

    def __init__(self, call, mesh=None, layouts=None, meets_batch=False):
        super().__init__()
        self.call, self.mesh, self.layouts, self.meets_batch = call, mesh, layouts, meets_batch
        self.anchor = self.create_parameter([1], default_initializer=paddle.nn.initializer.Constant(0))
        for name in operands_of(call):
            if (array := OPERANDS[name]).dtype.kind == "f":
                self.add_parameter(name, self.create_parameter(array.shape))
                self._parameters[name].set_value(array)
        if mesh is not None:
            trained = {name: words for name, words in layouts.items() if words and name in self._parameters}
            plan = {name: read_placements(words.replace("P", "R")) for name, words in trained.items()}
            dtx.shard_parameters(self, mesh, plan)

    def operand(self, name):
        words = self.layouts and self.layouts[name]
        if name not in self._parameters:
            array = OPERANDS[name]
            return (
                dtx.shard_tensor(array, self.mesh, read_placements(words)) if words else paddle.assign(array)
            )
        if not words or "P" not in words:
            return getattr(self, name)
        position = np.argwhere(self.mesh.mesh == world.rank())[0]
        axes = [axis for axis, word in enumerate(words.split()) if word == "P"]
        count = float(np.prod([self.mesh.shape[axis] for axis in axes]))
        offset = float(sum(position[axis] - (self.mesh.shape[axis] - 1) / 2 for axis in axes))
        shapes = [OPERANDS[name].shape]
        addends = dtx.local_map(lambda x: x / count + offset, [read_placements(words)], out_shapes=shapes)
        return addends(getattr(self, name))

    def term(self, result):
        result = result.astype("float32")
        if self.meets_batch and result.is_dist():  # so that its gradient arrives Partial
            shares = np.full([4] + [1] * result.ndim, 0.25, "float32")
            result = (result * dtx.shard_tensor(shares, self.mesh, [S(0)])).sum(0)
        values = (dtx.full_tensor(result) if result.is_dist() else result).flatten()
        return (values * paddle.cos(paddle.ones_like(values).detach().cumsum(0))).sum()

    def forward(self, zero):
        return self.loss(zero)

    @paddle.jit.not_to_static
    def loss(self, zero):
        names = {name: self.operand(name) for name in operands_of(self.call)}
        results = flat(eval(self.call, SCOPE | names | {"put": converted(put)}))
        results = [each for each in results if isinstance(each, type(zero)) and 0 not in each.shape]
        self.seen = [(each.dtype, list(each.shape)) for each in results]
        loss = (self.anchor * zero).sum()
        for result in results:
            loss = loss + self.term(result)
        return loss


def _trained(layer, forward):
    loss = forward(paddle.zeros([1]))
    loss.backward()
    return loss.item(), {
        name: 0 if p.grad is None else p.grad.numpy() for name, p in layer.named_parameters()
    }


def run_dense(call, may_fail):
    """With `may_fail`, None if a dense program cannot train through the call, or runs it unlike dygraph mode."""
    layer, eager = Call(call), Call(call)
    try:
        loss, gradients = _trained(layer, paddle.jit.to_static(layer, full_graph=True))
        _compare((loss, gradients), _trained(eager, eager))
    except Exception:
        _forget_failed_programs()
        if may_fail:
            return None
        raise
    return layer.seen, loss, gradients


def _forget_failed_programs():
    """Paddle keeps their parameters by the program's id, and gives them to a later program at that address."""
    for name, module in list(sys.modules.items()):
        if name.startswith("paddle.jit.") and name.endswith(".parameter_recorder"):
            module._global_parameter_recorder.__init__()
            module._global_inplace_map.__init__()


def _compare(found, expected):
    np.testing.assert_allclose(found[0], expected[0], 1e-3, 2e-3, err_msg="loss")
    for name, gradient in found[1].items():
        np.testing.assert_allclose(gradient, expected[1][name], 1e-3, 5e-4, err_msg=f"gradient of {name}")


def check(call, sample, expected):
    grid, layouts = sample_layouts(call, sample, GRIDS, nests=False)
    mesh = mesh_from(grid)
    layer, batch = Call(call, mesh, layouts, sample % 2), [sharded([0], mesh, R())] * 2
    program = to_static(layer, [batch], lambda loss, _: loss, paddle.optimizer.SGD(1.0, layer.parameters()))
    assert layer.seen == expected[0]
    loss, trained = program(*batch), program.state_dict("param")
    _compare((loss, {name: OPERANDS.get(name, 0) - whole(p) for name, p in trained.items()}), expected[1:])
