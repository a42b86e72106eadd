"""Write sample files with real PyTorch: `python torch_writer.py FOLDER GROUP...`, in a process without Paddle.

Beside each sample, `<name>.expected` has the tensors' bytes as PyTorch itself sees them.
"""

import argparse
import collections
import enum
import json
import os
import pickle
import random
import sys
import warnings
import zipfile
from pathlib import Path

import numpy as np
import torch

DTYPES = ["bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float16"]
DTYPES += ["bfloat16", "float32", "float64", "complex64", "complex128", "float8_e4m3fn", "float8_e5m2"]


class Stage(enum.Enum):
    TRAIN = 1
    TEST = 2


class Tagged(torch.Tensor):
    pass


class Unchanged:
    """An extension of torch.distributed.checkpoint, which a reader must know to trust the bytes."""

    def get_descriptor(self):
        return "stream.unchanged/1"

    def transform_to(self, output):
        return output


def tensors_in(value, path=()):
    if isinstance(value, torch.Tensor):
        yield ".".join(map(str, path)) or "tensor", value
    elif isinstance(value, dict | list | tuple):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from tensors_in(item, (*path, name))


def expect(path, state):
    def raw(tensor):
        flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
        flat.view(tensor.shape).copy_(tensor.detach())
        data = flat.view(torch.uint8).numpy().tobytes() if len(flat) else b""
        return str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), data

    Path(f"{path}.expected").write_bytes(pickle.dumps({key: raw(t) for key, t in tensors_in(state)}))


def save(path, state, unread=None, **options):
    torch.save({**state, **unread} if unread else state, path, **options)
    expect(path, state)


def every_dtype():
    def sample(dtype):
        return (torch.randn(3, 5, dtype=torch.complex128 if dtype.is_complex else None) * 9).to(dtype)

    return {name: sample(getattr(torch, name)) for name in DTYPES}


def views():
    base, waves = torch.randn(4, 6, 5), torch.randn(3, 4, dtype=torch.complex64)
    return {
        "base": base,
        "tied": base.view(4, 6, 5),
        "permuted": base.permute(2, 0, 1),
        "sliced": base[1:, ::2, 1:4],
        "column": base[:, 2, 3],
        "stepped": base[:, ::4, ::2],
        "expanded": base[0, :, :1].expand(3, 6, 7),
        "windows": base.flatten().unfold(0, 7, 3),
        "diagonal": base.diagonal(dim1=0, dim2=2),
        "scalar": base[3, 5, 4],
        "empty": base[:, :0],
        "no_storage": torch.empty(0, 3, dtype=torch.int64),
        "channels_last": torch.randn(2, 3, 4, 5).bfloat16().to(memory_format=torch.channels_last),
        "float8_transposed": torch.randn(4, 6).to(torch.float8_e4m3fn)[1:].T,
        "uint32_sliced": torch.arange(20).to(torch.uint32)[3::2],
        "waves": waves,
        "conjugated": waves.conj().T,
        "negated": waves.conj().imag.clone()._neg_view(),
        "negated_scalar": torch.tensor(2.0)._neg_view(),
    }


def random_views():
    rng, flat, found = random.Random(0), torch.randn(3000), {}
    for number in range(150):
        shape = [rng.randint(1, 5) for _ in range(rng.randint(1, 4))]
        strides = [rng.choice([0, 1, 1, 2, 3, 4, 8, 12, 24, 60, 120]) for _ in shape]
        found[number] = flat.as_strided(shape, strides, rng.randrange(500))
    return found


def trained():
    layers = torch.nn.Embedding(7, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 7)
    model = torch.nn.Sequential(*layers)
    model[2].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.5)
    model(torch.arange(5)).square().sum().backward()
    optimizer.step()
    return model, optimizer


def training_run():
    model, optimizer = trained()
    marked, buffer = torch.nn.Parameter(torch.randn(2)), torch.randn(2)
    marked.is_expert = buffer.note = True
    return {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 8]).state_dict(),
        "parameters": [model[0].weight, marked, buffer, torch.randn(2).as_subclass(Tagged)],
        "epoch": 3,
        "size": torch.Size([2, 3]),
        "loss": np.float64(0.25),
        "numpy": np.arange(3, dtype="uint16"),
    }


def objects():
    return {
        "args": argparse.Namespace(lr=1),
        "folder": Path("runs"),
        "stage": Stage.TRAIN,
        "device": torch.device("cpu"),
        "dtype": torch.float16,
        "recent": collections.deque([1.0]),
        "module": torch.nn.Linear(2, 2),
        "stepper": trained()[1],  # Its state is a dict whose keys are tensors.
        "counts": {Stage.TRAIN: 5, Stage.TEST: 6, torch.float16: 7},
    }


def unread_tensors():
    return {
        "coo": torch.eye(3).to_sparse(),
        "csr": torch.eye(3).to_sparse_csr(),
        "quantized": torch.quantize_per_tensor(torch.randn(4), 0.1, 0, torch.qint8),
        "e8m0": torch.ones(3).to(torch.float8_e8m0fnu),
        "meta": torch.nn.Parameter(torch.empty(3, device="meta")),
        "nested": torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
        "vast": torch.ones(1).expand(2**40),
    }


