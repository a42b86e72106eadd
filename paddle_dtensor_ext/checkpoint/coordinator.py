"""The exchanges that all ranks of the job make together. A fault on one rank is raised on all."""

from collections.abc import Callable
from typing import Any

from ..comm import control
from ..runtime import world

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
    return control.exchange_outcome(
        "commit" if commit else "checkpoint",
        range(world.size()),
        compute,
        purpose=f"checkpoint.{function}",
        combine=combine,
    )
