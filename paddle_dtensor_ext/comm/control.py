"""The control plane: small values that ranks compare on the host, such as shapes, keys, hashes and faults.

They travel through the store, apart from the data collectives. So they need no device sync, a rank that
stays away cannot garble a tensor, and the wait is bounded. The store cannot delete, so keys are reused.
"""

import contextlib
import hashlib
import json
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from .. import errors
from ..errors import CheckpointError, CommunicationError, DTensorError
from ..layout import Mesh
from ..runtime import world
from . import store

# Added to a group's counter by a rank that stops waiting; the rounds are out of step from then on.
_ABANDONED = 1 << 48
_SECONDS_BEFORE_HINT = 10.0
_STORE_ERRORS = (OSError, RuntimeError, ValueError)


def exchange(
    channel: str,
    ranks: Sequence[int],
    value: Any,
    *,
    purpose: str,
    combine: Callable[[list[Any]], Any] | None = None,
    hint: str = "",
) -> Any:
    """The JSON values of all `ranks`, in their order; or `combine` of that list, run on one of them.

    Every rank of `ranks` calls this, with the same `purpose`. Channels count their rounds apart; one
    channel serves one thread. `hint` explains a rank's absence, in a warning and then in the error.
    """
    return _exchange(channel, ranks, {"purpose": purpose, "value": value}, combine, hint)


def exchange_outcome(
    channel: str,
    ranks: Sequence[int],
    compute: Callable[[], Any],
    *,
    purpose: str,
    combine: Callable[[list[Any]], Any] | None = None,
    hint: str = "",
) -> Any:
    """Like `exchange` of `compute()`, but an error in it on any rank is raised on all, naming that rank."""
    if len(ranks) == 1:
        return exchange(channel, ranks, compute(), purpose=purpose, combine=combine)
    try:
        value = compute()
    except Exception as error:
        try:
            _exchange(channel, ranks, {"purpose": purpose, "fault": _fault(error)}, combine, hint)
        except DTensorError as shared:
            raise shared from error
        raise
    return exchange(channel, ranks, value, purpose=purpose, combine=combine, hint=hint)


def abandon(channel: str, ranks: Sequence[int]) -> None:
    """Make every exchange of `ranks` on this channel raise at once, whether it is waiting or yet to come."""
    if len(ranks) > 1:
        _Round(_prefix(channel, ranks), ranks, "", "").abandon()


def _prefix(channel: str, ranks: Sequence[int]) -> str:
    return f"dtx/{channel}/{hashlib.blake2b(repr(sorted(ranks)).encode(), digest_size=12).hexdigest()}"


def peers_in(mesh: Mesh) -> list[int]:
    """The ranks with which this one agrees about a tensor on `mesh`, lowest first. Outside it, it is alone."""
    return [world.rank()] if world.is_single_process() or world.rank() not in mesh else sorted(mesh.ranks)


def name_ranks(ranks: Sequence[int]) -> str:
    listed = ", ".join(map(str, ranks[:8])) + (f" and {len(ranks) - 8} more" if len(ranks) > 8 else "")
    return f"rank {listed}" if len(ranks) == 1 else f"ranks {listed}"


def _exchange(
    channel: str,
    ranks: Sequence[int],
    envelope: dict[str, Any],
    combine: Callable[..., Any] | None,
    hint: str,
) -> Any:
    text = json.dumps(envelope)
    if len(ranks) == 1:
        values = [json.loads(text)["value"]]
        return json.loads(json.dumps(combine(values))) if combine else values
    world.require_running(ranks)
    try:
        answer = _Round(_prefix(channel, ranks), ranks, envelope["purpose"], hint).run(text, combine)
    except DTensorError:
        raise
    except _STORE_ERRORS as error:
        raise CommunicationError(
            f"{envelope['purpose']}: the job's store, which rank 0 hosts, does not answer. "
            "Rank 0 has probably ended; see its log."
        ) from error
    if "fault" in answer:
        kind, message = answer["fault"]
        raise getattr(errors, kind, DTensorError)(message)
    return answer["value"]


