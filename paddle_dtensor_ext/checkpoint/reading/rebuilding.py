"""Making what the state has no place for yet: the new entries of dicts and lists that grew."""

import copy
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np
import paddle

from ...runtime import convert, devices, memory, tensors
from ...storage import flat_key
from ...storage.tensors.scaled import ScaledTensor
from ..rank_local import RANK_SEGMENT
from ..source import Source
from ..state.entries import Container, Path


class Rebuilt(NamedTuple):
    """A value, the keys that it holds, and its tensors by key, which are yet to be read."""

    value: Any
    keys: list[str]
    tensors: dict[str, paddle.Tensor | np.ndarray]


class _Branch(dict[Any, Any]):
    """A level of the nesting, as opposed to a stored dict."""


def new_entries(source: Source, container: Container, keys: Iterable[str]) -> dict[Any, Rebuilt]:
    """Those that can be made of `keys`, by their name in the container."""
    names = {str(name) for name in container.items}
    by_name: dict[Any, list[str]] = {}
    for key in keys:
        steps = source.steps_below(container.path, key)
        if not any(flat_key(steps[: count + 1]) in names for count in range(len(steps))):
            by_name.setdefault(steps[0], []).append(key)
    if container.is_sequence:
        by_position = {str(name): held for name, held in by_name.items()}
        positions = range(len(names), len(names) + len(by_position))
        by_name = {position: by_position.get(str(position), []) for position in positions}
    default = _default_type(container.items.values())
    made = {name: rebuild(source, (*container.path, name), held, default) for name, held in by_name.items()}
    if container.is_sequence and not all(made.values()):
        return {}
    return {name: each for name, each in made.items() if each}


def _default_type(siblings: Collection[Any]) -> str | None:
    """For a file that does not say what its tensors were. Beside weights, they are weights too."""
    held = [item for item in siblings if isinstance(item, paddle.Tensor)]
    if any(tensors.is_dist(item) or tensors.is_parameter(item) for item in held):
        return None
    return "tensor" if held else "array"


def rebuild(source: Source, path: Path, keys: list[str], default: str | None = "array") -> Rebuilt | None:
    """What was saved at `path`, out of `keys`. None if it had parameters, DistTensors or per_rank state."""
    root, made = _Branch(), {}
    for key in source.in_saved_order(keys):
        if RANK_SEGMENT.search(key, len(flat_key(path))):
            return None
        if key in source.values:
            leaf = copy.deepcopy(source.values[key])
        elif (leaf := _allocate(source, key, default)) is not None:
            made[key] = leaf
        else:
            return None
        *steps, last = (None, *(source.steps_below(path, key) if key != flat_key(path) else ()))
        level = root
        for step in steps:
            if not isinstance(level := level.setdefault(step, _Branch()), _Branch):
                return None
        if level.setdefault(last, leaf) is not leaf:
            return None
    return Rebuilt(_with_types(source, path, root[None], bool(made)), keys, made) if keys else None


def _allocate(source: Source, key: str, default: str | None) -> paddle.Tensor | np.ndarray | None:
    stored, kind = source.tensors[key], source.types.get(key, default)
    if isinstance(stored, ScaledTensor):
        stored = stored.unscaled  # Its scale comes back beside it.
    if kind == "tensor" and stored.dtype in convert.DTYPE_CODES:
        return memory.allocate(stored.shape, stored.dtype, devices.current())
    return np.empty(stored.shape, stored.dtype) if kind == "array" else None


def _with_types(source: Source, path: Path, level: Any, has_tensors: bool) -> Any:
    if not isinstance(level, _Branch):
        return level
    items = {name: _with_types(source, (*path, name), item, has_tensors) for name, item in level.items()}
    by_position = {str(name): item for name, item in items.items()}
    if by_position.keys() != set(map(str, range(len(items)))):
        return items
    # A list is taken apart only if it holds a tensor, and a file without types tells no more than that.
    kind = source.types.get(flat_key(path), "list" if has_tensors and not source.types else "dict")
    sequence = [by_position[str(position)] for position in range(len(items))]
    return {"list": sequence, "tuple": tuple(sequence)}.get(kind, items)
