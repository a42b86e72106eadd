"""Cross-entropy over a sharded vocabulary. No rank sees a whole row of logits.

python -m paddle.distributed.launch --nproc_per_node 3 examples/vocab_cross_entropy.py
"""

import paddle
import paddle.distributed as dist
from paddle.distributed import Replicate, Shard

import paddle_dtensor_ext as dtx


def local_cross_entropy(logits, labels, words, axis):
    """Each label's loss, inside local_map. `logits` has the columns of the slice `words` of the vocabulary."""
    # The shift only keeps exp finite, so it needs no gradient. A rank with no words has no maximum.
    if words.stop > words.start:
        peak = logits.detach().max(axis=-1, keepdim=True)
    else:
        peak = paddle.full([*labels.shape, 1], float("-inf"), logits.dtype)
    shifted = logits - dtx.collectives.all_reduce(peak, axis, op="max")
    is_label = labels.unsqueeze(-1) == paddle.arange(words.start, words.stop)
    label_logit = paddle.where(is_label, shifted, paddle.zeros_like(shifted)).sum(axis=-1)
    sums = dtx.collectives.all_reduce(paddle.stack([shifted.exp().sum(axis=-1), label_logit]), axis)
    return sums[0].log() - sums[1]


def cross_entropy(logits, labels):
    """Losses [tokens] from logits [tokens, vocabulary], Shard(1) on a 1-D mesh, and replicated labels."""

    def per_rank(logits, labels):
        return local_cross_entropy(logits, labels, dtx.collectives.local_box(logits)[1], axis=0)

    return dtx.local_map(per_rank, [[Replicate()]], [[Shard(1)], [Replicate()]])(logits, labels)


def main():
    dist.init_parallel_env()
    mesh = dist.ProcessMesh(list(range(dist.get_world_size())), dim_names=["vocabulary"])
    paddle.seed(0)
    logits, labels = paddle.randn([8, 1001]), paddle.randint(0, 1001, [8])
    losses = cross_entropy(
        dtx.shard_tensor(logits, mesh, [Shard(1)]), dtx.shard_tensor(labels, mesh, [Replicate()])
    )
    dense = paddle.nn.functional.cross_entropy(logits, labels, reduction="none").flatten()
    print(f"largest difference from dense: {(dtx.full_tensor(losses) - dense).abs().max().item():.1e}")


if __name__ == "__main__":
    main()
