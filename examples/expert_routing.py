"""Top-1 mixture of experts. Each token travels to its expert's rank and back; none is dropped or padded.

python -m paddle.distributed.launch --nproc_per_node 3 examples/expert_routing.py
"""

import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
from paddle.distributed import Replicate, Shard

import paddle_dtensor_ext as dtx

PLACEMENTS = [[Shard(0)], [Replicate()], [Shard(0)], [Shard(0)]]


def mixture_of_experts(tokens, router, up, down):
    """On a 1-D mesh, placed as PLACEMENTS: tokens [count, width], router [width, experts], and the
    experts' weights, up [experts, width, inner] and down [experts, inner, width]."""
    return dtx.local_map(per_rank, [[Shard(0)]], PLACEMENTS)(tokens, router, up, down)


def per_rank(tokens, router, up, down):
    collectives = dtx.collectives
    experts = collectives.local_box(up)[0]
    probabilities = F.softmax(tokens @ router)
    choices = probabilities.argmax(axis=-1)
    is_chosen = (choices.unsqueeze(-1) == paddle.arange(router.shape[1])).astype(tokens.dtype)
    gates = (probabilities * is_chosen).sum(axis=-1, keepdim=True)

    # Experts lie in rank order, so sorting tokens by expert also groups them by destination.
    order = choices.argsort()
    ranges = collectives.all_gather(paddle.to_tensor([[experts.start, experts.stop]]), 0).tolist()
    sending = [count_between(choices, start, stop) for start, stop in ranges]
    receiving = collectives.all_to_all(paddle.to_tensor(sending), 0).tolist()
    arrived = collectives.all_to_all(tokens.gather(order), 0, send_sizes=sending)
    wanted = collectives.all_to_all(choices.gather(order), 0, send_sizes=sending)

    by_expert = wanted.argsort()
    queue, start = arrived.gather(by_expert), 0
    # The empty first part keeps a rank with no experts in the backward pass, where its peers expect it.
    outputs = [queue[:0]]
    for local, expert in enumerate(range(experts.start, experts.stop)):
        stop = start + count_between(wanted, expert, expert + 1)
        outputs.append(F.gelu(queue[start:stop] @ up[local]) @ down[local])
        start = stop
    answers = paddle.concat(outputs).gather(by_expert.argsort())
    returned = collectives.all_to_all(answers, 0, send_sizes=receiving)
    return returned.gather(order.argsort()) * gates


def count_between(values, start, stop):
    return ((values >= start) & (values < stop)).sum().item()


def dense_mixture(tokens, router, up, down):
    gates, choices = F.softmax(tokens @ router).topk(1)
    choices = choices.flatten()
    inner = F.gelu(tokens.unsqueeze(1) @ up.gather(choices))
    return (inner @ down.gather(choices)).squeeze(1) * gates


def main():
    dist.init_parallel_env()
    mesh = dist.ProcessMesh(list(range(dist.get_world_size())), dim_names=["experts"])
    paddle.seed(0)
    inputs = [paddle.randn(shape) / 2 for shape in ([50, 16], [16, 7], [7, 16, 32], [7, 32, 16])]
    result = mixture_of_experts(
        *(dtx.shard_tensor(x, mesh, p) for x, p in zip(inputs, PLACEMENTS, strict=True))
    )
    difference = (dtx.full_tensor(result) - dense_mixture(*inputs)).abs().max().item()
    print(f"largest difference from dense: {difference:.1e}")


if __name__ == "__main__":
    main()
