"""Write the small checkpoints in test/auto_parallel/storage/fixtures/<version> with the installed Paddle.

Run it once in an environment of each Paddle version: python tools/make_format_fixtures.py
test/auto_parallel/storage/formats/test_paddle_formats.py states the values that the files must give.
"""

import inspect
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist

FIXTURES = Path(__file__).resolve().parents[1] / "test/auto_parallel/storage/fixtures"
RANKS = 4


def counting(*shape: int) -> np.ndarray:
    return np.arange(np.prod(shape), dtype="float32").reshape(shape)


def bfloat16_values() -> paddle.Tensor:
    return paddle.to_tensor([1.5, -2.0]).astype("bfloat16")


def save_dense() -> None:
    linear = paddle.nn.Linear(3, 4)
    linear.weight.set_value(counting(3, 4))
    schedule = paddle.optimizer.lr.StepDecay(0.0, step_size=2)
    optimizer = paddle.optimizer.Adam(schedule, beta1=0.5, parameters=linear.parameters())
    linear(paddle.ones([1, 3])).sum().backward()
    optimizer.step()
    schedule.step()
    paddle.save(linear.state_dict(), "pair/model.pdparams")
    paddle.save(optimizer.state_dict(), "pair/model.pdopt")

    state = {
        "transposed": paddle.to_tensor(counting(3, 4)).T,
        "bf16": bfloat16_values(),
        "scalar": paddle.to_tensor(np.array(7, "int64")),
        "mask": paddle.to_tensor([True, False]),
    }
    for protocol in (2, 3, 4):
        paddle.save(state, f"protocol{protocol}.pdparams", protocol=protocol)
    raw = paddle.to_tensor(counting(2))
    nested = {
        "model": linear.state_dict(),
        "list": [raw, 3],
        "raw": raw.get_tensor(),
        "loss": np.float32(0.25),
    }
    paddle.save({**nested, "sizes": [1, (2, None)], "名": "字"}, "nested.pdparams")


def save_distcp(rank: int) -> None:
    grid = dist.ProcessMesh([[0, 1], [2, 3]], dim_names=["x", "y"])
    line = dist.ProcessMesh(list(range(RANKS)), dim_names=["x"])
    state = {
        "grid": dist.shard_tensor(counting(4, 6), grid, [dist.Shard(1), dist.Shard(0)]),
        "copies": dist.shard_tensor(counting(4, 2), grid, [dist.Replicate(), dist.Shard(0)]),
        "bf16": bfloat16_values(),
        "scalar": paddle.to_tensor(np.array(7, "int64")),
    }
    if paddle.__version__.startswith("2."):  # It saves neither nested dicts nor uneven shards.
        nested = {f"model.{key}": value for key, value in state.items()}
    else:
        nested = {"model": {**state, "uneven": dist.shard_tensor(counting(10, 2), line, [dist.Shard(0)])}}
    dist.save_state_dict(nested, "distcp")
    if hasattr(dist, "ShardedWeight"):
        start, stop = [(0, 7), (5, 12), (0, 3), (3, 12)][rank]
        row = rank // 2 * 3
        run = paddle.to_tensor(counting(6, 4)[row : row + 3].ravel()[start:stop])
        weight = dist.ShardedWeight("flat", run, (3, 4), (6, 4), (row, 0), True, slice(start, stop))
        dist.save_state_dict({"flat": weight}, "flattened")
    if "save_replicas" in inspect.signature(dist.save_state_dict).parameters:
        dist.save_state_dict(
            {"grid": state["grid"], "bf16": state["bf16"]},
            "safetensors",
            safetensors=True,
            save_replicas=True,
        )
        dist.save_state_dict({"w": paddle.to_tensor([1.5, -2.0]).astype("float8_e4m3fn")}, "float8")
        dist.save_state_dict({"grid": state["grid"]}, "resharded_again")
        dist.save_state_dict({key: paddle.zeros([2]) for key in "abcd"}, "fewer_ranks")
        dist.barrier()
        moved = dist.shard_tensor(counting(4, 6), line, [dist.Shard(0)])
        dist.save_state_dict({"grid": moved}, "resharded_again")


def save_again_alone() -> None:
    """Paddle 3.3 keeps the old metadata, which then leads to the old files of the other ranks."""
    if os.path.isdir("fewer_ranks"):
        dist.save_state_dict({key: paddle.ones([2]) for key in "abcd"}, "fewer_ranks")


def save_static(rank: int) -> None:
    """Paddle's own saver, on a program whose parameters hold this rank's shards."""
    from paddle.distributed.auto_parallel.static.dist_context import get_default_distributed_context
    from paddle.distributed.auto_parallel.static.dist_saver import DistributedSaver
    from paddle.distributed.fleet import auto

    paddle.enable_static()
    ranks = np.array([[2, 3], [0, 1]])
    mesh = auto.ProcessMesh(ranks.tolist(), dim_names=["x", "y"])
    x, y = np.argwhere(ranks == rank)[0]
    shards = {
        "grid": (["y", "x"], counting(4, 6)[2 * y : 2 * y + 2, 3 * x : 3 * x + 3]),
        "copies": (["y", None], counting(4, 2)[2 * y : 2 * y + 2]),
    }
    program = paddle.static.Program()
    with paddle.static.program_guard(program, paddle.static.Program()):
        for name, (spec, shard) in shards.items():
            whole = [size * (2 if axis else 1) for size, axis in zip(shard.shape, spec, strict=True)]
            parameter = paddle.static.create_parameter(whole, "float32", attr=paddle.ParamAttr(name))
            auto.shard_tensor(parameter, mesh, spec)
            paddle.static.global_scope().var(name).get_tensor().set(shard.copy(), paddle.CPUPlace())
    DistributedSaver().save("static/model", program, program, get_default_distributed_context())


def run_ranks() -> None:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    endpoints = [f"127.0.0.1:{port + 1 + rank}" for rank in range(RANKS)]
    shared = {
        **os.environ,
        "FLAGS_enable_pir_api": "0",
        "GLOO_SOCKET_IFNAME": "lo",
        "PADDLE_DISTRI_BACKEND": "gloo",
        "PADDLE_MASTER": f"127.0.0.1:{port}",
        "PADDLE_TRAINERS_NUM": str(RANKS),
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
    }
    ranks = [
        subprocess.Popen(
            [sys.executable, __file__, "--rank"],
            env={**shared, "PADDLE_TRAINER_ID": str(rank), "PADDLE_CURRENT_ENDPOINT": endpoint},
        )
        for rank, endpoint in enumerate(endpoints)
    ]
    try:
        if any(process.wait(timeout=90) for process in ranks):
            sys.exit("A rank failed.")
    finally:
        for process in ranks:
            process.kill()


def main() -> None:
    if sys.argv[1:] == ["--rank"]:
        dist.init_parallel_env()
        save_distcp(dist.get_rank())
        dist.barrier()
        save_static(dist.get_rank())
        return
    folder = FIXTURES / paddle.__version__
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    os.chdir(folder)
    save_dense()
    run_ranks()
    save_again_alone()
    for path in Path("static").iterdir():
        if path.suffix in (
            ".pdmodel",
            ".csv",
        ):  # They hold no tensors, but this machine's paths and addresses.
            path.unlink()


if __name__ == "__main__":
    main()
