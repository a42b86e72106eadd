"""DistTensors taken apart and put together, without copies and outside any graph."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle.base.framework import EagerParamBase

from ..errors import ArgumentError, ArgumentTypeError, LayoutError, kind_of
from ..layout import REPLICATE, Box, Layout, Mesh, Partial, Placement, Placements, Shape, Shard
from . import convert, devices, memory, native, version, world
from .devices import Device

# csrc/bindings/dist_tensor.cc has the same codes.
_REPLICATE, _SHARD, _PARTIAL, _STRIDED_SHARD = range(4)
_MAX_SPECS = 4096


class ShardSpec:
    """A layout as this rank sees it. `box` is None on a rank outside the mesh.

    A placeholder stands for a tensor of another mesh whose shape this rank was never told. Its sizes are -1.
    """

    def __init__(self, layout: Layout) -> None:
        rank, mesh = world.rank(), layout.mesh
        self.layout = layout
        self.box: Box | None = layout.box(rank) if rank in mesh else None
        self.is_empty = self.box is not None and not self.box.size
        self.is_placeholder = min(layout.shape, default=0) < 0
        codes = encode(layout.placements)
        self.local_shape = None if self.box is None else self.box.shape
        self.native = native.load().Spec(
            layout.shape, mesh.shape, mesh.ranks, mesh.names, codes, self.local_shape
        )
        # The next two give None where `wrap` and `unwrap` would have work to do.
        self.try_wrap = self.native.wrap
        self.try_unwrap = self.native.unwrap

    @functools.cached_property
    def identity(self) -> int | None:
        """What a rank of the mesh holds in place of the value, on a Partial axis."""
        return self.layout.identity_held_by(world.rank())

    @functools.cached_property
    def of_gradient(self) -> "ShardSpec":
        return spec_for(self.layout.reduced)

    def wrap(self, local: paddle.Tensor) -> paddle.Tensor:
        """A DistTensor that aliases `local`; a strided one is copied, as stock operators misread it."""
        wrapped = self.try_wrap(local)
        if wrapped is not None:
            return wrapped
        if self.box is None:
            return self.unallocated(memory.dtype_of(local), devices.device_of(local))
        self.check_piece(local)
        return self.try_wrap(memory.copy_of(local))

    def check_piece(self, local: paddle.Tensor) -> None:
        if self.box is not None and memory.shape_of(local) != self.box.shape:
            raise LayoutError(
                f"rank {world.rank()} has a piece of shape {list(memory.shape_of(local))}, but its part of "
                f"{self.layout} is {self.box}, of shape {list(self.box.shape)}. Slice it so, or correct the shape."
            )

    def unwrap(self, tensor: paddle.Tensor) -> paddle.Tensor:
        """A dense tensor that aliases the shard of `tensor`. It has no data on a rank outside the mesh."""
        local = self.try_unwrap(tensor)
        if local is not None:
            return local
        if self.box is None:
            return memory.detached(tensor)
        check_has_data(tensor)
        if not self.layout.shape and memory.shape_of(tensor) == (1,):
            # Some of Paddle's reshards leave a 0-d tensor a shard of one dim.
            return memory.reinterpret(tensor, 0, (), memory.dtype_of(tensor))
        raise LayoutError(
            f"a DistTensor of {self.layout} should hold {list(self.box.shape)} on rank {world.rank()}, but "
            f"holds {list(memory.shape_of(tensor))}. It was mislabelled when it was made, as Paddle's own "
            "dtensor_from_local does with uneven pieces; make it with this package's."
        )

    def unallocated(self, dtype: np.dtype, device: Device | None = None) -> paddle.Tensor:
        """A DistTensor with no data."""
        return self.native.hollow(convert.DTYPE_CODES[dtype], device or devices.current())

    def allocate(self, dtype: np.dtype, device: Device | None = None) -> paddle.Tensor:
        """A DistTensor whose shard is allocated and not set."""
        if self.box is None:
            return self.unallocated(dtype, device)
        return self.try_wrap(memory.allocate(self.box.shape, dtype, device or devices.current()))


spec_for: "functools._lru_cache_wrapper[ShardSpec]" = functools.lru_cache(maxsize=_MAX_SPECS)(ShardSpec)
_specs_by_key: dict[bytes, ShardSpec] = {}


def placeholder_layout(mesh: Mesh, placements: Placements) -> Layout:
    """The layout of a tensor of unknown shape, with just the dims that its placements name."""
    dims = [p.dim + 1 if p.dim >= 0 else -p.dim for p in placements if isinstance(p, Shard)]
    known = convert.layout_from((0,) * max(dims, default=1), mesh, placements)
    return Layout((-1,) * len(known.shape), mesh, known.placements, known.rule)


def spec_or_none(value: Any) -> ShardSpec | None:
    """The holding of a DistTensor; None for anything else."""
    key = native.load().layout_key(value)
    if key is None:
        return None
    found = _specs_by_key.get(key)
    if found is None:
        shape, mesh_shape, ranks, names, codes = native.load().describe(value)
        mesh, placements = convert.mesh_of(mesh_shape, ranks, names), decode(codes)
        if min(shape, default=0) < 0 and world.rank() not in mesh:
            layout = placeholder_layout(mesh, placements)
        else:
            layout = Layout.of(shape, mesh, placements, version.SPLIT_RULE)
        if len(_specs_by_key) >= _MAX_SPECS:
            _specs_by_key.clear()
        found = _specs_by_key[key] = spec_for(layout)
    return found


def spec_of(tensor: Any) -> ShardSpec:
    found = spec_or_none(tensor)
    if found is None:
        raise ArgumentTypeError(
            f"expected a DistTensor, but got {describe(tensor)}. Make one with shard_tensor or dtensor_from_local."
        )
    return found


def layout_of(tensor: Any) -> Layout:
    return spec_of(tensor).layout


def local_of(tensor: Any) -> paddle.Tensor:
    return spec_of(tensor).unwrap(tensor)


def wrap(local: paddle.Tensor, layout: Layout) -> paddle.Tensor:
    return spec_for(layout).wrap(local)


def is_dist(value: Any) -> bool:
    return native.load().layout_key(value) is not None


def is_dense(value: Any) -> bool:
    return native.load().is_dense(value)


def is_parameter(value: Any) -> bool:
    return isinstance(value, EagerParamBase)


def describe(value: Any) -> str:
    if isinstance(value, paddle.Tensor):
        kind = (
            "DistTensor" if is_dist(value) else "dense tensor" if is_dense(value) else "sparse or void tensor"
        )
        return f"a {kind} of shape {list(value.shape)}"
    return "None" if value is None else kind_of(value)


def writable_local(tensor: paddle.Tensor) -> paddle.Tensor | None:
    """The memory to overwrite with new values, for a DistTensor or a dense one; None outside the mesh.

    A lazy tensor gets its memory now and loses its initializer. A backward that saved the old values raises.
    """
    spec = spec_or_none(tensor)
    cancel_initializer(tensor)
    if spec is not None and spec.box is None:
        return None
    if not memory.has_data(tensor):
        shape = spec.box.shape if spec and spec.box else memory.shape_of(tensor)
        native.load().set_local(tensor, memory.allocate_like(tensor, shape))
    local = spec.unwrap(tensor) if spec else memory.detached(tensor)
    memory.mark_written(tensor)
    return local


def writable_array(tensor: paddle.Tensor, shape: Shape, dtype: np.dtype) -> np.ndarray | None:
    """`writable_local` as a NumPy view, in one step; None unless that is contiguous host memory of `shape`."""
    array = memory.array_to_overwrite(tensor, shape, dtype)
    if array is not None:
        cancel_initializer(tensor)
    return array


def cancel_initializer(tensor: paddle.Tensor) -> None:
    """Keep a later `initialize()` from overwriting a value that was just assigned."""
    if getattr(tensor, "_init_func", None) is not None:
        tensor._init_func = _already_initialized


def _already_initialized(*_: Any) -> None:
    """Stands in for a cancelled initializer, since Paddle's `initialize()` refuses None."""


