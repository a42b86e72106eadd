"""Filling a rank's box of a tensor from a formula, and the keys of the random ones."""

import functools
import os
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from ..comm import control
from ..errors import ArgumentError, LayoutError
from ..layout import Box, Layout, Mesh, Shape
from ..runtime import build, devices, memory, native, version, world
from ..runtime.devices import Device
from .formulas import Constant, Encoded, Formula

# In the order of the kernels' InstructionSet.
INSTRUCTION_SETS = ("portable", "avx2", "avx512")


def fill(local: paddle.Tensor, layout: Layout, formula: Formula, key: int = 0) -> None:
    """Overwrite `local`, this rank's shard, so that the whole tensor has the formula's values.

    It communicates nothing: a random formula needs a key from `draw_keys`. Partial layouts get the right
    global value. The inplace version is left alone, as `tensors.writable_local` bumps it.
    """
    box = layout.box(world.rank())
    if memory.shape_of(local) != box.shape:
        raise LayoutError(
            f"rank {world.rank()} holds {box} of {layout}, which a tensor of shape "
            f"{list(memory.shape_of(local))} cannot take. Allocate it with shape {list(box.shape)}."
        )
    formula.check(memory.dtype_of(local))
    fill_box(local, layout.shape, box, share_of(formula, layout), key)


def share_of(formula: Formula, layout: Layout) -> Formula:
    """What this rank fills its box with: along a Partial sum or product, all ranks but one stay neutral."""
    identity = layout.identity_held_by(world.rank())
    return formula if identity is None else Constant(identity)


def fill_box(local: paddle.Tensor, shape: Shape, box: Box, formula: Formula, key: int = 0) -> None:
    """Overwrite `local` with `box` of a tensor of `shape`."""
    device = devices.device_of(local)
    encoded = _encode(formula, memory.dtype_of(local), shape, device)

    def run(target: paddle.Tensor, part: Box) -> None:
        native.run_op("dtx_fill_", memory.detached(target), _signed(key), *_attributes(encoded, shape, part))

    if not box.size:
        return
    if memory.is_contiguous(local) and (device.is_host or has_kernels(device)):
        run(local, box)
        return
    dtype = memory.dtype_of(local)
    for part in Box.whole(box.shape).chunks(memory.STAGING_BYTES // dtype.itemsize):
        staging = memory.allocate(part.shape, dtype, devices.HOST)
        run(staging, part.placed_in(box))
        memory.copy_box(local, part, staging, Box.whole(part.shape))


def draw_key() -> int:
    """This rank's next key. Every rank draws it, in the mesh or not, so that generators stay in step."""
    (key,) = native.run_op("dtx_draw_key", memory.allocate((1,), np.dtype(np.int64), devices.HOST))
    return int(memory.host_array(key).view(np.uint64)[0])


def agree(keys: Sequence[int], mesh: Mesh, purpose: str) -> list[int]:
    """The keys of the mesh's lowest rank. Its ranks call this together; any other gets its own back."""
    if world.is_single_process() or world.rank() not in mesh:
        return list(keys)
    return control.exchange(
        "keys", sorted(mesh.ranks), list(keys), purpose=purpose, combine=lambda all: all[0]
    )


def draw_keys(meshes: Sequence[Mesh], purpose: str) -> list[int]:
    """One agreed key for each tensor on these meshes, with one exchange per distinct mesh."""
    keys = [draw_key() for _ in meshes]
    positions: dict[Mesh, list[int]] = {}
    for position, mesh in enumerate(meshes):
        positions.setdefault(mesh, []).append(position)
    for mesh, among in positions.items():
        for position, key in zip(among, agree([keys[p] for p in among], mesh, purpose), strict=True):
            keys[position] = key
    return keys


def instruction_set() -> str:
    """The one that fills on this CPU use."""
    return INSTRUCTION_SETS[min(_support(devices.HOST), _instruction_limit())]


@functools.cache
def has_kernels(device: Device) -> bool:
    """Whether fills run on the device itself. For a GPU where they do not, it says so once."""
    found = _support(device) >= 0
    if device.is_gpu and not found:
        warnings.warn(
            "paddle_dtensor_ext has no CUDA kernels that this GPU runs, so new values are computed on the CPU "
            f"and copied over, which is slower. To build them, install nvcc for CUDA {version.CUDA} and delete "
            f"{build.module_path()}.",
            stacklevel=2,
        )
    return found


def thread_limit() -> int:
    """OMP_NUM_THREADS, or else this rank's share of the cores that it may use."""
    cores = len(os.sched_getaffinity(0))
    chosen = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if chosen.isdecimal() and int(chosen):
        return min(int(chosen), cores)
    return max(cores // int(os.environ.get("PADDLE_LOCAL_SIZE") or world.size()), 1)


def _support(device: Device) -> int:
    probe = memory.allocate((1,), np.dtype(np.int64), device)
    return int(memory.host_array(native.run_op("dtx_fill_support", probe)[0])[0])


def _instruction_limit() -> int:
    name = os.environ.get("PADDLE_DTENSOR_ISA") or INSTRUCTION_SETS[-1]
    if name not in INSTRUCTION_SETS:
        raise ArgumentError(
            f"PADDLE_DTENSOR_ISA is {name!r}. Unset it, or set it to one of {', '.join(INSTRUCTION_SETS)}."
        )
    return INSTRUCTION_SETS.index(name)


def _encode(formula: Formula, dtype: np.dtype, shape: Shape, device: Device) -> Encoded:
    formula.check(dtype)
    return formula.encode(dtype, shape, device.is_host)


def _attributes(encoded: Encoded, shape: Shape, box: Box) -> tuple[Any, ...]:
    return (*encoded, list(shape), list(box.start), thread_limit(), _instruction_limit())


def _signed(key: int) -> int:
    return (key + 2**63) % 2**64 - 2**63
