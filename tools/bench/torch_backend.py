"""The jobs in terms of PyTorch, in a process of its own: it reads a request per line, and answers with a line."""

import json
import logging
import multiprocessing
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
import torch.distributed.tensor as dtensor
from torch.distributed.tensor.experimental import local_map

from .jobs import JOBS
from .measuring import REPEATS, slowest
from .torch_llama import TorchLlama


class Torch:
    # On a CPU mesh, each rank draws from its own generator, whatever its seed.
    name, repeats, promises_distinct_shards = "torch", REPEATS, False

    def __init__(self):
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.mesh = dist.device_mesh.init_device_mesh("cpu", (self.size,))

    barrier = staticmethod(dist.barrier)

    def local(self, tensor):
        return tensor.to_local().detach().numpy()

    def gradients(self, outputs, inputs):
        return torch.autograd.grad(outputs, inputs, [output.detach() for output in outputs])

    def needs_gradient(self, tensor):
        return tensor.requires_grad

    def random(self, kind, shape):
        # DTensor's rand and randn refuse a CPU mesh.
        tensor = dtensor.empty(shape, device_mesh=self.mesh, placements=[dtensor.Shard(0)])
        return tensor.uniform_() if kind == "uniform" else tensor.normal_()

    def shard(self, array, dim, records=False):
        # Without a source rank, each rank keeps its own part and nothing is sent.
        whole = torch.from_numpy(array).requires_grad_(records)
        return dtensor.distribute_tensor(whole, self.mesh, [dtensor.Shard(dim)], src_data_rank=None)

    def replicate(self, array):
        whole = torch.from_numpy(array)
        return dtensor.distribute_tensor(whole, self.mesh, [dtensor.Replicate()], src_data_rank=None)

    def set_value(self, tensor, array):
        tensor.copy_(self.shard(array, tensor.placements[0].dim))

    def reshard(self, tensor, dim):
        return tensor.redistribute(self.mesh, [dtensor.Shard(dim)])

    def local_map(self, function):
        placements = ([dtensor.Shard(0)], [dtensor.Shard(0)])
        return local_map(function, out_placements=placements, in_placements=placements, device_mesh=self.mesh)

    def dropout(self, tensor, p):
        return torch.nn.functional.dropout(tensor, p)

    def llama(self, split):
        return TorchLlama(self.mesh, split)

    def save(self, state, folder):
        checkpoint.save(state, storage_writer=checkpoint.FileSystemWriter(folder, sync_files=True))

    def load(self, state, folder):
        checkpoint.load(state, checkpoint_id=folder)


def run_rank(rank, meeting_place, job, folder):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{meeting_place}", rank=rank, world_size=2)
    figures = JOBS[job].run(Torch(), Path(folder), 1)
    dist.destroy_process_group()
    return figures


def main():
    for line in sys.stdin:
        forking = multiprocessing.get_context("fork")
        with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(2, forking) as pool:
            ranks = [
                pool.submit(run_rank, rank, Path(scratch, "store"), *json.loads(line)) for rank in range(2)
            ]
            print(json.dumps(slowest([rank.result() for rank in ranks])), flush=True)


if __name__ == "__main__":
    main()
