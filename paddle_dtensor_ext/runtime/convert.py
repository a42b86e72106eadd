"""Paddle's meshes, placements and dtypes, checked and turned into ours, and back."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.base import core

from .. import dtypes
from ..errors import ArgumentTypeError, LayoutError, UnsupportedError, kind_of
from ..layout import REPLICATE, Layout, Mesh, Partial, Placement, Placements, Shape, Shard
from . import version

# In the order of Paddle's ReduceType.
REDUCTIONS = ("sum", "max", "min", "prod", "avg", "any", "all")

DTYPE_CODES: dict[np.dtype, int] = {
    dtype: int(getattr(core.DataType, name.upper()))
    for name, dtype in dtypes.BY_NAME.items()
    if hasattr(core.DataType, name.upper())
}
DTYPES_BY_CODE = {code: dtype for dtype, code in DTYPE_CODES.items()}
# Paddle has a second enum of types, which spells these differently.
_LEGACY_NAMES = {"fp16": "float16", "fp32": "float32", "fp64": "float64", "bf16": "bfloat16"} | {
    "fp8_e4m3fn": "float8_e4m3fn",
    "fp8_e5m2": "float8_e5m2",
}

# csrc/bindings/layouts.h has the same codes. Any higher kind is a Shard's split factor plus one.
_REPLICATE, _SHARD, _PARTIAL = range(3)
_CODES: dict[Placement, tuple[int, int, int]] = {REPLICATE: (_REPLICATE, 0, 0)}
_CODES |= {Partial(op): (_PARTIAL, code, 0) for code, op in enumerate(REDUCTIONS)}
_BY_CODE = {code: placement for placement, code in _CODES.items()}

_shared_mesh = functools.lru_cache(maxsize=256)(Mesh)
_shard = functools.cache(Shard)
# By their text, since Paddle 2.6 has no accessor for the reduction.
_PARTIALS = {str(core.Partial(core.ReduceType(code))): Partial(op) for code, op in enumerate(REDUCTIONS)}


def as_mesh(mesh: Any) -> Mesh:
    """A copy, since the mesh that a tensor hands out dies with that tensor."""
    if not isinstance(mesh, core.ProcessMesh):
        raise ArgumentTypeError(
            f"the mesh is {kind_of(mesh)}. Pass a paddle.distributed.ProcessMesh, "
            "such as ProcessMesh([0, 1], dim_names=['x'])."
        )
    return mesh_of(mesh.shape, mesh.process_ids, mesh.dim_names)


def mesh_of(shape: Sequence[int], ranks: Sequence[int], names: Sequence[str]) -> Mesh:
    return _shared_mesh(tuple(shape), tuple(ranks), tuple(names))


def as_placement(placement: Any) -> Placement:
    if isinstance(placement, core.Replicate):
        return REPLICATE
    if isinstance(placement, core.Shard):
        if not version.HAS_SPLIT_FACTOR:
            return _shard(placement.get_dim())
        if (factor := placement.get_split_factor()) < 1:
            raise LayoutError(
                f"the split_factor is {factor}. Pass how many parts the dim is fused from, such as 3 for QKV."
            )
        return _shard(placement.get_dim(), placement.get_co_shard_order(), factor)
    if isinstance(placement, core.Partial):
        return _PARTIALS[str(placement)]
    raise ArgumentTypeError(
        f"{placement!r} is not a placement. Use paddle.distributed's Shard(dim), Replicate() or Partial()."
    )


def as_placements(placements: Any) -> Placements:
    if not isinstance(placements, list | tuple):
        raise ArgumentTypeError(
            f"the placements are {placements!r}. Pass a list with one per mesh axis, such as [Shard(0)]."
        )
    return tuple(map(as_placement, placements))


def from_dims_mapping(mesh: Mesh, mapping: Sequence[Any], partials: Mapping[int, Any]) -> Placements:
    """Static mode's form: the mesh axes of each tensor dim, and the ReduceType of each Partial axis."""
    placements: list[Placement] = [
        Partial(REDUCTIONS[int(partials[axis])]) if axis in partials else REPLICATE
        for axis in range(len(mesh.shape))
    ]
    for dim, entry in enumerate(mapping):
        axes = as_shape(entry if isinstance(entry, list | tuple) else [entry])
        for order, axis in enumerate(axis for axis in axes if axis != -1):
            if not 0 <= axis < len(placements) or placements[axis] != REPLICATE:
                raise LayoutError(
                    f"the dims_mapping {list(mapping)} names mesh axis {axis} twice, or one that {mesh} lacks. "
                    "Use each axis at most once, and -1 for a dim that is not sharded."
                )
            placements[axis] = Shard(dim, order)
    return tuple(placements)


