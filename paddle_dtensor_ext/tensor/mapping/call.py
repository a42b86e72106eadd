"""One call of a mapped function, in dygraph mode."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import paddle

from ...errors import ArgumentTypeError, DTensorError, GradientError, name_in
from ...layout import Mesh
from ...layout.placement import normalize, without_partials
from ...runtime import convert, memory, tensors, watch
from ...runtime.autograd import reaches_outside
from ...runtime.tensors import Holding
from ..agreement import Piece, check_replicas
from ..boundary import wrap_piece
from ..entry import in_programs
from ..gradients import GradientRule, is_differentiable, needs_gradient
from ..resharding import reshard_to
from . import graph, scope, trees
from .graph import Tracked
from .options import Options
from .output_shapes import fits, is_placed, mesh_memory
from .plans import Input, Output, Plan
from .scope import Scope, closed_over_error
from .specs import Nested, Spec
from .trees import Branch

_MAX_PLANS = 256
_NO_KEYWORDS = Branch((), ())


def call(
    func: Callable[..., Any], identity: Hashable, options: Options, args: Any, kwargs: dict[str, Any]
) -> Any:
    try:
        if not paddle.in_dynamic_mode():
            return in_programs("call_mapped")(func, options, args, kwargs)
        return _call(func, identity, options, args, kwargs)
    except DTensorError as error:
        name_in(error, "local_map")
        raise


def _call(
    func: Callable[..., Any], identity: Hashable, options: Options, args: Any, kwargs: dict[str, Any]
) -> Any:
    leaves: list[Any] = []
    positional = trees.flatten(args, leaves)
    keywords = trees.flatten(kwargs, leaves) if kwargs else _NO_KEYWORDS
    holdings = list(map(tensors.holding_or_none, leaves))
    key = (identity, positional, keywords, *holdings)
    plan = options.plans.get(key)
    if plan is None:
        assert positional is not None and keywords is not None
        if len(options.plans) >= _MAX_PLANS:
            options.plans.clear()
        plan = options.plans[key] = Plan(func, options, positional, keywords, holdings)
    mesh = plan.mesh
    if mesh is None:
        return _run_dense(func, args, kwargs)
    if plan.must_reshard:
        leaves = [_resharded(leaf, each, mesh) for leaf, each in zip(leaves, plan.inputs, strict=True)]
        holdings = list(map(tensors.holding_or_none, leaves))
        key += tuple(holdings)  # a placeholder's true shape is known only now

    recording = paddle.is_grad_enabled()
    running = Scope(mesh, options.is_manual, options.check, plan.varying_axes)
    try:
        pieces, integers = _local_arguments(leaves, holdings, plan, running, recording)
        if not plan.is_member:
            return _placeholders(options.out_placements, plan, running)
        entry = running.token.grad_fn if options.check and running.token is not None else None
        running.inputs, stock_calls = (pieces, holdings), watch.stock_calls
        if kwargs:
            args, kwargs = trees.rebuild((args, kwargs), iter(pieces))
        else:
            args = trees.refill(args, positional, pieces)
        result = _run(func, args, kwargs, running)
        values: list[Any] = []
        tree = trees.flatten(result, values)
        outputs = plan.outputs(tree)
        running.varying_axes |= plan.varying_axes
        if options.check:
            _check_outputs(outputs, values, running)
            _check_claims(outputs, values, running, entry)
        known, signature = mesh_memory(mesh), (options, key, tree, *integers)
        known.calls += 1
        stock_calls = watch.stock_calls - stock_calls
        mode = options.out_shapes
        held = None if mode == "dynamic" else known.holdings.get(signature)
        wrapped = held and _wrap_outputs(outputs, values, held, running, recording, stock_calls)
        if not wrapped:
            _check_outputs(outputs, values, running)
            held = known.update(signature, mesh, outputs, values, mode)
            wrapped = _wrap_outputs(outputs, values, held, running, recording, stock_calls)
        return trees.refill(result, tree, wrapped or [])
    finally:
        # The graph holds the scope, so the scope must let go of the graph: no collector sees that cycle.
        running.token = running.inputs = None


def _run_dense(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    previous = scope.current.set(scope.current.get() or Scope(None, False, False, frozenset()))
    try:
        return func(*args, **kwargs)
    finally:
        scope.current.reset(previous)


def _resharded(leaf: Any, each: Input, mesh: Mesh) -> Any:
    return reshard_to(leaf, mesh, each.placements or ()) if each.must_reshard else leaf


def _local_arguments(
    leaves: list[Any], holdings: Sequence[Holding | None], plan: Plan, running: Scope, recording: bool
) -> tuple[list[Any], list[int]]:
    """The leaves with each DistTensor replaced by its piece, and the integers among them."""
    pieces, integers = leaves.copy(), []
    indices, carriers, tracked = [], [], []
    for index, held in enumerate(holdings):
        leaf = leaves[index]
        if held is not None and (not recording or leaf.stop_gradient):
            pieces[index] = held.unwrap(leaf)
        elif held is None and isinstance(leaf, int):
            integers.append(leaf)
        elif held is not None or (recording and isinstance(leaf, paddle.Tensor) and not leaf.stop_gradient):
            found = plan.tracked.get(index)
            if found is None:
                leaf, found = _track(leaf, held, plan.inputs[index], running)
                if found is None:
                    continue
                if held is not None and not plan.must_reshard:
                    plan.tracked[index] = found
            indices.append(index)
            carriers.append(leaf)
            tracked.append(found)
    if indices:
        for index, piece in zip(indices, graph.enter(carriers, tracked, running), strict=False):
            pieces[index] = piece
    return pieces, integers


def _track(
    tensor: paddle.Tensor, held: Holding | None, each: Input, running: Scope
) -> tuple[paddle.Tensor, Tracked | None]:
    """The DistTensor that carries the gradient of an argument, and how that gradient is made up."""
    mesh, placements, label = running.mesh, each.placements, each.gradient_placements
    assert mesh is not None
    if held is not None:
        placements = held.layout.placements
    elif placements is None and label is None:
        if running.is_manual:
            return tensor, None
        raise GradientError(
            f"{each.name} is a dense tensor that needs a gradient, and nothing says how it relates to the other "
            "ranks'. Give it an entry in in_placements, such as [Replicate()] for a shared weight, or detach it."
        )
    else:
        # Its global shape is unknown and not needed, so it travels as if it were whole.
        held = tensors.holding(convert.layout_from(memory.shape_of(tensor), mesh, ()))
        placements = normalize(
            without_partials(label or ()) if placements is None else placements, mesh, tensor.ndim
        )
        tensor = wrap_piece(tensor, held)
    if label is not None and held.box is not None:
        label = normalize(label, mesh, len(held.layout.shape))
        GradientRule.of(mesh, placements, label)  # a wrong label is refused now, not in the backward
    return tensor, Tracked(each.name, held, placements, label)


def _run(func: Callable[..., Any], args: Any, kwargs: dict[str, Any], running: Scope) -> Any:
    previous = scope.current.set(running)
    try:
        return func(*args, **kwargs)
    except Exception as error:
        # Paddle turns a dense operand into a DistTensor when it meets one, which gives the cause away.
        if (
            running.inputs
            and any(map(tensors.is_dist, running.inputs[0]))
            and not isinstance(error, DTensorError)
        ):
            raise closed_over_error("an argument") from error
        raise
    finally:
        scope.current.reset(previous)


def _check_outputs(outputs: Sequence[Output], values: Sequence[Any], running: Scope) -> None:
    for output, value in zip(outputs, values, strict=True):
        if not tensors.is_dense(value):
            if tensors.is_dist(value):
                raise closed_over_error(output.name)
            if output.placements is not None and (output.is_stated or isinstance(value, paddle.Tensor)):
                raise ArgumentTypeError(
                    f"{output.name} is {tensors.describe(value)}, but out_placements gives it "
                    f"{list(output.placements)}. Return a dense tensor, or place it None."
                )
        elif output.placements is None and not running.is_manual and needs_gradient(value):
            raise GradientError(
                f"{output.name} needs a gradient but is placed None, so nothing says how the ranks' gradients "
                "combine. Give it placements in out_placements, or detach it."
            )


def _check_claims(outputs: Sequence[Output], values: Sequence[Any], running: Scope, entry: Any) -> None:
    assert running.mesh is not None
    pairs = [
        (output, value) for output, value in zip(outputs, values, strict=True) if is_placed(output, value)
    ]
    pieces = [Piece(output.name, value, output.placements or ()) for output, value in pairs]
    remedy = "Place it Partial() or Shard, or all_reduce it inside the function."
    check_replicas(running.mesh, pieces, "checking the outputs of a local_map", remedy)
    if paddle.is_grad_enabled() and not running.is_manual and reaches_outside([v for _, v in pairs], entry):
        raise GradientError(
            "the function uses a dense tensor that needs a gradient and is not one of its arguments, so that "
            "tensor would get only this rank's addend. Pass it in, with an entry in in_placements, or detach it."
        )


def _wrap_outputs(
    outputs: Sequence[Output],
    values: list[Any],
    holdings: Sequence[Holding | None],
    running: Scope,
    recording: bool,
    stock_calls: int,
) -> list[Any] | None:
    """The values as DistTensors of `holdings`, or None if they do not fit them."""
    wrapped = values.copy()
    for index, held in enumerate(holdings):
        value = values[index]
        if held is None:
            if outputs[index].is_stated and outputs[index].placements is not None:
                return None
            if isinstance(value, paddle.Tensor):
                _check_outputs(outputs[index : index + 1], [value], running)
                if outputs[index].placements is not None:
                    return None
            continue
        result = held.try_wrap(value)
        if result is None:
            if not fits(held, value):
                return None
            result = held.wrap(value)
        # Another rank's output may need a gradient where this one's does not, so the token decides too.
        if recording and (
            not value.stop_gradient or (running.token is not None and is_differentiable(value))
        ):
            result = graph.leave(value, result, held, running, stock_calls)
        wrapped[index] = result
    return wrapped


def _placeholders(spec: Spec, plan: Plan, running: Scope) -> Any:
    """The result on a rank that does not run the function, shaped like `out_placements`."""
    if isinstance(spec, Nested) and spec.keys is None and len(spec.children) == 1:
        spec = spec.children[0]
    skeleton = _skeleton(spec)
    tree, mesh = trees.flatten(skeleton, []), plan.mesh
    assert mesh is not None
    results: list[Any] = []
    for output in plan.outputs(tree):
        if output.placements is None:
            results.append(None)
        elif output.shape is None:
            results.append(
                graph.placeholder(
                    tensors.holding(tensors.placeholder_layout(mesh, output.placements)), running
                )
            )
        else:
            layout = convert.layout_from(output.shape, mesh, output.placements)
            results.append(graph.placeholder(tensors.holding(layout), running))
    return trees.rebuild(skeleton, iter(results))


def _skeleton(spec: Spec) -> Any:
    if not isinstance(spec, Nested):
        return None
    children = tuple(map(_skeleton, spec.children))
    return children if spec.keys is None else dict(zip(spec.keys, children, strict=True))
