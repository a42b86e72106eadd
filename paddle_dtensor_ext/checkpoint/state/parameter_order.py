"""Which stored position belongs to which parameter, for an optimizer that is in a state without its model."""

import gc
import re
from collections.abc import Sequence
from typing import Any

import paddle

from ...errors import CheckpointError
from ...params.parameters import slots_of, stem
from ...runtime import introspection
from ...storage import flat_key
from ...storage.limits import brief
from .entries import Entries, Path

_RECORD = "#parameters"


def stored_positions(entries: Entries, path: Path, parameters: dict[int, paddle.Tensor]) -> dict[int, int]:
    """For each position in the optimizer, the one in the checkpoint. A save records what tells them apart."""
    same = {position: position for position in parameters}
    key, source = flat_key((*path, _RECORD)), entries.source
    if not parameters or (source is not None and key not in source.values):
        return same
    held = list(parameters.values())
    record = list(zip(parameters, _keys_in_layer(held), _creation_order(held), strict=True))
    entries.add_value((*path, _RECORD), record, lambda _: None)
    if source is None:
        return same
    try:
        stored = [(int(position), name, order) for position, name, order in source.values[key]]
        by_name = {name: position for position, name, _ in stored}
    except (TypeError, ValueError):
        raise CheckpointError(f"{key!r} is not a list of an optimizer's parameters. Leave it out.") from None
    if None not in by_name and record[0][1] is not None:
        if absent := [name for _, name, _ in record if name not in by_name]:
            raise _refusal(path, f"it has no state for {brief(absent)}, but for {brief(list(by_name))}")
        return {position: by_name[name] for position, name, _ in record}
    if [order for *_, order in stored] != [order for *_, order in record]:
        raise _refusal(path, "it listed other parameters, or listed or created them in another order")
    return {position: other for (position, *_), (other, *_) in zip(record, stored, strict=True)}


def _refusal(path: Path, cause: str) -> CheckpointError:
    return CheckpointError(
        f"the optimizer at {flat_key(path) or 'the top'!r} was saved without its model, and {cause}. Build it "
        "as it was then; from then on, save it with its model. Nothing was changed."
    )


def _keys_in_layer(parameters: Sequence[paddle.Tensor]) -> list[Any]:
    """Their keys in the smallest live Layer that holds them all, so that no wrapper counts; or else Nones."""
    gc.collect()  # A discarded Layer lingers for longer on some ranks than on others.
    candidates = []
    for layer in introspection.instances_of(paddle.nn.Layer).values():
        if "_sub_layers" in vars(layer):
            slots = list(slots_of(layer))
            names = {id(slot.tensor): slot.name for slot in reversed(slots)}
            if all(id(parameter) in names for parameter in parameters):
                keys = [names[id(parameter)] for parameter in parameters]
                candidates.append((len(slots), sum(map(len, keys)), keys))
    return min(candidates)[-1] if candidates else [None] * len(parameters)


def _creation_order(parameters: Sequence[paddle.Tensor]) -> list[int]:
    """The place of each among their sorted names. Paddle's names count up, though from any number."""
    names = [
        re.sub("[0-9]+", lambda number: number[0].zfill(20), stem(parameter.name)) for parameter in parameters
    ]
    places = {name: place for place, name in enumerate(sorted(names))}
    return [places[name] for name in names]
