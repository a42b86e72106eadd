"""One call of a mapped function, traced into a program. The gradients follow `mapping.graph`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import paddle

from .. import dtypes
from ..comm.agreement import Piece, faults_in
from ..eager.gradients import GradientRule
from ..errors import ArgumentTypeError, GradientError, UnsupportedError
from ..layout import REPLICATE, Box, Layout, Mesh, Partial, Placements, Shard
from ..layout.placement import normalize, without_partials
from ..mapping import graph, scope, trees
from ..mapping.options import Options
from ..mapping.plans import CallPlan, Input, Output, varying_axes
from ..mapping.scope import closed_over_error
from ..runtime import convert, world
from . import crossing, programs, steps, values
from .boundary import reshard_to
from .collectives import TracedScope
from .lowering import stock_collectives
from .values import Operation, Value


class _Held(NamedTuple):
    """What a plan, and `local_box`, need of a distributed value."""

    layout: Layout
    is_placeholder: bool = False

    @property
    def box(self) -> Box:
        layout, mesh = self.layout, self.layout.mesh
        known = convert.layout_from(tuple(max(size, 0) for size in layout.shape), mesh, layout.placements)
        box = known.box(world.rank() if world.rank() in mesh else mesh.ranks[0])
        for dim, size in enumerate(layout.shape):
            box = box.with_range(dim, -bool(layout.dim_axes[dim]), -1) if size < 0 else box
        return box


def call_mapped(func: Callable[..., Any], options: Options, args: Any, kwargs: dict[str, Any]) -> Any:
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
    return [layout and _Held(layout) for layout in map(values.layout_or_none, leaves)]


class _Call:
    def __init__(self, plan: CallPlan, mesh: Mesh, options: Options) -> None:
        self.plan, self.mesh, self.options = plan, mesh, options
        acting = mesh if plan.is_member else replace(mesh, ranks=(world.rank(), *mesh.ranks[1:]))
        self.scope = TracedScope(acting, options.is_manual, options.check, plan.varying_axes)
        self.scope.is_outside_mesh, self.scope.block = not plan.is_member, values.current_block()
        self.forward_uses_stock = False
        # How many ops the block had when this call's backward began to be built.
        self.backward_start: int | None = None

    def trace(self, func: Callable[..., Any], args: Any, kwargs: Any, leaves: list[Any]) -> Any:
        leaves = [self._arrange(leaf, each) for leaf, each in zip(leaves, self.plan.inputs, strict=True)]
        specs = _specs(leaves)
        pieces = [self._enter(leaf, each) for leaf, each in zip(leaves, self.plan.inputs, strict=True)]
        self.scope.inputs, entered = (pieces, specs), self.scope.token
        self.scope.token = entered if self.plan.is_member else None
        with values.recording_ops() as traced:
            result = self.scope.run(programs.converted(func), *trees.rebuild((args, kwargs), iter(pieces)))
        self.forward_uses_stock = any(map(stock_collectives.communicates, values.ops_in(traced)))
        results: list[Any] = []
        outputs = self.plan.outputs(trees.flatten(result, results))
        results = list(map(values.captured, results))
        self._check_outputs(outputs, results, [*pieces, entered], traced)
        layouts = self._layouts(outputs, results, specs)
        if not self.plan.is_member:
            results = self._forget(traced, results, layouts, entered)
        for index, layout in layouts.items():
            self.scope.varying_axes |= varying_axes(layout.placements)
            results[index] = self._leave(results[index], outputs[index].name, layout)
        return trees.rebuild(result, iter(results))

    def _arrange(self, leaf: Any, each: Input) -> Any:
        if each.must_reshard:
            return reshard_to(leaf, self.mesh, each.placements or (), "local_map")
        if each.placements is not None and all(placement == REPLICATE for placement in each.placements):
            return values.replicated_if_parameter(leaf, self.mesh)
        return leaf

    def _enter(self, leaf: Any, each: Input) -> Any:
        layout, told = values.layout_or_none(leaf), each.gradient_placements
        is_tracked = values.is_value(leaf) and values.needs_gradient(leaf)
        if layout is None and not is_tracked:
            return leaf
        if layout is None and each.placements is None and told is None:
            if self.options.is_manual:
                return leaf
            raise GradientError(
                f"{each.name} is a dense value that needs a gradient, and nothing says how it relates to the other "
                "ranks'. Give it an entry in in_placements, such as [Replicate()] for a shared weight, or detach it."
            )
        stated = without_partials(told or ()) if each.placements is None else each.placements
        placements = layout.placements if layout else normalize(stated, self.mesh, leaf.ndim)
        if told is not None and is_tracked:
            told = normalize(told, self.mesh, leaf.ndim)
            GradientRule.of(self.mesh, placements, told)  # a wrong label is refused now, not in the backward

        def label() -> Placements:
            if self.options.is_manual:
                return placements if told is None else told
            since = values.current_ops()[self.backward_start or 0 :]
            if any(map(stock_collectives.communicates, values.ops_in(since))):
                graph.refuse_stock_calls("in its backward")
            axes = self.scope.varying_axes
            return tuple(
                Partial() if p == REPLICATE and axis in axes else p for axis, p in enumerate(placements)
            )

        after = self.scope.token if is_tracked else None
        piece, token = crossing.to_piece(
            leaf, each.name, self.mesh, placements, label, "local_map", check=self.options.check, after=after
        )
        self.scope.token = token if is_tracked else self.scope.token
        return piece

    def _check_outputs(
        self,
        outputs: Sequence[Output],
        results: Sequence[Any],
        pieces: Sequence[Any],
        traced: Sequence[Operation],
    ) -> None:
        is_manual = self.options.is_manual
        for output, value in zip(outputs, results, strict=True):
            if values.layout_or_none(value):
                raise closed_over_error(output.name)
            if values.is_dense(value):
                if output.placements is None and not is_manual and values.needs_gradient(value):
                    raise GradientError(
                        f"{output.name} needs a gradient but is placed None, so nothing says how the ranks' "
                        "gradients combine. Give it placements in out_placements, or detach it."
                    )
            elif output.placements is not None and (output.is_stated or values.is_value(value)):
                raise ArgumentTypeError(
                    f"{output.name} is {values.describe(value)}, but out_placements gives it "
                    f"{list(output.placements)}. Return a dense value, or place it None."
                )
        # Unlike dygraph's graph, a program shows at no cost what the function closed over.
        for value in values.used_from_outside(traced, list(filter(values.is_value, pieces))):
            if value.is_dist():
                raise closed_over_error("a value inside the function")
            if self.options.check and not is_manual and values.needs_gradient(value):
                raise GradientError(
                    "the function uses a dense value that needs a gradient and is not one of its arguments, so it "
                    "would get only this rank's addend. Pass it in, with an entry in in_placements, or detach it."
                )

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
            isinstance(p, Shard) for index in unknown for p in outputs[index].placements or ()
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
            with faults_in(name):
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
            if self.forward_uses_stock and not self.options.is_manual:
                graph.refuse_stock_calls("in its forward")
            self.backward_start = self.backward_start or len(values.current_ops())
            varying = [axis for axis in layout.replica_axes if axis in self.scope.varying_axes]
            return 1 if self.options.is_manual else self.mesh.size(varying)

        # Another rank's output may need a gradient where this one's does not, so the token decides too.
        dtype = values.dtype_of(value)
        after = self.scope.token if dtype.kind == "c" or dtypes.is_float(dtype) else None
        return crossing.from_piece(
            value, name, layout, shares, "local_map", check=self.options.check, after=after
        )
