"""The control plane: small values that ranks compare on the host, such as shapes, keys, hashes and faults.

They travel through the store, apart from the data collectives. So they need no device sync, a rank that
stays away cannot garble a tensor, and the wait is bounded.
"""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

from .. import errors
from ..errors import CommunicationError, DTensorError
from ..layout import Mesh
from ..runtime import world
from .rounds import STORE_ERRORS, Round
from .rounds import ByRank as ByRank
from .rounds import name_ranks as name_ranks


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
    Every rank reads the answer, so for thousands it must not grow with their number, unless it is a `ByRank`.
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


def meet(channel: str, ranks: Sequence[int], *, purpose: str, hint: str = "") -> None:
    """Wait for all of `ranks`, and raise on all unless they have the same `purpose`."""
    exchange(channel, ranks, None, purpose=purpose, combine=len, hint=hint)


def abandon(channel: str, ranks: Sequence[int]) -> None:
    """Make every exchange of `ranks` on this channel raise at once, whether it is waiting or yet to come."""
    if len(ranks) > 1:
        Round(channel, ranks).abandon()


def peers_in(mesh: Mesh) -> list[int]:
    """The ranks with which this one agrees about a tensor on `mesh`, lowest first. Outside it, it is alone."""
    return [world.rank()] if world.is_single_process() or world.rank() not in mesh else sorted(mesh.ranks)


def _exchange(
    channel: str,
    ranks: Sequence[int],
    envelope: dict[str, Any],
    combine: Callable[..., Any] | None,
    hint: str,
) -> Any:
    text = json.dumps(envelope)
    if len(ranks) == 1:
        value = [json.loads(text)["value"]]
        if combine and isinstance(value := combine(value), ByRank):
            value = _joined(value.common, value[0])
        return json.loads(json.dumps(value)) if combine else value
    try:
        answer, own = Round(channel, ranks, envelope["purpose"], hint).run(
            text, functools.partial(_answer, ranks, combine, hint)
        )
    except DTensorError:
        raise
    except STORE_ERRORS as error:
        raise CommunicationError(
            f"{envelope['purpose']}: the job's store, which rank 0 hosts, does not answer. "
            "Rank 0 has probably ended; see its log."
        ) from error
    if "fault" in answer:
        kind, message = answer["fault"]
        raise getattr(errors, kind, DTensorError)(message)
    return answer["value"] if "value" in answer else _joined(answer["common"], own)


def _joined(common: dict[str, Any] | None, own: Any) -> Any:
    return own if common is None else common | own


def _answer(
    ranks: Sequence[int], combine: Callable[..., Any] | None, hint: str, envelopes: list[dict[str, Any]]
) -> tuple[str, ByRank | None]:
    calls: dict[str, list[int]] = {}
    faults: dict[tuple[str, str], list[int]] = {}
    for rank, envelope in zip(ranks, envelopes, strict=True):
        calls.setdefault(envelope["purpose"], []).append(rank)
        if "fault" in envelope:
            faults.setdefault(tuple(envelope["fault"]), []).append(rank)
    if faults:
        lines = [f"{message} (on {name_ranks(some)})" for (_, message), some in faults.items()]
        return json.dumps({"fault": [next(iter(faults))[0], "\n".join(lines[:8])]}), None
    try:
        if len(calls) > 1:
            places = "; ".join(f"{name_ranks(some)} in {call}" for call, some in list(calls.items())[:8])
            remedy = hint or "All ranks of a mesh must make the same calls in the same order."
            raise CommunicationError(f"the ranks are in different calls: {places}. {remedy}")
        values = [envelope["value"] for envelope in envelopes]
        value = combine(values) if combine else values
        if isinstance(value, ByRank):
            return json.dumps({"common": value.common}), value
        return json.dumps({"value": value}), None
    except Exception as error:
        return json.dumps({"fault": _fault(error)}), None


def _fault(error: Exception) -> list[str]:
    if isinstance(error, DTensorError):
        kind = next(base for base in type(error).__mro__ if base.__module__ == errors.__name__)
        return [kind.__name__, str(error)]
    return [DTensorError.__name__, f"{type(error).__name__}: {error}"]
