"""Local tensors as memory: allocate them, and read or write boxes of them, outside any graph.

Each function takes a dense tensor, or a DistTensor for its shard. Host memory is reached in place. Device
memory is never taken for host memory: it passes through buffers of `STAGING_BYTES`. Work on a device is
enqueued on Paddle's current stream, and only `read` waits for it. All of it works while static mode is on.
"""

import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import paddle

from .. import dtypes
from ..errors import ArgumentError
from ..layout import Box, Shape
from . import convert, devices, native, streams
from .devices import Device

STAGING_BYTES = 4 << 20
_PATTERN_BYTES = 64 << 10
# The types between which every supported Paddle has cast kernels.
_CAST_ON_DEVICE = frozenset(
    dtypes.BY_NAME[name]
    for name in ("bool", "uint8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")
)


def dtype_of(tensor: paddle.Tensor) -> np.dtype:
    return convert.DTYPES_BY_CODE[native.load().dtype_of(tensor)]


def dtype_of_values(values: paddle.Tensor | np.ndarray) -> np.dtype:
    """For an array too, whatever its byte order."""
    return dtypes.BY_NAME[values.dtype.name] if isinstance(values, np.ndarray) else dtype_of(values)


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
    buffer, offset, shape, strides = native.load().host_buffer(tensor)
    dtype = dtype_of(tensor)
    if 0 in shape:
        return np.empty(shape, dtype)
    return np.ndarray(
        shape, dtype, buffer, offset, strides and [stride * dtype.itemsize for stride in strides]
    )


def run_of(tensor: paddle.Tensor, box: Box) -> paddle.Tensor | None:
    """A box, which is not empty, as a contiguous view; None if its memory has gaps."""
    return native.load().run_of(tensor, box.start, box.shape)


def write(tensor: paddle.Tensor, produce: Callable[[Box, np.ndarray], object]) -> None:
    """Fill the tensor: `produce(box, out)` puts the values of that box of it into `out`.

    On a device, one box is copied while the next is produced.
    """
    whole = Box.whole(shape_of(tensor))
    if not on_host(tensor):
        _upload(tensor, whole, produce)
    elif whole.size:
        produce(whole, host_array(tensor))


def read(tensor: paddle.Tensor, box: Box | None = None) -> Iterator[tuple[Box, np.ndarray]]:
    """The values of `box` or of all, in row-major runs. Each array is valid until the next is asked for.

    A box of at most `STAGING_BYTES` is one run, which stays valid. On a device, the next run is copied while the
    caller works on this one.
    """
    box = box or Box.whole(shape_of(tensor))
    if not on_host(tensor):
        yield from _download(tensor, box)
    elif box.size:
        yield box, host_array(tensor)[box.view_index]


def runs_of(values: paddle.Tensor | np.ndarray, box: Box | None = None) -> Iterator[np.ndarray]:
    """The arrays of `read`, for a NumPy array too."""
    if isinstance(values, np.ndarray):
        yield np.asarray(values)[... if box is None else box.view_index]
    else:
        yield from (run for _, run in read(values, box))


def write_array(tensor: paddle.Tensor, array: np.ndarray) -> None:
    """Fill the tensor from an array of its shape, casting if need be."""
    write(tensor, lambda box, out: np.copyto(out, array[box.view_index], casting="unsafe"))


def fill(tensor: paddle.Tensor, value: complex) -> paddle.Tensor:
    whole = Box.whole(shape_of(tensor))
    if on_host(tensor) or not whole.size or not is_contiguous(tensor):
        write(tensor, lambda _, out: out.fill(value))
        return tensor
    # Doubling a pattern that stays on the device needs neither the host nor a kernel for this dtype.
    element = np.empty(1, dtype_of(tensor))
    element.fill(value)
    flat = reinterpret(tensor, 0, [whole.size], element.dtype)
    source, done = _pattern(devices.device_of(tensor), element.dtype, element.tobytes()), 0
    while done < whole.size:
        count = min(done or shape_of(source)[0], whole.size - done)
        _enqueue_copy(flat, Box.at([done], [count]), source, Box.whole([count]))
        source, done = flat, done + count
    return tensor


