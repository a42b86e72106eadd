"""shard_parameters: placing a layer's tensors by a plan of globs."""

import difflib
import fnmatch
import gc
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import paddle

from ..comm import control
from ..comm.agreement import digest
from ..comm.transfer import transfer
from ..eager.sharding import sharded_value
from ..errors import ArgumentError, ArgumentTypeError, LayoutError, about
from ..fill.lazy_parameters import initialize
from ..layout import Layout, Mesh, Sharding
from ..params import lazy, optimizers, parameters
from ..params.parameters import Slot
from ..runtime import convert, hooks, memory, tensors


class _Match(NamedTuple):
    name: str
    glob: str
    layout: Layout


def shard_layer(layer: paddle.nn.Layer, mesh: Mesh, plan: Mapping[str, Sharding]) -> None:
    slots = list(parameters.slots_of(layer))
    layouts = _layouts(slots, mesh, plan)
    moving = {
        id(s.tensor): s.tensor for s in slots if id(s.tensor) in layouts and tensors.is_parameter(s.tensor)
    }
    holders = _holders(list(moving.values()))
    resharded = [
        (parameter, [layouts[identity].mesh])
        for identity, parameter in moving.items()
        if (spec := tensors.spec_or_none(parameter)) and spec.layout != layouts[identity]
    ]
    lazy.agree_on(resharded, "shard_parameters")
    for slot in slots:
        lazy.record_padding_row(slot.layer)
    if any(lazy.is_lazy(slot.tensor) for slot in slots):
        hooks.LAZY_STAGE_3.enable()  # also for those that Paddle sharded, which stay as they are
    differing = _differing([slot for slot in slots if id(slot.tensor) in layouts], layouts)
    for identity, parameter in moving.items():
        if identity in differing:
            parameter._set_impl(_from_lowest_rank(parameter, layouts[identity]))
        _shard_in_place(parameter, layouts[identity], holders.get(identity, ()))
    buffers: dict[int, paddle.Tensor] = {}
    for slot in slots:
        identity = id(slot.tensor)
        if identity in layouts and identity not in moving:
            if identity not in buffers:
                buffers[identity] = _sharded_buffer(slot.tensor, layouts[identity], identity in differing)
            slot.put_buffer(buffers[identity])


def _layouts(slots: Sequence[Slot], mesh: Mesh, plan: Mapping[str, Sharding]) -> dict[int, Layout]:
    """The layout of each tensor that changes, by its identity."""
    matches: dict[int, list[_Match]] = {}
    for glob, sharding in plan.items():
        matched = [slot for slot in slots if slot.name == glob or fnmatch.fnmatchcase(slot.name, glob)]
        if not matched:
            near = difflib.get_close_matches(glob, [slot.name for slot in slots], cutoff=0)
            raise ArgumentError(
                f"{glob!r} matches no parameter or buffer. Use the names of state_dict(), with * or [qk] as in "
                f"file names; the nearest are {near}."
            )
        for slot in matched:
            matches.setdefault(id(slot.tensor), []).append(_match(slot, glob, sharding))
    layouts: dict[int, Layout] = {}
    for slot in slots:
        found = matches.get(id(slot.tensor), [])
        # A recurrent layer keeps a buffer without data for its kernel's own use.
        is_unset = (
            not tensors.is_parameter(slot.tensor)
            and tensors.is_dense(slot.tensor)
            and not memory.has_data(slot.tensor)
        )
        if not found and not tensors.is_dist(slot.tensor) and not is_unset:
            layouts[id(slot.tensor)] = _match(slot, "*", Sharding(mesh, ())).layout
        for match in (match for match in found if match.name == slot.name):
            _refuse_conflicts(match, found)
            # Of the stages that share a tied weight, the one that comes first in the model owns it.
            layouts.setdefault(id(slot.tensor), match.layout)
    return layouts


def _match(slot: Slot, glob: str, sharding: Sharding) -> _Match:
    with about(f"{slot.name!r}, matched by {glob!r}", "for"):
        if not tensors.is_dist(slot.tensor) and not tensors.is_dense(slot.tensor):
            raise ArgumentTypeError("a sparse tensor cannot be distributed. Convert it with to_dense().")
        if not tensors.is_parameter(slot.tensor):
            tensors.check_has_data(slot.tensor)
        layout = convert.layout_from(*sharding.with_shape(slot.tensor.shape))
    return _Match(slot.name, glob, layout)


def _refuse_conflicts(first: _Match, others: Sequence[_Match]) -> None:
    for other in others:
        is_tie = other.name != first.name
        if first.layout.matches(other.layout) or (
            is_tie and not first.layout.mesh.same_grid(other.layout.mesh)
        ):
            continue
        subject = f"{first.name!r} and {other.name!r}, which are tied" if is_tie else repr(first.name)
        raise LayoutError(
            f"{first.glob!r} and {other.glob!r} conflict over {subject}: one asks for {first.layout}, and the "
            f"other for {other.layout}. Narrow one of the globs, or give both the same entry."
        )


