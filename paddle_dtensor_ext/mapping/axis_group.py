"""The ranks along a mesh axis, and running a collective on them inside the autograd graph."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import paddle

from ..comm import control
from ..comm.transport import current_transport
from ..eager.gradients import LocalMeta, is_differentiable, needs_gradient, refuse_second_derivative
from ..errors import ArgumentError, LayoutError
from ..layout import Mesh, Shape
from ..runtime import convert, memory, tensors, world
from ..runtime.autograd import Node, without_data
from . import graph, scope
from .collectives import Collective
from .scope import Scope

Axis = int | str | Sequence[int | str]
_MAX_DIMS, _MAX_LOOSE_INPUTS = 9, 4096
NO_TENSOR: Any = object()
_ALIKE = "Every rank must make the same reductions, on tensors of one shape and dtype."
# By their ranks, how many reductions were called outside any mapped function, and what they took.
_loose_calls: dict[tuple[int, ...], int] = {}
_loose_inputs: dict[tuple[int, ...], set[Any]] = {}
os.register_at_fork(after_in_child=_loose_calls.clear)
os.register_at_fork(after_in_child=_loose_inputs.clear)


class AxisGroup(NamedTuple):
    """`shape` has the sizes of the axes that the group spans."""

    ranks: tuple[int, ...]
    shape: Shape
    running: Scope | None

    @classmethod
    def along(cls, axis: Axis, mesh: Mesh | None, x: Any = NO_TENSOR, *, varies: bool = True) -> "AxisGroup":
        running, rank = scope.current.get(), world.rank()
        if x is not NO_TENSOR:
            cls.require_local(x, running)
        if running is not None and running.mesh is None:
            return cls((rank,), (1,), None)
        chosen = running.mesh if running is not None and mesh is None else mesh
        if chosen is None:
            raise ArgumentError(
                "no mapped function is running, so the mesh is unknown. Call it inside local_map; "
                "in a backward or under recompute, pass mesh=."
            )
        axes = chosen.axes(axis)
        if rank not in chosen:
            raise LayoutError(f"rank {rank} is not in {chosen}. Call it on that mesh's ranks only.")
        if running is not None and running.mesh is not None:
            if not chosen.same_grid(running.mesh):
                raise LayoutError(f"the function runs on {running.mesh}, not on {chosen}. Leave mesh= out.")
            if varies:
                running.varying_axes = running.varying_axes.union(axes)
        return cls(chosen.ranks_along(rank, axes), tuple(chosen.shape[each] for each in axes), running)

    @staticmethod
    def require_local(x: Any, running: Scope | None) -> None:
        if running is not None and tensors.is_dist(x):
            raise scope.closed_over_error("the input")
        tensors.require_dense(x)

    @property
    def index(self) -> int:  # type: ignore[override]
        return self.ranks.index(world.rank())

    def share(
        self, x: paddle.Tensor, settings: Sequence[int], sizes: Sequence[int]
    ) -> tuple[list[Shape], list[list[int]]]:
        """Every rank's shape and `sizes`. The ranks must agree on the dtype, the ndim and `settings`."""
        shape = memory.shape_of(x)
        common = [convert.DTYPE_CODES[memory.dtype_of(x)], len(shape), *settings]
        padded = [*shape, *[0] * (_MAX_DIMS - len(shape))]
        rows = current_transport().share_integers([*common, *padded, *sizes], self.ranks)
        for rank, row in zip(self.ranks, rows, strict=True):
            if row[: len(common)] != rows[0][: len(common)]:
                first, other = (
                    f"{each[1]}-d {convert.DTYPES_BY_CODE.get(each[0])}" for each in (rows[0], row)
                )
                raise LayoutError(
                    f"rank {self.ranks[0]} passed a {first} tensor and rank {rank} a {other} one. "
                    "Every rank must pass the same dtype, number of dims and other arguments."
                )
        rows = [row[len(common) :] for row in rows]
        return [tuple(row[: len(shape)]) for row in rows], [row[_MAX_DIMS:] for row in rows]

    def share_shapes(self, x: paddle.Tensor, settings: Sequence[int]) -> list[Shape]:
        return self.share(x, settings, ())[0]

    def sizes_to_join(self, shapes: Sequence[Shape], dim: int) -> list[int]:
        for rank, shape in zip(self.ranks, shapes, strict=True):
            if shape[:dim] + shape[dim + 1 :] != shapes[0][:dim] + shapes[0][dim + 1 :]:
                raise LayoutError(
                    f"a piece of shape {list(shapes[0])} from rank {self.ranks[0]} and one of shape {list(shape)} "
                    f"from rank {rank} cannot be joined along dim {dim}. They must agree in every other dim."
                )
        return [shape[dim] for shape in shapes]

    def check_alike(self, x: paddle.Tensor, call: str) -> None:
        """A reduction sends no sizes ahead, so they are compared when they change.

        They were equal before. So if they change on some ranks only, those wait in vain, and rightly raise.
        """
        taken = call, memory.dtype_of(x), memory.shape_of(x)
        if (running := self.running) is None:
            count = _loose_calls[self.ranks] = _loose_calls.get(self.ranks, 0) + 1
            known = _loose_inputs.setdefault(self.ranks, set())
            is_due = not count & (count - 1) or taken not in known
            if len(known) >= _MAX_LOOSE_INPUTS:
                known.clear()
            known.add(taken)
        else:
            count = running.reductions[self.ranks] = running.reductions.get(self.ranks, 0) + 1
            last = running.history.reductions
            is_due = running.check or running.is_dynamic or last.get((self.ranks, count)) != taken
            last[self.ranks, count] = taken
        if is_due:
            purpose = f"{call} of {memory.dtype_of(x)} {list(x.shape)}"
            control.meet("tensors", self.ranks, purpose=purpose, hint=_ALIKE)

    def run(self, x: paddle.Tensor, collective: Collective) -> paddle.Tensor:
        running = self.running
        if running is not None:
            running.has_communicated = True
        if running is not None and running.is_manual:
            if needs_gradient(x):
                raise scope.manual_mode_error()
        elif (
            running is not None
            and running.token is not None
            and paddle.is_grad_enabled()
            and is_differentiable(x)
        ):
            # Recorded even if this rank's input needs no gradient: another rank's may, and waits for this one.
            result, running.token = _CollectiveNode.record(x, running.token, collective)
            running.collectives += ((without_data(x), running.token),)
            return result
        return _CollectiveNode.record(x, None, collective)[0] if needs_gradient(x) else collective.forward(x)


class _CollectiveNode(Node):
    @staticmethod
    def forward(ctx: Any, x: paddle.Tensor, token: paddle.Tensor | None, collective: Collective) -> Any:
        ctx.set_materialize_grads(False)
        result = collective.forward(x)
        ctx.transpose = collective.transpose(x, result)
        ctx.meta, ctx.has_token, ctx.is_wanted = LocalMeta.of(result), token is not None, not x.stop_gradient
        return result, graph.new_token()

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor | None, _: None) -> Any:
        refuse_second_derivative("a collective")
        result = ctx.transpose(ctx.meta.or_zeros(gradient))
        result = result if ctx.is_wanted else None
        return (result, None) if ctx.has_token else result
