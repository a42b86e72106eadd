"""A DistModel in a state. Its keys are those of its layer and its optimizer in dygraph mode.

The optimizer's tensors go under "optimizer", or under its own key if the state holds it too. A save or a load calls
`train()` if that has not been called.
"""

import functools
import weakref
from typing import Any

import paddle

from ...errors import ArgumentError
from ...params import optimizers
from ...static import dist_model
from ...storage import flat_key
from ..source import prefix_of
from .entries import Assign, Entries, Handler, Path
from .optimizer_entries import add_state

# Where the optimizer's tensors go, beside the DistModel, unless the state has the optimizer too.
_DEFAULT_KEY = "optimizer"
_WEIGHTS_ONLY = "A DistModel includes its optimizer's state. To load only the weights, pass strict=False."

# In each walk, the paths of the optimizers that await their DistModel, by id.
_awaiting: "weakref.WeakKeyDictionary[Entries, dict[int, Path]]" = weakref.WeakKeyDictionary()


def _collect_model(
    entries: Entries, path: Path, model: Any, _: Assign | None, implies_optimizer: bool = True
) -> None:
    state = dist_model.state_of(model)
    entries.layers.append(path)
    for key, tensor in state.parameters.items():
        entries.add_tensor(flat_key((*path, key)), tensor)
        entries.updated_with[flat_key((*path, key))] = model
    if entries.source is not None:
        entries.source.open_at(path)
    if (optimizer := dist_model.optimizer_of(model)) is not None:
        add = functools.partial(_add_optimizer, entries, path, optimizer, state, implies_optimizer)
        entries.after_walk.insert(0, add)


def _add_optimizer(
    entries: Entries, model_path: Path, optimizer: Any, state: dist_model.State, is_implied: bool
) -> None:
    stated = _awaiting.get(entries, {}).pop(id(optimizer), None)
    if stated is None and not is_implied:
        return
    path = _implied_path(entries, model_path, state) if stated is None else stated
    states = {id(p): (p, state.optimizer.get(key, {})) for key, p in state.parameters.items()}
    # After the other handlers' turns, in which the parameters may be found under other keys.
    entries.after_walk.append(functools.partial(add_state, entries, path, optimizer, list(states.values())))
    if stated is None:
        start = prefix_of(path) + prefix_of(model_path)
        for key, kinds in state.optimizer.items():
            entries.advice.update((f"{start}{key}.{kind}", _WEIGHTS_ONLY) for kind in kinds)


def _implied_path(entries: Entries, model_path: Path, state: dist_model.State) -> Path:
    """The default, unless the source has this model's optimizer under one other key."""
    if entries.source is not None and state.optimizer:
        key, kinds = next(iter(state.optimizer.items()))
        ending = f".{prefix_of(model_path)}{key}.{next(iter(kinds))}"
        found = [stored.removesuffix(ending) for stored in entries.source.keys if stored.endswith(ending)]
        if len(found) == 1:
            return tuple(found[0].split("."))
    return (*model_path[:-1], _DEFAULT_KEY)


def _collect_optimizer(entries: Entries, path: Path, optimizer: Any, _: Assign | None) -> None:
    awaiting, identity = _awaiting.setdefault(entries, {}), id(optimizers.inner_of(optimizer))
    awaiting[identity] = path
    if entries.source is not None:
        entries.source.open_at(path)

    def require_model() -> None:
        if identity in awaiting:
            _refuse("optimizer", path)

    entries.after_walk.append(require_model)


def _is_emptied_layer(item: Any) -> bool:
    return isinstance(item, paddle.nn.Layer) and any(map(dist_model.has_moved, item.parameters()))


def _refuse(what: str, path: Path) -> None:
    raise ArgumentError(
        f"the {what} at {flat_key(path) or 'the top'!r} was given to dist.to_static, and its tensors are the "
        "DistModel's now. Put that DistModel in the state, in place of the layer."
    )


# For an export: a DistModel stands for its weights, as a Layer does.
WEIGHTS_ALONE = Handler(dist_model.is_dist_model, functools.partial(_collect_model, implies_optimizer=False))

HANDLERS = (
    Handler(dist_model.is_dist_model, _collect_model),
    Handler(dist_model.is_taken_over, _collect_optimizer),
    Handler(_is_emptied_layer, lambda entries, path, *_: _refuse("layer", path)),
)
