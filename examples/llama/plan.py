"""All that is distributed about the Llama: a mesh of a data axis and a tensor axis, and a placement for each weight."""

import numpy as np
import paddle.distributed as dist
from paddle.distributed import Replicate, Shard

COLUMNS, ROWS = [Replicate(), Shard(1)], [Replicate(), Shard(0)]
PLAN = {
    "embed_tokens.weight": ROWS,
    "*.[qkv]_proj.weight": COLUMNS,
    "*.o_proj.weight": ROWS,
    "*.gate_proj.weight": COLUMNS,
    "*.up_proj.weight": COLUMNS,
    "*.down_proj.weight": ROWS,
}
BATCH = [Shard(0), Replicate()]


def plan_for(model):
    return PLAN | ({"lm_head.weight": COLUMNS} if model.lm_head else {})


def make_mesh(data_ranks=1):
    return dist.ProcessMesh(
        np.arange(dist.get_world_size()).reshape(data_ranks, -1), dim_names=["data", "tensor"]
    )
