"""Messages between two ranks over gloo. They carry no label, so only their order pairs them up."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import paddle

from ...errors import CommunicationError
from ...runtime import native, world
from .. import control
from .base import Ranks
from .groups import failures_explained, group_of

# The peers with which an exchange has begun and not ended.
_unfinished: set[int] = set()
os.register_at_fork(after_in_child=_unfinished.clear)


class Link:
    """The connection to one peer."""

    def __init__(self, peer: int) -> None:
        self.peer = peer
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
                self._group.start_receive(incoming, index)
            if outgoing is not None:
                self._group.start_send(outgoing, index)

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
