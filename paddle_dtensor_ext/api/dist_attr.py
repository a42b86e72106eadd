"""DistTensors described the way static programs describe them: by a mesh axis per tensor dim."""

from collections.abc import Mapping, Sequence
from typing import Any

import paddle
from paddle.base import core

from ..eager.boundary import from_local
from ..errors import ArgumentError, ArgumentTypeError, about
from ..layout import Mesh, Shape, Sharding
from ..runtime import convert, memory, tensors, world
from ..runtime.modes import eager_entry_point

_REQUIRED_KEYS = ("process_shape", "process_group", "dims_mapping")


def is_dist_attr(value: Any) -> bool:
    return isinstance(value, core.TensorDistAttr | Mapping)


def as_sharding(dist_attr: Any) -> Sharding:
    """Read a `paddle.distributed.DistAttr`, or the dict that a `.pdattr` file holds for one tensor."""
    if isinstance(dist_attr, core.TensorDistAttr):
        mesh = convert.as_mesh(dist_attr.process_mesh)
        mapping = getattr(dist_attr, "multi_dims_mapping", None) or dist_attr.dims_mapping
        partials = dict.fromkeys(dist_attr._partial_dims(), core.ReduceType.kRedSum)
    elif isinstance(dist_attr, Mapping) and all(key in dist_attr for key in _REQUIRED_KEYS):
        shape, ranks = (convert.as_shape(dist_attr[key]) for key in _REQUIRED_KEYS[:2])
        mesh = Mesh.of(shape, ranks, dist_attr.get("dim_names"))
        mapping, partials = dist_attr["dims_mapping"], {}
    else:
        raise ArgumentTypeError(
            f"the dist_attr is {dist_attr!r}. Pass a paddle.distributed.DistAttr, or a dict with the keys "
            f"{', '.join(_REQUIRED_KEYS)}."
        )
    return Sharding(mesh, convert.from_dims_mapping(mesh, mapping, partials), len(mapping))


@eager_entry_point
def build_distributed_tensor(
    local_tensor: Any, dist_attr: Any, *, shape: Sequence[int] | None = None
) -> paddle.Tensor:
    """The DistTensor of which `local_tensor` is this rank's piece. A tensor is aliased, an array copied.

    `dist_attr` is a `paddle.distributed.DistAttr`, or a dict with `process_shape`, `process_group`,
    `dims_mapping` and optionally `dim_names`. It communicates as `dtensor_from_local` does.

    >>> attr = {"process_shape": [2], "process_group": [0, 1], "dims_mapping": [-1, 0]}
    >>> list(dtx.build_distributed_tensor(np.ones((3, 2)), attr).shape)
    [3, 4]
    """
    shape = None if shape is None else convert.as_shape(shape)
    return _build(local_tensor, as_sharding(dist_attr), shape, "a local tensor")


@eager_entry_point
def build_distributed_state_dict(
    local_state_dict: Mapping[str, Any], dist_attrs: Mapping[str, Any]
) -> dict[str, paddle.Tensor]:
    """`build_distributed_tensor` for each entry, with the dist_attr of the same key.

    >>> attr = {"process_shape": [2], "process_group": [0, 1], "dims_mapping": [0]}
    >>> list(dtx.build_distributed_state_dict({"bias": np.ones(3)}, {"bias": attr})["bias"].shape)
    [6]
    """
    if not isinstance(local_state_dict, Mapping) or not isinstance(dist_attrs, Mapping):
        raise ArgumentTypeError("pass two dicts with the same keys: the local tensors, and their dist_attrs.")
    if missing := [key for key in local_state_dict if key not in dist_attrs]:
        raise ArgumentError(f"dist_attrs has no entry for {missing}. Add them, or leave those tensors out.")
    built = {}
    # Sorted, so that ranks whose dicts are ordered differently still exchange shapes in step.
    for key in sorted(local_state_dict, key=str):
        with about(repr(key)):
            built[key] = _build(local_state_dict[key], as_sharding(dist_attrs[key]), None, repr(key))
    return {key: built[key] for key in local_state_dict}


def _build(value: Any, sharding: Sharding, shape: Shape | None, name: str) -> paddle.Tensor:
    local = value if isinstance(value, paddle.Tensor) else memory.from_array(convert.as_array(value))
    if tensors.is_dense(local):
        sharding.with_shape(memory.shape_of(local))  # refuses another number of dims
    return from_local(local, sharding.mesh, sharding.placements, shape, world.checks_replicas(None), name)
