"""Matrix products and activations on uneven shards, computed by each rank on its own pieces.

Paddle 3.3 gathers an uneven dim that a product contracts. Its backward contracts the dims that the forward did not,
and raises when it finds that it would gather one. It also gathers the input of an activation.
"""

from collections.abc import Callable, Sequence
from typing import Any

import paddle

from ...eager import boundary, resharding
from ...eager.gradients import needs_gradient
from ...layout import REPLICATE, Layout, Mesh, Partial, Placement, Shard
from ...runtime import convert, memory, tensors, version, world
from ...runtime.patcher import Patcher
from . import operands
from .operands import layout_of

_POINTWISE = (
    "celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu relu6 selu sigmoid "
    "silu softplus softshrink softsign swish tanh tanh_shrink thresholded_relu"
)
_PRODUCT_ARGUMENTS = ("x", "y", "transpose_x", "transpose_y", "name")
_ALIASES = {"input": "x", "other": "y", "mat2": "y"}

# Each dim of a product has an index: "m", "k" and "n" as in mk,kn->mn, or for a batch dim its place from the right.
_Index = str | int


def apply(patcher: Patcher) -> None:
    operands.wrap_operators(patcher, _POINTWISE, _pointwise)
    operands.wrap_operators(patcher, "matmul bmm", _matmul)
    patcher.wrap(paddle.Tensor, "__matmul__", _matmul)
    for name in ("linear", "linear_v2"):
        patcher.wrap(paddle._C_ops, name, _linear)


def _unusable_axes(layout: Layout) -> list[int]:
    """Those that leave a rank an empty piece, if this Paddle's kernels cannot take one."""
    return [] if version.HAS_EMPTY_OPERANDS else operands.axes_with_empty_shards(layout)


def _pointwise(stock: Any, *args: Any, **kwargs: Any) -> Any:
    x, rest, options = operands.split_input(args, kwargs)
    layout = layout_of(x)
    if (
        layout is None
        or not operands.uneven_axes(layout)
        or _unusable_axes(layout)
        or world.rank() not in layout.mesh
        or options.get("out") is not None
    ):
        return stock(*args, **kwargs)
    piece = boundary.to_local(operands.replicated_on(x, layout.partials))
    return boundary.wrap_piece(stock(piece, *rest, **options), tensors.spec_for(layout.reduced))


def _matmul(stock: Any, *args: Any, **kwargs: Any) -> Any:
    if not any(map(tensors.is_dist, (*args[:2], *kwargs.values()))):
        return stock(*args, **kwargs)
    given = dict(zip(_PRODUCT_ARGUMENTS, args, strict=False))
    given |= {_ALIASES.get(name, name): value for name, value in kwargs.items() if value is not None}
    result = None
    if set(given) <= set(_PRODUCT_ARGUMENTS):
        options = {
            name: value for name, value in kwargs.items() if _ALIASES.get(name, name) not in ("x", "y")
        }
        result = _product(
            lambda x, y: stock(x, y, *args[2:], **options), *map(given.get, _PRODUCT_ARGUMENTS[:4])
        )
    return stock(*args, **kwargs) if result is None else result


def _linear(stock: Any, x: Any, weight: Any, bias: Any, *flags: bool) -> Any:
    result = None
    if tensors.is_dist(x) or tensors.is_dist(weight):
        transposed = any(flags)
        result = _product(lambda a, b: paddle.matmul(a, b, False, transposed), x, weight, False, transposed)
    if result is None:
        return stock(x, weight, bias, *flags)
    if layout := layout_of(bias):
        bias = operands.replicated_on(bias, _unusable_axes(layout))
    return result if bias is None else paddle._C_ops.add(result, bias)


def _product(multiply: Callable[..., Any], x: Any, y: Any, transpose_x: Any, transpose_y: Any) -> Any:
    """None where Paddle's own rule serves, and for arguments that Paddle refuses."""
    layouts = _layouts(x, y)
    if layouts is None:
        return None
    indices = [_indices(layouts[0], "mk", transpose_x), _indices(layouts[1], "kn", transpose_y)]
    sizes = _sizes(layouts, indices) if _defeats_paddle(layouts, indices) else None
    if sizes is None:
        return None
    mesh = layouts[0].mesh
    x, y = _distributed(x, mesh), _distributed(y, mesh)
    if world.rank() not in mesh:
        # Nothing is computed here, and Paddle's backward takes operands that are labelled replicated.
        return multiply(*(operands.replicated_on(each, range(len(mesh.shape))) for each in (x, y)))
    # A dim that is broadcast does not follow the split of its index.
    dims = [
        {index: dim for dim, index in enumerate(own) if layout.shape[dim] == sizes[index]}
        for layout, own in zip(layouts, indices, strict=True)
    ]
    split = _split_indices(layouts, dims)
    pieces = [_piece(x, dims[0], split), _piece(y, dims[1], split)]
    if any(0 in each.shape for each in pieces) and any(map(needs_gradient, pieces)):
        # With an empty operand, Paddle's backward raises unless both need a gradient.
        pieces = [each if needs_gradient(each) else _new_leaf(each) for each in pieces]
    piece = multiply(*pieces)
    kept: list[_Index] = [*sorted(i for i in sizes if isinstance(i, int)), *(i for i in "mn" if i in sizes)]
    placements = _placements({index: dim for dim, index in enumerate(kept)}, split, Partial())
    layout = convert.layout_from(tuple(sizes[index] for index in kept), mesh, placements)
    return boundary.wrap_piece(piece, tensors.spec_for(layout))


