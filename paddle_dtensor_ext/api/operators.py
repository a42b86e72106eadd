"""Users' own rules, and the trace."""

from collections.abc import Callable, Sequence
from typing import Any

from ..comm.trace import Trace
from ..errors import ArgumentTypeError, kind_of
from ..layout.rules import catalog
from ..layout.rules.equations import read_equation
from ..ops import gate
from ..runtime.modes import entry_point


@entry_point
def register_rule(
    operator: str | Callable[..., Any],
    equation: str,
    *,
    summed: str = "",
    whole: str = "",
    linear: Sequence[int] = (),
) -> Any:
    """Let a custom op, given by its name, or a function run on pieces. For a function, returns the one to call.

    `equation` labels the dims of the tensor arguments and of the results. A label may be split if every result
    has it, or if it is in `summed`; not if it is in `whole`. `linear` lists the operands that may stay Partial.

    `...` is any number of dims, aligned from the right; `_` is a dim that is needed whole; a dim of size 1 is
    broadcast. Random draws inside the function are Paddle's own.

    >>> scaled_rows = dtx.register_rule(lambda x, w: x * w.unsqueeze(1), "r c, r -> r c")
    >>> rows = dtx.shard_tensor(np.ones((4, 2)), dist.ProcessMesh([0, 1]), [dist.Shard(0)])
    >>> scaled_rows(rows, paddle.arange(4.0, dtype="float64")).placements
    [Shard(dim=0)]
    """
    if not (isinstance(operator, str) or callable(operator)):
        raise ArgumentTypeError(
            f"the operator is {kind_of(operator)}. Pass a custom op's name, or a function."
        )
    if not all(isinstance(text, str) for text in (equation, summed, whole)):
        raise ArgumentTypeError(
            "the equation and the labels must be text, such as 'b i, i o -> b o' and summed='i'."
        )
    rule = read_equation(equation, summed, whole, linear)
    if isinstance(operator, str):
        catalog.CUSTOM_OP_RULES[operator] = rule
        gate.routes.clear()
        return None
    return gate.with_rule(operator, rule)


@entry_point
def trace() -> Trace:
    """A context manager that records the tensor data that this rank sends inside it. It changes no result.

    Print it for a table. `.bytes` is the total, and each of `.events` has `operator`, `file`, `line`, `collective`,
    `bytes`, `ranks`, `shape`, `source`, `target`, `reason` and `advice`. A backward's events carry the line of
    their forward. It does not see Paddle's own collectives, or those of Paddle's rules on a GPU.

    >>> rows = dtx.shard_tensor(np.ones((4, 2)), dist.ProcessMesh([0, 1]), [dist.Shard(0)])
    >>> with dtx.trace() as moved:
    ...     doubled = rows * 2
    >>> print(moved)
    0 bytes sent
    """
    return Trace()
