"""The jobs in terms of this package, and of stock Paddle."""

import logging

import paddle
import paddle.distributed as dist

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext.runtime import memory

from .measuring import REPEATS
from .paddle_llama import PaddleLlama


class Ours:
    name, repeats, api, promises_distinct_shards = "ours", REPEATS, dtx, True

    def __init__(self):
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.mesh = dist.ProcessMesh(list(range(self.size)), dim_names=["x"])

    local = staticmethod(memory.host_array)
    set_value = staticmethod(dtx.set_value)

    def barrier(self):
        if self.size > 1:
            dist.barrier()

    def gather(self, value):
        values = []
        dist.all_gather_object(values, value)
        return values

    def gradients(self, outputs, inputs):
        """When each output's gradient is its own value."""
        for tensor in inputs:
            tensor.clear_gradient(False)
        paddle.autograd.backward(list(outputs), [output.detach().clone() for output in outputs])
        return [tensor.grad for tensor in inputs]

    def needs_gradient(self, tensor):
        return not tensor.stop_gradient

    def random(self, kind, shape):
        factory = paddle.rand if kind == "uniform" else paddle.randn
        return self.api.dtensor_from_fn(factory, self.mesh, [dist.Shard(0)], shape)

    def shard(self, array, dim, records=False):
        return self.api.shard_tensor(array, self.mesh, [dist.Shard(dim)], stop_gradient=not records)

    def replicate(self, array):
        return self.api.shard_tensor(array, self.mesh, [dist.Replicate()])

    def reshard(self, tensor, dim):
        return self.api.reshard(tensor, self.mesh, [dist.Shard(dim)])

    def local_map(self, function):
        placements = [[dist.Shard(0)], [dist.Shard(0)]]
        return self.api.local_map(function, placements, placements, self.mesh)

    def dropout(self, tensor, p):
        return paddle.nn.functional.dropout(tensor, p)

    def dense(self, array):
        return paddle.to_tensor(array)

    def llama(self, split):
        return PaddleLlama(self, split)

    def save(self, state, folder):
        dtx.checkpoint.save(state, folder)

    def load(self, state, folder):
        dtx.checkpoint.load(state, folder)


class Stock(Ours):
    name, repeats, api = "stock", 1, dist

    def __init__(self):
        super().__init__()
        logging.disable(logging.WARNING)
        # A load that reshards moves every piece to a GPU, and fails on a CPU build without this.
        paddle.Tensor.cuda = lambda tensor, *_, **__: tensor

    def set_value(self, tensor, array):
        tensor.set_value(array)

    def save(self, state, folder):
        dist.save_state_dict(state, str(folder))
        dist.barrier()

    def load(self, state, folder):
        dist.load_state_dict(state, str(folder))
