"""DistTensors described the way static programs describe them: by a mesh axis per tensor dim."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import paddle
from paddle.base import core

from ..eager.assigning import dtype_of_whole
from ..eager.boundary import from_piece
from ..errors import ArgumentError, ArgumentTypeError, DTensorError, LayoutError
from ..layout import REPLICATE, Mesh, Partial, Placement, Placements, Shard
from ..runtime import convert, devices, memory, tensors
from ..runtime.modes import in_any_mode

_REQUIRED_KEYS = ("process_shape", "process_group", "dims_mapping")


class DistAttr(NamedTuple):
    mesh: Mesh
    placements: Placements
    ndim: int

    def require_ndim(self, shape: Sequence[int]) -> None:
        if len(shape) != self.ndim:
            raise LayoutError(
                f"the dist_attr describes {self.ndim} dims, but the tensor has shape {list(shape)}. "
                "Give one sharding spec per tensor dim: a mesh axis, or None (-1 in a dims_mapping)."
            )


def is_dist_attr(value: Any) -> bool:
    return isinstance(value, core.TensorDistAttr | Mapping)


def as_dist_attr(dist_attr: Any) -> DistAttr:
    """Read a `paddle.distributed.DistAttr`, or the dict that a `.pdattr` file holds for one tensor."""
    if isinstance(dist_attr, core.TensorDistAttr):
        mesh = convert.as_mesh(dist_attr.process_mesh)
        mapping = getattr(dist_attr, "multi_dims_mapping", None) or dist_attr.dims_mapping
        partial_axes = dist_attr._partial_dims()
    elif isinstance(dist_attr, Mapping) and all(key in dist_attr for key in _REQUIRED_KEYS):
        shape, ranks = (convert.as_shape(dist_attr[key]) for key in _REQUIRED_KEYS[:2])
        mesh, mapping, partial_axes = (
            Mesh.of(shape, ranks, dist_attr.get("dim_names")),
            dist_attr["dims_mapping"],
            (),
        )
    else:
        raise ArgumentTypeError(
            f"the dist_attr is {dist_attr!r}. Pass a paddle.distributed.DistAttr, or a dict with the keys "
            f"{', '.join(_REQUIRED_KEYS)}."
        )
    placements: list[Placement] = [
        Partial() if axis in partial_axes else REPLICATE for axis in range(len(mesh.shape))
    ]
    for dim, entry in enumerate(mapping):
        axes = convert.as_shape(entry if isinstance(entry, list | tuple) else [entry])
        for order, axis in enumerate(axis for axis in axes if axis != -1):
            if not 0 <= axis < len(placements) or placements[axis] != REPLICATE:
                raise LayoutError(
                    f"the dims_mapping {list(mapping)} names mesh axis {axis} twice, or one that {mesh} lacks. "
                    "Use each axis at most once, and -1 for a dim that is not sharded."
                )
            placements[axis] = Shard(dim, order)
    return DistAttr(mesh, tuple(placements), len(mapping))


@in_any_mode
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
    return _build(local_tensor, as_dist_attr(dist_attr), shape, "")


@in_any_mode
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
        try:
            built[key] = _build(local_state_dict[key], as_dist_attr(dist_attrs[key]), None, repr(key))
        except DTensorError as error:
            raise error if repr(key) in str(error) else type(error)(f"in {key!r}, {error}") from None
    return {key: built[key] for key in local_state_dict}


def _build(value: Any, attr: DistAttr, shape: Sequence[int] | None, name: str) -> paddle.Tensor:
    local = value
    if not isinstance(value, paddle.Tensor):
        array = convert.as_array(value)
        local = memory.allocate(array.shape, dtype_of_whole(array), devices.current())
        memory.write_array(local, array)
    if tensors.is_dense(local):
        attr.require_ndim(memory.shape_of(local))
    return from_piece(local, attr.mesh, attr.placements, shape, None, name)
