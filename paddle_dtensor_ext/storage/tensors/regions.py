"""Cut reads into regions that follow the files, so that remote bytes are fetched once and in order."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ...layout import Box, SplitRule
from ..files import fetching
from .base import StoredTensor
from .tiles import tiles

REGION_BYTES = 4 << 20


class Region(NamedTuple):
    """A box of the read `number`, and the bytes of one file from its first element to its last."""

    file: str
    start: int
    stop: int
    number: int
    box: Box


def regions(number: int, tensor: StoredTensor, box: Box, itemsize: int) -> Iterator[Region]:
    """They tile `box`, and are bounded both in the file and in memory, at `itemsize` bytes an element."""
    stretches = [
        list(itertools.pairwise([start, *(cut for cut in cuts if start < cut < stop), stop]))
        for cuts, start, stop in zip(tensor.cuts(), *box, strict=True)
    ]
    order = tensor.storage_order()

    def bounded(part: Box) -> Iterator[Region]:
        spans = list(tensor.spans(part, verify=False))
        nbytes = max(sum(span.stop - span.start for span in spans), part.size * itemsize)
        if nbytes <= REGION_BYTES or part.size == 1:
            file, start, stop = (spans[0].file.path, *spans[0][1:]) if spans else ("", 0, nbytes)
            yield Region(file, start, stop, number, part)
            return
        dim = next(dim for dim in order if part.shape[dim] > 1)
        count = min(-(-nbytes // REGION_BYTES), part.shape[dim])
        for slab in part.split(dim, SplitRule.BALANCED.sizes(part.shape[dim], [count])):
            yield from bounded(slab)

    for cell in itertools.product(*stretches) if box.size else ():
        yield from bounded(Box(tuple(start for start, _ in cell), tuple(stop for _, stop in cell)))


def stretches_of(found: Iterable[Region], count: int) -> list[list[Region]]:
    """Up to `count` runs in the files' order, of about equal bytes. Views of the same bytes stay together."""
    clusters: list[list[Region]] = []
    for region in sorted(found):
        lead = clusters[-1][0] if clusters else None
        if lead and lead.file and region.file == lead.file and 2 * region.start < lead.start + lead.stop:
            clusters[-1].append(region)
        else:
            clusters.append([region])
    sizes = [max(region.stop for region in cluster) - cluster[0].start for cluster in clusters]
    length = max(-(-sum(sizes) // count), REGION_BYTES // 4)
    stretches: list[list[Region]] = [[] for _ in range(count)]
    for cluster, size, end in zip(clusters, sizes, itertools.accumulate(sizes), strict=True):
        stretches[(end - 1 - size // 2) // length] += cluster
    return stretches


def boxes_to_read(tensor: StoredTensor, itemsize: int) -> list[Box]:
    """Bounded boxes that tile all of `tensor`, in the order that is cheapest to read."""
    itemsize = max(itemsize, tensor.dtype.itemsize)
    if not tensor.is_remote:
        return list(tiles(tensor, itemsize))
    found = regions(0, tensor, Box.whole(tensor.shape), itemsize)
    return [region.box for region in found]


def fetching_boxes(
    reads: Iterable[tuple[StoredTensor, Box]], verify: bool = True
) -> contextlib.AbstractContextManager[None]:
    """Around reads that come in this order."""
    return fetching(span for tensor, box in reads if tensor.is_remote for span in tensor.spans(box, verify))
