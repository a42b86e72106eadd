"""Write a checkpoint as thousands of ranks would, to time how fast one rank plans its load.

    python tools/write_large_checkpoint.py FOLDER [--ranks 1024] [--tensors 1000]

Tensor `layer.N.weight` is float32 zeros of shape [8 * ranks, ranks + N % 50], sharded on dim 0. The data
files are sparse and have blank headers, so they take next to no room. The hashes are true, and the checkpoint loads.
"""

import argparse
import functools
import os
from pathlib import Path

import numpy as np
import xxhash

from paddle_dtensor_ext.layout import Layout, Mesh, Shard
from paddle_dtensor_ext.storage.formats.native.folder import claim_of
from paddle_dtensor_ext.storage.formats.native.manifest import Stamp, encode_manifest
from paddle_dtensor_ext.storage.formats.native.pieces import HASH, masked
from paddle_dtensor_ext.storage.formats.native.planning import SavePlan
from paddle_dtensor_ext.storage.formats.native.series import commit_time
from paddle_dtensor_ext.storage.formats.native.writing import header_and_size

ROWS_PER_RANK = 8


def shapes(ranks: int, tensors: int) -> dict[str, tuple[int, int]]:
    return {f"layer.{n}.weight": (ROWS_PER_RANK * ranks, ranks + n % 50) for n in range(tensors)}


@functools.cache
def digest_of_zeros(nbytes: int) -> int:
    return xxhash.xxh3_64_intdigest(bytes(nbytes))


def write_zeros(paths: list[Path], plan: SavePlan, rank: int) -> int:
    """Data files whose pieces are all zeros, and have the sizes of those of `rank`. Gives the size of one."""
    pieces, block = plan.pieces_of(rank), plan.block_bytes
    header, size = header_and_size(pieces, block)
    sizes = [piece.box.size * piece.dtype.itemsize for piece in pieces]
    blocks = [len(header), *(min(block, nbytes - at) for nbytes in sizes for at in range(0, nbytes, block))]
    digests = np.array(list(map(digest_of_zeros, blocks)), HASH)
    for path in paths:
        with path.open("wb") as file:
            os.pwrite(file.fileno(), masked(digests, path.name), size - digests.nbytes)
    return size


def write_large_checkpoint(folder: Path, ranks: int = 1024, tensors: int = 1000) -> None:
    mesh, dtype = Mesh.of([ranks]), np.dtype("float32")
    plan = SavePlan(
        {key: (dtype, Layout.of(shape, mesh, [Shard(0)])) for key, shape in shapes(ranks, tensors).items()}
    )
    claim = claim_of(folder)
    try:
        claim.take()
        write_zeros(list(map(claim.data, range(ranks))), plan, 0)
        stamp = Stamp(commit_time(folder), claim.save_id)
        claim.write_draft(encode_manifest(stamp, plan.manifest_body({}, {})))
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
