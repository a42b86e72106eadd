"""The keys that an `ignore=` argument names."""

import fnmatch
import re
from collections.abc import Iterable
from typing import Any

from ..errors import ArgumentTypeError


class Ignored:
    """A key is among them as itself, by one of its dotted starts, or by a pattern."""

    def __init__(self, ignore: Any) -> None:
        names = list(ignore) if isinstance(ignore, Iterable) and not isinstance(ignore, str) else [ignore]
        if not all(isinstance(name, str) for name in names):
            raise ArgumentTypeError(
                f"ignore is {ignore!r:.80}. Pass keys or patterns, such as ['model.head.*']."
            )
        self._exact = set(names)
        self._patterns = [re.compile(fnmatch.translate(name)) for name in names if {*name} & {*"*?["}]

    def __contains__(self, key: str) -> bool:
        return self.spells_out(key) or any(
            each.match(start) for each in self._patterns for start in _starts(key)
        )

    def spells_out(self, key: str) -> bool:
        return bool(self._exact) and not self._exact.isdisjoint(_starts(key))


def _starts(key: str) -> list[str]:
    return [key, *(key[: dot.start()] for dot in re.finditer(r"\.", key))]
