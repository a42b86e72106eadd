"""Matching `in_placements` and its kin to the leaves of arguments or results."""

import inspect
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import LayoutError
from ..layout import Placements
from . import trees
from .trees import Branch


@dataclass(frozen=True)
class Nested:
    """Placements for the children of a list or tuple, or with `keys` of a dict."""

    keys: tuple[Hashable, ...] | None
    children: tuple["PlacementTree", ...]

    @property
    def is_flat(self) -> bool:
        return self.keys is None and not any(isinstance(child, Nested) for child in self.children)


# Placements or None apply to every tensor at or below their position.
PlacementTree = Nested | Placements | None


def entries_of(stated: PlacementTree) -> list[Placements]:
    if isinstance(stated, Nested):
        return [entry for child in stated.children for entry in entries_of(child)]
    return [] if stated is None else [stated]


def match(stated: PlacementTree, tree: Branch | None, argument: str, warn_of_order: bool) -> list[Any]:
    """The placements, or None, of each leaf of `tree`."""
    if isinstance(stated, Nested) and stated.is_flat and len(stated.children) == trees.count(tree):
        return _match_flat(stated.children, tree, argument, warn_of_order)
    return _match_nested(stated, tree, argument, "")


def match_arguments(
    stated: PlacementTree,
    func: Callable[..., Any],
    positional: Branch,
    keywords: Branch,
    argument: str,
    warn_of_order: bool,
) -> list[Any]:
    """Like `match`, for the leaves of the positional arguments followed by those of the keywords."""
    if not isinstance(stated, Nested):
        return [stated] * (trees.count(positional) + trees.count(keywords))
    given, names = len(positional.children), _parameter_names(func)
    if stated.keys is None:
        sizes = (given, trees.count(positional)) if stated.is_flat else (given,)
        fits_without_self = len(stated.children) + 1 in (*sizes, given + len(keywords.children))
        if names[:1] in (["self"], ["cls"]) and (stated.children[0] is not None or fits_without_self):
            stated = Nested(None, (None, *stated.children))
        if len(stated.children) in sizes or not given < len(stated.children) <= len(names):
            return match(stated, positional, argument, warn_of_order) + [None] * trees.count(keywords)
    # The entries are by parameter: a dict of names, or a list that runs on past the positional arguments.
    by_name = dict(zip(stated.keys or names, stated.children, strict=False))
    passed = [*(names + [""] * given)[:given], *(keywords.keys or ())]
    if unknown := [name for name in by_name if name not in names and name not in passed]:
        raise LayoutError(
            f"{argument} names {unknown}, but the function's parameters are {names}. Use those."
        )
    return [
        entry
        for name, child in zip(passed, positional.children + keywords.children, strict=True)
        for entry in _match_nested(by_name.get(name), child, argument, f"[{name!r}]")
    ]


def _parameter_names(func: Callable[..., Any]) -> list[Hashable]:
    try:
        parameters = inspect.signature(getattr(func, "forward", func)).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def _match_flat(
    entries: Sequence[PlacementTree], tree: Branch | None, argument: str, warn_of_order: bool
) -> list[Any]:
    by_leaf = dict(zip(trees.paddle_order(tree), entries, strict=True))
    result = [by_leaf[index] for index in range(len(entries))]
    if result != list(entries):
        as_written = ", ".join(
            f"{path}: {_show(entry)}" for path, entry in zip(trees.paths(tree), entries, strict=True)
        )
        message = (
            f"{argument} is a flat list, but it describes a dict whose keys are not in sorted order. Paddle would "
            f"sort them, which gives other placements than {as_written}. Mirror the dict, as in "
            f"{_show_mirrored(tree, iter(entries))}."
        )
        if not warn_of_order:
            raise LayoutError(message)
        warnings.warn(f"local_map: {message}", stacklevel=2)
    return result


def _match_nested(stated: PlacementTree, tree: Branch | None, argument: str, path: str) -> list[Any]:
    if not isinstance(stated, Nested):
        return [stated] * trees.count(tree)
    if (
        tree is not None
        and stated.keys is None
        and tree.keys is None
        and len(stated.children) == len(tree.children)
    ):
        pairs = list(zip(range(len(tree.children)), stated.children, tree.children, strict=True))
    elif (
        tree is not None
        and stated.keys is not None
        and tree.keys is not None
        and {*stated.keys} == {*tree.keys}
    ):
        by_key = dict(zip(stated.keys, stated.children, strict=True))
        pairs = [(key, by_key[key], child) for key, child in zip(tree.keys, tree.children, strict=True)]  # type: ignore[misc]
    elif (
        not path
        and stated.keys is None
        and len(stated.children) == 1
        and isinstance(stated.children[0], Nested)
    ):
        return _match_nested(stated.children[0], tree, argument, "")
    else:
        raise LayoutError(
            f"{argument}{path} has {_describe(stated)}, but there {'are' if tree else 'is'} {_describe(tree)} to "
            "place. Give one entry for each value, with None for what is not a tensor."
        )
    return [
        entry
        for key, inner, child in pairs
        for entry in _match_nested(inner, child, argument, f"{path}[{key!r}]")
    ]


def _describe(node: Nested | Branch | None) -> str:
    if node is None:
        return "a single value"
    if node.keys is not None:
        return f"the keys {list(node.keys)}"
    return f"{len(node.children)} {'entries' if isinstance(node, Nested) else 'values'}"


def _show(entry: Any) -> str:
    return "None" if entry is None else str(list(entry))


def _show_mirrored(tree: Branch | None, entries: Any) -> str:
    if tree is None:
        return _show(next(entries))
    children = [_show_mirrored(child, entries) for child in tree.children]
    if tree.keys is None:
        return f"[{', '.join(children)}]"
    return "{" + ", ".join(f"{key!r}: {child}" for key, child in zip(tree.keys, children, strict=True)) + "}"
