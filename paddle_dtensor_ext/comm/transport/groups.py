"""Process groups that only their members create.

`paddle.distributed.new_group` needs every rank of the job, which a call on a sub-mesh cannot count on.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ...errors import CommunicationError, DTensorError
from ...runtime import world
from .. import control, store

# Far above the ids that new_group counts up from 1.
_FIRST_ID = 1 << 24
_groups: dict[tuple[str, tuple[int, ...]], Any] = {}


def group_of(backend: str, ranks: Sequence[int], create: Callable[[Any, int, int, int], Any]) -> Any:
    """The group in which `ranks[i]` has index i, made by `create(store, index, size, id)` on first use."""
    key = (backend, tuple(ranks))
    if key not in _groups:
        # Meeting first bounds the wait for a peer that never comes, which the backends' own set-up does not.
        group_id = control.exchange(
            "groups",
            ranks,
            None,
            purpose=f"opening a {backend} group of {control.name_ranks(ranks)}",
            combine=lambda _: _FIRST_ID + store.connection().add("dtx/group_ids", 1),
        )
        with failures_explained(ranks):
            _groups[key] = create(store.connection(), ranks.index(world.rank()), len(ranks), group_id)
    return _groups[key]


@functools.cache
def gloo_connects(members: tuple[int, ...]) -> bool:
    """Whether gloo is sure to work among ranks whose job has not tried it. They all ask, the first time together.

    Unless it is told an interface, it listens where the host's name points, which may be the loopback.
    """
    return control.exchange(
        "groups",
        members,
        [_network(), bool(os.environ.get("GLOO_SOCKET_IFNAME"))],
        purpose=f"choosing a way for sizes among {control.name_ranks(members)}",
        combine=lambda found: all(told for _, told in found) or len({network for network, _ in found}) == 1,
    )


def _network() -> str:
    """Equal for processes that share a loopback."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/net")
    except OSError:
        return f"unknown to rank {world.rank()}"


@contextlib.contextmanager
def failures_explained(ranks: Sequence[int]) -> Iterator[None]:
    try:
        yield
    except DTensorError:
        raise
    except (OSError, RuntimeError) as error:
        peers = control.name_ranks([rank for rank in ranks if rank != world.rank()])
        raise CommunicationError(
            f"the exchange with {peers} failed: {str(error).strip()}. "
            "A peer has died, raised an error or is in a different call, as when one rank alone prints a split tensor; "
            "see its log."
        ) from error


os.register_at_fork(after_in_child=_groups.clear)
os.register_at_fork(after_in_child=gloo_connects.cache_clear)
