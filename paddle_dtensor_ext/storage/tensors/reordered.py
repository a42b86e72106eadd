"""The view of a stored tensor whose indices along one dim come in another order."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ...layout import Box, Shape
from .base import StoredTensor


class Reordered(StoredTensor):
    """`runs` are ranges of the base's indices along `dim`, which together name each once."""

    __slots__ = ("_base", "_dim", "_edges", "_runs")

    def __init__(self, base: StoredTensor, dim: int, runs: Sequence[range]) -> None:
        super().__init__(base.shape, base.dtype, base.origins)
        self._base, self._dim, self._runs = base, dim, tuple(runs)
        self._edges = list(itertools.accumulate(map(len, runs), initial=0))

    def storage_order(self) -> Shape:
        return self._base.storage_order()

    def cuts(self) -> Sequence[Sequence[int]]:
        """Each run begins another piece, and so does each of the base's pieces inside a run."""
        cuts = list(self._base.cuts())
        cuts[self._dim] = [
            edge + cut - run.start
            for edge, run in zip(self._edges, self._runs, strict=False)
            for cut in sorted({run.start, *filter(run.__contains__, map(int, cuts[self._dim]))})
        ]
        return cuts

    def _slabs(self, box: Box) -> Iterator[tuple[Box, Box]]:
        """`box` cut at the runs' edges: each slab here, and in the base."""
        dim, edges = self._dim, self._edges
        start, stop = box.start[dim], box.stop[dim]
        for at in range(bisect.bisect_right(edges, start) - 1, bisect.bisect_left(edges, stop)):
            low, high, shift = (
                max(start, edges[at]),
                min(stop, edges[at + 1]),
                self._runs[at].start - edges[at],
            )
            yield box.with_range(dim, low, high), box.with_range(dim, low + shift, high + shift)

    def _read(self, box: Box, out: np.ndarray, verify: bool) -> None:
        for slab, in_base in self._slabs(box):
            self._base._read(in_base, out[slab.relative_to(box).view_index], verify)

    def _parts(self, box: Box) -> Iterable[tuple[StoredTensor, Box]]:
        return [(self._base, in_base) for _, in_base in self._slabs(box)]

    def _form(self) -> object:
        return self._dim, self._runs
