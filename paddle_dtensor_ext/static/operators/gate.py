"""Choosing the route of an operator that is appended to a program: Paddle's rule, ours on pieces, or a gather."""

import contextlib
import contextvars
import math
import types
from collections.abc import Iterator, Sequence
from typing import Any

import paddle
from paddle.base import core

from ...fill import draws as fill_draws
from ...layout import Layout
from ...layout.rules import Operand, Plan, Port, catalog
from ...layout.rules.pointwise import UPDATES
from ...runtime import convert, hooks, modes, native, world
from .. import crossing, programs, values
from ..boundary import reshard
from ..values import Value
from . import draws
from .pieces import SOME_SIZE, Call, run_on_pieces

# Paddle's rules for these are right in both directions, on even shards that our planner would not move. With
# them a program stays in the form that Paddle's passes optimize. test_static_conformance.py tries each.
TRUSTED = catalog.names("""
add add_n assign cast concat cos cross_entropy_with_softmax divide embedding equal exp full_like gelu greater_than
layer_norm less_than matmul mean multiply not_equal pow relu reshape rsqrt scale sigmoid silu sin slice softmax
split split_with_num sqrt square squeeze stack subtract sum swiglu tanh transpose triu unsqueeze where
""")
# These tie a program together, or run a step on all the gradients. Paddle's passes know them.
_PLUMBING = catalog.names("""
array_length array_pop array_read array_write_ builtin_combine builtin_split check_finite_and_unscale_
coalesce_tensor_ create_array_like fetch memcpy nop nop_ print send_v2 set_parameter set_persistable_value
share_data_ share_var update_loss_scaling_ update_parameter
""")
_NO_OPERATORS = catalog.ABOUT_LAYOUTS | _PLUMBING | UPDATES.keys()

_stands_aside = contextvars.ContextVar("stands_aside", default=False)


@contextlib.contextmanager
def standing_aside() -> Iterator[None]:
    """For Paddle's passes, which append operators to values that they have laid out themselves."""
    before = _stands_aside.set(True)
    try:
        yield
    finally:
        _stands_aside.reset(before)


