"""Reading a user's rule, such as "... i, i o -> ... o"."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from ...errors import ArgumentError
from .rule import Labels, Operand, Rule, operands_in


def read_equation(equation: str, summed: str, whole: str, linear: Sequence[int]) -> Callable[..., Rule]:
    """A function like those in `RULES`."""
    if not re.fullmatch(r"[\w\s,.]*->[\w\s,.]*", equation):
        raise ArgumentError(
            f"the rule {equation!r} is not of the form 'b i, i o -> b o'. Give a word for each dim, a comma "
            "between tensors, and one arrow."
        )
    terms, results = ([term.split() for term in side.split(",")] for side in equation.split("->"))
    given = {label for term in terms for label in term}
    if unknown := {*summed.split(), *whole.split()} - given:
        raise ArgumentError(f"no operand of {equation!r} has the label {min(unknown)!r}. Check its spelling.")
    if any(not 0 <= position < len(terms) for position in linear):
        raise ArgumentError(
            f"linear is {list(linear)}, but {equation!r} has {len(terms)} operands. Count from 0."
        )
    # A split is allowed only where the rule says what becomes of it.
    free = {label for label in given if label in summed.split() or all(label in term for term in results)}
    free -= {*whole.split(), "_", *(label for term in terms for label in term if term.count(label) > 1)}

    def labels(term: list[str], ndim: int) -> Labels:
        found: list[Any] = []
        for label in term:
            dims = range(len(term) - 1 - ndim, 0) if label == "..." else [label]
            found += [dim if label in free else None for dim in dims]
        return found

    def rule(*args: Any, **kwargs: Any) -> Rule:
        operands = operands_in(*args, *kwargs.values())
        labelled: dict[Operand, Labels] = {
            x: labels(term, x.ndim) for x, term in zip(operands, terms, strict=False)
        }
        if len(operands) != len(terms) or any(len(own) != x.ndim for x, own in labelled.items()):
            raise ArgumentError(
                f"the rule {equation!r} does not fit tensors of shapes {[list(x.shape) for x in operands]}. Give "
                "a term for each tensor argument and a word for each dim, or '...' for any number of dims."
            )
        batch = max(
            (x.ndim + 1 - len(term) for x, term in zip(operands, terms, strict=True) if "..." in term),
            default=0,
        )
        outputs = [labels(term, len(term) - 1 + batch) for term in results]
        return Rule(labelled, outputs, [[operands[position]] for position in linear])

    return rule
