"""The Llama of examples/llama in PyTorch, on DTensors: by parallelize_module, or replicated, without DDP."""

import contextlib

import torch
import torch.distributed.tensor as dtensor
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import parallel

from .llama_jobs import CONFIG, LEARNING_RATE

_WIDTH, _INNER, _VOCABULARY = (CONFIG[f"{name}_size"] for name in ("hidden", "intermediate", "vocab"))
_HEAD = _WIDTH // CONFIG["num_attention_heads"]


class _Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(_WIDTH))

    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + CONFIG["rms_norm_eps"]) * self.weight


def _rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


class _Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first_norm, self.second_norm = _Norm(), _Norm()
        self.q, self.k, self.v, self.o = (nn.Linear(_WIDTH, _WIDTH, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(_WIDTH, _INNER, bias=False) for _ in range(2))
        self.down = nn.Linear(_INNER, _WIDTH, bias=False)

    def forward(self, x, cos, sin, mask):
        normed = self.first_norm(x)
        q, k, v = (
            each(normed).unflatten(2, (-1, _HEAD)).transpose(1, 2) for each in (self.q, self.k, self.v)
        )
        k, v = (each.repeat_interleave(1, 1) for each in (_rotated(k, cos, sin), v))
        scores = _rotated(q, cos, sin) @ k.transpose(2, 3) * _HEAD**-0.5
        x = x + self.o((F.softmax(scores + mask, -1) @ v).transpose(1, 2).flatten(2))
        normed = self.second_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class _Llama(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(_VOCABULARY, _WIDTH), _Norm()
        self.layers = nn.ModuleList(_Block() for _ in range(CONFIG["num_hidden_layers"]))
        self.head = nn.Linear(_WIDTH, _VOCABULARY, bias=False)

    def forward(self, ids):
        length = ids.shape[1]
        speeds = CONFIG["rope_theta"] ** (torch.arange(0, _HEAD, 2) / -_HEAD)
        angles = torch.arange(length).unsqueeze(1) * torch.cat([speeds, speeds])
        constants = angles.cos(), angles.sin(), torch.full((length, length), -1e30).triu(1)
        if isinstance(ids, dtensor.DTensor):
            constants = [dtensor.DTensor.from_local(each, ids.device_mesh) for each in constants]
        x = self.embedding(ids)
        for block in self.layers:
            x = block(x, *constants)
        return self.head(self.norm(x))


class TorchLlama:
    def __init__(self, mesh, split):
        torch.manual_seed(0)
        self._mesh, self._split, self._model = mesh, split, _Llama()
        if split == "data":
            dtensor.distribute_module(self._model, mesh)
        elif split == "tensor":
            plan = {f"layers.*.{name}": parallel.ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
            plan |= {f"layers.*.{name}": parallel.RowwiseParallel() for name in ("o", "down")}
            plan["embedding"] = parallel.RowwiseParallel(input_layouts=dtensor.Replicate())
            plan["head"] = parallel.ColwiseParallel(use_local_output=False)
            parallel.parallelize_module(self._model, mesh, plan)
        self._optimizer = torch.optim.SGD(self._model.parameters(), LEARNING_RATE, foreach=False)

    def step(self, ids):
        ids = torch.from_numpy(ids)
        if self._split == "data":
            ids = dtensor.distribute_tensor(ids, self._mesh, [dtensor.Shard(0)], src_data_rank=None)
        with parallel.loss_parallel() if self._split == "tensor" else contextlib.nullcontext():
            loss = F.cross_entropy(self._model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
            loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return _whole(loss).item()

    @torch.no_grad()
    def generate(self, prompt, count):
        ids = list(prompt)
        for _ in range(count):
            ids.append(int(_whole(self._model(torch.tensor([ids]))[0, -1]).argmax()))
        return ids[len(prompt) :]


def _whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, dtensor.DTensor) else tensor
