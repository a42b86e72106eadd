"""Choosing the route of a call that has a DistTensor among its arguments. The native gate remembers the choice."""

import contextlib
import functools
import inspect
import os
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import paddle
from paddle.base import core

from ..comm import trace
from ..comm.trace import Cause
from ..eager import boundary, resharding
from ..eager.gradients import needs_gradient
from ..errors import SetupError
from ..fill import draws
from ..layout import Mesh
from ..layout.rules import Operand, Rule, catalog
from ..layout.rules.rule import in_runs
from ..runtime import convert, hooks, memory, modes, native, tensors, version, world
from ..runtime.patcher import Patcher
from . import autocast, weights, writing
from .on_pieces import OnPieces
from .routes import Arguments, Keywords, Rewritten, Route, Stock


class Decomposition(NamedTuple):
    """`run(op, *args)` does the operator's work with other operators, where `applies(*args)`, given Operands."""

    applies: Callable[..., Any]
    run: Callable[..., Any]


DECOMPOSITIONS: dict[str, Decomposition] = {}

# The compiled methods that read or write values. The others tell about a tensor, or handle its storage or its graph.
METHODS = catalog.names("""
__add__ __div__ __eq__ __floordiv__ __ge__ __getitem__ __gt__ __le__ __lt__ __matmul__ __mod__ __mul__ __ne__ __pow__
__radd__ __rdiv__ __rfloordiv__ __rmatmul__ __rmod__ __rmul__ __rpow__ __rsub__ __rtruediv__ __setitem__
__setitem_eager_tensor__ __sub__ __truediv__ _apply _apply_ _copy_to _getitem_dygraph _getitem_from_offset
_getitem_index_not_tensor _setitem_dygraph clone copy_ numpy to_sparse_csr
""")
_FUNCTIONS = (
    "_run_custom_op",
    "jit_function_call",
    "scale",
    "sparse_coo_tensor",
    "sparse_csr_tensor",
    "tensor_copy",
)
_ALSO_DRAW = catalog.names(
    "gaussian gaussian_random randint randperm truncated_gaussian_random uniform uniform_random"
)

routes: dict[bytes, Route] = {}
os.register_at_fork(after_in_child=routes.clear)


def decomposes(names: str, applies: Callable[..., Any] = lambda *_, **__: True) -> Callable[[Any], Any]:
    def register(run: Callable[..., Any]) -> Callable[..., Any]:
        DECOMPOSITIONS.update(dict.fromkeys(names.split(), Decomposition(applies, run)))
        return run

    return register


def operator(rule: Callable[..., Rule | None]) -> Callable[[Any], Callable[..., Any]]:
    """Make an operator of a function of a Site and pieces."""

    def register(kernel: Callable[..., Any]) -> Callable[..., Any]:
        vars(kernel).update(rule=functools.partial(in_runs, rule), takes_site=True)
        return lambda *args: native.load().pass_gate(kernel, args, {})

    return register


def with_rule(function: Callable[..., Any], rule: Callable[..., Rule | None]) -> Callable[..., Any]:
    """A user's function, behind the gate."""
    name = getattr(function, "__name__", type(function).__name__)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    @functools.wraps(function, updated=())
    def gated(*args: Any, **kwargs: Any) -> Any:
        if kwargs:  # the rule's terms follow the order of the parameters
            bound = inspect.signature(function).bind(*args, **kwargs)
            args, kwargs = bound.args, bound.kwargs
        return native.load().pass_gate(kernel, args, kwargs)

    kernel.__name__ = name
    vars(kernel).update(rule=rule, takes_site=False)
    vars(gated).update(modes.UNCONVERTED, rule=rule)
    return gated


def entry_points() -> Iterator[Any]:
    """Every compiled function and method through which Paddle computes on a tensor."""
    for module in (core.eager.ops, core.eager.ops.legacy, core.pir.ops):
        for name, value in vars(module).items():
            if isinstance(value, types.BuiltinFunctionType) and "get_core_ops_" not in name:
                yield value
    yield from filter(None, (vars(core.eager).get(name) for name in _FUNCTIONS))
    methods = (vars(paddle.Tensor).get(name) for name in METHODS)
    yield from (method for method in methods if isinstance(method, types.MethodDescriptorType))


