"""Nested lists, tuples and dicts, taken apart in the order they were written and put together again."""

import contextlib
import copy
import functools
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

CONTAINERS = (list, tuple, dict)


class Branch(NamedTuple):
    """The shape of a container. A leaf's shape is None."""

    keys: tuple[Hashable, ...] | None  # None for a list or a tuple
    children: tuple["Branch | None", ...]


def flatten(value: Any, leaves: list[Any]) -> Branch | None:
    """Append the leaves of `value`, and return its shape."""
    if not isinstance(value, CONTAINERS):
        leaves.append(value)
        return None
    if isinstance(value, dict):
        return Branch(tuple(value), tuple([flatten(child, leaves) for child in value.values()]))
    for child in value:
        if isinstance(child, CONTAINERS):
            return Branch(None, tuple([flatten(child, leaves) for child in value]))
    leaves += value
    return _flat(len(value))


@functools.lru_cache(maxsize=64)
def _flat(length: int) -> Branch:
    return Branch(None, (None,) * length)


def refill(original: Any, tree: Branch | None, leaves: list[Any]) -> Any:
    """`rebuild`, with a short cut for the plain tuple or single value that most calls have."""
    if tree is None:
        return leaves[0]
    if type(original) is tuple and tree is _flat(len(original)):
        return tuple(leaves)
    return rebuild(original, iter(leaves))


def rebuild(original: Any, leaves: Iterator[Any]) -> Any:
    """`original` with new leaves. A container whose leaves are all the same is kept, so writes to it show."""
    if not isinstance(original, CONTAINERS):
        return next(leaves)
    before = original.values() if isinstance(original, dict) else original
    after = [rebuild(child, leaves) for child in before]
    if all(new is old for new, old in zip(after, before, strict=True)):
        return original
    if isinstance(original, dict):
        result = copy.copy(original)
        for key, child in zip(original, after, strict=True):
            result[key] = child
        return result
    return original._make(after) if hasattr(original, "_make") else type(original)(after)


def paths(tree: Branch | None, prefix: str = "") -> list[str]:
    """How each leaf is reached, such as `[0]['bias']`."""
    if tree is None:
        return [prefix]
    keys = range(len(tree.children)) if tree.keys is None else tree.keys
    return [
        path
        for key, child in zip(keys, tree.children, strict=True)
        for path in paths(child, f"{prefix}[{key!r}]")
    ]


def count(tree: Branch | None) -> int:
    return 1 if tree is None else sum(map(count, tree.children))


def paddle_order(tree: Branch | None, start: int = 0) -> list[int]:
    """The leaves' indices in the order of `paddle.utils.flatten`, which sorts a dict's keys."""
    if tree is None:
        return [start]
    groups = []
    for child in tree.children:
        groups.append(paddle_order(child, start))
        start += len(groups[-1])
    if tree.keys is not None:
        keys: Any = tree.keys
        # Keys that cannot be sorted have only the order they were written in.
        with contextlib.suppress(TypeError):
            groups = [groups[index] for index in sorted(range(len(groups)), key=keys.__getitem__)]
    return [index for group in groups for index in group]
