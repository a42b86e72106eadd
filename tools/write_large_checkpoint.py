"""Write a checkpoint as thousands of ranks would, to time how fast one rank plans its load.

    python tools/write_large_checkpoint.py FOLDER [--ranks 1024] [--tensors 1000]

Tensor `layer.N.weight` is float32 zeros of shape [8 * ranks, ranks + N % 50], sharded on dim 0. The data
files are sparse and have no header, so they take no room. The manifest is true, and the checkpoint loads.
"""

import argparse
import functools
from pathlib import Path

import numpy as np
import xxhash

from paddle_dtensor_ext.layout import Layout, Mesh, Shard
from paddle_dtensor_ext.storage.formats.native.folder import claim_of
from paddle_dtensor_ext.storage.formats.native.manifest import Stamp, encode_manifest
from paddle_dtensor_ext.storage.formats.native.planning import Receipt, SavePlan
from paddle_dtensor_ext.storage.formats.native.series import commit_time

ROWS_PER_RANK = 8


def shapes(ranks: int, tensors: int) -> dict[str, tuple[int, int]]:
    return {f"layer.{n}.weight": (ROWS_PER_RANK * ranks, ranks + n % 50) for n in range(tensors)}


@functools.cache
def hashes_of_zeros(nbytes: int, block_bytes: int) -> str:
    sizes = [min(block_bytes, nbytes - start) for start in range(0, nbytes, block_bytes)]
    return "".join(xxhash.xxh3_64_hexdigest(bytes(size)) for size in sizes)


def write_large_checkpoint(folder: Path, ranks: int = 1024, tensors: int = 1000) -> None:
    mesh, dtype = Mesh.of([ranks]), np.dtype("float32")
    plan = SavePlan(
        {key: (dtype, Layout.of(shape, mesh, [Shard(0)])) for key, shape in shapes(ranks, tensors).items()}
    )
    sizes = [piece.box.size * dtype.itemsize for piece in plan.pieces_of(0)]
    *offsets, size = np.cumsum([0, *sizes]).tolist()
    hashes = [hashes_of_zeros(nbytes, plan.block_bytes) for nbytes in sizes]
    claim, receipts = claim_of(folder), {}
    try:
        claim.take()
        for rank in range(ranks):
            with claim.data(rank).open("wb") as file:
                file.truncate(size)
            header = {"header_size": 0, "header_hash": xxhash.xxh3_64_hexdigest(b"")}
            receipts[rank] = Receipt({"name": claim.data(rank).name, "size": size, **header}, offsets, hashes)
        stamp = Stamp(commit_time(folder), claim.save_id)
        claim.write_draft(encode_manifest(stamp, plan.manifest_body(receipts, {}, {})))
        claim.commit()
        claim.remove_stale()
    finally:
        claim.release()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--tensors", type=int, default=1000)
    write_large_checkpoint(**vars(parser.parse_args()))