def to_dims_mapping(layout: Layout) -> tuple[list[int], dict[int, Any]]:
    partials = {axis: core.ReduceType(REDUCTIONS.index(p.op)) for axis, p in layout.partials.items()}
    return [axes[0] if axes else -1 for axes in layout.dim_axes], partials


def as_shape(shape: Any) -> Shape:
    try:
        return tuple(map(operator.index, shape.tolist() if isinstance(shape, paddle.Tensor) else shape))
    except TypeError:
        raise ArgumentTypeError(f"the shape is {shape!r}. Pass a list of integers.") from None


def as_layout(shape: Any, mesh: Any, placements: Any) -> Layout:
    """The layout that the installed Paddle means by these arguments."""
    return layout_from(as_shape(shape), as_mesh(mesh), as_placements(placements))


@functools.lru_cache(maxsize=4096)
def layout_from(shape: Shape, mesh: Mesh, placements: Placements) -> Layout:
    layout = Layout.of(shape, mesh, placements, version.SPLIT_RULE)
    if not version.HAS_NESTED_SHARDS and any(len(axes) > 1 for axes in layout.dim_axes):
        raise UnsupportedError(
            f"{list(placements)} splits one dim over several mesh axes, which Paddle {version.NAME} cannot "
            "represent. Use Paddle 3.2 or newer, or a mesh with those axes merged."
        )
    return layout


def on_one_rank(shape: Sequence[int], rank: int) -> Layout:
    return layout_from(tuple(shape), mesh_of([1], [rank], ["d0"]), ())


def as_dtype(dtype: Any) -> np.dtype:
    """The type that Paddle means by `dtype`. As a string or a NumPy type, uint16 is its word for bfloat16."""
    if isinstance(dtype, core.DataType | core.VarDesc.VarType):
        name = dtype.name.lower()
        name = _LEGACY_NAMES.get(name, name)
    else:
        try:
            name = dtype if isinstance(dtype, str) and dtype in dtypes.BY_NAME else np.dtype(dtype).name
        except TypeError:
            name = ""
        name = "bfloat16" if name == "uint16" else name
    if dtype is None or name not in dtypes.BY_NAME or dtypes.BY_NAME[name] not in DTYPE_CODES:
        raise ArgumentTypeError(
            f"Paddle {version.NAME} has no tensors of dtype {dtype!r}. Use a numeric type, such as 'float32'."
        )
    return dtypes.BY_NAME[name]


def as_array(value: Any) -> np.ndarray:
    """`value` as an array of one of our dtypes; an array is not copied."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise ArgumentTypeError(f"the value is not a rectangular array of numbers: {error}") from None
    if array.dtype.name not in dtypes.BY_NAME:
        raise ArgumentTypeError(
            f"the value is {kind_of(value)} of dtype {array.dtype}. "
            "Pass a tensor, a numeric NumPy array, or nested lists of numbers."
        )
    return array.view(dtypes.BFLOAT16) if array.dtype == np.uint16 else array


def to_paddle_dtype(dtype: np.dtype) -> Any:
    return getattr(paddle, dtype.name)


@functools.lru_cache(maxsize=256)
def to_paddle_mesh(mesh: Mesh) -> Any:
    return dist.ProcessMesh(np.array(mesh.ranks).reshape(mesh.shape), list(mesh.names))


def to_paddle_placements(placements: Sequence[Placement]) -> list[Any]:
    def convert(placement: Placement) -> Any:
        if isinstance(placement, Partial):
            return dist.Partial(core.ReduceType(REDUCTIONS.index(placement.op)))
        if not isinstance(placement, Shard):
            return dist.Replicate()
        if placement.factor > 1:
            return dist.Shard(placement.dim, split_factor=placement.factor)
        return (
            dist.Shard(placement.dim, shard_order=placement.order)
            if placement.order
            else dist.Shard(placement.dim)
        )

    return list(map(convert, placements))


def encode(placements: Placements) -> list[tuple[int, int, int]]:
    """Placements as plain integers, for the native module and for other ranks."""
    return [
        (p.factor + 1 if p.factor > 1 else _SHARD, p.dim, p.order) if isinstance(p, Shard) else _CODES[p]
        for p in placements
    ]


def decode(codes: Sequence[Sequence[int]]) -> Placements:
    return tuple(
        _BY_CODE[kind, value, order]
        if kind in (_REPLICATE, _PARTIAL)
        else Shard(value, order, max(kind - 1, 1))
        for kind, value, order in codes
    )