def _new_leaf(piece: paddle.Tensor) -> paddle.Tensor:
    leaf = memory.detached(piece)
    leaf.stop_gradient = False
    return leaf


def _layouts(*factors: Any) -> list[Layout] | None:
    """Those of two tensors on one mesh, where a dense one counts as replicated."""
    found = [layout_of(factor) for factor in factors]
    mesh = next((layout.mesh for layout in found if layout), None)
    layouts = []
    for factor, layout in zip(factors, found, strict=True):
        if mesh and tensors.is_dense(factor):
            layout = convert.layout_from(tuple(factor.shape), mesh, ())
        if layout is None or layout.mesh != mesh or not layout.shape:
            return None
        layouts.append(layout)
    return layouts


def _indices(layout: Layout, matrix: str, transposed: bool) -> list[_Index]:
    ndim = len(layout.shape)
    return ["k"] if ndim == 1 else [*range(2 - ndim, 0), *(matrix[::-1] if transposed else matrix)]


def _defeats_paddle(layouts: Sequence[Layout], indices: Sequence[Sequence[_Index]]) -> bool:
    split, single = set(), set()
    for layout, own in zip(layouts, indices, strict=True):
        for dim, index in enumerate(own):
            if isinstance(index, str):
                if operands.is_uneven(layout, dim):
                    return True
            elif layout.shape[dim] == 1:
                single.add(index)
            elif layout.dim_axes[dim]:
                split.add(index)
    # Paddle does not sum the gradient of a factor that is broadcast along a split batch dim.
    return bool(split & single)


def _sizes(layouts: Sequence[Layout], indices: Sequence[Sequence[_Index]]) -> dict[_Index, int] | None:
    sizes: dict[_Index, int] = {}
    for layout, own in zip(layouts, indices, strict=True):
        for index, size in zip(own, layout.shape, strict=True):
            other = sizes.get(index, size)
            if other != size and (index == "k" or 1 not in (size, other)):
                return None
            sizes[index] = other if size == 1 else size
    return sizes


def _split_indices(layouts: Sequence[Layout], dims: Sequence[dict[_Index, int]]) -> list[_Index | None]:
    """The index that each mesh axis splits. Where the factors differ, the first stays where it is."""
    split: list[_Index | None] = [None] * len(layouts[0].placements)
    for layout, own in zip(layouts, dims, strict=True):
        for index, dim in own.items():
            for axis in layout.dim_axes[dim]:
                if split[axis] is None and index not in split and axis not in _unusable_axes(layout):
                    split[axis] = index
    return split


def _placements(
    dims: dict[_Index, int], split: Sequence[_Index | None], otherwise: Placement
) -> tuple[Placement, ...]:
    """`otherwise` is for the axes that split an index which this tensor lacks."""
    return tuple(REPLICATE if i is None else Shard(dims[i]) if i in dims else otherwise for i in split)


def _piece(factor: paddle.Tensor, dims: dict[_Index, int], split: Sequence[_Index | None]) -> paddle.Tensor:
    layout = tensors.layout_of(factor)
    wanted = layout.with_placements(_placements(dims, split, REPLICATE))
    if wanted != layout:
        factor = resharding.reshard(operands.with_linear_partials(factor), layout.mesh, wanted.placements)
    return boundary.to_local(factor, label=_placements(dims, split, Partial()))


def _distributed(factor: paddle.Tensor, mesh: Mesh) -> paddle.Tensor:
    if tensors.is_dist(factor):
        return factor
    replica = tensors.wrap(memory.detached(factor), convert.layout_from(tuple(factor.shape), mesh, ()))
    if not needs_gradient(factor):
        return replica
    # In place, as Paddle's operators do it, so that all of its gradients are of one kind.
    factor._set_impl(replica)
    return factor
