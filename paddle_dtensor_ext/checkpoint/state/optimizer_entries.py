"""An optimizer in a state. Its tensors are keyed by their parameter's key: `opt.model.fc.weight.moment1`."""

import functools
import warnings
from typing import Any, NamedTuple

import paddle

from ...errors import UnsupportedError
from ...models.optimizer_state import create_state
from ...params import optimizers, saved_state
from ...params.parameters import stem
from ...storage import flat_key
from .. import coordinator
from ..source import Source, prefix_of
from .entries import Assign, Entries, Path
from .objects import add_draws, collect_object
from .parameter_order import stored_positions

_SCHEDULER = "LR_Scheduler"
_MASTERS = "master_weights."
_ADD_THE_MODEL = "Put the model in the state too: an optimizer's tensors are found by their parameters' keys."


class _Owner(NamedTuple):
    """A parameter, its keys in the state (none if it is not there), and its tensors by kind."""

    parameter: paddle.Tensor
    keys: list[str]
    state: dict[str, paddle.Tensor]


def collect_optimizer(entries: Entries, path: Path, optimizer: Any, _: Assign | None) -> None:
    if obstacle := saved_state.obstacle(optimizer):
        raise UnsupportedError(f"the optimizer at {flat_key(path)!r} cannot be checkpointed: {obstacle}.")
    if entries.source is not None:
        entries.source.open_at(path)
    entries.after_walk.append(functools.partial(_collect, entries, path, optimizer))
    add_draws(entries)


def _collect(entries: Entries, path: Path, optimizer: Any) -> None:
    saved_state.restore_meshes(optimizer)
    # In a save too, so that a parameter that has had no gradient yet is not missing afterwards.
    with saved_state.undoable(optimizer, entries.undo):
        create_state(optimizer)
    parameters = {id(p): p for p in optimizers.parameters_of(optimizer)}.values()
    add_state(entries, path, optimizer, [(p, optimizers.state_of(optimizer, p)) for p in parameters])


def add_state(
    entries: Entries, path: Path, optimizer: Any, states: list[tuple[paddle.Tensor, dict[str, paddle.Tensor]]]
) -> None:
    """Add each parameter's tensors by kind, and the scheduler. The walk must be over."""
    keys_by_tensor: dict[int, list[str]] = {}
    for key, tensor in entries.tensors.items():
        keys_by_tensor.setdefault(id(tensor), []).append(key)
    owners = [_Owner(parameter, keys_by_tensor.get(id(parameter), []), state) for parameter, state in states]
    prefix, source = prefix_of(path), entries.source
    foreign = None if source is None else _ForeignKeys(entries, source, prefix, optimizer, owners)
    entries.optimizers[path] = prefix if foreign is None else foreign.prefix
    unnamed = {n: owner.parameter for n, owner in enumerate(owners) if owner.state and not owner.keys}
    positions = stored_positions(entries, path, unnamed)
    for position, owner in enumerate(owners):
        for kind, tensor in owner.state.items():
            keys = [f"{prefix}{name}.{kind}" for name in owner.keys or [f"#{positions[position]}"]]
            for key in keys:
                entries.add_tensor(key, tensor)
                entries.updated_with[key] = entries.updated_with.get(
                    next(iter(owner.keys), ""), owner.parameter
                )
            if source is None or foreign is None or any(key in source for key in keys):
                continue
            if found := foreign.find(owner, kind):
                entries.stored_as[keys[0]] = found
            elif not owner.keys:
                entries.advice[keys[0]] = _ADD_THE_MODEL
    if (scheduler := optimizers.scheduler_of(optimizer)) is not None:
        collect_object(entries, (*path, _SCHEDULER), scheduler)
        if foreign and foreign.prefix != prefix:
            keys = [key for key in entries.values if key.startswith(f"{prefix}{_SCHEDULER}.")]
            entries.stored_as.update((key, key.removeprefix(prefix)) for key in keys)


class _ForeignKeys:
    """Where Paddle's own files and PaddleNLP's keep the state of a parameter."""

    def __init__(
        self, entries: Entries, source: Source, prefix: str, optimizer: Any, owners: list[_Owner]
    ) -> None:
        self.prefix = "" if source.holds_bare_model and not source.under(prefix) else prefix
        self._entries, self._source, self._optimizer, self._owners = entries, source, optimizer, owners

    def find(self, owner: _Owner, kind: str) -> str | None:
        source, prefix = self._source, self.prefix
        stored_keys = [self._entries.stored_as.get(key, key) for key in owner.keys]
        internal_names = [source.names[key] for key in stored_keys if key in source.names]
        if not internal_names and (name := self._automatic_names.get(stem(owner.parameter.name))):
            internal_names = [name]
        in_layer = [
            key.removeprefix(start)
            for start in map(prefix_of, self._entries.layers)
            for key in owner.keys
            if key.startswith(start)
        ]
        if kind == optimizers.MASTER:
            # A run that had no master weight had all of its precision in the parameter.
            candidates = [f"{prefix}{_MASTERS}{name}" for name in (*internal_names, *in_layer)] + stored_keys
        else:
            candidates = [key for name in internal_names for key in self._stock_keys.get((name, kind), ())]
            candidates += [f"{prefix}{name}/{kind}_0" for name in in_layer]
        return next((key for key in candidates if key in source.tensors), None)

    @functools.cached_property
    def _stock_keys(self) -> dict[tuple[str, str], list[str]]:
        kinds = {kind for owner in self._owners for kind in owner.state}
        pattern = saved_state.stock_name_pattern(self._optimizer, kinds)
        found: dict[tuple[str, str], list[str]] = {}
        for key in self._source.under(self.prefix):
            if match := pattern.fullmatch(key, len(self.prefix)):
                found.setdefault((match[1], match[2]), []).append(key)
        if twice := next((keys for keys in found.values() if len(keys) > 1), None):
            raise UnsupportedError(
                f"{self._source.label} holds the state of several optimizers for one parameter ({twice[0]!r}, "
                f"{twice[1]!r}). Pass a mapping with the tensors of one."
            )
        return found

    @functools.cached_property
    def _automatic_names(self) -> dict[str, str]:
        """A `.distcp` or a lone `.pdopt` has no table of names. They are trusted only if every one matches."""
        stored = {stem(name): name for name, _ in self._stock_keys}
        live = {stem(owner.parameter.name) for owner in self._owners if owner.state}
        if not live or live != stored.keys():
            return {}
        if coordinator.is_coordinator():
            warnings.warn(
                f"load: {self._source.label} does not record which parameter each optimizer tensor belongs to, so "
                "they are matched by Paddle's automatic names. That is right if the layers are created in the "
                "same order as in the run that saved them.",
                stacklevel=1,
            )
        return stored
