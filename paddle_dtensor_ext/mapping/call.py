"""One call of a mapped function, in dygraph mode."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import paddle

from ..comm import stock_calls
from ..eager import views
from ..eager.boundary import wrap_piece
from ..eager.gradients import is_differentiable, needs_gradient
from ..eager.resharding import reshard
from ..fill import draws
from ..layout import Mesh
from ..runtime import backward_errors, convert, memory, native, tensors
from ..runtime.tensors import ShardSpec
from . import closed_over, first_calls, graph, scope, trees
from .cached_calls import CachedCall, can_cache
from .gradient_rule import InputGradient
from .graph import Tape, Tracked
from .options import Options, shape_determinants
from .placement_trees import Nested, PlacementTree
from .plans import CallPlan, Input, Output
from .results import finish
from .scope import Scope
from .trees import Branch

_MAX_PLANS = 256
_NO_KEYWORDS = Branch((), ())


def call(
    func: Callable[..., Any], identity: Hashable, options: Options, args: Any, kwargs: dict[str, Any]
) -> Any:
    recording = paddle.is_grad_enabled()
    leaves = (*args, *kwargs.values()) if kwargs else args
    described = native.load().arguments_key(leaves, recording)
    key = described and ((identity, described, *kwargs) if kwargs else (identity, described))
    cached = options.cached_calls.get(key)
    if cached is None or not cached.is_usable() or not (pieces := cached.unwrap(leaves)):
        return _call(func, identity, options, args, kwargs, key)
    if not described[-1]:  # no argument is a view, or has one
        return cached.run(func, leaves, pieces, kwargs, recording)
    linked = native.load().linked_versions(leaves)
    result = cached.run(func, leaves, pieces, kwargs, recording)
    views.follow_changes(linked)
    return result


def _call(
    func: Callable[..., Any],
    identity: Hashable,
    options: Options,
    args: Any,
    kwargs: dict[str, Any],
    call_key: Hashable,
) -> Any:
    leaves: list[Any] = []
    positional = trees.flatten(args, leaves)
    keywords = trees.flatten(kwargs, leaves) if kwargs else _NO_KEYWORDS
    specs = list(map(tensors.spec_or_none, leaves))
    key = (identity, positional, keywords, *specs)
    plan = options.plans.get(key)
    if plan is None:
        assert positional is not None and keywords is not None
        if len(options.plans) >= _MAX_PLANS:
            options.plans.clear()
        plan = options.plans[key] = CallPlan(func, options, positional, keywords, specs)
    mesh = plan.mesh
    if mesh is None:
        return scope.run_dense(func, args, kwargs)
    if plan.must_reshard:
        leaves = [_resharded(leaf, each, mesh) for leaf, each in zip(leaves, plan.inputs, strict=True)]
        specs = list(map(tensors.spec_or_none, leaves))
        key += tuple(specs)  # a placeholder's true shape is known only now

    running = Scope(mesh, options.is_manual, options.check, plan.varying_axes)
    tape = Tape(running, stock_calls.count()) if paddle.is_grad_enabled() else None
    try:
        pieces, tracked_inputs, determinants = _local_arguments(leaves, specs, plan, running, tape)
        if not plan.is_member:
            draws.mapped_calls += 1
            return _placeholders(options.out_placements, plan, tracked_inputs, tape)
        first_token = running.token
        running.inputs, running.is_dynamic = (pieces, specs), options.out_shapes == "dynamic"
        history = running.history = first_calls.history_of(mesh, options, key, determinants)
        if kwargs:
            args, kwargs = trees.rebuild((args, kwargs), iter(pieces))
        else:
            args = trees.refill(args, positional, pieces)
        is_watched = (running.is_first or history.has_new_modes) and not options.is_manual
        watch = closed_over.Watch(func, leaves) if is_watched else None
        linked = native.load().linked_versions(leaves)
        result = running.run(func, args, kwargs, plan.shared_axes)
        signature = (options, key, *determinants)
        finished, known = finish(
            result, plan, signature, running, tracked_inputs, tape, [*pieces, first_token]
        )
        if running.is_first:
            first_calls.check_replicas(plan, running, leaves, finished)
        if watch is not None:
            watch.check(mesh, first_calls.PURPOSE, first_calls.HINT)
            history.layers = watch.layers
            history.checked_modes.add(history.modes)
        views.follow_changes(linked)
        history.calls += 1
        is_plain = not (
            options.check or plan.must_reshard or running.has_empty_inputs or options.out_shapes == "dynamic"
        )
        if call_key and is_plain and can_cache(known, result):
            if len(options.cached_calls) >= _MAX_PLANS:
                options.cached_calls.clear()
            tracked = {
                index: each for index, each in sorted(plan.tracked.items()) if needs_gradient(leaves[index])
            }
            options.cached_calls[call_key] = CachedCall(
                plan, signature, specs, tracked, known, result, history
            )
        return finished
    finally:
        running.token = running.inputs = None


def _resharded(leaf: Any, each: Input, mesh: Mesh) -> Any:
    return reshard(leaf, mesh, each.placements or ()) if each.must_reshard else leaf


def _local_arguments(
    leaves: list[Any], specs: Sequence[ShardSpec | None], plan: CallPlan, running: Scope, tape: Tape | None
) -> tuple[list[Any], list[paddle.Tensor], list[Hashable]]:
    """The leaves with pieces for DistTensors; the tensors that need a gradient; what else may decide a shape."""
    pieces, tracked_inputs, determinants, dtype_code = leaves.copy(), [], [], native.load().dtype_of
    for index, spec in enumerate(specs):
        leaf = leaves[index]
        if spec is not None:
            determinants.append(dtype_code(leaf))
        elif not isinstance(leaf, paddle.Tensor):
            determinants += shape_determinants([leaf])
            continue
        if tape is not None and not leaf.stop_gradient:
            tracked = plan.tracked.get(index)
            if tracked is None:
                leaf, tracked = _track(leaf, spec, plan.inputs[index], running)
                if tracked is not None and spec is not None and not plan.must_reshard:
                    plan.tracked[index] = tracked
            if tracked is not None:
                tracked_inputs.append(leaf)
                pieces[index] = tracked.spec.unwrap(leaf)
                tape.enter(leaf, pieces[index], tracked)
        elif spec is not None:
            pieces[index] = spec.unwrap(leaf)
    if tracked_inputs:
        running.token = graph.new_leaf_token()
        # Paddle's backward of a matmul crashes on an empty operand that needs no gradient.
        for piece, spec in zip(pieces, specs, strict=True):
            if spec is not None and spec.is_empty and is_differentiable(piece):
                running.has_empty_inputs = True
                _unfreeze(piece)
    return pieces, tracked_inputs, determinants


def _unfreeze(piece: paddle.Tensor) -> None:
    """It is no leaf, since the function may change it in place, as it does on the other ranks."""
    if piece.stop_gradient:
        native.load().record_call(
            [graph.new_leaf_token()], [piece], lambda *_: (), backward_errors.keep, None
        )


def _track(
    tensor: paddle.Tensor, spec: ShardSpec | None, each: Input, running: Scope
) -> tuple[paddle.Tensor, Tracked | None]:
    """The DistTensor that carries the gradient of an argument, and how that gradient is made up."""
    assert running.mesh is not None
    gradient = InputGradient.of(each, spec.layout.placements if spec else None, tensor.ndim, running)
    if gradient is None:
        return tensor, None
    if spec is None:
        # Its global shape is unknown and not needed, so it travels as if it were whole.
        spec = tensors.spec_for(convert.layout_from(memory.shape_of(tensor), running.mesh, ()))
        tensor = wrap_piece(tensor, spec)
    return tensor, Tracked(spec, gradient)


def _placeholders(
    stated: PlacementTree, plan: CallPlan, tracked_inputs: list[paddle.Tensor], tape: Tape | None
) -> Any:
    """The result on a rank that does not run the function, shaped like `out_placements`."""
    if isinstance(stated, Nested) and stated.keys is None and len(stated.children) == 1:
        stated = stated.children[0]
    skeleton = _skeleton(stated)
    results = [_placeholder(output, plan) for output in plan.outputs(trees.flatten(skeleton, []))]
    placed = [result for result in results if result is not None]
    if tape is not None and tracked_inputs and placed:
        # The backward still has to reach the inputs, which may come from this rank's mesh.
        tape.record(tracked_inputs, placed)
    return trees.rebuild(skeleton, iter(results))


def _placeholder(output: Output, plan: CallPlan) -> paddle.Tensor | None:
    if output.placements is None or plan.mesh is None:
        return None
    layout = tensors.layout_or_placeholder(output.shape, plan.mesh, output.placements)
    return tensors.spec_for(layout).unallocated(np.dtype(np.float32))


def _skeleton(stated: PlacementTree) -> Any:
    if not isinstance(stated, Nested):
        return None
    children = tuple(map(_skeleton, stated.children))
    return children if stated.keys is None else dict(zip(stated.keys, children, strict=True))
