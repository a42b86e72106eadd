"""What the tests of `Shard(dim, split_factor=k)` share."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from support import read_placements

# Not `version.HAS_SPLIT_FACTOR`, so that Paddle itself says whether these tests apply.
needs_split_factor = pytest.mark.skipif(
    not hasattr(paddle.distributed.Shard, "get_split_factor"), reason="this Paddle has no split_factor"
)


def dealt(array, words, mesh_shape, coordinates):
    """A rank's shard, by NumPy alone: each axis cuts equal chunks of what it is given, and deals them out in turn."""
    for word, ranks, index in zip(words.split(), mesh_shape, coordinates, strict=False):
        if word[0] == "S":
            dim, factor = map(int, [*word[1:].split("/"), 1][:2])
            chunk = max(-(-array.shape[dim] // (ranks * factor)), 1)
            array = np.compress(np.arange(array.shape[dim]) // chunk % ranks == index, array, dim)
    return array


class Block(nn.Layer):
    """Attention with a fused QKV weight, and a feed-forward with a fused gate."""

    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 16)
        self.gate_up, self.down = nn.Linear(16, 24), nn.Linear(12, 16)

    def forward(self, x):
        q, k, v = (part.reshape([0, 0, 4, 4]).transpose([0, 2, 1, 3]) for part in self.qkv(x).chunk(3, -1))
        mixed = F.softmax(paddle.matmul(q, k, transpose_y=True) / 2) @ v
        x = x + self.out(mixed.transpose([0, 2, 1, 3]).flatten(2))
        gate, up = paddle.split(self.gate_up(x), 2, -1)
        return x + self.down(F.silu(gate) * up)


def block_plan(before=""):
    """Tensor parallelism on the axis after those that `before` places."""
    words = {"qkv.weight": "S1/3", "qkv.bias": "S0/3", "gate_up.weight": "S1/2", "gate_up.bias": "S0/2"}
    words |= {"out.weight": "S0", "down.weight": "S0"}
    return {name: read_placements(f"{before} {word}") for name, word in words.items()}
