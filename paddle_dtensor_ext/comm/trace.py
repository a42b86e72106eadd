"""A record of the tensor data that this rank sends, with the call that caused each move."""

import contextlib
import contextvars
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..layout import Layout
from ..runtime import introspection


class Event(NamedTuple):
    """One collective. `bytes` is what this rank sent; `source` and `target` are placements, as text."""

    operator: str
    file: str
    line: int
    collective: str
    bytes: int
    ranks: tuple[int, ...]
    shape: tuple[int, ...] | None
    source: str
    target: str
    reason: str
    advice: str


class Cause(NamedTuple):
    """Why an operator moves a tensor. A backward keeps the place of its forward."""

    operator: str
    reason: str
    advice: str = ""
    place: tuple[str, int] | None = None


class Trace:
    """`events` lists the collectives in order. `str` gives a table, in which repeats are counted."""

    def __init__(self) -> None:
        self.events: list[Event] = []

    @property
    def bytes(self) -> int:
        return sum(event.bytes for event in self.events)

    def __enter__(self) -> "Trace":
        active.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        active.remove(self)

    def __str__(self) -> str:
        repeats: dict[Event, list[int]] = {}
        for event in self.events:
            repeats.setdefault(event._replace(bytes=0), []).append(event.bytes)
        rows = [["line", "operator", "collective", "calls", "bytes", "tensor", "reason"]]
        for event, sizes in repeats.items():
            moved = "" if event.shape is None else f"{list(event.shape)} {event.source} -> {event.target}"
            place = f"{os.path.basename(event.file)}:{event.line}"
            rows.append(
                [
                    place,
                    event.operator,
                    event.collective,
                    f"{len(sizes)}",
                    f"{sum(sizes):,}",
                    moved,
                    event.reason,
                ]
            )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows] if self.events else []
        advice = dict.fromkeys(f"{event.operator}: {event.advice}" for event in self.events if event.advice)
        return "\n".join([*lines, f"{self.bytes:,} bytes sent", *advice])


active: list[Trace] = []
_cause: contextvars.ContextVar[Cause | None] = contextvars.ContextVar("cause", default=None)
_layouts: contextvars.ContextVar[tuple[Layout, Layout] | None] = contextvars.ContextVar(
    "layouts", default=None
)


@contextlib.contextmanager
def _setting(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[None]:
    previous = variable.set(value)
    try:
        yield
    finally:
        variable.reset(previous)


def because(cause: Cause) -> contextlib.AbstractContextManager[None]:
    """The outermost cause stands, so the steps of a decomposed operator carry that operator's name."""
    return _setting(_cause, _cause.get() or cause)


def current_cause() -> Cause | None:
    return _cause.get()


def between(source: Layout, target: Layout) -> contextlib.AbstractContextManager[None]:
    return _setting(_layouts, (source, target))


def record(collective: str, sent: int, ranks: Sequence[int]) -> None:
    file, line, function = introspection.callers_line()
    cause, layouts = _cause.get() or Cause(function, "it was asked for"), _layouts.get()
    source, target = (str(list(layout.placements)) for layout in layouts) if layouts else ("", "")
    shape = layouts[0].shape if layouts else None
    place = cause.place or (file, line)
    event = Event(cause.operator, *place, collective, sent, tuple(ranks), shape, source, target, *cause[1:3])
    for trace in active:
        trace.events.append(event)
