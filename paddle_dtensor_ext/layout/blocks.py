"""A layout whose dims are cut only at multiples of a block, as a dim of heads times head size is."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass

from .box import Box, Shape
from .layout import Layout


@dataclass(frozen=True)
class BlockLayout(Layout):
    """Paddle cannot label a tensor so. It holds only for the pieces on which an operator's kernel runs."""

    block: Shape

    __hash__ = Layout.__hash__

    @functools.cached_property
    def _of_blocks(self) -> Layout:
        shape = tuple(map(operator.floordiv, self.shape, self.block))
        return Layout(shape, self.mesh, self.placements, self.rule)

    def _scaled(self, box: Box) -> Box:
        return Box(*(tuple(map(operator.mul, corner, self.block)) for corner in box))

    def box(self, rank: int) -> Box:
        return self._scaled(self._of_blocks.box(rank))

    def sizes(self, dim: int) -> list[int]:
        return [size * self.block[dim] for size in self._of_blocks.sizes(dim)]

    def overlaps(self, box: Box) -> Iterator[tuple[Box, int]]:
        start = tuple(map(operator.floordiv, box.start, self.block))
        stop = tuple(-(-stop // size) for stop, size in zip(box.stop, self.block, strict=True))
        for blocks, rank in self._of_blocks.overlaps(Box(start, stop)):
            if part := self._scaled(blocks).overlap(box):
                yield part, rank


def in_blocks(layout: Layout, block: Shape) -> Layout:
    """`layout` itself where it happens to cut at the blocks' edges."""
    if max(block, default=1) == 1:
        return layout
    cut = BlockLayout(layout.shape, layout.mesh, layout.placements, layout.rule, block)
    return layout if all(cut.sizes(dim) == layout.sizes(dim) for dim in range(len(block))) else cut