def write_big_endian(path, state):
    """No such machine is at hand, so swap a file's bytes and let PyTorch say what it then holds."""
    torch.save(state, path)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    for number, tensor in enumerate(state.values()):
        name, width = f"{path.stem}/data/{number}", tensor.element_size() // (1 + tensor.is_complex())
        members[name] = np.frombuffer(members[name], f"u{width}").byteswap().tobytes()
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in {**members, f"{path.stem}/byteorder": b"big"}.items():
            archive.writestr(name, data)
    expect(path, torch.load(path))


def write_saved(folder):
    old = {"_use_new_zipfile_serialization": False}
    for suffix, options in {"": {}, "_protocol5": {"pickle_protocol": 5}, "_legacy": old}.items():
        save(folder / f"dtypes{suffix}.pt", every_dtype(), **options)
        save(folder / f"views{suffix}.pt", views(), **options)
        save(folder / f"run{suffix}.pt", training_run(), objects(), **options)
    save(folder / "random_views.pt", random_views())
    save(folder / "unread.pt", {"w": torch.randn(3)}, unread_tensors())
    save(folder / "bare.pt", torch.randn(2, 3))
    save(folder / "list.pt", [torch.randn(2), (torch.randn(1), 5)])
    torch.save(torch.nn.Linear(2, 2), folder / "module.pt")
    torch.jit.save(torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)), folder / "script.pt")
    # PyTorch does not swap the types that it saves as untyped bytes, so it is no oracle for those.
    typed = {key: t for key, t in every_dtype().items() if key not in ("uint16", "uint32", "uint64")}
    write_big_endian(folder / "big_endian.pt", typed)
    torch.serialization.set_crc32_options(False)
    save(folder / "no_checksums.pt", views())
    torch.serialization.set_crc32_options(True)
    torch.serialization.register_package(0, lambda _: "cuda:3", lambda *_: None)
    save(folder / "cuda.pt", views())


def write_large(folder):
    matrix = torch.arange(2048 * 4096, dtype=torch.float32).view(2048, 4096)
    odd = matrix.flatten().as_strided((2000, 2000), (4099, 2))
    torch.save({"rows": matrix, "transposed": matrix.T, "odd": odd}, folder / "large.pt")
    torch.save({n: torch.full((20_000,), float(n)) for n in range(100)}, folder / "many.pt")


def write_hub(folder):
    (folder := folder / "hub").mkdir()
    state = trained()[0].state_dict()
    files = {key: f"pytorch_model-0000{1 + number % 2}-of-00002.bin" for number, key in enumerate(state)}
    for name in set(files.values()):
        torch.save({key: state[key] for key in state if files[key] == name}, folder / name)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    expect(folder, state)


def write_dcp_rank(rank, folder):
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=4)
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2, 2))
    layouts = {
        "blocks": (torch.randn(5, 7), [Shard(0), Shard(1)]),
        "twice": (torch.randn(9, 2).bfloat16(), [Shard(0), Shard(0)]),
        "replicas": (torch.randn(3, 4), [Replicate(), Shard(1)]),
        "one_row": (torch.randn(1, 3), [Shard(0), Shard(0)]),
    }
    split = {key: distribute_tensor(t, mesh, placements) for key, (t, placements) in layouts.items()}
    whole = {key: tensor for key, (tensor, _) in layouts.items()}
    rest = {
        "optimizer": trained()[1].state_dict(),
        "dtypes": every_dtype(),
        "odd": {"transposed": torch.randn(3, 4).T, "empty": torch.empty(0, 2), "pair": (torch.randn(2), 1)},
        "step": 7,
        "notes": {"a.b": "text", 3: [1, 2]},
    }
    unread = {"folder": Path("runs"), "e8m0": torch.ones(3).to(torch.float8_e8m0fnu)}
    dcp.save({"model": split, **rest, **unread}, checkpoint_id=folder / "dcp")
    threads = dcp.FileSystemWriter(folder / "dcp_file_per_piece", single_file_per_rank=False, thread_count=2)
    dcp.save({"model": split, "step": 7}, storage_writer=threads)
    dcp.save({"model": split, "step": 7}, checkpoint_id=folder / "dcp_small")
    dcp.save({"model": split}, checkpoint_id=folder / "dcp_no_collectives", use_collectives=False)
    other = dcp.filesystem.SerializationFormat.SAFETENSORS
    writer = dcp.FileSystemWriter(folder / "dcp_safetensors", serialization_format=other)
    dcp.save({"model": split}, storage_writer=writer)
    encoder = dcp.FileSystemWriter(folder / "dcp_encoded", _extensions=[Unchanged()])
    dcp.save({"model": split, "step": 7}, storage_writer=encoder)
    if rank == 0:
        expect(folder / "dcp", {"model": whole, **rest})
        for name in ("dcp_file_per_piece", "dcp_small"):
            expect(folder / name, {"model": whole})
        save(folder / "one_rank.pt", {"w": torch.ones(2)}, {"piece": split["blocks"]})
    dist.barrier()
    dist.destroy_process_group()


def write_dcp(folder):
    import torch.distributed.checkpoint
    import torch.distributed.tensor  # Once, before the ranks are forked.

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.multiprocessing.start_processes(write_dcp_rank, (folder,), 4, start_method="fork")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    writers = {"dcp": write_dcp, "hub": write_hub, "large": write_large, "saved": write_saved}
    # In this order: ranks are forked before autograd has run, and the last one tags every storage as CUDA's.
    for group, write in writers.items():
        if group in sys.argv[2:]:
            write(Path(sys.argv[1]).resolve())