def _holders(moving: Sequence[paddle.Tensor]) -> dict[int, list[Any]]:
    """The optimizers that were built already, for each parameter."""
    if optimizers.holders_of(moving):
        gc.collect()  # an optimizer refers to itself, so a discarded one lingers, on some ranks and not on others
    holders: dict[int, list[Any]] = {id(parameter): [] for parameter in moving}
    for optimizer in optimizers.holders_of(moving):
        if optimizers.shard_function_of(optimizer) is not None:
            raise ArgumentError(
                "dist.shard_optimizer has already placed these parameters in a sharding stage. "
                "Shard the parameters first, and then the optimizer."
            )
        for parameter in (p for p in optimizers.parameters_of(optimizer) if id(p) in holders):
            holders[id(parameter)].append(optimizer)
    return holders


def _differing(slots: Sequence[Slot], layouts: Mapping[int, Layout]) -> set[int]:
    """The dense tensors whose values are not the same on all ranks of their new mesh, by identity."""
    by_ranks: dict[tuple[int, ...], dict[int, Slot]] = {}
    for slot in slots:
        ranks = tuple(control.peers_in(layouts[id(slot.tensor)].mesh))
        if len(ranks) > 1 and not tensors.is_dist(slot.tensor):
            by_ranks.setdefault(ranks, {}).setdefault(id(slot.tensor), slot)
    found: set[int] = set()
    for ranks, own in sorted(by_ranks.items()):
        told = [
            [s.name, list(s.tensor.shape), None if lazy.is_lazy(s.tensor) else digest(s.tensor)]
            for s in own.values()
        ]
        differs = control.exchange("tensors", ranks, told, purpose="shard_parameters", combine=_compare)
        found.update(itertools.compress(own, differs))
    return found


def _compare(by_rank: list[list[list[Any]]]) -> list[bool]:
    for entries in itertools.zip_longest(*by_rank, fillvalue=[None] * 3):
        if any((*each[:2], each[2] is None) != (*entries[0][:2], entries[0][2] is None) for each in entries):
            name = next(each[0] for each in entries if each[0])
            raise LayoutError(
                f"the ranks differ in the name or the shape of {name!r}, or in whether it has values. Build the same "
                "Layer on every rank of the mesh."
            )
    return [len({each[2] for each in entries}) > 1 for entries in zip(*by_rank, strict=True)]


def _from_lowest_rank(tensor: paddle.Tensor, layout: Layout) -> paddle.Tensor:
    source, dtype = convert.on_one_rank(layout.shape, min(layout.mesh.ranks)), memory.dtype_of(tensor)
    local = transfer(memory.contiguous(memory.detached(tensor)), source, layout, dtype)
    return tensors.wrap(local, layout)


def _shard_in_place(parameter: paddle.Tensor, layout: Layout, holders: Sequence[Any]) -> None:
    """The object stays, so ties, hooks, settings and optimizers all keep working."""
    was_lazy, old_name = lazy.is_lazy(parameter), parameter.name
    state = [tensor for holder in holders for tensor in optimizers.state_of(holder, parameter).values()]
    _move(parameter, layout)
    reduced = layout.reduced
    parameters.convert_gradient(parameter, lambda grad: sharded_value(grad, reduced.mesh, reduced.placements))
    for tensor in state:
        is_alike = tuple(tensor.shape) == layout.shape
        _move(tensor, reduced if is_alike else convert.layout_from(tuple(tensor.shape), layout.mesh, ()))
    parameters.name_as_distributed(parameter, old_name)
    for holder in holders:
        optimizers.rename(holder, old_name, parameter.name)
    if was_lazy:
        lazy.defer(parameter, initialize)
    else:
        # Paddle's set_value leaves the initializer, by which a rank with no shard would take it for lazy.
        tensors.cancel_initializer(parameter)


def _move(tensor: paddle.Tensor, layout: Layout) -> None:
    spec = tensors.spec_or_none(tensor)
    if spec is None or spec.layout != layout:
        tensor._set_impl(sharded_value(tensor, layout.mesh, layout.placements))


def _sharded_buffer(buffer: paddle.Tensor, layout: Layout, differs: bool) -> paddle.Tensor:
    # A new tensor, as the old one may be a constant that other code shares.
    sharded = (
        _from_lowest_rank(buffer, layout)
        if differs
        else sharded_value(buffer, layout.mesh, layout.placements)
    )
    sharded.name, sharded.stop_gradient, sharded.persistable = (
        buffer.name,
        buffer.stop_gradient,
        buffer.persistable,
    )
    return sharded
