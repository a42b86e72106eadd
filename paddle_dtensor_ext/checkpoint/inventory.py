"""What the ranks of a save hold, told to each other and merged. Claims that contradict each other are refused."""

import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from .. import dtypes
from ..comm import control
from ..comm.agreement import digest
from ..comm.transfer import redistribute
from ..errors import ArgumentError, ArgumentTypeError, CheckpointError, kind_of
from ..layout import Layout, Mesh
from ..layout.runs import Runs, count_of, from_runs, to_runs
from ..params import updates
from ..runtime import convert, memory, tensors, world
from ..storage import flat_key
from ..storage.formats.native import values
from ..storage.limits import listed
from .rank_local import RANK_SEGMENT
from .state.entries import Entries, Value

# JSON, since it travels: "layouts" is a list, and the other fields map keys to what is claimed of them.
Inventory = dict[str, Any]

_IF_MEANT = "If each rank is meant to have its own, mark it with checkpoint.per_rank"
_SAVE_BETWEEN_STEPS = (
    "Nothing was saved. Have a signal's handler only set a flag, and save once all ranks have finished the step; "
    "or resume from the last checkpoint."
)


def describe(entries: Entries) -> tuple[Inventory, Inventory]:
    """This rank's shared state, which is the same text on most ranks, and the tensors that are its own."""
    shared: Inventory = {"layouts": [], "tensors": {}, "values": {}, "types": {}, "steps": _steps(entries)}
    own: Inventory = {"layouts": [], "tensors": {}, "values": {}, "types": {}, "steps": {}}
    layout_numbers: dict[Layout, int] = {}
    first_keys: dict[int, str] = {}
    for key, tensor in entries.tensors.items():
        spec = tensors.spec_or_none(tensor)
        claim: dict[str, Any] = {"dtype": dtype_of(key, tensor).name}
        if key not in entries.own and first_keys.setdefault(id(tensor), key) != key:
            claim["same_as"] = first_keys[id(tensor)]
        if spec is not None and key in entries.own:
            raise ArgumentError(
                f"{key!r} is a DistTensor, which has one global value, so it cannot be per_rank. "
                "Leave the mark out, or mark its dtensor_to_local."
            )
        if spec is not None and spec.box is None:
            shared["tensors"][key] = None
            continue
        if not isinstance(tensor, np.ndarray):
            _check_readable(key, tensor, spec)
        if spec is not None and _needs_layout(spec.layout):
            claim["layout"] = layout_numbers.setdefault(spec.layout, len(layout_numbers))
        else:
            claim["shape"] = list(tensor.shape)
            # Nothing says that dense tensors are replicas, so their values are compared.
            if key not in entries.own and "same_as" not in claim and not world.is_single_process():
                claim["hash"] = digest(tensor)
        (own if key in entries.own else shared)["tensors"][key] = claim
    shared["layouts"] = [
        [layout.shape, layout.mesh.shape, _runs_of(layout.mesh), convert.encode(layout.placements)]
        for layout in layout_numbers
    ]
    shared["values"] = {
        key: value_entry(key, v) for key, v in entries.values.items() if key not in entries.own
    }
    for path, kind in entries.types.items():
        key = flat_key(path)
        (own if RANK_SEGMENT.search(key) else shared)["types"][key] = value_entry(
            key, Value(path, kind, None)
        )
    return shared, own


def _steps(entries: Entries) -> dict[str, int]:
    """How many updates each DistTensor has had. A rank outside its mesh has a say only if it takes the steps too."""
    steps = {}
    for key, tensor in entries.tensors.items():
        if updates.is_unfinished(owner := entries.updated(key)):
            raise CheckpointError(
                f"the optimizer of {key!r} was interrupted in its update, so some parameters are a step ahead of "
                f"the others. {_SAVE_BETWEEN_STEPS}"
            )
        spec = tensors.spec_or_none(tensor)
        if spec is not None and (spec.box is not None or updates.count(owner)):
            steps[key] = updates.count(owner)
    return steps


def _require_one_step(inventories: Sequence[tuple[Sequence[int], Inventory]]) -> None:
    first: dict[str, tuple[int, Sequence[int]]] = {}
    for ranks, inventory in inventories:
        for key, count in inventory["steps"].items():
            other, holders = first.setdefault(key, (count, ranks))
            if other != count:
                raise CheckpointError(
                    f"the ranks are at different steps: {key!r} has had {other} updates on "
                    f"{control.name_ranks(holders)}, but {count} on {control.name_ranks(ranks)}. {_SAVE_BETWEEN_STEPS}"
                )