@hooks.GATE.implement
def _open(patcher: Patcher) -> None:
    module = native.load()
    module.configure_gate(
        paddle.Tensor, _choose_route, paddle.is_grad_enabled, weights.derived, routes, trace.active
    )
    module.route_draws(draws.inside, _draw_inside)
    gated: list[Any] = []
    patcher.callback(lambda: [module.set_gated(op, False, False) for op in gated])
    for op in entry_points():
        if not module.set_gated(op, True, op.__name__ in catalog.RANDOM or op.__name__ in _ALSO_DRAW):
            raise SetupError(
                f"{op.__name__} of {version.describe()} cannot be gated. Use a supported release."
            )
        gated.append(op)


@contextlib.contextmanager
def watching(observe: Callable[[Any, list[paddle.Tensor], Arguments, Keywords], None]) -> Iterator[None]:
    """Inside, `observe` gets each call before it runs, except those that another call or `observe` makes."""
    module = native.load()

    def configure(choose: Any, remembered: dict[bytes, Route]) -> None:
        module.configure_gate(
            paddle.Tensor, choose, paddle.is_grad_enabled, weights.derived, remembered, trace.active
        )

    def observed(op: Any, given: list[paddle.Tensor], args: Arguments, kwargs: Keywords) -> Any:
        configure(_choose_route, routes)
        try:
            observe(op, given, args, kwargs)
            return module.pass_gate(op, args, kwargs)
        finally:
            configure(choose_observed, {})

    def choose_observed(op: Any, *_: Any) -> Route:
        return Rewritten(Cause(op.__name__, "it is being checked"), functools.partial(observed, op))

    configure(choose_observed, {})
    try:
        yield
    finally:
        configure(_choose_route, routes)


def _choose_route(op: Any, given: list[paddle.Tensor], args: Arguments, kwargs: Keywords) -> Route:
    name, is_python = op.__name__, isinstance(op, types.FunctionType)
    specs = list(map(tensors.supported_spec, given))
    is_foreign = any(
        tensors.is_dist(x) and (not spec or spec.is_placeholder) for spec, x in zip(specs, given, strict=True)
    )
    if is_foreign or (name in catalog.ABOUT_LAYOUTS and not is_python):
        return Stock(op)
    if not all(spec or _has_values(x) for spec, x in zip(specs, given, strict=True)):
        if (specs[0] and writing.is_in_place(name)) or any(spec and spec.box is None for spec in specs):
            return Stock(op)
        return Rewritten(
            Cause(name, "another operand is sparse or has no data"), functools.partial(_on_dense, op)
        )
    if isinstance(kwargs.get("out"), paddle.Tensor | tuple | list):
        return Rewritten(Cause(name, "the result is copied to `out`"), lambda _, a, k: _into_out(op, a, k))
    meshes = [spec.layout.mesh for spec in specs if spec]
    # A learning rate or a mask may be on a mesh that spans the stage's.
    mesh = meshes[0] if writing.is_in_place(name) else min(meshes, key=lambda each: len(each.ranks))
    if any(map(_is_misplaced, given, [mesh] * len(given))):
        return Rewritten(
            Cause(name, "its operands are on different meshes"), lambda *call: _on_mesh(op, mesh, *call)
        )
    operands = [
        Operand(
            convert.layout_from(tuple(tensor.shape), mesh, spec.layout.placements if spec else ()),
            memory.dtype_of(tensor),
            weights.is_weight(tensor),
        )
        for spec, tensor in zip(specs, given, strict=True)
    ]
    args, kwargs = native.load().substitute(args, kwargs, operands)
    if is_python:
        plan = catalog.plan_by_rule(op.rule, operands, args, kwargs, version.HAS_NESTED_SHARDS)
        return OnPieces(name, op, operands, given, plan, takes_site=op.takes_site)
    is_legacy = writing.is_legacy(op)
    if _decomposes(known_as := f"legacy.{name}" if is_legacy else name, args, kwargs):
        cause = Cause(name, "it works across a split dim, so the ranks combine their results")
        return Rewritten(cause, functools.partial(_decomposed, DECOMPOSITIONS[known_as].run, op))
    plan = (
        None if is_legacy else catalog.plan_by_name(name, operands, args, kwargs, version.HAS_NESTED_SHARDS)
    )
    if plan.rule.draws if plan else name in catalog.RANDOM:
        route = OnPieces(name, op, operands, given, plan)
        reason = (
            "each piece is drawn from a seed of its own" if plan else "all ranks draw the whole from one seed"
        )
        return Rewritten(Cause(name, reason), functools.partial(_seeded, route))
    if catalog.suits_fused_kernel(name, operands):
        return Stock(op)
    return OnPieces(f"custom op {args[0]}" if name == "_run_custom_op" else name, op, operands, given, plan)


