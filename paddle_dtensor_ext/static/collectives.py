"""The collectives in a program. Their sizes are planned when it is built, and steps run them as dygraph mode does."""

from collections.abc import Sequence
from typing import Any, ClassVar

import paddle

from .. import dtypes
from ..comm import control
from ..eager.gradients import needs_gradient
from ..errors import UnsupportedError
from ..layout import Mesh, Shape
from ..mapping import collectives as kinds
from ..mapping import scope
from ..mapping.axis_group import NO_TENSOR, Axis, AxisGroup
from ..mapping.scope import Scope
from ..runtime import introspection, world
from . import moves, programs, steps, values
from .steps import Step, StepResult
from .values import Value


class TracedScope(Scope):
    """A rank outside the mesh traces the function as the first rank would, to learn what it returns."""

    operands: ClassVar[Any] = values
    block: Any  # the one that the token lives in
    is_outside_mesh: bool

    def met_dist_tensor(self, error: Exception) -> bool:
        """In a program, making the dense operand distributed may be what failed."""
        return super().met_dist_tensor(error) or introspection.is_mixed_operands_error(error)


class TracedAxisGroup(AxisGroup):
    @classmethod
    def along(cls, axis: Axis, mesh: Mesh | None, x: Any = NO_TENSOR, *, varies: bool = True) -> AxisGroup:
        return super().along(axis, None if _is_outside_mesh(scope.current.get()) else mesh, x, varies=varies)

    @staticmethod
    def require_local(x: Any, running: Scope | None) -> None:
        programs.require_distributed_pir()
        if running is not None and values.is_dist(x):
            raise scope.closed_over_error("the input")
        values.require_dense(x)

    @property
    def _is_alone(self) -> bool:
        return len(self.ranks) == 1 or world.is_single_process() or _is_outside_mesh(self.running)

    @property
    def _mesh(self) -> Mesh | None:
        return None if self.running is None or _is_outside_mesh(self.running) else self.running.mesh

    def share(
        self, x: Value, settings: Sequence[int], sizes: Sequence[int]
    ) -> tuple[list[Shape], list[list[int]]]:
        rows = [[x.shape, sizes]] * len(self.ranks)
        if not self._is_alone:
            purpose = (
                f"planning a collective of a {x.ndim}-d {values.dtype_of(x)} value, with {list(settings)}"
            )
            rows = control.exchange("tensors", self.ranks, [list(x.shape), list(sizes)], purpose=purpose)
        return [tuple(shape) for shape, _ in rows], [list(row) for _, row in rows]

    def check_alike(self, x: Value, call: str) -> None:
        """Always, since it is paid once, when the program is built."""
        if not self._is_alone:
            control.meet("tensors", self.ranks, purpose=f"{call} of {values.dtype_of(x)} {list(x.shape)}")

    def run(self, x: Value, collective: kinds.Collective) -> Value:
        running = self.running
        if running is not None and running.is_manual and needs_gradient(x):
            raise scope.manual_mode_error()
        if len(self.ranks) == 1:
            is_unsent = isinstance(collective, kinds.Permute) and collective.source is None
            return paddle.zeros_like(x) if is_unsent else paddle.assign(x)
        is_chained = (
            running is not None and not running.is_manual and dtypes.is_differentiable(values.dtype_of(x))
        )
        # A token cannot leave the branch or the loop that makes it.
        is_chained = is_chained and getattr(running, "block", None) is values.current_block()
        result, token = steps.append(
            self._forward(collective),
            x,
            self._shape_after(collective, tuple(x.shape)),
            self._mesh,
            after=running.token if running and is_chained else None,
        )
        if running is not None and is_chained and not token.stop_gradient:
            running.token = token
        return result

    def _forward(self, collective: kinds.Collective) -> Step:
        name, mesh = collective.name, self._mesh
        is_extreme = getattr(collective, "op", "") in ("max", "min")
        peers = () if self._is_alone else self.ranks

        def transposed(gradient: paddle.Tensor, x: paddle.Tensor) -> paddle.Tensor:
            return collective.transpose(x, collective.forward(x) if is_extreme else x)(gradient)

        def backward(x: Value, gradient: Value, token: Value) -> StepResult:
            gradient, token = moves.dense_gradient(gradient, token, name)
            step = Step(name, transposed, peers=peers, purpose=f"the backward of {name}")
            saved = x if is_extreme or isinstance(collective, kinds.Permute) else None
            return steps.append(step, gradient, tuple(x.shape), mesh, after=token, saved=saved)

        return Step(name, lambda x, _: collective.forward(x), backward, peers, name)

    def _shape_after(self, collective: kinds.Collective, shape: Shape) -> Shape:
        result = list(shape)
        if isinstance(collective, kinds.AllGather):
            result[collective.dim] = sum(collective.sizes)
        elif isinstance(collective, kinds.ReduceScatter):
            result[collective.dim] = collective.sizes[self.index]
        elif isinstance(collective, kinds.AllToAll):
            result[collective.split_dim] = collective.send_sizes[self.index]
            result[collective.concat_dim] = sum(collective.receive_sizes)
        elif isinstance(collective, kinds.Permute):
            if -1 in shape or -1 in collective.shape:
                raise UnsupportedError(
                    f"a value of shape {list(shape)} has a dynamic dim, so the rank that receives it cannot be "
                    "told its size when the program is built. Give every dim a size."
                )
            return collective.shape
        return tuple(result)


def _is_outside_mesh(running: Scope | None) -> bool:
    return isinstance(running, TracedScope) and running.is_outside_mesh
