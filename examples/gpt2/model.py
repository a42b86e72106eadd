"""GPT-2 on a (data, tensor) mesh: the batch is split over one axis; heads, MLP and vocabulary over the other.

Sharded weights are used inside local_map, where any split works, even or not. Between those calls the
activations are ordinary DistTensors, on which Paddle's own layers run.
"""

import math

import numpy as np
import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
from paddle import nn
from paddle.distributed import Partial, Replicate, Shard
from vocab_cross_entropy import local_cross_entropy

import paddle_dtensor_ext as dtx

BATCH = [Shard(0), Replicate()]
# Parameters that no entry matches are replicated.
PLAN = {
    "words": [Replicate(), Shard(0)],
    "blocks.*.attention.qkv_weight": [Replicate(), Shard(2)],
    "blocks.*.attention.qkv_bias": [Replicate(), Shard(1)],
    "blocks.*.attention.out_weight": [Replicate(), Shard(0)],
    "blocks.*.mlp.up_weight": [Replicate(), Shard(1)],
    "blocks.*.mlp.up_bias": [Replicate(), Shard(0)],
    "blocks.*.mlp.down_weight": [Replicate(), Shard(0)],
}


def make_mesh(data_ranks=1):
    ranks = np.arange(dist.get_world_size())
    return dist.ProcessMesh(ranks.reshape(data_ranks, -1), dim_names=["data", "tensor"])


def build(config, mesh):
    """A sharded model with no data yet. Fill it with checkpoint.load or materialize."""
    with paddle.LazyGuard():
        model = GPT2(config, mesh)
    dtx.shard_parameters(model, mesh, PLAN)
    return model


def sum_over_shards(function, mesh, *tensors):
    """Runs `function` on each rank's shards, and adds up its results along the tensor axis."""
    addends = dtx.local_map(function, [[Shard(0), Partial()]])(*tensors)
    return dtx.reshard(addends, mesh, BATCH)


def embed(ids, words):
    first, count = dtx.collectives.local_box(words)[0].start, words.shape[0]
    rows = (ids - first).clip(0, count - 1)
    is_here = (rows == ids - first).astype(words.dtype)
    return F.embedding(rows, words) * is_here.unsqueeze(-1)


def attend(x, qkv_weight, qkv_bias, out_weight):
    batch, length, width = x.shape
    _, heads, head_width = qkv_bias.shape
    qkv = x @ qkv_weight.reshape([width, 3 * heads * head_width]) + qkv_bias.flatten()
    q, k, v = qkv.reshape([batch, length, 3, heads, head_width]).transpose([2, 0, 3, 1, 4]).unbind()
    future = paddle.triu(paddle.full([length, length], -1e9, x.dtype), 1)
    weights = F.softmax(paddle.matmul(q, k, transpose_y=True) / math.sqrt(head_width) + future)
    mixed = (weights @ v).transpose([0, 2, 1, 3]).reshape([batch, length, heads * head_width])
    return mixed @ out_weight.reshape([heads * head_width, width])


def feed_forward(x, up_weight, up_bias, down_weight):
    return F.gelu(x @ up_weight + up_bias, approximate=True) @ down_weight


def total_loss(hidden, words, labels):
    logits = paddle.matmul(hidden, words, transpose_y=True)
    return local_cross_entropy(logits, labels, dtx.collectives.local_box(words)[0], "tensor").sum()


def last_logits(hidden, words):
    return paddle.matmul(hidden[:, -1], words, transpose_y=True)


class Module(nn.Layer):
    def __init__(self, mesh):
        super().__init__()
        self.mesh = mesh

    def weight(self, *shape):
        return self.create_parameter(shape, default_initializer=nn.initializer.Normal(std=0.02))

    def bias(self, *shape):
        return self.create_parameter(shape, is_bias=True)


class Attention(Module):
    def __init__(self, config, mesh):
        super().__init__(mesh)
        width, heads = config["n_embd"], config["n_head"]
        # Heads are a dim of their own, so a shard never cuts through one.
        self.qkv_weight = self.weight(width, 3, heads, width // heads)
        self.qkv_bias = self.bias(3, heads, width // heads)
        self.out_weight = self.weight(heads, width // heads, width)
        self.out_bias = self.bias(width)

    def forward(self, x):
        mixed = sum_over_shards(attend, self.mesh, x, self.qkv_weight, self.qkv_bias, self.out_weight)
        return mixed + self.out_bias


class MLP(Module):
    def __init__(self, config, mesh):
        super().__init__(mesh)
        width = config["n_embd"]
        inner = config.get("n_inner") or 4 * width
        self.up_weight = self.weight(width, inner)
        self.up_bias = self.bias(inner)
        self.down_weight = self.weight(inner, width)
        self.down_bias = self.bias(width)

    def forward(self, x):
        fed = sum_over_shards(feed_forward, self.mesh, x, self.up_weight, self.up_bias, self.down_weight)
        return fed + self.down_bias


class Block(nn.Layer):
    def __init__(self, config, mesh):
        super().__init__()
        self.attention_norm = nn.LayerNorm(config["n_embd"], config["layer_norm_epsilon"])
        self.attention = Attention(config, mesh)
        self.mlp_norm = nn.LayerNorm(config["n_embd"], config["layer_norm_epsilon"])
        self.mlp = MLP(config, mesh)

    def forward(self, x):
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class GPT2(Module):
    def __init__(self, config, mesh):
        super().__init__(mesh)
        self.words = self.weight(config["vocab_size"], config["n_embd"])  # Also the output layer.
        self.positions = self.weight(config["n_positions"], config["n_embd"])
        self.blocks = nn.LayerList([Block(config, mesh) for _ in range(config["n_layer"])])
        self.norm = nn.LayerNorm(config["n_embd"], config["layer_norm_epsilon"])

    def hidden(self, ids):
        x = sum_over_shards(embed, self.mesh, ids, self.words) + self.positions[: ids.shape[1]]
        for block in self.blocks:
            x = block(x)
        return self.norm(x)

    def forward(self, ids, labels):
        """The mean loss, replicated. Both arguments are [batch, length], placed as BATCH."""
        total = dtx.local_map(total_loss, [[Partial(), Replicate()]])(self.hidden(ids), self.words, labels)
        return dtx.reshard(total, self.mesh, [Replicate(), Replicate()]) / math.prod(labels.shape)

    def loss(self, rows):
        """The mean next-token loss of an array of token ids, whose rows divide among the data ranks."""
        return self(*self.ids_and_labels(rows))

    def ids_and_labels(self, rows):
        return [dtx.shard_tensor(part, self.mesh, BATCH) for part in (rows[:, :-1], rows[:, 1:])]

    @paddle.no_grad()
    def generate(self, prompt, count):
        """The `count` tokens that greedily continue a list of token ids."""
        ids = list(prompt)
        for _ in range(count):
            rows = dtx.shard_tensor(np.array([ids] * self.mesh.shape[0]), self.mesh, BATCH)
            logits = dtx.local_map(last_logits, [[Shard(0), Shard(1)]])(self.hidden(rows), self.words)
            ids.append(dtx.full_tensor(logits)[0].argmax().item())
        return ids[len(prompt) :]