def append(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = op.__name__
    is_python = isinstance(op, types.FunctionType)
    if not is_python and getattr(op, "__self__", None) is not core.pir.ops:  # a method of a concrete tensor
        with modes.dygraph():
            return native.load().pass_gate(op, args, kwargs)
    if not is_python and _is_paddles(name):
        return native.load().call_stock(op, args, kwargs)
    call = Call.of(op, args, kwargs)
    layouts = list(map(values.layout_or_none, call.given))
    if not any(layouts):
        inside = fill_draws.inside.get()
        if inside and not is_python and world.rank() in inside[0]:
            return draws.append_inside(call, *inside[:2])
        return call.stock(call.given)
    hooks.STEPS.enable()
    mesh = min((layout.mesh for layout in layouts if layout), key=lambda each: len(each.ranks))
    call = call._replace(given=[_on_mesh(value, mesh) for value in call.given], mesh=mesh)
    operands = [_operand(value, layout) for value, layout in zip(call.given, call.layouts, strict=True)]
    args, kwargs = call.with_operands(operands)
    if is_python:
        plan = catalog.plan_by_rule(op.rule, operands, args, kwargs, can_nest=False)
    else:
        plan = catalog.plan_by_name(name, operands, args, kwargs, can_nest=False)
    if plan.rule.draws if plan else name in catalog.RANDOM and not is_python:
        return draws.append(call, plan if plan and _suits_pieces(plan, operands) else None)
    if catalog.suits_fused_kernel(name, operands):
        return call.stock(list(map(_resharded, call.given, map(Port.plain, call.layouts))))
    if plan and not is_python and _suits_paddles_rule(name, plan, operands):
        results = call.stock(list(map(_resharded, call.given, plan.operands)))
    else:
        results = run_on_pieces(call, plan if plan and _suits_pieces(plan, operands) else None)
    return paddle.utils.map_structure(_readable, results)


def keeps_paddles_rule(name: str) -> bool:
    """Whether the gate may leave such an op in a program with distributed operands."""
    return any(
        name in group or name.rstrip("_") in group for group in (TRUSTED, catalog.FUSED, _NO_OPERATORS)
    )


def _is_paddles(name: str) -> bool:
    if _stands_aside.get() or programs.is_legacy() or programs.is_plain_to_static():
        return True
    return name in _NO_OPERATORS


def _on_mesh(value: Value, mesh: Any) -> Value:
    layout = values.layout_or_none(values.replicated_if_parameter(value, mesh))
    if layout is None or layout.mesh.same_grid(mesh):
        return value
    return reshard(value, mesh, layout.reduced.placements if layout.mesh.shape == mesh.shape else ())


def _operand(value: Value, layout: Layout) -> Operand:
    shape = tuple(SOME_SIZE if size < 0 else size for size in layout.shape)
    known = convert.layout_from(shape, layout.mesh, layout.placements)
    return Operand(known, values.dtype_of(value), _is_weight(value))


def _is_weight(value: Value) -> bool:
    derived = any(values.made_by(value, f"pd_op.{name}") for name in ("cast", "reshape", "transpose"))
    source = value.get_defining_op().operand_source(0) if derived else value
    return values.made_by(source, "builtin.parameter")


def _suits_paddles_rule(name: str, plan: Plan, operands: Sequence[Operand]) -> bool:
    if name not in TRUSTED and name not in catalog.FUSED:
        return False
    if name == "matmul" and any(x.ndim != 2 for x in operands) and _is_odd(operands):
        return False
    planned = [Operand(port.layout, x.dtype) for port, x in zip(plan.operands, operands, strict=True)]
    is_plain = not any(port.is_shifted or port.layout.partials for port in plan.operands)
    if plan.rule.shape is not None and (result := plan.result(0, ())):
        planned.append(Operand(result.layout, operands[0].dtype))
        is_plain = is_plain and not result.is_shifted
    is_plain = is_plain and not any(map(_splits_dynamic_dim, (*operands, *planned)))
    return is_plain and all(map(catalog.is_even, (*operands, *planned)))


def _is_odd(factors: Sequence[Operand]) -> bool:
    """A vector, or a batch that is broadcast."""
    x, y = factors
    return min(x.ndim, y.ndim) == 1 or (y.ndim > 2 and x.shape[:-2] != y.shape[:-2])


def _splits_dynamic_dim(x: Operand | Port) -> bool:
    dims = zip(x.layout.shape, x.layout.dim_axes, strict=True)
    return any(axes and size == SOME_SIZE for size, axes in dims)


def _suits_pieces(plan: Plan, operands: Sequence[Operand]) -> bool:
    """Not where a rank would need filler, or where the plan rests on a size that is not known yet."""
    if any(port.sparse for port in plan.operands):
        return False
    if plan.rule.reduction == "avg" and any(map(_splits_dynamic_dim, plan.operands)):
        return SOME_SIZE in plan.result(0, (1,) * len(plan.rule.results[0] or ())).layout.shape  # type: ignore[union-attr]
    unknown = max(x.shape.count(SOME_SIZE) for x in operands)
    if plan.rule.shape is None or not unknown:
        return True
    return unknown == 1 == plan.rule.shape.count(SOME_SIZE) and not any(
        port.is_shifted for port in plan.operands
    )


def _resharded(value: Value, port: Port) -> Value:
    """By Paddle's own op, which becomes one of its collectives on a GPU."""
    wanted = values.static_layout(value.shape, port.layout.mesh, port.layout.placements)
    if not value.is_dist():  # Paddle would relabel it in place, under the ops that have used it already
        value = crossing.moved(value, wanted.replicated, wanted.replicated, "an operator")
    return (
        value
        if values.distributed_layout(value).matches(wanted)
        else values.resharded_by_paddle(value, wanted)
    )


def _readable(result: Any) -> Any:
    """A scalar is reduced at once, so that a loss is the dense one on every rank."""
    layout = values.layout_or_none(result)
    if layout is None or not layout.partials or math.prod(layout.shape) != 1 or values.is_dynamic(layout):
        return result
    return reshard(result, layout.mesh, layout.reduced.placements)
