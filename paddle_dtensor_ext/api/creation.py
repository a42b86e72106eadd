"""dtensor_from_fn: a factory's result as a DistTensor."""

from collections.abc import Callable
from typing import Any, NamedTuple

import paddle

from ..eager.from_fn import shard_result_of
from ..errors import ArgumentTypeError
from ..fill import kernels
from ..fill.factories import FactoryCall, read_factory_call
from ..layout import Layout, Mesh, Placements, Shape
from ..runtime import convert, tensors
from ..runtime.modes import public
from .dist_attr import DistAttr, as_dist_attr, is_dist_attr


@public
def dtensor_from_fn(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> paddle.Tensor:
    """`fn(*args, **kwargs)` as a DistTensor. First give `mesh` and `placements`, or else a `dist_attr`.

    For Paddle's factories (`zeros`, `full`, `arange`, `rand`, `normal` and their kin) each rank makes only its
    shard. Random values depend on `paddle.seed` and never on the mesh, whose ranks exchange one key. Any other
    callable runs whole on every rank; where results differ, the lowest rank's is sent to the others.

    >>> mesh = dist.ProcessMesh([0, 1], dim_names=["x"])
    >>> rows = dtx.dtensor_from_fn(paddle.eye, mesh, [dist.Shard(0)], 3, dtype="int64")
    >>> dtx.dtensor_to_local(rows).tolist()
    [[1, 0, 0], [0, 1, 0]]
    """
    if not callable(fn):
        raise ArgumentTypeError(f"fn is {tensors.describe(fn)}. Pass a factory itself, such as paddle.zeros.")
    target, args, kwargs = split_target(args, kwargs)
    factory = read_factory_call(fn, args, kwargs)
    if factory is None:
        return shard_result_of(lambda: fn(*args, **kwargs), target.mesh, target.layout)
    return _make(factory, target.layout(factory.shape))


class Target(NamedTuple):
    """Where a tensor of a shape that is not known yet will go."""

    mesh: Mesh
    placements: Placements
    dist_attr: DistAttr | None = None

    def layout(self, shape: Shape) -> Layout:
        if self.dist_attr is not None:
            self.dist_attr.require_ndim(shape)
        return convert.layout_from(shape, self.mesh, self.placements)


def split_target(
    args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Target, tuple[Any, ...], dict[str, Any]]:
    """The target that the arguments start with or name, and the rest of them, which are the factory's."""
    rest, named = list(args), dict(kwargs)

    def take(name: str) -> Any:
        if name in named:
            return named.pop(name)
        if rest:
            return rest.pop(0)
        raise ArgumentTypeError(f"`{name}` is missing. After fn, pass a mesh and placements, or a dist_attr.")

    if "dist_attr" in named or (rest and "mesh" not in named and is_dist_attr(rest[0])):
        attr = as_dist_attr(take("dist_attr"))
        target = Target(attr.mesh, attr.placements, attr)
    else:
        target = Target(convert.as_mesh(take("mesh")), convert.as_placements(take("placements")))
    return target, tuple(rest), named


def _make(factory: FactoryCall, layout: Layout) -> paddle.Tensor:
    spec, formula, key = tensors.spec_for(layout), factory.formula, 0
    result = spec.allocate(factory.dtype, factory.device)
    if formula is not None and formula.is_random:
        # The ranks meet anyway, so one that asks for something else is found out.
        call = f"dtensor_from_fn({formula}, {factory.dtype}, {list(layout.shape)}, {list(layout.placements)})"
        (key,) = kernels.agree([factory.seed or kernels.draw_key()], layout.mesh, call)
    if formula is not None and spec.box is not None:
        kernels.fill(spec.unwrap(result), layout, formula, key)
    result.stop_gradient = not factory.requires_grad
    return result
