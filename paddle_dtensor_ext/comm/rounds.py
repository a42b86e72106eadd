"""One round of an exchange, as requests to the job's store.

The store has one thread, and looks at every connection for each request. So the ranks are taken in branches: the last
of a branch to arrive joins its values, and the last of all reads the branches and posts the answer. The requests and
their bytes are linear in the ranks, and no rank makes more than a few hundred. Keys are reused, as none can be
deleted.
"""

import bisect
import contextlib
import functools
import hashlib
import json
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ..errors import CheckpointError, CommunicationError
from ..runtime import world
from . import store

BRANCH_RANKS = 128
STORE_ERRORS = (OSError, RuntimeError, ValueError)
# Added to a group's counter by a rank that stops waiting; the rounds are out of step from then on.
_ABANDONED = 1 << 48
_SECONDS_BEFORE_HINT = 10.0
_NAMED_RANKS = 8


class ByRank(list[Any]):
    """An answer with a value for each rank, in their order. Each gets its own alone, and the entries of `common`."""

    def __init__(self, values: Iterable[Any], common: dict[str, Any] | None = None) -> None:
        super().__init__(values)
        self.common = common


def name_ranks(ranks: Sequence[int]) -> str:
    more = f" and {len(ranks) - _NAMED_RANKS} more" if len(ranks) > _NAMED_RANKS else ""
    return f"rank{'' if len(ranks) == 1 else 's'} {', '.join(map(str, ranks[:_NAMED_RANKS]))}{more}"


class _Group(NamedTuple):
    name: str
    ascending: list[int]


@functools.lru_cache(256)
def _group(ranks: Sequence[int]) -> _Group:
    ascending = sorted(ranks)
    return _Group(hashlib.blake2b(repr(ascending).encode(), digest_size=12).hexdigest(), ascending)


class Round:
    def __init__(self, channel: str, ranks: Sequence[int], purpose: str = "", hint: str = "") -> None:
        name, self._ascending = _group(ranks if isinstance(ranks, range) else tuple(ranks))
        world.require_running(self._ascending[-1:])
        self._prefix, self._ranks, self._purpose, self._hint = f"dtx/{channel}/{name}", ranks, purpose, hint
        self._branches = range(0, len(ranks), BRANCH_RANKS)
        self._store = store.connection()
        # Nobody else writes these keys before the round is over, so they need not be read back.
        self._written: dict[str, str] = {}

    def run(self, text: str, answer: Callable[[list[Any]], tuple[str, ByRank | None]]) -> tuple[Any, Any]:
        """`text` is JSON. One rank has `answer` make of all of them a text for all, and perhaps a value for each."""
        try:
            return self._run(text, answer)
        except BaseException as error:
            # After a signal's handler has raised, this rank's next exchange would be taken for the rest of this one.
            if isinstance(error, CheckpointError) or not isinstance(error, STORE_ERRORS):
                self.abandon()
            raise

    def abandon(self) -> None:
        with contextlib.suppress(*STORE_ERRORS):  # the store may be gone
            for counter in ("arrivals", "answered"):
                self._add(counter, _ABANDONED)

    def _run(self, text: str, answer: Callable[[list[Any]], tuple[str, ByRank | None]]) -> tuple[Any, Any]:
        rank = world.rank()
        branch, place = divmod(bisect.bisect_left(self._ascending, rank), BRANCH_RANKS)
        branch *= BRANCH_RANKS
        self._write(f"value/{rank}", text)
        number = self._add(f"round/{rank}", 1)
        if self._is_last(branch, number):
            joined = (self._read(f"branch/{each}") for each in self._branches)
            texts = joined if len(self._branches) > 1 else [self._joined(0)]
            values = (value for text in texts for value in json.loads(text))
            by_rank = dict(zip(self._ascending, values, strict=True))
            self._post(*answer([by_rank[peer] for peer in self._ranks]))
        else:
            self._wait(number)
        common, has_own = json.loads(self._read("answer"))
        return common, json.loads(self._read(f"answer/{branch}"))[place] if has_own else None

    def _is_last(self, branch: int, number: int) -> bool:
        count = 1
        if len(self._branches) > 1:
            count = len(self._members(branch))
            if self._add(f"arrivals/{branch}", 1) != number * count:
                return False
            self._write(f"branch/{branch}", self._joined(branch))
        arrivals = self._add("arrivals", count)
        if arrivals >= _ABANDONED:
            raise self._abandoned()
        return arrivals == number * len(self._ranks)

    def _joined(self, branch: int) -> str:
        return f"[{','.join(self._read(f'value/{peer}') for peer in self._members(branch))}]"

    def _post(self, common: str, own: ByRank | None) -> None:
        if own is not None:
            by_rank = dict(zip(self._ranks, own, strict=True))
            for branch in self._branches:
                self._write(f"answer/{branch}", json.dumps([by_rank[peer] for peer in self._members(branch)]))
        self._write("answer", f"[{common},{int(own is not None)}]")
        self._add("answered", 1)

    def _wait(self, number: int) -> None:
        def answered() -> bool:
            count = self._add("answered", 0)
            if count % _ABANDONED < number and count >= _ABANDONED:
                raise self._abandoned()
            return count % _ABANDONED >= number

        timeout = remaining = world.timeout()
        if self._hint and timeout > _SECONDS_BEFORE_HINT:
            if store.poll(answered, _SECONDS_BEFORE_HINT):
                return
            remaining -= _SECONDS_BEFORE_HINT
            if absent := self._absent(number, "hint"):
                warnings.warn(f"{self._purpose}: still waiting for {absent}. {self._hint}", stacklevel=2)
        if store.poll(answered, remaining):
            return
        absent = self._absent(number, "error")
        self.abandon()
        raise CommunicationError(
            f"{self._purpose}: waited {timeout:g} s for {absent or 'ranks that the first to give up has named'}. "
            f"{self._hint or 'Every rank must make this call; look in the logs for one that died or skipped it.'} "
            "PADDLE_DTENSOR_TIMEOUT sets the wait, in seconds."
        )

    def _absent(self, number: int, occasion: str) -> str | None:
        """Only the first few who ask find out, since it may take a request for each rank."""
        if self._add(f"{occasion}/{number}", 1) > _NAMED_RANKS:
            return None
        absent = [rank for rank in self._suspects(number) if self._add(f"round/{rank}", 0) < number]
        return name_ranks(absent) if absent else "the answer of the last rank to arrive"

    def _suspects(self, number: int) -> Iterator[int]:
        for branch in self._branches:
            if self._add(f"arrivals/{branch}", 0) < number * len(members := self._members(branch)):
                yield from members

    def _abandoned(self) -> CommunicationError:
        return CommunicationError(
            f"{self._purpose}: a rank gave up waiting for its peers or was interrupted, so they are out of step. "
            f"{self._hint + ' ' if self._hint else ''}See that rank's error, and restart the job."
        )

    def _members(self, branch: int) -> list[int]:
        return self._ascending[branch : branch + BRANCH_RANKS]

    def _add(self, key: str, count: int) -> int:
        return self._store.add(f"{self._prefix}/{key}", count)

    def _write(self, key: str, text: str) -> None:
        store.write(f"{self._prefix}/{key}", text)
        self._written[key] = text

    def _read(self, key: str) -> str:
        return self._written.get(key) or store.read(f"{self._prefix}/{key}").decode()
