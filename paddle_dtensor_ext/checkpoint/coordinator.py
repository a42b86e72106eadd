"""The exchanges that all ranks of the job make together. A fault on one rank is raised on all."""

from collections.abc import Callable
from typing import Any

from ..comm import control
from ..errors import CheckpointError
from ..runtime import modes, world

COORDINATOR = 0


def is_coordinator() -> bool:
    return world.rank() == COORDINATOR


def exchange(
    function: str,
    compute: Callable[[], Any],
    combine: Callable[[list[Any]], Any] = len,
    *,
    commit: bool = False,
) -> Any:
    """`combine` of every rank's `compute()`. Those of a commit may run in a thread, so they count apart."""
    _refuse_nesting(function)
    return control.exchange_outcome(
        "commit" if commit else "checkpoint",
        range(world.size()),
        compute,
        purpose=f"checkpoint.{function}",
        combine=combine,
    )


def _refuse_nesting(function: str) -> None:
    """A signal's handler may run inside another call, whose exchanges the other ranks are still in."""
    *outer, own = modes.running_calls() or ({},)
    own["exchanges_for"] = function
    if interrupted := next(filter(None, (call.get("exchanges_for") for call in outer)), None):
        # Ranks that the signal found elsewhere would wait for this one.
        control.abandon("checkpoint", range(world.size()))
        raise CheckpointError(
            f"it was called in the middle of a checkpoint.{interrupted}, as by a signal's handler, and cannot run "
            "there. Committed checkpoints are unharmed. Have the handler only set a flag, and save after the step."
        )
