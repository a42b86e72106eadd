"""DistTensors taken apart and put together, without copies and outside any graph."""

import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle.base.framework import EagerParamBase

from ..errors import ArgumentError, ArgumentTypeError, LayoutError, UnsupportedError, kind_of
from ..layout import Box, Layout, Mesh, Placements, Shape, Shard
from ..layout.parts import Chunk, chunks_of
from . import convert, devices, memory, native, split_factors, version, world
from .devices import Device

_MAX_SPECS = 4096


class ShardSpec:
    """A layout as this rank sees it. `box` is None on a rank outside the mesh.

    A placeholder stands for a tensor of another mesh whose shape this rank was never told. Its sizes are -1.
    """

    def __init__(self, layout: Layout) -> None:
        rank, mesh = world.rank(), layout.mesh
        self.layout = layout
        if layout.dealing:
            split_factors.keep_for(self)
        self.box: Box | None = layout.box(rank) if rank in mesh else None
        # What this rank holds in place of the value, on a Partial axis.
        self.identity = None if self.box is None else layout.identity_held_by(rank)
        self.is_empty = self.box is not None and not self.box.size
        self.is_placeholder = min(layout.shape, default=0) < 0
        codes = convert.encode(layout.placements)
        self.local_shape = None if self.box is None else self.box.shape
        self.native = native.load().Spec(
            layout.shape, mesh.shape, mesh.ranks, mesh.names, codes, self.local_shape
        )
        # The next two give None where `wrap` and `unwrap` would have work to do.
        self.try_wrap = self.native.wrap
        self.try_unwrap = self.native.unwrap

    @functools.cached_property
    def of_gradient(self) -> "ShardSpec":
        return spec_for(self.layout.reduced)

    @functools.cached_property
    def chunks(self) -> list[Chunk]:
        """Where the shard's elements lie in the tensor, which `box` does not tell under a split factor."""
        return [] if self.box is None else chunks_of(self.layout, world.rank())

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
        if (local := self.try_unwrap(tensor)) is not None:
            return local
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
        return self.native.unallocated(convert.DTYPE_CODES[dtype], device or devices.current())

    def allocate(self, dtype: np.dtype, device: Device | None = None) -> paddle.Tensor:
        """A DistTensor whose shard is allocated and not set."""
        if self.box is None:
            return self.unallocated(dtype, device)
        return self.try_wrap(memory.allocate(self.box.shape, dtype, device or devices.current()))


spec_for: "functools._lru_cache_wrapper[ShardSpec]" = functools.lru_cache(maxsize=_MAX_SPECS)(ShardSpec)
_specs_by_key: dict[bytes, ShardSpec] = {}
# Each may give a DistTensor its data back, as for a view whose base has changed.
restorers: list[Callable[[paddle.Tensor], None]] = []


def layout_or_placeholder(shape: Shape | None, mesh: Mesh, placements: Placements) -> Layout:
    """Where the shape or one of its sizes is unknown, the layout has just the dims that its placements name."""
    if shape is not None and min(shape, default=0) >= 0:
        return convert.layout_from(shape, mesh, placements)
    dims = [p.dim + 1 if p.dim >= 0 else -p.dim for p in placements if isinstance(p, Shard)]
    known = convert.layout_from((0,) * max(dims, default=1), mesh, placements)
    return Layout((-1,) * len(known.shape), mesh, known.placements, known.rule)


def spec_or_none(value: Any) -> ShardSpec | None:
    """The spec of a DistTensor; None for anything else."""
    key = native.load().layout_key(value)
    if key is None:
        return None
    found = _specs_by_key.get(key)
    if found is None:
        shape, mesh_shape, ranks, names, codes = native.load().describe(value)
        mesh, placements = convert.mesh_of(mesh_shape, ranks, names), convert.decode(codes)
        if min(shape, default=0) < 0 and world.rank() not in mesh:
            layout = layout_or_placeholder(None, mesh, placements)
        else:
            layout = Layout.of(shape, mesh, placements, version.SPLIT_RULE)
        if len(_specs_by_key) >= _MAX_SPECS:
            _specs_by_key.clear()
        found = _specs_by_key[key] = spec_for(layout)
    return found


def supported_spec(value: Any) -> ShardSpec | None:
    """The spec of a DistTensor whose layout we can describe; None for anything else."""
    try:
        return spec_or_none(value)
    except UnsupportedError:
        return None


def spec_of(tensor: Any) -> ShardSpec:
    found = spec_or_none(tensor)
    if found is None:
        raise ArgumentTypeError(
            f"expected a DistTensor, but got {describe(tensor)}. Make one with shard_tensor or dtensor_from_local."
        )
    return found


def own_spec(tensor: paddle.Tensor) -> ShardSpec:
    """`spec_of`, where a dense tensor counts as this rank's alone."""
    return spec_or_none(tensor) or spec_for(convert.on_one_rank(memory.shape_of(tensor), world.rank()))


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


def require_dense(local: Any) -> None:
    if not is_dense(local):
        remedy = "Use reshard on a DistTensor" if is_dist(local) else "Convert it with paddle.to_tensor"
        raise ArgumentTypeError(f"expected a local dense tensor, but got {describe(local)}. {remedy}.")
    check_has_data(local)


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


def cancel_initializer(tensor: paddle.Tensor) -> None:
    """Keep a later `initialize()` from overwriting a value that was just assigned."""
    if getattr(tensor, "_init_func", None) is not None:
        tensor._init_func = already_initialized


def already_initialized(*_: Any) -> None:
    """Stands in for a cancelled initializer, since Paddle's `initialize()` refuses None."""


def has_values(tensor: paddle.Tensor) -> bool:
    """Whether it has data, or is a view whose base has changed, which `restore` reads again."""
    return memory.has_data(tensor) or bool((view := native.load().as_view(tensor)) and view.is_stale)


def restore(tensor: Any) -> None:
    """All ranks of its mesh call this."""
    for restorer in restorers if is_dist(tensor) and not memory.has_data(tensor) else ():
        restorer(tensor)


def check_has_data(tensor: paddle.Tensor, function: str = "") -> None:
    """Refuse a tensor that should have data on this rank and has none."""
    spec = spec_or_none(tensor)
    restore(tensor)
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


def _forget_rank() -> None:
    spec_for.cache_clear()
    _specs_by_key.clear()


os.register_at_fork(after_in_child=_forget_rank)