def copy_box(target: paddle.Tensor, target_box: Box, source: paddle.Tensor, source_box: Box) -> None:
    """Copy between two boxes of one shape, casting if need be."""
    if not target_box.size:
        return
    to_device, from_device = devices.device_of(target), devices.device_of(source)
    if to_device.is_host and from_device.is_host:
        into, values = host_array(target)[target_box.view_index], host_array(source)[source_box.view_index]
        np.copyto(into, values, casting="unsafe")
    elif to_device == from_device and dtype_of(target) == dtype_of(source):
        _enqueue_copy(target, target_box, source, source_box)
    elif to_device == from_device and {dtype_of(target), dtype_of(source)} <= _CAST_ON_DEVICE:
        for part in source_box.chunks(STAGING_BYTES):
            cast = native.load().cast(packed(source, part), convert.DTYPE_CODES[dtype_of(target)])
            _enqueue_copy(
                target, part.relative_to(source_box).placed_in(target_box), cast, Box.whole(part.shape)
            )
    else:
        for part, values in read(source, source_box):
            write_box(target, part.relative_to(source_box).placed_in(target_box), values)


def copy_into(target: paddle.Tensor, source: paddle.Tensor) -> None:
    whole = Box.whole(shape_of(target))
    copy_box(target, whole, source, whole)


def copy_of(tensor: paddle.Tensor, box: Box | None = None) -> paddle.Tensor:
    """A contiguous dense copy of `box` or of all."""
    box = box or Box.whole(shape_of(tensor))
    copy = allocate_like(tensor, box.shape)
    copy_box(copy, Box.whole(box.shape), tensor, box)
    return copy


def on_device(tensor: paddle.Tensor, device: Device) -> paddle.Tensor:
    """The tensor itself if it is there, or else a copy."""
    return tensor if devices.device_of(tensor) == device else converted(tensor, dtype_of(tensor), device)


def as_dtype(tensor: paddle.Tensor, dtype: np.dtype) -> paddle.Tensor:
    """A dense alias if it has that type, or else a copy."""
    return (
        detached(tensor) if dtype_of(tensor) == dtype else converted(tensor, dtype, devices.device_of(tensor))
    )


def converted(tensor: paddle.Tensor, dtype: np.dtype, device: Device) -> paddle.Tensor:
    copy = allocate(shape_of(tensor), dtype, device)
    copy_into(copy, tensor)
    return copy


def from_array(array: np.ndarray, device: Device | None = None) -> paddle.Tensor:
    """A copy, by default on the current device."""
    tensor = allocate(array.shape, dtype_of_values(array), device or devices.current())
    write_array(tensor, array)
    return tensor


def packed(tensor: paddle.Tensor, box: Box) -> paddle.Tensor:
    """A box, which is not empty, as a contiguous tensor: a view if it can be, or else a copy."""
    run = run_of(tensor, box)
    return copy_of(tensor, box) if run is None else run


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
        return _scaled_on_device(tensor, numerator, denominator)
    # Paddle's CPU kernels lack some half types.
    result = allocate_like(tensor)
    values, out = host_array(tensor), host_array(result)
    wide = np.result_type(np.float32, values.dtype).type
    if denominator == 1:
        np.multiply(values, wide(numerator), out=out, casting="unsafe")
    else:
        np.divide(values, wide(denominator / numerator), out=out, casting="unsafe")
    return result


