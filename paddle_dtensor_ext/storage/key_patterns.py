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

    def __bool__(self) -> bool:
        return bool(self._exact)

    def __contains__(self, key: str) -> bool:
        starts = _starts(key) if self else []
        return any(
            start in self._exact or any(each.match(start) for each in self._patterns) for start in starts
        )

    def spells_out(self, key: str) -> bool:
        """Whether it or its own layer is named. A wider name would excuse a whole model of the wrong size."""
        return key in self._exact or key.rpartition(".")[0] in self._exact


def _starts(key: str) -> list[str]:
    return [key, *(key[: dot.start()] for dot in re.finditer(r"\.", key))]
