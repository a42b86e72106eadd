"""Tests on real ranks, for pytest and unittest, and checks against dense Paddle."""

from typing import TYPE_CHECKING, Any

from ..errors import needing_paddle
from .case import MultiRankTestCase
from .failure import RankFailure
from .running import run_ranks

if TYPE_CHECKING:
    from .equivalence import check_against_dense
    from .rules import check_rule

__all__ = ["MultiRankTestCase", "RankFailure", "check_against_dense", "check_rule", "run_ranks"]


def __getattr__(name: str) -> Any:
    """The checks import Paddle, which a process that only starts ranks need not do."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with needing_paddle(name):
        from .equivalence import check_against_dense
        from .rules import check_rule

    return {"check_against_dense": check_against_dense, "check_rule": check_rule}[name]