def _decomposed(run: Any, op: Any, given: list[paddle.Tensor], args: Arguments, kwargs: Keywords) -> Any:
    """auto_cast takes the operator as one: it casts its operands, and nothing that it is made of."""
    if not autocast.is_on():
        return run(op, *args, **catalog.plain_keywords(kwargs))
    cast = autocast.cast_operands(op.__name__, given)
    args, kwargs = native.load().substitute(args, kwargs, cast)
    with autocast.off():
        return run(op, *args, **catalog.plain_keywords(kwargs))


def _has_values(dense: paddle.Tensor) -> bool:
    return tensors.is_dense(dense) and (memory.has_data(dense) or 0 in memory.shape_of(dense))


def _on_dense(op: Any, given: list[paddle.Tensor], args: Arguments, kwargs: Keywords) -> Any:
    whole = [boundary.full_tensor(x) if tensors.is_dist(x) else x for x in given]
    if op.__name__ not in catalog.RANDOM:
        return native.load().call_with(op, args, kwargs, whole)
    # As `rnn`, whose state for dropout has no data.
    mesh = next(tensors.layout_of(x).mesh for x in given if tensors.is_dist(x))
    with draws.seeded(draws.next_key(mesh)):
        return native.load().call_with(op, args, kwargs, whole)


def _draw_inside(op: Any, args: Arguments, kwargs: Keywords | None) -> Any:
    """A dense draw in a mapped function. `seeded` ends the interception for its length."""
    with draws.seeded(draws.next_key_inside()):
        return op(*args, **(kwargs or {}))


def _seeded(route: OnPieces, *call: Any) -> Any:
    key = draws.next_key(route.mesh)
    with draws.seeded(draws.mixed(key, *route.plan.piece_numbers(world.rank())) if route.plan else key):
        return route(*call)


def _decomposes(name: str, args: Arguments, kwargs: Keywords) -> bool:
    with contextlib.suppress(*catalog.UNKNOWN_ARGUMENTS):
        return bool(DECOMPOSITIONS[name].applies(*args, **catalog.plain_keywords(kwargs)))
    return False


def _is_misplaced(tensor: paddle.Tensor, mesh: Mesh) -> bool:
    if spec := tensors.spec_or_none(tensor):
        return not spec.layout.mesh.same_grid(mesh)
    return tensor.is_leaf and needs_gradient(tensor) and tensors.is_parameter(tensor)


def _on_mesh(op: Any, mesh: Mesh, given: list[paddle.Tensor], args: Arguments, kwargs: Keywords) -> Any:
    """A dense parameter becomes a replica in place, as in Paddle, so that its gradient can wait as a Partial."""
    moved = []
    for tensor in given:
        if _is_misplaced(tensor, mesh) and tensors.is_dist(tensor):
            layout = tensors.layout_of(tensor).reduced
            tensor = resharding.reshard(
                tensor, mesh, layout.placements if layout.mesh.shape == mesh.shape else ()
            )
        elif _is_misplaced(tensor, mesh):
            replicated = convert.layout_from(tuple(tensor.shape), mesh, ())
            earlier = tensor.grad
            tensor._set_impl(tensors.wrap(memory.detached(tensor), replicated))
            if earlier is not None and memory.has_data(earlier):
                tensor._copy_gradient_from(tensors.wrap(memory.detached(earlier), replicated))
        moved.append(tensor)
    return native.load().call_with(op, args, kwargs, moved)


def _into_out(op: Any, args: Arguments, kwargs: Keywords) -> Any:
    out = kwargs["out"]
    result = op(*args, **{key: value for key, value in kwargs.items() if key != "out"})
    if isinstance(out, paddle.Tensor):
        return paddle.assign(result, out)
    return tuple(map(paddle.assign, result, out))
