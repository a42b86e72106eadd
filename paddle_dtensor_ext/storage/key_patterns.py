"""The keys that an `ignore=` argument names."""

import fnmatch
import re
from collections.abc import Callable, Iterable
from typing import Any

from ..errors import ArgumentTypeError


def matcher(ignore: Any) -> Callable[[str], bool]:
    """Whether `ignore` names a key: as itself, as one of its dotted starts, or by a pattern."""
    names = list(ignore) if isinstance(ignore, Iterable) and not isinstance(ignore, str) else [ignore]
    if not all(isinstance(name, str) for name in names):
        raise ArgumentTypeError(f"ignore is {ignore!r:.80}. Pass keys or patterns, such as ['model.head.*'].")
    exact = set(names)
    patterns = [re.compile(fnmatch.translate(name)) for name in names if {*name} & {*"*?["}]

    def matches(key: str) -> bool:
        starts = [key, *(key[: dot.start()] for dot in re.finditer(r"\.", key))] if exact else []
        return any(start in exact or any(each.match(start) for each in patterns) for start in starts)

    return matches
