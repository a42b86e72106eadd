"""Read a remote file: a header through a small read-ahead, and data through requests that were planned."""

from __future__ import annotations

import bisect
import collections
import contextlib
import contextvars
import errno
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from .store import Entry
from .url import Url

REQUEST_BYTES = 4 << 20
IN_FLIGHT = 8
# Views of one fused tensor, and rows that straddle two requests, come back to what was just read.
_KEPT_BEHIND = 3
# A request costs more than this many unwanted bytes.
_JOINED_GAP_BYTES = 32 << 10
_READ_AHEAD_BYTES = 16 << 10
_MAX_REMEMBERED_BYTES = 64 << 20

_A = TypeVar("_A")
_B = TypeVar("_B")


class Extent(NamedTuple):
    file: Url
    start: int
    stop: int


def in_parallel(function: Callable[[_A], _B], items: Iterable[_A]) -> list[_B]:
    with ThreadPoolExecutor(2 * IN_FLIGHT) as pool:
        return list(pool.map(function, items))


def joined(extents: Iterable[Extent]) -> list[Extent]:
    """Bounded requests that cover `extents` with no byte twice, in the order of their first use."""
    requests: list[tuple[int, Extent]] = []
    by_file = collections.defaultdict(list)
    for order, extent in enumerate(extents):
        by_file[extent.file].append((extent.start, extent.stop, order))
    for file, wanted in by_file.items():
        spans: list[list[int]] = []
        for start, stop, order in sorted(wanted):
            if spans and start <= min(spans[-1][1] + _JOINED_GAP_BYTES, spans[-1][0] + REQUEST_BYTES - 1):
                spans[-1][1:] = (
                    max(spans[-1][1], min(stop, spans[-1][0] + REQUEST_BYTES)),
                    min(spans[-1][2], order),
                )
                start = spans[-1][1]
            spans += [[at, min(at + REQUEST_BYTES, stop), order] for at in range(start, stop, REQUEST_BYTES)]
        requests += [(order, Extent(file, start, stop)) for start, stop, order in spans]
    return [extent for _, extent in sorted(requests, key=lambda request: request[0])]


def _fetch(extent: Extent) -> bytes:
    file, start, stop = extent
    data = file.store.fetch(file.path, start, stop)
    if len(data) < stop - start:
        raise OSError(errno.EIO, f"the store sent {len(data):,} of {stop - start:,} bytes")
    return data


class _Prefetch:
    """The reads drive it: one that reaches a request starts those that follow."""

    def __init__(self, requests: list[Extent], pool: ThreadPoolExecutor) -> None:
        self._requests, self._pool = requests, pool
        self._by_file: dict[Url, list[tuple[int, int]]] = collections.defaultdict(list)
        for number, request in enumerate(requests):
            bisect.insort(self._by_file[request.file], (request.start, number))
        self._ahead: dict[int, Future[bytes]] = {}
        self._behind: dict[int, Future[bytes]] = {}
        self._started = 0

    def span_at(self, file: Url, offset: int) -> tuple[int, bytes] | None:
        starts = self._by_file.get(file, ())
        place = bisect.bisect_right(starts, (offset, len(self._requests))) - 1
        if place < 0 or offset >= self._requests[number := starts[place][1]].stop:
            return None
        future = self._behind.pop(number, None) or self._ahead.pop(number, None) or self._start(number)
        self._behind[number] = future
        if len(self._behind) > _KEPT_BEHIND:
            del self._behind[next(iter(self._behind))]
        for later in range(max(self._started, number + 1), min(number + IN_FLIGHT, len(self._requests))):
            self._ahead[later], self._started = self._start(later), later + 1
        while len(self._ahead) > IN_FLIGHT:
            self._ahead.pop(next(iter(self._ahead))).cancel()
        return starts[place][0], future.result()

    def _start(self, number: int) -> Future[bytes]:
        return self._pool.submit(_fetch, self._requests[number])


_prefetch: contextvars.ContextVar[_Prefetch | None] = contextvars.ContextVar("prefetch", default=None)


def is_prefetching() -> bool:
    return _prefetch.get() is not None


@contextlib.contextmanager
def prefetching(extents: Iterable[Extent]) -> Iterator[None]:
    """Reads inside it are served from joined requests, several in flight. They should come in the given order."""
    pool = ThreadPoolExecutor(IN_FLIGHT, "checkpoint.fetch")
    token = _prefetch.set(_Prefetch(joined(extents), pool))
    try:
        yield
    finally:
        _prefetch.reset(token)
        pool.shutdown(wait=False, cancel_futures=True)


def read_into(file: Url, entry: Entry, offset: int, target: memoryview) -> None:
    """The range must lie inside the file."""
    prefetch = _prefetch.get()
    while target:
        span = prefetch and prefetch.span_at(file, offset)
        start, data = span or _header_span(file, entry, offset, len(target))
        part = memoryview(data)[offset - start :][: len(target)]
        target[: len(part)] = part
        offset, target = offset + len(part), target[len(part) :]


def _header_span(file: Url, entry: Entry, offset: int, count: int) -> tuple[int, bytes]:
    """A snapshot remembers these, since parsers look twice, and the other ranks of a load ask for the same."""
    answers = {} if file.store.answers is None else file.store.answers
    spans = answers.setdefault(("read", file.path, entry.version), [])
    place = bisect.bisect_right(spans, offset, key=lambda span: span[0])
    if place and offset < spans[place - 1][0] + len(spans[place - 1][1]):
        return spans[place - 1]
    end = spans[place][0] if place < len(spans) else entry.size
    span = offset, _fetch(Extent(file, offset, min(offset + max(count, _READ_AHEAD_BYTES), end)))
    answers["bytes",] = answers.get(("bytes",), 0) + len(span[1])
    if answers["bytes",] <= _MAX_REMEMBERED_BYTES:
        spans.insert(place, span)
    return span
