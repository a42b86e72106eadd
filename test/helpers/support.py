"""What the tests on ranks share."""

import contextlib
import ctypes
import gc
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import paddle.distributed as dist

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext.runtime import convert, memory, world

MIB = 1 << 20
S, R = dist.Shard, dist.Replicate


def P(op="sum"):
    return dist.Partial(getattr(dist.ReduceType, f"kRed{op.capitalize()}"))


def _read_shard(text):
    dim, _, factor = text.partition("/")
    return S(int(dim), split_factor=int(factor)) if factor else S(int(dim))


def read_placements(text):
    """From text such as "S0 R Pavg", which names a case and can travel to a rank. "S1/3" has a split factor."""
    makers = {"S": _read_shard, "R": lambda _: R(), "P": lambda op: P(op or "sum")}
    return [makers[word[0]](word[1:]) for word in text.split()]


def mesh_of(*shape, ranks=None):
    """A mesh with axes x, y, z; by default one axis over the whole job."""
    shape = shape or (len(ranks) if ranks else world.size(),)
    grid = np.array(ranks if ranks else range(int(np.prod(shape)))).reshape(shape)
    return dist.ProcessMesh(grid, dim_names=list("xyz"[: len(shape)]))


def mesh_from(grid):
    """From nested lists of ranks, which name a case and can travel to a rank."""
    return mesh_of(*np.shape(grid), ranks=np.ravel(grid).tolist())


def local(tensor):
    """A NumPy copy of a dense tensor, or of a DistTensor's shard, with bfloat16 as itself."""
    values = np.empty(memory.shape_of(tensor), memory.dtype_of(tensor))
    for box, part in memory.read(tensor):
        values[box.view_index] = part
    return values


def whole(tensor):
    return local(dtx.full_tensor(tensor))


def dense(values, dtype=None, *, grad=False):
    array = np.asarray(values, dtype)
    tensor = memory.allocate(array.shape, array.dtype, memory.devices.current())
    memory.write_array(tensor, array)
    tensor.stop_gradient = not grad
    return tensor


def sharded(values, mesh, *placements, dtype="float32", grad=False):
    return dtx.shard_tensor(np.asarray(values, dtype), mesh, list(placements), stop_gradient=not grad)


def placements_of(tensor):
    """As text, such as "[Shard(0), Partial(sum)]"."""
    return str(list(convert.as_placements(tensor.placements)))


def resident_bytes(field="VmRSS"):
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


@contextlib.contextmanager
def peak_memory():
    """Afterwards, `.bytes` is how far this process's resident memory rose inside the block."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the block could reuse freed memory unseen
    Path("/proc/self/clear_refs").write_text("5")
    peak, before = SimpleNamespace(bytes=None), resident_bytes()
    yield peak
    peak.bytes = resident_bytes("VmHWM") - before


def poison_memory():
    """From now on malloc fills new and freed blocks with garbage, so that reading either fails every time."""
    m_perturb = -6
    assert ctypes.CDLL(None).mallopt(m_perturb, 1)
