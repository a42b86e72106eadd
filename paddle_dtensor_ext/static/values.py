"""The values of a PIR program: reading their layouts, and giving them one.

A layout here may have -1 for a dim whose size is known only when the program runs.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import paddle
from paddle.base.libpaddle import pir

from ..errors import ArgumentTypeError, LayoutError, UnsupportedError
from ..layout import REPLICATE, Box, Layout, Mesh, Placements, Shape, Shard
from ..layout.placement import factor_of
from ..runtime import convert, devices, memory, tensors, version, world
from . import programs

Value = Any
Operation = Any
# Marks the op of a parameter or a feed that got its layout from us.
OUR_LEAF = "dtx_leaf"


def is_value(item: Any) -> bool:
    return version.HAS_DISTRIBUTED_PIR and isinstance(item, pir.Value)


def captured(item: Any) -> Any:
    """Under `to_static`, a concrete tensor as the parameter that stands for it. Anything else as it is."""
    if isinstance(item, paddle.Tensor) and programs.is_converting():
        refuse_fused_tensors([item])
        return paddle.pir.core._convert_into_value(item)
    return item


def dtype_of(value: Value) -> np.dtype:
    return convert.as_dtype(value.dtype)


def refuse_fused_tensors(items: Iterable[Any]) -> None:
    """For concrete tensors that are about to enter a program, whose labels would drop the factor."""
    for item in items:
        if spec := tensors.spec_or_none(item):
            refuse_factor(spec.layout.placements, f"{item.name!r} is placed ")


def refuse_factor(placements: Placements, subject: str = "the placements are ") -> None:
    if any(factor_of(placement) > 1 for placement in placements):
        raise UnsupportedError(
            f"{subject}{list(placements)}, but Paddle's static passes ignore a split_factor. Use dygraph mode; or a "
            "plain Shard, which a checkpoint of this tensor loads into; or give the parts a dim of their own."
        )


def static_layout(shape: Sequence[int], mesh: Mesh, placements: Placements) -> Layout:
    refuse_factor(placements)
    known = convert.layout_from(tuple(max(size, 0) for size in shape), mesh, placements)
    if any(len(axes) > 1 for axes in known.dim_axes):
        raise UnsupportedError(
            f"{list(placements)} splits one dim over several mesh axes, which Paddle's static sharding rules "
            "cannot follow. Use a mesh with those axes merged, or dygraph mode."
        )
    return Layout(tuple(max(size, -1) for size in shape), mesh, known.placements, known.rule)


def is_dynamic(layout: Layout) -> bool:
    return -1 in layout.shape


def uneven_axes(layout: Layout) -> list[int]:
    """The mesh axes whose ranks are known to hold pieces of different sizes."""
    dims = zip(layout.shape, layout.dim_axes, strict=True)
    return [axis for size, axes in dims for axis in axes if size > 0 and size % layout.mesh.size(axes)]


def _known_box(layout: Layout) -> Box:
    """This rank's box, where a dynamic dim is empty. A rank outside the mesh builds as the first rank does."""
    known = convert.layout_from(tuple(max(size, 0) for size in layout.shape), layout.mesh, layout.placements)
    return known.box(world.rank() if world.rank() in layout.mesh else layout.mesh.ranks[0])


def local_shape(layout: Layout) -> Shape:
    sizes = zip(layout.shape, _known_box(layout).shape, strict=True)
    return tuple(-1 if size < 0 else piece for size, piece in sizes)


def layout_in(attr: Any, shape: Sequence[int]) -> Layout:
    """The layout that a PIR tensor dist attribute gives a value of `shape`."""
    mesh = convert.as_mesh(attr.process_mesh)
    placements = list(convert.from_dims_mapping(mesh, attr.dims_mapping, attr.partial_status))
    # A dims_mapping holds one axis per dim, so only the placements show a nested split.
    for axis, stated in enumerate(getattr(attr, "placements_attr", None) or ()):
        if stated.is_shard() and placements[axis] == REPLICATE:
            placements[axis] = Shard(stated.get_dim())
    return static_layout(shape, mesh, tuple(placements))


def layout_or_none(item: Any) -> Layout | None:
    return layout_in(item.dist_attr(), item.shape) if is_dist(item) else None


def distributed_layout(item: Any) -> Layout:
    layout = layout_or_none(item)
    if layout is None:
        raise ArgumentTypeError(
            f"expected a distributed value, but got {describe(item)}. "
            "Make one with shard_tensor or dtensor_from_local."
        )
    return layout


def is_dense(item: Any) -> bool:
    return is_value(item) and item.is_dense_tensor_type() and not item.is_dist()


def require_dense(item: Any) -> None:
    if not is_dense(item):
        remedy = "Use reshard on it" if layout_or_none(item) else "Make one with paddle.assign or static.data"
        raise ArgumentTypeError(f"expected a dense value of the program, but got {describe(item)}. {remedy}.")


def describe(item: Any) -> str:
    if not is_value(item):
        return tensors.describe(item)
    if item.is_dist_dense_tensor_type() or item.is_dense_tensor_type():
        return f"a {'distributed' if item.is_dist() else 'dense'} value of shape {list(item.shape)}"
    return f"a value of type {item.type()}"


