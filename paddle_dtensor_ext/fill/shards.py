"""Filling this rank's box of a tensor, wherever the values come from."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import paddle

from ..comm.agreement import Piece, check_replicas
from ..errors import ArgumentTypeError
from ..layout import Box, Layout
from ..layout.parts import Chunk
from ..params.masters import part_for
from ..runtime import convert, memory, native, tensors, world
from ..runtime.devices import Device
from ..runtime.tensors import ShardSpec
from . import kernels, keys
from .formulas import Formula

# The global values: a formula, an array, a dense tensor, a DistTensor, or a function `read(box, out)`.
# The function's boxes are counted as the layout counts them, which matters under a split factor.
Values: TypeAlias = Formula | np.ndarray | paddle.Tensor | Callable[[Box, np.ndarray], object]


def as_whole(value: Any) -> Any:
    """A dense tensor as it is, and anything else as an array."""
    if not isinstance(value, paddle.Tensor):
        return convert.as_array(value)
    if not tensors.is_dense(value):
        raise ArgumentTypeError(f"the value is {tensors.describe(value)}. Convert it with to_dense() first.")
    return value


def create(
    layout: Layout, dtype: np.dtype, device: Device | None, values: Values | None, key: int = 0
) -> paddle.Tensor:
    """A new DistTensor. None leaves its memory unset."""
    spec = tensors.spec_for(layout)
    tensor = spec.allocate(dtype, device)
    if spec.box is not None and values is not None:
        fill(tensor, spec, values, key)
    return tensor


def from_formula(
    formula: Formula | None, layout: Layout, dtype: np.dtype, device: Device | None, seed: int, function: str
) -> paddle.Tensor:
    """`create`, with a key that the mesh agrees on. Ranks outside it draw too, so the generators stay alike."""
    key = 0
    if formula is not None and formula.is_random:
        # The ranks meet anyway, so one that asks for something else is found out.
        call = f"{function}({formula}, {dtype}, {list(layout.shape)}, {list(layout.placements)})"
        (key,) = keys.agree([seed or keys.draw_key()], layout.mesh, call)
    return create(layout, dtype, device, formula, key)


def overwrite(tensor: paddle.Tensor, spec: ShardSpec | None, values: Values, key: int = 0) -> None:
    """`fill` for a tensor that is in use or lazy, on any rank. A backward that saved the old values raises."""
    if callable(values) and (found := bytes_to_overwrite(tensor, spec)):
        box, data = found  # the short way, since a load may have thousands of small tensors
        values(box, np.ndarray(box.shape, memory.dtype_of(tensor), data))
    elif (local := tensors.writable_local(tensor)) is not None:
        fill(local, spec, values, key)


def bytes_to_overwrite(tensor: paddle.Tensor, spec: ShardSpec | None) -> tuple[Box, memoryview] | None:
    """This rank's box and its memory, if that is contiguous on the host and takes the values as they are."""
    box, shape = (
        (spec.box, spec.local_shape) if spec else (Box.whole(whole := memory.shape_of(tensor)), whole)
    )
    if box is None or shape is None or 0 in shape or (spec and spec.identity is not None):
        return None
    if (data := native.load().bytes_to_overwrite(tensor, shape)) is None:
        return None
    tensors.cancel_initializer(tensor)
    return box, memoryview(data)


def fill(local: paddle.Tensor, spec: ShardSpec | None, values: Values, key: int = 0) -> None:
    """Put this rank's box of `values` into `local`, casting if need be. Without `spec`, the box is the whole.

    A DistTensor is resharded, so all ranks of its mesh call this.
    """
    if spec is not None:
        spec.check_piece(local)
    whole = Box.whole(memory.shape_of(local))
    box = whole if spec is None or spec.box is None else spec.box
    if spec is not None and tensors.is_dist(values):
        if part := part_for(values, spec.layout):
            memory.copy_box(local, whole, *part)
        return
    if spec is not None and spec.identity is not None:
        # Along a Partial sum or product, all ranks but one stay neutral.
        memory.fill(local, spec.identity)
    elif isinstance(values, Formula):
        chunks = (spec and spec.chunks) or [Chunk(whole, whole)]
        kernels.fill_chunks(local, spec.layout.shape if spec else whole.shape, chunks, values, key)
    elif spec is not None and spec.layout.dealing and not callable(values):
        for chunk in spec.chunks:
            fill_chunk(local, spec, chunk, values)
    elif isinstance(values, np.ndarray):
        memory.write_array(local, values[box.view_index])
    elif isinstance(values, paddle.Tensor):
        memory.copy_box(local, whole, values, box)
    else:
        memory.write(local, lambda part, out: values(part.placed_in(box), out))
    is_given = isinstance(values, np.ndarray | paddle.Tensor)
    if spec is not None and is_given and world.checks_replicas(None):
        remedy = "Pass the same value on every rank; if it is random, seed the ranks alike."
        piece = Piece("the value", local, spec.layout.placements)
        check_replicas(spec.layout.mesh, [piece], "copying a value in", remedy)


def fill_chunk(
    local: paddle.Tensor, spec: ShardSpec, chunk: Chunk, values: np.ndarray | paddle.Tensor
) -> None:
    """Put the box `chunk.in_tensor` of an array or a dense tensor in its place in the shard."""
    if spec.identity is not None:
        memory.fill(local, spec.identity)
    elif isinstance(values, paddle.Tensor):
        memory.copy_box(local, chunk.in_shard, values, chunk.in_tensor)
    elif chunk.in_shard.size:
        memory.write_box(local, chunk.in_shard, values[chunk.in_tensor.view_index])
