"""How Paddle divides one tensor dim among the ranks of a mesh axis."""

import enum
from collections.abc import Sequence


class SplitRule(enum.Enum):
    """Stock operators assume their own version's rule, so shards must follow it."""

    CEIL = "ceil"  # Paddle 3: 10 over 4 is 3, 3, 3, 1
    BALANCED = "balanced"  # Paddle 2.6: 10 over 4 is 3, 3, 2, 2

    def edge(self, length: int, parts: int, index: int) -> int:
        """Where part `index` starts; `index == parts` gives the end of the last part."""
        if self is SplitRule.CEIL:
            return min(-(-length // parts) * index, length)
        return length // parts * index + min(index, length % parts)

    def part_at(self, length: int, parts: int, position: int) -> int:
        """The part that holds the element at `position`."""
        if self is SplitRule.CEIL:
            return position // -(-length // parts)
        small, larger_parts = divmod(length, parts)
        if position < larger_parts * (small + 1):
            return position // (small + 1)
        return (position - larger_parts) // small

    def sizes(self, length: int, parts: Sequence[int]) -> list[int]:
        """The sizes after splitting into `parts[0]`, each of those into `parts[1]`, and so on."""
        sizes = [length]
        for count in parts:
            sizes = [
                self.edge(size, count, index + 1) - self.edge(size, count, index)
                for size in sizes
                for index in range(count)
            ]
        return sizes


def chunk_size(length: int, ranks: int, factor: int) -> int:
    """Of the chunks that an axis with a split factor deals out. The last ones may be short or empty."""
    return -(-length // (ranks * factor))


def dealt_before(length: int, ranks: int, factor: int, index: int) -> int:
    """How many elements such an axis gives to the ranks before `index`."""
    chunk = chunk_size(length, ranks, factor)
    turns, rest = divmod(length, max(chunk * ranks, 1))
    return turns * chunk * index + min(rest, chunk * index)
