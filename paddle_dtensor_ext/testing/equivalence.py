"""A whole function or Layer on DistTensors, against the same on dense tensors."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle

from .. import api
from ..comm import control
from ..errors import ArgumentError
from ..fill import draws
from ..layout import REPLICATE, Mesh, Placements, Shard
from ..layout.rules import catalog
from ..ops import gate
from ..runtime import convert, introspection, memory, native, tensors, version, world
from ..runtime.modes import eager_entry_point
from .comparing import array_of, difference, tensors_in

_DRAWS = "the number of random draws"


@eager_entry_point
def check_against_dense(
    function: Callable[..., Any],
    *args: Any,
    mesh: Any = None,
    samples: int = 4,
    seed: int = 0,
    tolerance: float | None = None,
) -> None:
    """Raise an AssertionError, naming the first operator that differs, unless sharded equals dense.

    Every rank of `mesh`, by default the job, calls it with the same dense arguments. Those, and a Layer's
    parameters, are copied into `samples` random layouts. Results and gradients are compared.

    `tolerance` is relative to the largest value: by default 1e-4, or 3e-2 for half types. A function that draws
    random values is compared with itself on one rank.

    >>> dtx.testing.check_against_dense(paddle.nn.Linear(3, 2), paddle.rand([5, 3]))
    """
    grid = Mesh.of([world.size()]) if mesh is None else convert.as_mesh(mesh)
    is_layer = isinstance(function, paddle.nn.Layer)
    named = dict(function.named_parameters()) if is_layer else {}  # type: ignore[attr-defined]
    if any(map(tensors.is_dist, (*tensors_in(args), *named.values()))) or samples < 1:
        raise ArgumentError(
            "it makes the layouts itself. Pass dense tensors, a dense Layer, and 1 or more samples."
        )
    if world.rank() not in grid:
        return
    random = np.random.default_rng(seed)
    expected = _outcome(function, args, None, {}, [])
    alone = _outcome(function, args, Mesh.of([1], [world.rank()]), {}, [()] * len(tensors_in(args)))
    if _DRAWS in alone:  # Our draws are not Paddle's, so the same on one rank stands in.
        expected = alone
    for _ in range(samples):
        plan = {name: _sample(parameter, grid, random) for name, parameter in named.items()}
        placements = [_sample(x, grid, random) for x in tensors_in(args)]
        run = functools.partial(_outcome, function, args, grid, plan, placements)
        if fault := _on_any_rank(grid, _first_difference(run(), expected, tolerance)):
            culprits: list[str] = []
            with gate.watching(functools.partial(_compare_call, culprits, tolerance)):
                run()
            culprit = (
                culprits[0]
                if culprits
                else "Each operator alone equals the dense one, so look at the code between them"
            )
            raise AssertionError(
                f"check_against_dense: {fault}. {culprit}. The arguments were placed {list(map(list, placements))} "
                f"on {grid}"
                + (
                    f", and the parameters { {name: list(each) for name, each in plan.items()} }."
                    if plan
                    else "."
                )
            )


def _on_any_rank(mesh: Mesh, fault: str | None) -> str | None:
    found = control.exchange("tensors", control.peers_in(mesh), fault, purpose="check_against_dense")
    return next(filter(None, found), None)


def _sample(x: paddle.Tensor, mesh: Mesh, random: np.random.Generator) -> Placements:
    chosen: list[Any] = []
    for _ in mesh.shape:
        free = [Shard(dim) for dim in range(x.ndim) if version.HAS_NESTED_SHARDS or Shard(dim) not in chosen]
        chosen.append([*free, REPLICATE][random.integers(len(free) + 1)])
    return tuple(chosen)


def _leaf_like(x: paddle.Tensor, value: paddle.Tensor) -> paddle.Tensor:
    value.stop_gradient = x.stop_gradient
    return value


def _outcome(
    function: Any,
    args: tuple[Any, ...],
    mesh: Mesh | None,
    plan: dict[str, Placements],
    placements: Sequence[Placements],
) -> dict[str, np.ndarray | None]:
    given = tensors_in(args)
    leaves = {f"argument {at}": _leaf_like(x, memory.copy_of(x)) for at, x in enumerate(given)}
    is_layer = isinstance(function, paddle.nn.Layer)
    function = copy.deepcopy(function) if is_layer else function
    if mesh is not None:
        on = convert.to_paddle_mesh(mesh)
        for name, x, each in zip(leaves, given, placements, strict=True):
            leaves[name] = _leaf_like(x, api.shard_tensor(x.detach(), on, convert.to_paddle_placements(each)))
        if is_layer:
            api.shard_parameters(
                function, on, {name: convert.to_paddle_placements(each) for name, each in plan.items()}
            )
    with draws.seeded(0):
        results = tensors_in(native.load().call_with(function, args, {}, list(leaves.values())))
        drawn = {_DRAWS: np.array(count)} if (count := draws.position().count) else {}
    return _with_gradients(results, leaves | (dict(function.named_parameters()) if is_layer else {})) | drawn


def _with_gradients(
    results: list[paddle.Tensor], leaves: dict[str, paddle.Tensor]
) -> dict[str, np.ndarray | None]:
    found: dict[str, np.ndarray | None] = {
        f"result {at}": array_of(result) for at, result in enumerate(results)
    }
    terms = []
    for result in results:
        if not result.stop_gradient and result.is_floating_point():
            # Unequal weights, or a gradient that goes to the wrong place could pass.
            weights = np.cos(np.arange(np.prod(result.shape, dtype=int), dtype="float32")).reshape(
                result.shape
            )
            terms.append((result.astype("float32") * paddle.to_tensor(weights)).sum())
    if terms:
        sum(terms[1:], terms[0]).backward()
    for name, leaf in leaves.items():
        found[f"the gradient of {name}"] = None if leaf.grad is None else array_of(leaf.grad)
    return found


def _first_difference(found: dict[str, Any], expected: dict[str, Any], tolerance: float | None) -> str | None:
    if found.keys() != expected.keys():
        return "the number of results is not the dense one"
    for name, ours in found.items():
        pair = [
            np.zeros_like(b) if a is None else a for a, b in ((ours, expected[name]), (expected[name], ours))
        ]
        if (ours is not None or expected[name] is not None) and (fault := difference(*pair, tolerance)):  # type: ignore[call-arg]
            return f"{name} is not the dense one: {fault}"
    return None


def _compare_call(
    culprits: list[str], tolerance: float | None, op: Any, given: list[paddle.Tensor], args: Any, kwargs: Any
) -> None:
    """Run one operator by itself, on copies of its operands and on dense ones."""
    specs = [tensors.spec_or_none(x) for x in given]
    if culprits or op.__name__ in catalog.RANDOM or any(spec and spec.box is None for spec in specs):
        return
    outcomes = []
    with paddle.no_grad():
        sharded = [
            spec.wrap(memory.copy_of(x)) if spec else memory.copy_of(x)
            for spec, x in zip(specs, given, strict=True)
        ]
        dense = [
            api.full_tensor(x) if spec else memory.copy_of(x) for spec, x in zip(specs, given, strict=True)
        ]
    for copies in (sharded, dense):
        leaves = {
            f"operand {at}": _leaf_like(x, each)
            for at, (x, each) in enumerate(zip(given, copies, strict=True))
        }
        with draws.seeded(0):
            results = native.load().pass_gate(
                op, *native.load().substitute(args, kwargs, [x.clone() for x in leaves.values()])
            )
        outcomes.append(_with_gradients(tensors_in(results), leaves))
    mesh = next(spec.layout.mesh for spec in specs if spec)
    if fault := _on_any_rank(mesh, _first_difference(outcomes[0], outcomes[1], tolerance)):
        file, line, _ = introspection.callers_line()
        layouts = "; ".join(
            f"{list(x.shape)} as {list(spec.layout.placements) if spec else 'dense'}"
            for x, spec in zip(given, specs, strict=True)
        )
        name = args[0] if op.__name__ == "_run_custom_op" else op.__name__
        culprits.append(
            f"The first operator that differs is {name}, at {file}:{line}, on {layouts}, where {fault}"
        )