def _scaled_on_device(tensor: paddle.Tensor, numerator: int, denominator: int) -> paddle.Tensor:
    """With the host's bits: a true division, unless the factor is exact, and half types in float32."""
    whole, dtype = Box.whole(shape_of(tensor)), dtype_of(tensor)
    if not whole.size:
        return allocate_like(tensor)
    values = packed(tensor, whole)
    if dtype.kind == "c":
        parts = reinterpret(values, 0, [2 * whole.size], np.finfo(dtype).dtype)
        return reinterpret(_scaled_on_device(parts, numerator, denominator), 0, whole.shape, dtype)
    if denominator == 1 or (dtypes.is_float(dtype) and denominator.bit_count() == 1):
        return native.load().multiply(values, numerator / denominator)
    if dtype in (np.float32, np.float64, np.int32, np.int64):
        return native.load().divide(scaled(values, numerator, 1), denominator)
    result, wide = allocate_like(tensor), np.dtype(np.float32 if dtypes.is_float(dtype) else np.int64)
    for part in whole.chunks(STAGING_BYTES):
        widened, inner = allocate(part.shape, wide, devices.device_of(tensor)), Box.whole(part.shape)
        copy_box(widened, inner, values, part)
        copy_box(result, part, _scaled_on_device(widened, numerator, denominator), inner)
    return result


def _enqueue_copy(target: paddle.Tensor, target_box: Box, source: paddle.Tensor, source_box: Box) -> None:
    stream = streams.handle(devices.device_of(source if on_host(target) else target))
    native.load().enqueue_copy(target, target_box.start, source, source_box.start, target_box.shape, stream)


def write_box(tensor: paddle.Tensor, box: Box, values: np.ndarray) -> None:
    def produce(part: Box, out: np.ndarray) -> None:
        np.copyto(out, values[part.relative_to(box).view_index], casting="unsafe")

    if on_host(tensor):
        produce(box, host_array(tensor)[box.view_index])
    else:
        _upload(tensor, box, produce)


def _upload(tensor: paddle.Tensor, box: Box, produce: Callable[[Box, np.ndarray], object]) -> None:
    device, dtype = devices.device_of(tensor), dtype_of(tensor)
    for part in box.chunks(STAGING_BYTES // dtype.itemsize):
        buffer, inner = streams.Buffer.take(device, STAGING_BYTES), Box.whole(part.shape)
        try:
            staged, run = reinterpret(buffer.tensor, 0, part.shape, dtype), run_of(tensor, part)
            produce(part, host_array(staged))
            # The bus moves one run fast and many slowly, so gaps are made on the device.
            landing = allocate_like(tensor, part.shape) if run is None else run
            _enqueue_copy(landing, inner, staged, inner)
            buffer.mark_busy()
            if run is None:
                _enqueue_copy(tensor, part, landing, inner)
        finally:
            buffer.release()


def _download(tensor: paddle.Tensor, box: Box) -> Iterator[tuple[Box, np.ndarray]]:
    device, dtype = devices.device_of(tensor), dtype_of(tensor)

    def start(part: Box | None) -> tuple[Box, paddle.Tensor, streams.Buffer] | None:
        if part is None:
            return None
        buffer, inner = streams.Buffer.take(device, STAGING_BYTES), Box.whole(part.shape)
        staged = reinterpret(buffer.tensor, 0, part.shape, dtype)
        _enqueue_copy(staged, inner, packed(tensor, part), inner)
        buffer.mark_busy()
        return part, staged, buffer

    parts = box.chunks(STAGING_BYTES // dtype.itemsize)
    ahead = start(next(parts, None))
    try:
        while ahead is not None:
            part, staged, buffer = ahead
            ahead = start(next(parts, None))
            buffer.wait()
            yield part, host_array(staged).copy() if part == box else host_array(staged)
            # Not reached when the caller stops early, whose last array thus stays valid.
            buffer.release()
    finally:
        if ahead is not None:
            ahead[2].release()


@functools.cache
def _pattern(device: Device, dtype: np.dtype, element: bytes) -> paddle.Tensor:
    """Never freed, since a CUDA graph or another stream may read it. Only zeros, ones and identities occur."""
    values = np.frombuffer(element * (_PATTERN_BYTES // len(element)), dtype)
    pattern = allocate(values.shape, dtype, device)
    write_array(pattern, values)
    # Later calls may be on another stream.
    if (written := streams.record_event(device)) is not None:
        written.synchronize()
    return pattern


os.register_at_fork(after_in_child=_pattern.cache_clear)
