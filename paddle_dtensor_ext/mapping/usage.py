"""Finding what no rank's backward needs: collectives whose results go unused, and arguments without a gradient.

A rank cannot tell that alone, since a peer may have taken another branch. The ranks ask each other in the first
backward of a signature, and in later ones only if something was unused then.
"""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import paddle

from ..comm import control
from ..runtime import native
from ..runtime.autograd import nodes_of
from .scope import Scope


def _asks(scope: Scope, question: Hashable) -> bool:
    return not scope.is_manual and scope.history is not None and scope.history.has_unused.get(question, True)


def _exchange(scope: Scope, value: Any) -> list[Any]:
    """The distinct values of the ranks."""
    assert scope.mesh is not None
    return control.exchange(
        "usage",
        control.peers_in(scope.mesh),
        value,
        purpose="the backward of a local_map",
        combine=lambda found: list({repr(each): each for each in found}.values()),
    )


def unused_arguments(scope: Scope, seeded: Hashable, used: Sequence[bool]) -> list[bool]:
    """`seeded` tells which outputs got a gradient, and `used` which arguments did on this rank."""
    question = "arguments", seeded, len(used)
    if not scope.is_manual and scope.mesh is not None and scope.mesh.size(sorted(scope.varying_axes)) == 1:
        return [not each for each in used]  # the ranks all do the same
    if not _asks(scope, question):
        return [False] * len(used)
    by_rank = _exchange(scope, used)
    scope.history.has_unused.setdefault(question, not all(map(all, by_rank)))
    return [not any(each) for each in zip(*by_rank, strict=True)]


@contextlib.contextmanager
def without_unused_collectives(
    scope: Scope, seeded: Hashable, roots: Sequence[paddle.Tensor]
) -> Iterator[None]:
    """Inside, such a collective passes nothing back. Its zeros would turn into NaN at a slope such as sqrt's at 0."""
    question, unused = ("collectives", seeded), []
    if scope.collectives and _asks(scope, question):
        with paddle.enable_grad():
            unused = _unused_collectives(scope, roots)
        scope.history.has_unused.setdefault(question, bool(unused))
    cuts = [native.load().cut_edge(token, x) for x, token in unused if not x.stop_gradient]
    try:
        yield
    finally:
        for cut in cuts:
            cut.mend()


def _unused_collectives(
    scope: Scope, roots: Sequence[paddle.Tensor]
) -> list[tuple[paddle.Tensor, paddle.Tensor]]:
    numbers = {native.load().node_address(token): at for at, (_, token) in enumerate(scope.collectives)}
    # For the outputs, and then for each collective's input: the collectives that it comes from directly.
    sources = [_collectives_behind(each, numbers) for each in (roots, *([x] for x, _ in scope.collectives))]
    by_rank = _exchange(scope, sources)
    needed = {number for own in by_rank for number in own[0]}
    for number in reversed(range(len(numbers))):
        needed.update(earlier for own in by_rank if number in needed for earlier in own[1 + number])
    return [each for number, each in enumerate(scope.collectives) if number not in needed]


def _collectives_behind(tensors: Sequence[paddle.Tensor], numbers: dict[int, int]) -> list[int]:
    pending, seen, found = nodes_of([each for each in tensors if not each.stop_gradient]), set(), []
    while pending:
        node = pending.pop()
        if node.node_ptr() in numbers:
            found.append(numbers[node.node_ptr()])
        elif "Recompute" in node.name():  # it may use any of them, with no edge to show it
            return list(numbers.values())
        elif node.node_ptr() not in seen:
            seen.add(node.node_ptr())
            pending += filter(None, node.next_functions)
    return found