def is_dist(item: Any) -> bool:
    return is_value(item) and item.initialized() and item.is_dist_dense_tensor_type()


def _attr_for(layout: Layout) -> Any:
    mapping, partials = convert.to_dims_mapping(layout)
    return pir.create_tensor_dist_attribute(convert.to_paddle_mesh(layout.mesh), mapping, partials)


def set_layout(value: Value, layout: Layout) -> None:
    """Label `value`, and nothing else. Paddle would round the local shape of an uneven shard up."""
    value.set_type(pir.cvt_to_dist_type(value.type(), _attr_for(layout), list(local_shape(layout))))


def resharded_by_paddle(value: Value, layout: Layout) -> Value:
    return paddle._C_ops.reshard_v2(value, _attr_for(layout))


def place_on(op: Operation, mesh: Mesh) -> None:
    """Make the ranks of `mesh` run `op`, on its operands as they are laid out now."""

    def attrs(values: Sequence[Value]) -> list[Any]:
        return [value.dist_attr() or pir.Attribute() for value in values]

    op.dist_attr = pir.create_op_dist_attribute(
        convert.to_paddle_mesh(mesh), attrs(op.operands_source()), attrs(op.results())
    )


def distribute_leaf(value: Value, layout: Layout) -> None:
    """Give a parameter or a feed `layout`, in place."""
    set_layout(value, layout)
    place_on(value.get_defining_op(), layout.mesh)
    value.get_defining_op().set_bool_attr(OUR_LEAF, True)


def replicated_if_parameter(value: Value, mesh: Mesh) -> Value:
    """Treat a dense parameter as Paddle's ops do on meeting a mesh. A DistModel takes no dense ones."""
    if is_dense(value) and made_by(value, "builtin.parameter"):
        distribute_leaf(value, static_layout(value.shape, mesh, ()))
    return value


def made_by(value: Value, name: str) -> bool:
    op = value.get_defining_op()
    return op is not None and op.name() == name


def ops_in(ops: Sequence[Operation]) -> Iterator[Operation]:
    """`ops` and all that are nested in them, each after those that it holds."""
    for op in ops:
        for block in op.blocks():
            yield from ops_in(block.ops)
        yield op


def current_block() -> Any:
    return pir.get_current_insertion_point().block()


def current_ops() -> list[Operation]:
    return list(current_block().ops)


@contextlib.contextmanager
def recording_ops() -> Iterator[list[Operation]]:
    """Afterwards, the ops that were appended. Parameters are not among them, as they go in at the start."""
    recorded: list[Operation] = []
    last = current_ops()[-1:]
    yield recorded
    ops = current_ops()
    appended = ops[ops.index(last[0]) + 1 :] if last else ops
    recorded += [op for op in appended if op.name() != "builtin.parameter"]


def used_from_outside(ops: Sequence[Operation], given: Sequence[Value]) -> Iterator[Value]:
    """The tensors that `ops` read, and that they neither make nor were given."""
    nested = list(ops_in(ops))
    inside = {value.id for op in nested for value in op.results()} | {value.id for value in given}
    for op in nested:
        for value in op.operands_source():
            if value.initialized() and value.id not in inside and value.get_defining_op() is not None:
                yield value


def stand_in(value: Value) -> paddle.Tensor:
    """A tensor with the shape and dtype of `value`, and no data. A dynamic dim has size 1."""
    layout = convert.on_one_rank(list(map(abs, value.shape)), world.rank())
    return memory.detached(tensors.spec_for(layout).unallocated(dtype_of(value)))


def tensor_over(storage: Any, dtype: np.dtype) -> paddle.Tensor:
    """A tensor that aliases a DenseTensor of a scope or of a fetch."""
    if 0 in storage.shape():
        return memory.allocate(storage.shape(), dtype, devices.current())
    tensor = memory.allocate([0], dtype, devices.HOST)
    tensor.get_tensor()._share_data_with(storage)
    return tensor


def check_piece(layout: Layout, shape: Sequence[int]) -> None:
    """Refuse a piece that is not this rank's part of `layout`, as far as their known sizes tell."""
    wanted = local_shape(layout)
    fits = len(shape) == len(wanted) and all(
        -1 in pair or pair[0] == pair[1] for pair in zip(shape, wanted, strict=True)
    )
    if not fits and (world.rank() in layout.mesh or len(shape) != len(wanted)):
        raise LayoutError(
            f"rank {world.rank()} has a piece of shape {list(shape)}, but its part of {layout} has shape "
            f"{list(wanted)}. Slice it so, or correct the shape."
        )


def slices_of(layout: Layout) -> tuple[slice, ...]:
    if any(size < 0 and axes for size, axes in zip(layout.shape, layout.dim_axes, strict=True)):
        raise UnsupportedError(
            "a dynamic dim is sharded, so its box is unknown when the program is built. Give that dim a size."
        )
    parts = zip(layout.shape, _known_box(layout).slices, strict=True)
    return tuple(slice(0, None) if size < 0 else part for size, part in parts)