class _Round:
    """The last rank to arrive reads every value and posts the answer, so the store's work is linear."""

    def __init__(self, prefix: str, ranks: Sequence[int], purpose: str, hint: str) -> None:
        self._prefix, self._ranks, self._purpose, self._hint = prefix, ranks, purpose, hint
        self._store = store.connection()

    def run(self, text: str, combine: Callable[..., Any] | None) -> dict[str, Any]:
        try:
            return self._run(text, combine)
        except BaseException as error:
            # After a signal's handler has raised, this rank's next exchange would be taken for the rest of this one.
            if isinstance(error, CheckpointError) or not isinstance(error, _STORE_ERRORS):
                self.abandon()
            raise

    def abandon(self) -> None:
        with contextlib.suppress(*_STORE_ERRORS):  # the store may be gone
            for counter in ("arrivals", "answered"):
                self._store.add(f"{self._prefix}/{counter}", _ABANDONED)

    def _run(self, text: str, combine: Callable[..., Any] | None) -> dict[str, Any]:
        prefix, rank = self._prefix, world.rank()
        store.write(f"{prefix}/value/{rank}", text)
        number = self._store.add(f"{prefix}/round/{rank}", 1)
        arrivals = self._store.add(f"{prefix}/arrivals", 1)
        if arrivals >= _ABANDONED:
            raise self._abandoned()
        if arrivals == number * len(self._ranks):
            envelopes = [json.loads(store.read(f"{prefix}/value/{peer}")) for peer in self._ranks]
            store.write(f"{prefix}/answer", self._answer(envelopes, combine))
            self._store.add(f"{prefix}/answered", 1)
        else:
            self._wait(number)
        return json.loads(store.read(f"{prefix}/answer"))

    def _answer(self, envelopes: list[dict[str, Any]], combine: Callable[..., Any] | None) -> str:
        calls: dict[str, list[int]] = {}
        faults: dict[tuple[str, str], list[int]] = {}
        for rank, envelope in zip(self._ranks, envelopes, strict=True):
            calls.setdefault(envelope["purpose"], []).append(rank)
            if "fault" in envelope:
                faults.setdefault(tuple(envelope["fault"]), []).append(rank)
        if faults:
            lines = [f"{message} (on {name_ranks(ranks)})" for (_, message), ranks in faults.items()]
            return json.dumps({"fault": [next(iter(faults))[0], "\n".join(lines[:8])]})
        try:
            if len(calls) > 1:
                places = "; ".join(f"{name_ranks(ranks)} in {call}" for call, ranks in calls.items())
                remedy = self._hint or "All ranks of a mesh must make the same calls in the same order."
                raise CommunicationError(f"the ranks are in different calls: {places}. {remedy}")
            values = [envelope["value"] for envelope in envelopes]
            return json.dumps({"value": combine(values) if combine else values})
        except Exception as error:
            return json.dumps({"fault": _fault(error)})

    def _wait(self, number: int) -> None:
        def answered() -> bool:
            count = self._store.add(f"{self._prefix}/answered", 0)
            if count % _ABANDONED < number and count >= _ABANDONED:
                raise self._abandoned()
            return count % _ABANDONED >= number

        timeout = remaining = world.timeout()
        if self._hint and timeout > _SECONDS_BEFORE_HINT:
            if store.poll(answered, _SECONDS_BEFORE_HINT):
                return
            remaining -= _SECONDS_BEFORE_HINT
            warnings.warn(
                f"{self._purpose}: still waiting for {self._absent(number)}. {self._hint}", stacklevel=2
            )
        if store.poll(answered, remaining):
            return
        absent = self._absent(number)
        self.abandon()
        raise CommunicationError(
            f"{self._purpose}: waited {timeout:g} s for {absent}. "
            f"{self._hint or 'Every rank must make this call; look in the logs for one that died or skipped it.'} "
            "PADDLE_DTENSOR_TIMEOUT sets the wait, in seconds."
        )

    def _absent(self, number: int) -> str:
        absent = [rank for rank in self._ranks if self._store.add(f"{self._prefix}/round/{rank}", 0) < number]
        return name_ranks(absent) if absent else "the answer of the last rank to arrive"

    def _abandoned(self) -> CommunicationError:
        return CommunicationError(
            f"{self._purpose}: a rank gave up waiting for its peers or was interrupted, so they are out of step. "
            f"{self._hint + ' ' if self._hint else ''}See that rank's error, and restart the job."
        )


def _fault(error: Exception) -> list[str]:
    if isinstance(error, DTensorError):
        kind = next(base for base in type(error).__mro__ if base.__module__ == errors.__name__)
        return [kind.__name__, str(error)]
    return [DTensorError.__name__, f"{type(error).__name__}: {error}"]