def value_entry(key: str, entry: Value) -> dict[str, Any]:
    """A plain value as the manifest holds it."""
    try:
        described = {"value": values.encode(entry.value)}
    except ArgumentTypeError as error:
        raise ArgumentTypeError(f"at {key!r}, {error}") from None
    path = [step if _keeps_its_spelling(step) else str(step) for step in entry.path]
    return described if path == key.split(".") else {**described, "path": values.encode(path)}


def _keeps_its_spelling(name: Any, is_nested: bool = False) -> bool:
    """Whether a dict's key is spelled the same after a load. Inside a tuple, NumPy's numbers vary by its version."""
    if type(name) is tuple:
        return all(_keeps_its_spelling(part, True) for part in name)
    is_numpy = isinstance(name, np.integer | np.bool_) and not is_nested
    return is_numpy or type(name) in (str, int, bool, float, complex, bytes, type(None))


def dtype_of(key: str, tensor: Any) -> np.dtype:
    if isinstance(tensor, np.ndarray):
        if tensor.dtype.name in dtypes.BY_NAME and tensor.dtype.isnative and not np.ma.isMaskedArray(tensor):
            return tensor.dtype
        raise ArgumentTypeError(
            f"{key!r} is {kind_of(tensor)} of {tensor.dtype}. Use a plain numeric array in this "
            "machine's byte order, or a list."
        )
    if not (tensors.is_dist(tensor) or tensors.is_dense(tensor)):
        raise ArgumentTypeError(f"{key!r} is {tensors.describe(tensor)}. Convert it with to_dense() first.")
    return memory.dtype_of(tensor)


def fingerprint(inventory: Inventory) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(inventory).encode())


def first_alike(fingerprints: Iterable[str]) -> list[int]:
    """For each rank, the first with the same inventory. Only that one sends it, which keeps large jobs quick."""
    firsts: dict[str, int] = {}
    return [firsts.setdefault(each, rank) for rank, each in enumerate(fingerprints)]


def grouped(told: Sequence[Sequence[Any]]) -> list[tuple[Sequence[int], Inventory]]:
    """Each rank's message starts with its `first_alike`, and then has its inventory if it is that rank."""
    groups: dict[int, list[int]] = {}
    for rank, (first, *_) in enumerate(told):
        groups.setdefault(first, []).append(rank)
    return [(ranks, told[first][1]) for first, ranks in groups.items()]


def merge(inventories: Sequence[tuple[Sequence[int], Inventory]]) -> Inventory:
    """One inventory out of those of several groups of ranks. In it, every tensor has a layout or a tie."""
    _require_one_step(inventories)
    # A claim's holders are kept as the numbers of their groups, which may have thousands of ranks.
    claims: dict[str, dict[str, tuple[Any, list[int]]]] = {}
    ties: dict[str, set[str | None]] = {}
    layout_numbers: dict[str, int] = {}

    def number(layout: Any) -> int:
        return layout_numbers.setdefault(json.dumps(layout), len(layout_numbers))

    def add(key: str, claim: Any, group: int) -> None:
        claims.setdefault(key, {}).setdefault(repr(claim), (claim, []))[1].append(group)

    @functools.cache
    def ranks_of(*groups: int) -> list[int]:
        return sorted(rank for group in groups for rank in inventories[group][0])

    runs_of = functools.cache(lambda *groups: to_runs(ranks_of(*groups)))
    for group, (_, inventory) in enumerate(inventories):
        numbers = list(map(number, inventory["layouts"]))
        for key, claim in inventory["tensors"].items():
            if claim is None:
                claims.setdefault(key, {})
                continue
            ties.setdefault(key, set()).add(claim.get("same_as"))
            claim = inventory["tensors"][claim.get("same_as", key)]
            add(key, {**claim, "layout": numbers[claim["layout"]]} if "layout" in claim else claim, group)
        for key, entry in inventory["values"].items():
            add(key, entry, group)

    layouts = list(map(json.loads, layout_numbers))
    merged: Inventory = {"tensors": {}, "ties": {}, "values": {}}
    conflicts = []
    for key, found in claims.items():
        if conflict := _conflict([(claim, ranks_of(*groups)) for claim, groups in found.values()], layouts):
            conflicts.append(f"{key!r} {conflict}")
            continue
        ((claim, groups),) = found.values()
        tie, *other_ties = ties.get(key, (None,))
        if "value" in claim:
            merged["values"][key] = claim
        elif tie is not None and not other_ties and ties[tie] == {None}:
            merged["ties"][key] = tie
        elif "layout" in claim:
            merged["tensors"][key] = claim["dtype"], claim["layout"]
        else:
            merged["tensors"][key] = (
                claim["dtype"],
                number([claim["shape"], [len(ranks_of(*groups))], runs_of(*groups), []]),
            )
    if conflicts:
        raise CheckpointError("the ranks disagree about the state; nothing was saved." + listed(conflicts))
    merged["types"] = {key: entry for _, each in inventories for key, entry in each["types"].items()}
    return {**merged, "layouts": list(map(json.loads, layout_numbers))}


