"""Counting calls to `paddle.distributed`, whose gradients follow another convention than local_map's."""

from typing import Any

from paddle.distributed.communication.group import Group

from ..runtime import hooks
from ..runtime.patcher import Patcher

_count = 0


def count() -> int:
    """It grows with each collective of Paddle's from now on."""
    hooks.STOCK_COLLECTIVES.enable()
    return _count


@hooks.STOCK_COLLECTIVES.implement
def _count_calls(patcher: Patcher) -> None:
    """Every collective at the Python level reads this property."""
    read = Group.process_group.fget

    def counted(group: Group) -> Any:
        global _count
        _count += 1
        return read(group)

    patcher.set(Group, "process_group", property(counted))
