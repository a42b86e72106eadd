"""Running the native kernels, which compute any box of a formula."""

import functools
import os
import warnings
from collections.abc import Sequence

import numpy as np
import paddle

from ..errors import ArgumentError
from ..layout import Box, Shape
from ..layout.parts import Chunk
from ..runtime import build, devices, memory, native, streams, version, world
from ..runtime.devices import Device
from .formulas import Formula, Uniform, real_bits

# In the order of the kernels' InstructionSet.
INSTRUCTION_SETS = ("portable", "avx2", "avx512")


def fill_box(local: paddle.Tensor, shape: Shape, box: Box, formula: Formula, key: int = 0) -> None:
    """Overwrite `local` with `box` of a tensor of `shape`."""
    fill_chunks(local, shape, [Chunk(box, Box.whole(box.shape))], formula, key)


def fill_chunks(
    local: paddle.Tensor, shape: Shape, chunks: Sequence[Chunk], formula: Formula, key: int = 0
) -> None:
    """Overwrite `local`, which the chunks tile, with those parts of a tensor of `shape`."""
    device, dtype = devices.device_of(local), memory.dtype_of(local)
    formula.check(dtype)
    encoded = formula.encode(dtype, shape, device.is_host)
    if formula.is_random:
        streams.refuse_draw_in_graph(device)

    def run(target: paddle.Tensor, part: Box, where: Device) -> None:
        native.run_op(
            "dtx_fill_", memory.detached(target), _signed(key), *encoded, *_site(where, shape, part)
        )

    if not (largest := max(chunk.in_tensor.size for chunk in chunks)):
        return
    in_place = device.is_host or has_kernels(device)
    if in_place and len(chunks) == 1 and memory.is_contiguous(local):
        run(local, chunks[0].in_tensor, device)
        return
    # The kernels fill contiguous memory. One buffer serves all, since malloc seldom reuses a freed aligned block.
    where = device if in_place and not device.is_host else devices.HOST
    limit = min(largest, memory.STAGING_BYTES // dtype.itemsize)
    buffer = memory.allocate([limit], dtype, where)
    for in_tensor, in_shard in chunks:
        for part in in_tensor.chunks(limit):
            staged = memory.reinterpret(buffer, 0, part.shape, dtype)
            run(staged, part, where)
            memory.copy_box(
                local, part.relative_to(in_tensor).placed_in(in_shard), staged, Box.whole(part.shape)
            )


def drop_box(local: paddle.Tensor, shape: Shape, box: Box, key: int, p: float, scale: float) -> paddle.Tensor:
    """`local`, which is `box` of a tensor, times `scale` where the uniform value is at least `p`, and else zero."""
    device, local = devices.device_of(local), memory.contiguous(memory.detached(local))
    streams.refuse_draw_in_graph(device)
    if device.is_host or has_kernels(device):
        result = memory.allocate_like(local)
        native.run_op(
            "dtx_dropout_", result, local, _signed(key), real_bits(p, scale), *_site(device, shape, box)
        )
        return result
    chances = memory.allocate(box.shape, np.dtype(np.float32), device)
    fill_box(chances, shape, box, Uniform(), key)
    return paddle.where(chances >= p, local * scale, paddle.zeros_like(local))


def _site(device: Device, shape: Shape, box: Box) -> tuple[list[int], list[int], int, int, int]:
    """The attributes that end each op's list."""
    return list(shape), list(box.start), thread_limit(), _instruction_limit(), streams.handle(device)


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


def _signed(key: int) -> int:
    return (key + 2**63) % 2**64 - 2**63
