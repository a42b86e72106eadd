"""What a call must do with its arguments and results. It depends on their layouts only, so it is cached."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..errors import ArgumentError, LayoutError, about
from ..layout import Mesh, Placements, Shape
from ..layout.placement import normalize, varying_axes
from ..runtime import world
from ..runtime.tensors import ShardSpec
from . import placement_trees, trees
from .options import Options
from .placement_trees import Nested
from .trees import Branch


class Input(NamedTuple):
    """One leaf of the arguments. `held` is None for all but a DistTensor."""

    name: str
    spec: ShardSpec | None
    placements: Placements | None
    gradient_placements: Placements | None
    must_reshard: bool


class Output(NamedTuple):
    """One leaf of the result. `is_stated` is False when its placements came from an entry for many leaves."""

    name: str
    placements: Placements | None
    shape: Shape | None
    differs_by_rank: bool
    is_stated: bool


class CallPlan:
    """`mesh` is None when no argument is distributed and none was given, so that the function just runs."""

    def __init__(
        self,
        func: Callable[..., Any],
        options: Options,
        positional: Branch,
        keywords: Branch,
        specs: Sequence[ShardSpec | None],
    ) -> None:
        self.options = options
        self._outputs: dict[Branch | None, list[Output]] = {}
        self.mesh = options.mesh or next((spec.layout.mesh for spec in specs if spec), None)
        self.inputs: list[Input] = []
        self.tracked: dict[int, Any] = {}  # by input, how its gradient is made up; filled on first need
        if self.mesh is None:
            return
        self.is_member = world.rank() in self.mesh
        names = [f"argument {_tidy(path)}" for tree in (positional, keywords) for path in trees.paths(tree)]
        wanted, told = (
            placement_trees.match_arguments(
                getattr(options, name), func, positional, keywords, name, options.follows_paddle
            )
            for name in ("in_placements", "in_grad_placements")
        )
        for name, spec, placements, gradient in zip(names, specs, wanted, told, strict=True):
            self.inputs.append(
                self._plan_input(self.mesh, name, spec, self._trimmed(placements), self._trimmed(gradient))
            )
        # Along these some output is replicated, so random draws must be equal. Manual mode seeds for itself.
        axes, stated = (
            frozenset(range(len(self.mesh.shape))),
            placement_trees.entries_of(options.out_placements),
        )
        shared = frozenset().union(*(axes - varying_axes(each) for each in stated))
        self.shared_axes = None if options.is_manual else shared
        self.must_reshard = any(each.must_reshard for each in self.inputs)
        self.varying_axes = frozenset().union(*(varying_axes(each.placements or ()) for each in self.inputs))

    def _trimmed(self, placements: Placements | None) -> Placements | None:
        if placements is None or self.mesh is None or not self.options.follows_paddle:
            return placements
        axes = len(self.mesh.shape)
        return placements if varying_axes(placements[axes:]) else placements[:axes]

    def _plan_input(
        self,
        mesh: Mesh,
        name: str,
        spec: ShardSpec | None,
        wanted: Placements | None,
        told: Placements | None,
    ) -> Input:
        if spec is None:
            return Input(name, None, wanted, told, False)
        layout, on_mesh = spec.layout, spec.layout.mesh.same_grid(mesh)
        if spec.is_placeholder:
            # Its own ranks check it. Here only its mesh is known, which says whether it has to be fetched.
            return Input(name, spec, layout.placements if wanted is None else wanted, told, not on_mesh)
        with about(name):
            placements = normalize(layout.placements if wanted is None else wanted, mesh, len(layout.shape))
        must_reshard = not on_mesh or placements != layout.placements
        if must_reshard and not self.options.reshard_inputs:
            fault = (
                f"is placed {list(layout.placements)}, but in_placements says {list(placements)}"
                if on_mesh
                else f"is on {layout.mesh}, but the function runs on {mesh}"
            )
            raise LayoutError(f"{name} {fault}. Reshard it first, or pass reshard_inputs=True.")
        return Input(name, spec, placements, told, must_reshard)

    def outputs(self, tree: Branch | None) -> list[Output]:
        outputs = self._outputs.get(tree)
        if outputs is None:
            if len(self._outputs) > 64:
                self._outputs.clear()
            outputs = self._outputs[tree] = self._plan_outputs(tree)
            self.varying_axes = self.varying_axes.union(
                *(varying_axes(each.placements or ()) for each in outputs)
            )
        return outputs

    def _plan_outputs(self, tree: Branch | None) -> list[Output]:
        options, stated = self.options, self.options.out_placements
        placed = list(
            map(self._trimmed, placement_trees.match(stated, tree, "out_placements", options.follows_paddle))
        )
        shapes = options.out_shapes if isinstance(options.out_shapes, tuple) else (None,) * len(placed)
        if len(shapes) != len(placed):
            raise ArgumentError(
                f"out_shapes has {len(shapes)} entries for {len(placed)} outputs. Give one for each, in the order "
                "that the function returns them, with None for any that you leave open."
            )
        is_stated = isinstance(stated, Nested) and stated.is_flat and len(stated.children) == len(placed)
        names = [f"output {_tidy(path) or 0}" for path in trees.paths(tree)]
        return [
            Output(name, placements, shape, bool(varying_axes(placements or ())), is_stated)
            for name, placements, shape in zip(names, placed, shapes, strict=True)
        ]


def _tidy(path: str) -> str:
    """`[0]['bias']` reads as `0['bias']`."""
    return path[1:].replace("]", "", 1)
