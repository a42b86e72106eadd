"""Tests on real ranks, for pytest and unittest."""

from .case import MultiRankTestCase
from .failure import RankFailure
from .running import run_ranks

__all__ = ["MultiRankTestCase", "RankFailure", "run_ranks"]