def check_has_data(tensor: paddle.Tensor, function: str = "") -> None:
    """Refuse a tensor that should have data on this rank and has none."""
    spec = spec_or_none(tensor)
    if not memory.has_data(tensor) and (spec is None or spec.box is not None):
        raise ArgumentError(
            f"{function + ': ' if function else ''}the tensor {tensor.name!r} has no data. If it was made under "
            "LazyGuard, fill it first with materialize, set_value or checkpoint.load."
        )


def check_same_layout(target: paddle.Tensor, source: paddle.Tensor) -> None:
    """What a handle's `set` asks before it aliases."""
    ours, theirs = layout_of(target), layout_of(source)
    if not ours.matches(theirs) or memory.dtype_of(target) != memory.dtype_of(source):
        raise LayoutError(
            f"set: the target is {memory.dtype_of(target)} of {ours}, but the source is "
            f"{memory.dtype_of(source)} of {theirs}. Use set_value to copy into the target's layout, or "
            "_share_data_with to adopt the source's."
        )


def encode(placements: Placements) -> list[tuple[int, int, int]]:
    """Placements as plain integers, for the native module and for other ranks."""
    return list(map(_encode, placements))


def decode(codes: Sequence[Sequence[int]]) -> Placements:
    return tuple(map(_decode, codes))


def _encode(placement: Placement) -> tuple[int, int, int]:
    if isinstance(placement, Shard):
        return _SHARD, placement.dim, placement.order
    if isinstance(placement, Partial):
        return _PARTIAL, convert.REDUCTIONS.index(placement.op), 0
    return _REPLICATE, 0, 0


def _decode(code: Sequence[int]) -> Placement:
    kind, value, order = code
    if kind == _STRIDED_SHARD:
        raise convert.split_factor_error()
    if kind == _SHARD:
        return Shard(value, order)
    return Partial(convert.REDUCTIONS[value]) if kind == _PARTIAL else REPLICATE


def _forget_rank() -> None:
    spec_for.cache_clear()
    _specs_by_key.clear()


os.register_at_fork(after_in_child=_forget_rank)
