"""Creating DistTensors shard by shard."""

from collections.abc import Callable, Sequence
from typing import Any

import paddle

from ..eager import from_callback, from_fn, sharding
from ..errors import ArgumentTypeError
from ..layout import Sharding
from ..runtime import convert, devices, tensors
from ..runtime.modes import entry_point
from ..static import creation as static
from .dispatch import by_mode
from .dist_attr import as_sharding, is_dist_attr


@entry_point
def shard_tensor(
    data: Any,
    mesh: Any,
    placements: Sequence[Any],
    dtype: Any = None,
    place: Any = None,
    stop_gradient: bool | None = None,
) -> paddle.Tensor:
    """A DistTensor whose global value is `data`. It copies this rank's box only, and communicates nothing.

    A parameter gives a new parameter named `<name>.dist`, and a lazy one stays lazy. Any other tensor that
    needs a gradient gets it, whole. A DistTensor is resharded, which does communicate.

    >>> mesh = dist.ProcessMesh([0, 1], dim_names=["x"])
    >>> rows = dtx.shard_tensor(np.arange(6).reshape(3, 2), mesh, [dist.Shard(0)])
    >>> dtx.dtensor_to_local(rows).tolist()
    [[0, 1], [2, 3]]
    """
    mesh, placed = convert.as_mesh(mesh), convert.as_placements(placements)
    dtype = None if dtype is None else convert.as_dtype(dtype)
    device = None if place is None else devices.as_device(place)
    return by_mode(sharding.shard_tensor, static.shard_tensor)(
        data, mesh, placed, dtype, device, stop_gradient
    )


@entry_point
def dtensor_from_fn(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> paddle.Tensor:
    """`fn(*args, **kwargs)` as a DistTensor. First give `mesh` and `placements`, or else a `dist_attr`.

    For Paddle's factories (`zeros`, `full`, `arange`, `rand`, `normal` and their kin) each rank makes only its
    shard. Random values depend on `paddle.seed` and never on the mesh, whose ranks exchange one key. Any other
    callable runs whole on every rank; where results differ, the lowest rank's is sent to the others.

    The factories are `zeros`, `ones`, `full`, `empty` and their `_like` forms; `arange`, `linspace`, `logspace` and
    `eye`; `rand`, `randn`, `standard_normal`, `uniform`, `normal` and `randint`; and a `functools.partial` of any.
    Another callable warns once if its result is 64 MiB or more.

    >>> mesh = dist.ProcessMesh([0, 1], dim_names=["x"])
    >>> rows = dtx.dtensor_from_fn(paddle.eye, mesh, [dist.Shard(0)], 3, dtype="int64")
    >>> dtx.dtensor_to_local(rows).tolist()
    [[1, 0, 0], [0, 1, 0]]
    """
    if not callable(fn):
        raise ArgumentTypeError(f"fn is {tensors.describe(fn)}. Pass a factory itself, such as paddle.zeros.")
    rest = list(args)

    def take(name: str) -> Any:
        if name in kwargs:
            return kwargs.pop(name)
        if rest:
            return rest.pop(0)
        raise ArgumentTypeError(f"`{name}` is missing. After fn, pass a mesh and placements, or a dist_attr.")

    if "dist_attr" in kwargs or (rest and "mesh" not in kwargs and is_dist_attr(rest[0])):
        target = as_sharding(take("dist_attr"))
    else:
        target = Sharding(convert.as_mesh(take("mesh")), convert.as_placements(take("placements")))
    return by_mode(from_fn.from_fn, static.from_fn)(fn, target, rest, kwargs)


@entry_point
def dtensor_from_callback(
    callback: Callable[[tuple[slice, ...]], Any],
    shape: Sequence[int],
    mesh: Any,
    placements: Sequence[Any],
    *,
    dtype: Any = None,
) -> paddle.Tensor:
    """A DistTensor whose shard is a copy of `callback(slices)`: that box of the value, as an array or a tensor.

    Without `dtype` the mesh's ranks compare their dtypes, and one rank's error is raised on all. With it, each
    checks its own and nothing is communicated. A rank outside the mesh does not call `callback`.

    Under a `split_factor` of k it is called k times, once for each chunk.

    >>> mesh = dist.ProcessMesh([0, 1], dim_names=["x"])
    >>> stored = np.arange(8).reshape(2, 4)
    >>> columns = dtx.dtensor_from_callback(lambda slices: stored[slices], [2, 4], mesh, [dist.Shard(1)])
    >>> dtx.dtensor_to_local(columns).tolist()
    [[0, 1], [4, 5]]
    """
    if not callable(callback):
        raise ArgumentTypeError(f"the callback is {tensors.describe(callback)}. Pass a function of slices.")
    layout = convert.as_layout(shape, mesh, placements)
    dtype = None if dtype is None else convert.as_dtype(dtype)
    return by_mode(from_callback.from_callback, static.from_callback)(callback, layout, dtype)
