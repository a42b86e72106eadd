"""Gradients at the boundary. A DistTensor's gradient is a global value, laid out as `Layout.reduced`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import paddle

from .. import dtypes
from ..comm.agreement import Piece, check_replicas
from ..comm.transfer import reduce_over, transfer
from ..errors import GradientError, LayoutError
from ..layout import Layout, Mesh, Partial, Placements, Shard
from ..layout.placement import without_partials
from ..runtime import devices, memory, tensors
from ..runtime.devices import Device


class LocalMeta(NamedTuple):
    """Enough about a local tensor to stand in for a gradient that never arrived."""

    shape: Sequence[int]
    dtype: np.dtype
    device: Device

    @classmethod
    def of(cls, tensor: paddle.Tensor) -> "LocalMeta":
        return cls(memory.shape_of(tensor), memory.dtype_of(tensor), devices.device_of(tensor))

    def or_zeros(self, gradient: paddle.Tensor | None) -> paddle.Tensor:
        """Zeros keep this rank in its peers' collectives, and Paddle's operators cannot take None."""
        if gradient is not None and memory.has_data(gradient):
            return gradient
        return memory.fill(memory.allocate(*self), 0)


def needs_gradient(tensor: paddle.Tensor) -> bool:
    return not tensor.stop_gradient and paddle.is_grad_enabled()


def is_differentiable(tensor: paddle.Tensor) -> bool:
    return dtypes.is_differentiable(memory.dtype_of(tensor))


def unshared(result: paddle.Tensor, gradient: paddle.Tensor | None) -> paddle.Tensor:
    """`result`, copied if it aliases the gradient that it was made from.

    Paddle overwrites a gradient that no other tensor object refers to, and cannot see through an alias that a
    second consumer, or a retained `.grad`, still needs the values.
    """
    return (
        memory.copy_of(result) if gradient is not None and memory.shares_memory(result, gradient) else result
    )


def refuse_second_derivative(function: str) -> None:
    # Paddle leaves recording on during a backward only under create_graph=True.
    if paddle.is_grad_enabled():
        raise GradientError(
            f"{function}: second derivatives (create_graph=True) through it are not supported. "
            "Take the first derivative inside a local_map, on local tensors that you detach there."
        )


def averaged_over(mesh: Mesh, placements: Placements, function: str) -> int:
    """How many ranks the Partial(avg) axes span. No other reduction but the sum has an exact gradient."""
    count = 1
    for size, placement in zip(mesh.shape, placements, strict=True):
        if isinstance(placement, Partial):
            if not placement.is_linear:
                raise GradientError(
                    f"{function}: a gradient through {placement} cannot be exact. Reduce inside local_map with "
                    "collectives.all_reduce and call the result Replicate, or detach the tensor."
                )
            count *= size if placement.op == "avg" else 1
    return count


def local_gradient(gradient: paddle.Tensor, layout: Layout) -> paddle.Tensor | None:
    """This rank's box of the gradient of a tensor of `layout`, in whatever form the gradient arrived."""
    spec, wanted = tensors.spec_or_none(gradient), layout.reduced
    if spec is None:
        return transfer(gradient, layout.replicated, wanted, memory.dtype_of(gradient))
    if spec.layout is wanted and spec.box is not None:
        return spec.unwrap(gradient)
    return transfer(spec.unwrap(gradient), spec.layout, wanted, memory.dtype_of(gradient))


class GradientRule(NamedTuple):
    """How the ranks' local gradients for one tensor make up its global gradient."""

    mesh: Mesh
    reductions: dict[int, str]
    own_partials: Placements
    own: Placements

    @classmethod
    def of(cls, mesh: Mesh, own: Placements, label: Placements) -> "GradientRule":
        """For a tensor placed as `own`, whose local gradients are placed as `label`."""
        reductions, own_partials = {}, list(label)
        for axis, (ours, told) in enumerate(zip(own, label, strict=True)):
            if ours != told and (isinstance(ours, Shard) or isinstance(told, Shard)):
                raise LayoutError(
                    f"the gradient is labelled {list(label)}, but a local gradient has the shape of its piece of "
                    f"{list(own)}. Keep each Shard, and choose only between Replicate and Partial."
                )
            if ours != told and isinstance(told, Partial):
                reductions[axis] = told.op
                own_partials[axis] = Partial() if told.is_linear else told
        return cls(mesh, reductions, tuple(own_partials), own)

    def apply(self, local: paddle.Tensor, function: str) -> paddle.Tensor:
        # Each addend of a Partial tensor sees the whole gradient, or 1/n of it under avg.
        factor = averaged_over(self.mesh, self.own_partials, function)
        return memory.scaled(reduce_over(local, self.mesh, self.reductions), factor, 1)

    def check(self, local: paddle.Tensor, name: str, function: str, remedy: str) -> None:
        """Compare the replicas of what `apply` gave."""
        piece = Piece(f"{function}: the gradient{name and ' of ' + name}", local, without_partials(self.own))
        check_replicas(self.mesh, [piece], f"the backward of {name or 'a tensor'} in {function}", remedy)
