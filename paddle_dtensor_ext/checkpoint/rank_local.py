"""State that differs between ranks."""

import dataclasses
import re
from typing import Any

# The segment of a key under which one rank's state is stored. Another number of ranks looks for other keys.
RANK_SEGMENT = re.compile(r"(?<![^.])rank[0-9]+of([0-9]+)(?![^.])")


@dataclasses.dataclass
class PerRank:
    value: Any


def rank_segment(rank: int, size: int) -> str:
    return f"rank{rank}of{size}"


def per_rank(value: Any) -> PerRank:
    """Wrap state that is different on each rank, such as a data loader's position. Copies nothing.

    Each rank saves and loads its own, and on another number of ranks it counts as missing. `load` fills
    tensors, dicts and objects in place; it puts a plain value in the wrapper's `.value`.

    >>> dtx.checkpoint.per_rank(7).value
    7
    """
    return value if isinstance(value, PerRank) else PerRank(value)
