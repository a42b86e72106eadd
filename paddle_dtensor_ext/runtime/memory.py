"""Local tensors as memory: allocate them, and read or write boxes of them, outside any graph.

Each function takes a dense tensor, or a DistTensor for its shard. Host memory is reached in place. Device
memory is never taken for host memory: it passes through buffers of at most `STAGING_BYTES`.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import paddle

from ..errors import ArgumentError
from ..layout import Box, Shape
from . import convert, devices, native
from .devices import Device

STAGING_BYTES = 4 << 20


def dtype_of(tensor: paddle.Tensor) -> np.dtype:
    return convert.DTYPES_BY_CODE[native.load().dtype_of(tensor)]


def shape_of(tensor: paddle.Tensor) -> Shape:
    return native.load().local_shape(tensor)


def has_data(tensor: paddle.Tensor) -> bool:
    """True for an empty shard; False for a lazy parameter and on a rank outside the mesh."""
    return native.load().has_data(tensor)


def on_host(tensor: paddle.Tensor) -> bool:
    return devices.device_of(tensor).is_host


def shares_memory(first: paddle.Tensor, second: paddle.Tensor) -> bool:
    return native.load().shares_memory(first, second)


def detached(tensor: paddle.Tensor) -> paddle.Tensor:
    """A dense alias of the local memory, which shares its inplace version."""
    return native.load().detached(tensor)


def mark_written(tensor: paddle.Tensor) -> None:
    """Make a backward that saved the old values raise."""
    native.load().bump_version(tensor)


def allocate(shape: Sequence[int], dtype: np.dtype, device: Device) -> paddle.Tensor:
    """A dense tensor whose values are not set."""
    try:
        return native.load().allocate(shape, convert.DTYPE_CODES[dtype], device)
    except (MemoryError, RuntimeError) as error:
        raise ArgumentError(
            f"a local tensor of shape {list(shape)} and dtype {dtype} "
            f"({math.prod(shape) * dtype.itemsize / 2**30:.1f} GiB) cannot be allocated. "
            "Shard it over more ranks, or free some memory."
        ) from error


def allocate_like(tensor: paddle.Tensor, shape: Sequence[int] | None = None) -> paddle.Tensor:
    return allocate(shape_of(tensor) if shape is None else shape, dtype_of(tensor), devices.device_of(tensor))


def reinterpret(tensor: paddle.Tensor, start: int, shape: Sequence[int], dtype: np.dtype) -> paddle.Tensor:
    """A view of a contiguous tensor's memory from byte `start` on."""
    return native.load().reinterpret(tensor, start, shape, convert.DTYPE_CODES[dtype])


def host_array(tensor: paddle.Tensor) -> np.ndarray:
    """A writable NumPy view of a tensor in host memory, which keeps that memory alive."""
    buffer, shape, strides = native.load().host_buffer(tensor)
    dtype = dtype_of(tensor)
    if 0 in shape:
        return np.empty(shape, dtype)
    return np.ndarray(
        shape, dtype, buffer, strides=strides and [stride * dtype.itemsize for stride in strides]
    )


def write(tensor: paddle.Tensor, produce: Callable[[Box, np.ndarray], object]) -> None:
    """Fill the tensor: `produce(box, out)` puts the values of that box of it into `out`."""
    whole = Box.whole(shape_of(tensor))
    if not on_host(tensor):
        for box in _staged_boxes(tensor, whole):
            staging = allocate(box.shape, dtype_of(tensor), devices.HOST)
            produce(box, host_array(staging))
            copy_box(tensor, box, staging, Box.whole(box.shape))
    elif whole.size:
        produce(whole, host_array(tensor))


def read(tensor: paddle.Tensor, box: Box | None = None) -> Iterator[tuple[Box, np.ndarray]]:
    """The values of `box` or of all, in row-major runs. Each array is valid until the next is asked for."""
    box = box or Box.whole(shape_of(tensor))
    if not on_host(tensor):
        for part in _staged_boxes(tensor, box):
            staging = allocate(part.shape, dtype_of(tensor), devices.HOST)
            copy_box(staging, Box.whole(part.shape), tensor, part)
            yield part, host_array(staging)
    elif box.size:
        yield box, host_array(tensor)[box.view_index]


def write_array(tensor: paddle.Tensor, array: np.ndarray) -> None:
    """Fill the tensor from an array of its shape, casting if need be."""
    write(tensor, lambda box, out: np.copyto(out, array[box.view_index], casting="unsafe"))


def fill(tensor: paddle.Tensor, value: complex) -> paddle.Tensor:
    write(tensor, lambda _, out: out.fill(value))
    return tensor


def copy_box(target: paddle.Tensor, target_box: Box, source: paddle.Tensor, source_box: Box) -> None:
    """Copy between two boxes of one shape, casting if need be."""
    if not target_box.size:
        return
    if on_host(target) and on_host(source):
        into, values = host_array(target)[target_box.view_index], host_array(source)[source_box.view_index]
        np.copyto(into, values, casting="unsafe")
        return
    with paddle.no_grad():
        values = detached(source)[source_box.slices].astype(target.dtype)._copy_to(target.place, True)
        detached(target)[target_box.slices] = values


def copy_into(target: paddle.Tensor, source: paddle.Tensor) -> None:
    whole = Box.whole(shape_of(target))
    copy_box(target, whole, source, whole)


def copy_of(tensor: paddle.Tensor, box: Box | None = None) -> paddle.Tensor:
    """A contiguous dense copy of `box` or of all."""
    box = box or Box.whole(shape_of(tensor))
    copy = allocate_like(tensor, box.shape)
    copy_box(copy, Box.whole(box.shape), tensor, box)
    return copy


def is_contiguous(tensor: paddle.Tensor) -> bool:
    return native.load().is_contiguous(tensor)


def contiguous(tensor: paddle.Tensor) -> paddle.Tensor:
    """The tensor itself if it is contiguous, or else a copy."""
    return tensor if is_contiguous(tensor) else copy_of(tensor)


def scaled(tensor: paddle.Tensor, numerator: int, denominator: int) -> paddle.Tensor:
    """The values times `numerator / denominator`, in new memory unless that is 1."""
    if numerator == denominator:
        return tensor
    if not on_host(tensor):
        return detached(tensor) * numerator / denominator
    # Paddle's CPU kernels lack some half types.
    result = allocate_like(tensor)
    values, out = host_array(tensor), host_array(result)
    wide = np.result_type(np.float32, values.dtype).type
    if denominator == 1:
        np.multiply(values, wide(numerator), out=out, casting="unsafe")
    else:
        np.divide(values, wide(denominator / numerator), out=out, casting="unsafe")
    return result


def _staged_boxes(tensor: paddle.Tensor, box: Box) -> Iterator[Box]:
    return box.chunks(STAGING_BYTES // dtype_of(tensor).itemsize)
