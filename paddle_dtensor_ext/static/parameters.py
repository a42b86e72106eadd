"""Sharding a parameter that was created in a PIR program, together with its initializer."""

from typing import Any

import paddle
from paddle.base.libpaddle import pir

from ..errors import ArgumentError
from ..fill import formulas
from ..fill.formulas import Formula
from ..layout import Layout
from ..params.parameters import SUFFIX, stem
from . import constants, moves, values
from .values import Operation, Value


def shard(parameter: Value, layout: Layout) -> Value:
    """The same value, now distributed and named `<name>.dist`. The startup program makes only its shard."""
    name, startup = parameter.name, paddle.static.default_startup_program()
    setter = _setter_of(name, startup)
    if not parameter.use_empty() or setter is None:
        raise ArgumentError(
            f"the parameter {name!r} is in use already, or is not made by the current startup program. "
            "Shard it right after creating it, under the same program_guard."
        )
    name = stem(name) + SUFFIX
    with paddle.static.program_guard(startup):
        whole = setter.operand_source(0)
        pir.set_insertion_point(setter)
        initial = _initial_shard(whole, layout)
        whole.persistable, initial.persistable = False, True
        paddle._pir_ops.set_parameter(initial, name)
        setter.erase()
        _erase_if_unused(whole)
    paddle.static.default_main_program().set_parameters_from(startup)
    parameter.get_defining_op().set_str_attr("parameter_name", name)
    values.distribute_leaf(parameter, layout)
    return parameter


def _setter_of(name: str, startup: Any) -> Operation | None:
    ops = reversed(startup.global_block().ops)
    return next(
        (op for op in ops if op.name() == "builtin.set_parameter" and op.attrs()["parameter_name"] == name),
        None,
    )


def _initial_shard(whole: Value, layout: Layout) -> Value:
    dtype, formula = values.dtype_of(whole), _formula_of(whole.get_defining_op())
    if formula is not None and dtype.name in formula.dtype_names:
        return constants.from_formula(formula, layout, dtype, "shard_tensor")
    source = values.layout_or_none(whole) or layout.replicated
    step = moves.step_between(source, layout, dtype, "shard_tensor")
    return moves.append(step, whole, source, layout, as_piece=False).value


def _formula_of(op: Operation) -> Formula | None:
    """What an initializer's op computes, if a box of it can be made alone."""
    name, attrs = op.name().removeprefix("pd_op."), op.attrs()
    if name == "full":
        return formulas.Constant(attrs["value"])
    if attrs.get("seed"):
        return None
    if name == "cast":  # how initializers make half types
        return _formula_of(op.operand_source(0).get_defining_op())
    if name == "gaussian":
        return formulas.Normal(attrs["mean"], attrs["std"])
    if name == "truncated_gaussian_random":
        return formulas.TruncatedNormal(attrs["mean"], attrs["std"], attrs["a"], attrs["b"])
    if name == "uniform" and all(values.made_by(bound, "pd_op.full") for bound in op.operands_source()[1:]):
        return formulas.Uniform(
            *(bound.get_defining_op().attrs()["value"] for bound in op.operands_source()[1:])
        )
    return None


def _erase_if_unused(value: Value) -> None:
    op = value.get_defining_op()
    if op is not None and all(result.use_empty() for result in op.results()):
        operands = list({operand.id: operand for operand in op.operands_source()}.values())
        op.erase()
        for operand in operands:
            _erase_if_unused(operand)