def tensors_of(merged: Inventory) -> dict[str, tuple[np.dtype, Layout]]:
    """The dtype and the layout of each tensor to write, which gives a rank one box. See `as_written`."""
    return {key: (dtype, layout.without_factor) for key, (dtype, layout) in held_tensors_of(merged).items()}


def held_tensors_of(merged: Inventory) -> dict[str, tuple[np.dtype, Layout]]:
    """The dtype and the layout of each tensor, with its Partial axes reduced."""
    layouts = [_layout(described).reduced for described in merged["layouts"]]
    return {key: (dtypes.BY_NAME[name], layouts[number]) for key, (name, number) in merged["tensors"].items()}


def as_written(tensor: Any) -> Any:
    """A copy without the split factor, if the tensor has one. Its mesh calls this together, a tensor at a time."""
    spec = tensors.spec_or_none(tensor)
    if spec is None or spec.box is None or spec.layout.dealing is None:
        return tensor
    return redistribute(tensor, spec.layout, spec.layout.without_factor, memory.dtype_of(tensor))


def _layout(described: Sequence[Any]) -> Layout:
    shape, mesh_shape, ranks, codes = described
    return convert.layout_from(tuple(shape), _mesh(json.dumps([mesh_shape, ranks])), convert.decode(codes))


@functools.lru_cache(16)
def _runs_of(mesh: Mesh) -> Runs:
    return to_runs(mesh.ranks)


@functools.lru_cache(16)
def _mesh(described: str) -> Mesh:
    shape, runs = json.loads(described)
    return Mesh.of(shape, from_runs(runs))


def _conflict(found: list[tuple[Any, list[int]]], layouts: list[Any]) -> str | None:
    if not found:
        return (
            "is in the state only of ranks outside its mesh. Put it in the state of the ranks that hold it."
        )
    claim, holders = found[0]
    if len(found) == 1:
        mesh_ranks = layouts[claim["layout"]][2] if "layout" in claim else []
        if len(holders) >= count_of(mesh_ranks):
            return None
        absent = control.name_ranks(sorted({*from_runs(mesh_ranks)} - {*holders}))
        return f"is a DistTensor that is not in the state of {absent}. Every rank of its mesh must save it."
    views = [(_in_words(claim, layouts), control.name_ranks(ranks)) for claim, ranks in found[:3]]
    if "value" not in claim and len({text for text, _ in views}) == 1:
        return (
            f"is a dense tensor with different values on {views[0][1]} and on {views[1][1]}. {_IF_MEANT}. If "
            "these are shards, make a DistTensor of them; if they should be replicas, broadcast one first."
        )
    sides = ", but ".join(f"{text} on {ranks}" for text, ranks in views)
    return f"is {sides}. {_IF_MEANT}; pipeline stages need keys of their own."


def _in_words(claim: Mapping[str, Any], layouts: list[Any]) -> str:
    if "value" in claim:
        return f"{values.decode(claim['value'])!r:.60}"
    if "layout" in claim:
        return f"{claim['dtype']} of {_layout(layouts[claim['layout']])}"
    return f"dense {claim['dtype']} of shape {claim['shape']}"


def _check_readable(key: str, tensor: Any, spec: tensors.ShardSpec | None) -> None:
    if not tensors.has_values(tensor):
        raise ArgumentError(
            f"{key!r} has no data. If it was made under LazyGuard, fill it first with materialize or load."
        )
    if spec is not None and memory.has_data(tensor):
        spec.unwrap(tensor)


def restore_views(held: Mapping[str, Any]) -> None:
    """Once the ranks agree on the state, since a view whose base has changed may come from other ranks."""
    for key in sorted(held):
        tensors.restore(held[key])


def _needs_layout(layout: Layout) -> bool:
    """A single process may name ranks that do not exist, and can save what it holds whole."""
    if layout.mesh.highest_rank < world.size():
        return True
    if world.is_single_process() and layout.mesh.size([*layout.shard_axes, *layout.partials]) == 1:
        return False
    world.require_running(layout.mesh.ranks)
    return True
