"""Noticing calls to `paddle.distributed`, whose gradients follow another convention than local_map's.

Every Python-level collective reads `Group.process_group`. The watcher counts those reads and changes nothing.
"""

import functools
from typing import Any

from paddle.distributed.communication.group import Group

stock_calls = 0


@functools.cache
def start() -> None:
    read = Group.process_group.fget

    def counted(group: Group) -> Any:
        global stock_calls
        stock_calls += 1
        return read(group)

    Group.process_group = property(counted)
