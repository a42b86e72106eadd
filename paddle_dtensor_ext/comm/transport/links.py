"""Messages between two ranks over gloo. Those with equal tags pair up, in their order."""

import contextlib
import functools
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import paddle

from ...errors import CommunicationError
from ...layout import Box
from ...runtime import memory, native, world
from .. import control
from .base import Ranks
from .groups import failures_explained, group_of

# The peers with which an exchange has begun and not ended.
_unfinished: set[int] = set()
os.register_at_fork(after_in_child=_unfinished.clear)


def tag_of(kind: str, tensor: paddle.Tensor, box: Box | None) -> int:
    """What both ends know of a message, so that one from a different call is not taken for it."""
    return zlib.crc32(f"{kind} {memory.dtype_of(tensor).char} {box.shape}".encode()) if box else 0


class Link:
    """The connection to one peer, for messages with these tags."""

    def __init__(self, peer: int, sent: int = 0, received: int = 0) -> None:
        self.peer, self._sent, self._received = peer, sent, received
        self._pair = sorted((world.rank(), peer))

    @functools.cached_property
    def _group(self) -> Any:
        return gloo_group(self._pair)

    def start(self, outgoing: paddle.Tensor | None, incoming: paddle.Tensor | None) -> Callable[[], None]:
        """Send and receive at once. Leave both tensors alone until the returned function has run.

        Those functions must be called in the order of their starts.
        """
        index, count = self._pair.index(self.peer), (incoming is not None) + (outgoing is not None)
        with failures_explained(self._pair):
            if incoming is not None:
                self._group.start_receive(incoming, index, self._received)
            if outgoing is not None:
                self._group.start_send(outgoing, index, self._sent)

        def finish() -> None:
            if count:
                with failures_explained(self._pair):
                    self._group.finish_oldest(count)

        return finish


@contextlib.contextmanager
def kept_in_sync(peers: Sequence[int]) -> Iterator[None]:
    """Around an exchange. After one that was cut short, the next would take its leftovers for values."""
    if broken := sorted(_unfinished.intersection(peers)):
        raise CommunicationError(
            f"an earlier exchange with {control.name_ranks(broken)} was cut short by an exception, so the ranks are "
            "out of step. checkpoint.save still works for tensors without a Partial; then restart the job."
        )
    _unfinished.update(peers)
    yield
    _unfinished.difference_update(peers)


def gloo_group(members: Ranks) -> Any:
    group = group_of(
        "gloo", members, lambda store, index, size, key: native.load().GlooGroup(store, index, size, str(key))
    )
    # gloo aborts the process if its own timeout coincides with a peer's hanging up, so ranks give up in turn.
    group.set_timeout(world.timeout() + 0.25 * (world.rank() % 8))
    return group


def in_pair_order(ranks: Iterable[int]) -> list[int]:
    """The peers, in an order that both ends of each pair agree on; so no ranks wait in a circle."""
    rank = world.rank()
    return sorted((peer for peer in ranks if peer != rank), key=lambda peer: peer ^ rank)
