"""Causal attention over a sharded sequence. Keys and values go round a ring, one block at a time.

python -m paddle.distributed.launch --nproc_per_node 3 examples/ring_attention.py
"""

import math

import paddle
import paddle.distributed as dist
from paddle.distributed import Shard

import paddle_dtensor_ext as dtx

MASKED = -1e30  # Finite, so that a row with no visible key yet gives no NaN.


def ring_attention(q, k, v):
    """All three and the result are [batch, heads, length, width], Shard(2) on a 1-D mesh."""
    length = q.shape[2]

    def per_rank(q, k, v):
        ranks = dtx.collectives.axis_size(0)
        ring = [(index, (index + 1) % ranks) for index in range(ranks)]
        rows = dtx.collectives.local_box(q)[2]
        # Blocks are padded to one size. The padding lies past the end, where the causal mask hides it.
        block = math.ceil(length / ranks)
        positions = paddle.arange(rows.start, rows.start + block)
        key_positions = paddle.where(
            positions < rows.stop, positions, paddle.full_like(positions, length + block)
        )
        q = pad(q, block) / math.sqrt(q.shape[-1])
        keys_and_values = paddle.stack([pad(k, block), pad(v, block)])

        # A running softmax: the largest score so far, and the weights and the values summed relative to it.
        peak, total, mixed = paddle.full([*q.shape[:-1], 1], MASKED, q.dtype), 0.0, 0.0
        for step in range(ranks):
            if step:
                keys_and_values = dtx.collectives.permute(keys_and_values, 0, ring)
                key_positions = dtx.collectives.permute(key_positions, 0, ring)
            keys, values = keys_and_values.unbind()
            is_later = (key_positions > positions.unsqueeze(-1)).astype(q.dtype)
            scores = paddle.matmul(q, keys, transpose_y=True) + MASKED * is_later
            previous, peak = peak, paddle.maximum(peak, scores.detach().max(axis=-1, keepdim=True))
            decay, weights = (previous - peak).exp(), (scores - peak).exp()
            total = decay * total + weights.sum(axis=-1, keepdim=True)
            mixed = decay * mixed + weights @ values
        return (mixed / total)[:, :, : rows.stop - rows.start]

    return dtx.local_map(per_rank, [[Shard(2)]], [[Shard(2)]] * 3, out_shapes=[q.shape])(q, k, v)


def pad(x, length):
    batch, heads, rows, width = x.shape
    return paddle.concat([x, paddle.zeros([batch, heads, length - rows, width], x.dtype)], axis=2)


def dense_attention(q, k, v):
    scores = paddle.matmul(q, k, transpose_y=True) / math.sqrt(q.shape[-1])
    mask = paddle.tril(paddle.ones(scores.shape[-2:], q.dtype)).log()
    return paddle.nn.functional.softmax(scores + mask) @ v


def main():
    dist.init_parallel_env()
    mesh = dist.ProcessMesh(list(range(dist.get_world_size())), dim_names=["sequence"])
    paddle.seed(0)
    inputs = [paddle.randn([2, 4, 101, 16]) for _ in range(3)]
    result = ring_attention(*(dtx.shard_tensor(x, mesh, [Shard(2)]) for x in inputs))
    difference = (dtx.full_tensor(result) - dense_attention(*inputs)).abs().max().item()
    print(f"largest difference from dense: {difference:.1e}")


if __name__ == "__main__":
    main()
