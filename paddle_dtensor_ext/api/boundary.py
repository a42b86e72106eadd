"""Crossing between local tensors and DistTensors, and between layouts."""

from collections.abc import Sequence
from typing import Any

import paddle

from ..eager import assigning, resharding
from ..eager import boundary as eager
from ..mapping import scope
from ..runtime import convert, tensors, world
from ..runtime.modes import eager_entry_point, entry_point
from ..static import boundary as static
from .dispatch import by_operand


@entry_point
def dtensor_from_local(
    local_tensor: paddle.Tensor,
    mesh: Any,
    placements: Sequence[Any],
    *,
    shape: Sequence[int] | None = None,
    check: bool | None = None,
) -> paddle.Tensor:
    """The DistTensor of which `local_tensor` is this rank's piece. It aliases the piece, and is differentiable.

    Without `shape`, the ranks of a sharded tensor exchange their shapes and dtypes, on the host. With it,
    nothing is communicated. `check=True` also compares the values of replicas.

    An array or a strided view is copied. The piece's gradient is its slice for Shard, the whole for Replicate and
    Partial(sum), and 1/n of the whole for Partial(avg) over n ranks.

    >>> mesh = dist.ProcessMesh([0, 1], dim_names=["x"])
    >>> list(dtx.dtensor_from_local(paddle.ones([3, 4]), mesh, [dist.Shard(0)], shape=[5, 4]).shape)
    [5, 4]
    """
    mesh, placed = convert.as_mesh(mesh), convert.as_placements(placements)
    check = world.checks_replicas(check)
    return by_operand(eager.from_local, static.from_local, local_tensor, mesh, placed, shape, check)


@entry_point
def dtensor_to_local(
    dist_tensor: paddle.Tensor, mesh: Any = None, placements: Sequence[Any] | None = None
) -> paddle.Tensor:
    """This rank's piece as a dense tensor. It aliases the piece, communicates nothing, and is differentiable.

    `placements` says how the local gradients are placed, if not as the tensor is: Partial() for a replicated
    weight that each rank applies to its own rows. `mesh`, if given, must be the tensor's.

    A write to the piece changes the DistTensor, without its graph knowing.

    >>> mesh = dist.ProcessMesh([0, 1], dim_names=["x"])
    >>> dtx.dtensor_to_local(dtx.shard_tensor(np.arange(5), mesh, [dist.Shard(0)])).tolist()
    [0, 1, 2]
    """
    scope.refuse_closed_over(dist_tensor)
    mesh = None if mesh is None else convert.as_mesh(mesh)
    label = None if placements is None else convert.as_placements(placements)
    return by_operand(eager.to_local, static.to_local, dist_tensor, mesh, label)


@entry_point
def full_tensor(dist_tensor: paddle.Tensor) -> paddle.Tensor:
    """A dense copy of the whole value, on every rank of the mesh, each of which calls it. Differentiable.

    Its gradient is sliced, never summed.

    >>> mesh = dist.ProcessMesh([0], dim_names=["x"])
    >>> dtx.full_tensor(dtx.shard_tensor(np.arange(3), mesh, [dist.Shard(0)])).tolist()
    [0, 1, 2]
    """
    scope.refuse_closed_over(dist_tensor)
    return by_operand(eager.full_tensor, static.full_tensor, dist_tensor)


@entry_point
def reshard(dist_tensor: paddle.Tensor, mesh: Any, placements: Sequence[Any]) -> paddle.Tensor:
    """The same value on `mesh` with `placements`. Differentiable; it may alias if nothing moves.

    Every rank of the two meshes calls it, and receives only the boxes that it lacks.

    It uses one collective where one fits, and sums half types in float32. The result is new if a gradient is
    needed.

    >>> mesh = dist.ProcessMesh([0, 1], dim_names=["x"])
    >>> whole = dtx.shard_tensor(np.arange(4), mesh, [dist.Replicate()])
    >>> dtx.dtensor_to_local(dtx.reshard(whole, mesh, [dist.Shard(0)])).tolist()
    [0, 1]
    """
    mesh, placed = convert.as_mesh(mesh), convert.as_placements(placements)
    return by_operand(resharding.reshard, static.reshard, dist_tensor, mesh, placed)


@eager_entry_point
def set_value(dist_tensor: paddle.Tensor, value: Any) -> None:
    """Copy the global `value` into `dist_tensor`, in place. The target keeps its layout.

    An array or a dense tensor is read only at this rank's box, and nothing is communicated. A DistTensor in
    any layout is resharded, so every rank of both meshes calls this. Shape and dtype must be the target's.

    Python numbers take the target's dtype, and a uint16 array stands for bfloat16, as in Paddle. A backward that
    saved the old values raises. A parameter's master weights follow, and its pending initializer is cancelled.

    >>> mesh = dist.ProcessMesh([0, 1], dim_names=["x"])
    >>> weight = dtx.shard_tensor(np.zeros(4, "float32"), mesh, [dist.Shard(0)])
    >>> dtx.set_value(weight, np.arange(4, dtype="float32"))
    >>> dtx.dtensor_to_local(weight).tolist()
    [0.0, 1.0]
    """
    assigning.set_value(dist_tensor, value)


@eager_entry_point
def get_tensor(dist_tensor: paddle.Tensor) -> Any:
    """A handle that keeps `dist_tensor` alive. Its methods neither copy nor communicate.

    `set(source)` aliases the storage of another handle's tensor, whose layout and dtype must be the same.
    `_share_data_with(source)` aliases it and adopts its layout and dtype. `numel()` counts this rank's elements.

    After `set`, a backward that saved the old values raises. After `_share_data_with` it does not, since Paddle's
    sharding code swaps storage between the two passes on purpose.

    >>> mesh = dist.ProcessMesh([0, 1], dim_names=["x"])
    >>> target, source = (dtx.shard_tensor(np.full(3, n), mesh, [dist.Shard(0)]) for n in (0, 7))
    >>> dtx.get_tensor(target).set(dtx.get_tensor(source))
    >>> dtx.dtensor_to_local(target).tolist(), dtx.get_tensor(target).numel()
    ([7, 7], 2)
    """
    tensors.spec_of(dist_tensor)
    return assigning.handle_of(dist_tensor)
