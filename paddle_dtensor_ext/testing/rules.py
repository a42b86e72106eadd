"""Trying a rule without ranks: cut dense inputs into pieces, run the operator on each, and put the results together."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import paddle

from ..errors import ArgumentError
from ..layout import REPLICATE, Layout, Mesh, Partial, Placement, Shard
from ..layout.blocks import in_blocks
from ..layout.rules import Operand, Plan, Rule, catalog, plan_call
from ..runtime import memory, native, version
from .comparing import difference, tensors_in


def check_rule(
    operator: str | Callable[..., Any], *args: Any, call: Callable[..., Any] | None = None
) -> None:
    """Raise an AssertionError unless the rule of `operator` is right for these dense arguments. It needs no ranks.

    `operator` is what `register_rule` returned, or the name of a custom op, with the function that calls it as
    `call`. Each dim of each tensor is split over 2 and 3 pieces, and each linear operand is made Partial.

    >>> norms = dtx.register_rule(lambda x: (x * x).sum(1), "r c -> r", summed="c")
    >>> dtx.testing.check_rule(norms, paddle.rand([5, 4]))
    """
    rule = (
        catalog.CUSTOM_OP_RULES.get(operator)
        if isinstance(operator, str)
        else getattr(operator, "rule", None)
    )
    kernel = call or operator
    if rule is None or not callable(kernel):
        raise ArgumentError(
            f"check_rule: {operator!r} has no rule, or no function. Pass what register_rule returned, or the name "
            "of a custom op that has a rule, with call=."
        )
    if not verify(rule, kernel, args):
        raise ArgumentError(
            "check_rule: the rule lets no dim of these tensors be split. Check its labels and sizes."
        )


def verify(rule: Callable[..., Rule | None], kernel: Callable[..., Any], args: tuple[Any, ...]) -> int:
    """How many layouts were tried."""
    given = tensors_in(args)
    with paddle.no_grad():
        expected = tensors_in(kernel(*native.load().substitute(args, {}, [x.clone() for x in given])[0]))
        plans = [plan for operands in _layouts(given) if (plan := _plan(rule, operands, args))]
        for plan in plans:
            for index, (found, whole) in enumerate(zip(_joined(plan, kernel, args), expected, strict=True)):
                if found is not None and (fault := difference(found, whole.numpy())):
                    layouts = ", ".join(str(list(port.layout.placements)) for port in plan.operands)
                    raise AssertionError(
                        f"check_rule: with operands placed {layouts} on {plan.operands[0].layout.mesh}, result "
                        f"{index} differs from the dense one: {fault}. Mark that label as whole, or correct the rule."
                    )
    return len(plans)


def _layouts(given: Sequence[paddle.Tensor]) -> Iterator[list[Operand]]:
    for count in (2, 3):
        mesh = Mesh.of([count])
        choices: list[dict[int, Placement]] = [dict.fromkeys(range(len(given)), Partial())]
        for at, x in enumerate(given):
            choices += [{at: Shard(dim)} for dim in range(x.ndim)]
            choices.append({at: Partial()})
        for choice in choices:
            if any(p == Partial() and given[at].dtype == paddle.bool for at, p in choice.items()):
                continue
            yield [
                Operand(
                    Layout.of(x.shape, mesh, [choice.get(at, REPLICATE)], version.SPLIT_RULE),
                    memory.dtype_of(x),
                )
                for at, x in enumerate(given)
            ]


def _plan(rule: Callable[..., Rule | None], operands: list[Operand], args: tuple[Any, ...]) -> Plan | None:
    """None where nothing is split, or a rank has no work, which is no concern of a rule."""
    found = rule(*native.load().substitute(args, {}, operands)[0])
    plan = found and plan_call(found, operands)
    if not plan or any(port.sparse for port in plan.operands):
        return None
    return plan if any(port.layout.shard_axes or port.layout.partials for port in plan.operands) else None


def _joined(plan: Plan, kernel: Callable[..., Any], args: tuple[Any, ...]) -> list[np.ndarray | None]:
    ranks = plan.operands[0].layout.mesh.ranks
    wholes: dict[int, np.ndarray | None] = {}
    for rank in ranks:
        pieces = []
        for x, port in zip(tensors_in(args), plan.operands, strict=True):
            piece = memory.copy_of(x, in_blocks(port.layout, port.block).box(rank))
            # Shares of both signs that add up to 1, since `abs` is linear in positive ones.
            pieces.append(piece * (-1 if rank else len(ranks)) if port.layout.partials else piece)
        if plan.rule.attributes:
            port = plan.result(0, ()) if plan.rule.shape is not None else None  # type: ignore[assignment]
            shape = in_blocks(port.layout, port.block).box(rank).shape if port else ()
            results = kernel(pieces[0], *plan.rule.attributes(shape))
        else:
            results = native.load().call_with(kernel, args, {}, pieces)
        for index, result in enumerate(tensors_in(results)):
            wholes[index] = _with_piece(wholes.get(index), plan, index, rank, result)
    return list(wholes.values())


def _with_piece(whole: np.ndarray | None, plan: Plan, index: int, rank: int, result: paddle.Tensor) -> Any:
    try:
        port = plan.result(index, tuple(result.shape))
    except ValueError:
        raise AssertionError(
            f"check_rule: result {index} has {result.ndim} dims, unlike its labels."
        ) from None
    if port is None:
        return None
    values, box = result.numpy(), in_blocks(port.layout, port.block).box(rank)
    if values.shape != box.shape:
        raise AssertionError(
            f"check_rule: a piece of result {index} has shape {list(values.shape)}, not {list(box.shape)}."
        )
    whole = np.zeros(port.layout.shape, values.dtype) if whole is None else whole
    if partial := port.layout.partials.get(0):
        whole[box.view_index] += values / len(port.layout.mesh.ranks) if partial.op == "avg" else values
    else:
        whole[box.view_index] = values
    return whole
