"""How often each parameter has been updated, by which a save tells a whole state from a torn one."""

import weakref
from collections.abc import Iterable
from typing import Any

# By the id of a parameter or a DistModel: two for each update since its load, and one for an unfinished update.
_halves: dict[int, int] = {}


def begin(owners: Iterable[Any]) -> None:
    for owner in owners:
        if id(owner) not in _halves:
            weakref.finalize(owner, _halves.pop, id(owner), None)
        _halves[id(owner)] = _halves.get(id(owner), 0) | 1


def end(owners: Iterable[Any]) -> None:
    for identity in map(id, owners):
        if _halves.get(identity, 0) & 1:
            _halves[identity] += 1


def count(owner: Any) -> int:
    return _halves.get(id(owner), 0) // 2


def is_unfinished(owner: Any) -> bool:
    return bool(_halves.get(id(owner), 0) & 1)


def reset(owners: Iterable[Any]) -> None:
    _halves.update((id(owner), 0) for owner in owners if id(owner) in _halves)
