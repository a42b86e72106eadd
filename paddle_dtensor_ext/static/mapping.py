"""One call of a mapped function, traced into a program."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import paddle

from .. import dtypes
from ..comm import control, replicas
from ..comm.agreement import Piece
from ..eager.gradients import GradientRule, needs_gradient
from ..errors import ArgumentTypeError, UnsupportedError, about
from ..layout import REPLICATE, Layout, Mesh
from ..layout.placement import is_sharded, varying_axes
from ..mapping import first_calls, scope, trees
from ..mapping.gradient_rule import (
    InputGradient,
    input_rule,
    output_shares,
    refuse_stock_calls,
    remedy_for,
    unplaced_input_error,
)
from ..mapping.options import Options
from ..mapping.plans import CallPlan, Input, Output
from ..mapping.results import check_outputs
from ..mapping.scope import closed_over_error
from ..runtime import devices, world
from . import crossing, programs, steps, values
from .boundary import reshard
from .collectives import TracedScope
from .lowering import stock_collectives
from .values import Operation, Value


class _Spec(NamedTuple):
    """What a plan, and `local_box`, need of a distributed value."""

    layout: Layout
    is_placeholder: bool = False


def trace(
    func: Callable[..., Any], identity: Hashable, options: Options, args: Any, kwargs: dict[str, Any]
) -> Any:
    # With dense arguments too: paddle.jit.to_static and legacy programs make a DistTensor look dense.
    programs.require_distributed_pir()
    leaves: list[Any] = []
    positional, keywords = trees.flatten(args, leaves), trees.flatten(kwargs, leaves)
    assert positional is not None and keywords is not None
    leaves = list(map(values.captured, leaves))
    if any(isinstance(leaf, paddle.Tensor) for leaf in leaves):
        raise ArgumentTypeError(
            "an argument is a concrete tensor, but a program is being built. Make it a value of the program with "
            "shard_tensor, or call paddle.disable_static() first."
        )
    plan = CallPlan(func, options, positional, keywords, _specs(leaves))
    if plan.mesh is None:
        return scope.run_dense(programs.converted(func), *trees.rebuild((args, kwargs), iter(leaves)))
    return _Call(plan, plan.mesh, options).trace(func, args, kwargs, leaves)


def _specs(leaves: Sequence[Any]) -> list[Any]:
    return [layout and _Spec(layout) for layout in map(values.layout_or_none, leaves)]


def _count_stock_calls(ops: Sequence[Operation]) -> int:
    return sum(map(stock_collectives.communicates, values.ops_in(ops)))


class _Call:
    def __init__(self, plan: CallPlan, mesh: Mesh, options: Options) -> None:
        self.plan, self.mesh, self.options = plan, mesh, options
        acting = mesh if plan.is_member else replace(mesh, ranks=(world.rank(), *mesh.ranks[1:]))
        self.scope = TracedScope(acting, options.is_manual, options.check, plan.varying_axes)
        self.scope.is_outside_mesh, self.scope.block = not plan.is_member, values.current_block()
        self.stock_calls = 0
        # How many ops the block had when this call's backward began to be built.
        self.backward_start: int | None = None

    def trace(self, func: Callable[..., Any], args: Any, kwargs: Any, leaves: list[Any]) -> Any:
        leaves = [self._arrange(leaf, each) for leaf, each in zip(leaves, self.plan.inputs, strict=True)]
        specs = _specs(leaves)
        pieces = [self._enter(leaf, each) for leaf, each in zip(leaves, self.plan.inputs, strict=True)]
        self.scope.inputs, entered = (pieces, specs), self.scope.token
        self.scope.token = entered if self.plan.is_member else None
        with values.recording_ops() as traced:
            args, kwargs = trees.rebuild((args, kwargs), iter(pieces))
            result = self.scope.run(programs.converted(func), args, kwargs, self.plan.shared_axes)
        self.stock_calls = _count_stock_calls(traced)
        results: list[Any] = []
        outputs = self.plan.outputs(trees.flatten(result, results))
        results = list(map(values.captured, results))
        check_outputs(outputs, results, self.scope)
        self._refuse_closed_over([*pieces, entered], traced)
        layouts = self._layouts(outputs, results, specs)
        if not self.plan.is_member:
            results = self._forget(traced, results, layouts, entered)
        for index, layout in layouts.items():
            self.scope.varying_axes |= varying_axes(layout.placements)
            results[index] = self._leave(results[index], outputs[index].name, layout)
        return trees.rebuild(result, iter(results))

    def _arrange(self, leaf: Any, each: Input) -> Any:
        if each.must_reshard:
            return reshard(leaf, self.mesh, each.placements or (), "local_map")
        if each.placements is not None and all(placement == REPLICATE for placement in each.placements):
            return values.replicated_if_parameter(leaf, self.mesh)
        return leaf

    def _enter(self, leaf: Any, each: Input) -> Any:
        layout = values.layout_or_none(leaf)
        is_tracked = values.is_value(leaf) and needs_gradient(leaf)
        if layout is None and not is_tracked:
            return leaf
        each = each if is_tracked else each._replace(gradient_placements=None)
        gradient = InputGradient.of(each, layout.placements if layout else None, leaf.ndim, self.scope)
        if gradient is None:
            return leaf

        def rule() -> GradientRule:
            since = values.current_ops()[self.backward_start or 0 :]
            refuse_stock_calls(_count_stock_calls(since), self.scope, "backward")
            return input_rule(gradient, self.mesh, self.scope.varying_axes, self.scope.is_manual)

        remedy = remedy_for(self.scope) if self.options.check else None
        after = self.scope.token if is_tracked else None
        piece, token = crossing.to_piece(
            leaf, each.name, self.mesh, rule, "local_map", remedy=remedy, after=after
        )
        self.scope.token = token if is_tracked else self.scope.token
        return piece

    def _refuse_closed_over(self, pieces: Sequence[Any], traced: Sequence[Operation]) -> None:
        """Unlike dygraph's graph, a program shows at no cost what the function closed over."""
        differs = self.mesh.size(sorted(self.scope.varying_axes | self.plan.varying_axes)) > 1
        for value in values.used_from_outside(traced, list(filter(values.is_value, pieces))):
            if value.is_dist():
                raise closed_over_error("a value inside the function")
            if (self.options.check or differs) and not self.options.is_manual and needs_gradient(value):
                raise unplaced_input_error()

    def _layouts(
        self, outputs: Sequence[Output], results: Sequence[Any], specs: Sequence[Any]
    ) -> dict[int, Layout]:
        placed = {
            index: Piece(output.name, value, output.placements)
            for index, (output, value) in enumerate(zip(outputs, results, strict=True))
            if output.placements is not None and values.is_dense(value)
        }
        unknown = [index for index in placed if outputs[index].shape is None]
        ask = self.options.out_shapes != "even" and any(
            is_sharded(placed[index].placements) for index in unknown
        )
        if (
            ask
            and not self.plan.is_member
            and any(spec and values.uneven_axes(spec.layout) for spec in specs)
        ):
            raise UnsupportedError(
                f"rank {world.rank()} is outside {self.mesh}, so it cannot learn the shapes that uneven inputs "
                "lead to, and its program needs them. Pass the global shapes as out_shapes."
            )
        found = crossing.joined_shapes(
            self.mesh,
            lambda: [placed[index] for index in unknown],
            "the shape exchange of a local_map",
            ask=ask,
        )
        shapes = {index: outputs[index].shape or () for index in placed} | dict(
            zip(unknown, found, strict=True)
        )
        layouts = {}
        for index, (name, value, placements) in placed.items():
            with about(name):
                layouts[index] = values.static_layout(shapes[index], self.mesh, placements)
                values.check_piece(layouts[index], value.shape)
        return layouts

    def _forget(
        self,
        traced: Sequence[Operation],
        results: Sequence[Any],
        layouts: dict[int, Layout],
        token: Value | None,
    ) -> list[Any]:
        """Replace what a rank outside the mesh has traced by steps that Paddle knows to be another rank's."""
        self.scope.token = token
        stubs: list[Any] = [None] * len(results)
        for index in layouts:
            step = steps.Step("local_map", backward=lambda x, gradient, token: steps.StepResult(token, token))
            value = results[index]
            stubs[index] = steps.append(
                step, None, tuple(value.shape), self.mesh, dtype=values.dtype_of(value), after=token
            ).value
            stubs[index].stop_gradient = value.stop_gradient or token is None
        for op in reversed(traced):
            op.erase()
        return stubs

    def _leave(self, value: Value, name: str, layout: Layout) -> Value:
        def shares() -> int:
            refuse_stock_calls(self.stock_calls, self.scope, "forward")
            self.backward_start = self.backward_start or len(values.current_ops())
            return output_shares(layout, self.scope)

        # Another rank's output may need a gradient where this one's does not, so the token decides too.
        after = self.scope.token if dtypes.is_differentiable(values.dtype_of(value)) else None
        # What a collective has just made is alike on its ranks, and is spared a step on every run.
        # The ranks agree on that, since they may have taken different branches.
        is_suspect = replicas.has_replicas(layout) and control.exchange(
            "tensors",
            control.peers_in(layout.mesh),
            steps.step_of(value.get_defining_op()) is None,
            purpose="planning the check of a local_map's output",
            combine=any,
        )
        is_tight = first_calls.meets_split_data(self.plan, layout) and devices.current().is_host
        rounding = replicas.Rounding.SUMS if is_tight else replicas.Rounding.KERNELS
        return crossing.from_piece(
            value,
            name,
            layout,
            "local_map",
            shares=shares,
            check=self.options.check,
            check_once=rounding if is_suspect else None,
            after=after,
        )
