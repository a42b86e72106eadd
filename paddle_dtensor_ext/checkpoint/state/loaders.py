"""A `shard_dataloader` in a state."""

import dataclasses
from typing import Any

from ...errors import CheckpointError
from ...models import data_position
from ...models.data_position import Position
from ...storage import flat_key
from .entries import Assign, Entries, Path


def collect_loader(entries: Entries, path: Path, loader: Any, _: Assign | None) -> None:
    key = flat_key(path)
    if entries.source is not None and key in entries.source.values:
        try:
            stored = Position(**entries.source.values[key])
        except TypeError:
            raise CheckpointError(
                f"what is stored at {key!r} is not a loader's position. Leave the loader out of the state."
            ) from None
        data_position.check(loader, stored)
    position = dataclasses.asdict(data_position.position_of(loader))
    entries.add_value(path, position, lambda fields: data_position.move_to(loader, Position(**fields)))
