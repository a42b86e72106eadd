"""Lowering and running a program that was built by hand."""

import os
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle.base.libpaddle import pir

from ..errors import ArgumentError, ArgumentTypeError, DTensorError, LayoutError, name_in
from ..fill import shards
from ..layout import Layout, Mesh, Shape
from ..runtime import convert, devices, memory, modes, tensors, world
from ..runtime.patcher import Patcher
from . import moves, programs, steps, values
from .lowering import passes
from .values import Value

_MAX_LOWERED = 16


def run(
    program: Any = None,
    feed: Mapping[str, Any] | None = None,
    fetch_list: Sequence[Any] | None = None,
    *,
    executor: Any = None,
    scope: Any = None,
) -> list[paddle.Tensor]:
    """Lower a PIR program for this rank, run it, and return a copy of each value in `fetch_list`.

    Every rank calls it. Feeds are global values: arrays, of which a rank copies its box, or DistTensors. A
    distributed value comes back as a DistTensor. `program` is left as it is, and its lowered form is remembered.

    >>> mesh = dist.ProcessMesh([0, 1], dim_names=["x"])
    >>> paddle.enable_static()
    >>> with paddle.static.program_guard(program := paddle.static.Program()):
    ...     rows = dtx.dtensor_from_fn(paddle.arange, mesh, [dist.Shard(0)], 5)
    >>> (result,) = dtx.static.run(program, fetch_list=[rows])
    >>> paddle.disable_static()
    >>> list(result.shape), dtx.dtensor_to_local(result).tolist()
    ([5], [0, 1, 2])
    """
    try:
        with modes.static():
            programs.require_distributed_pir()
            program = paddle.static.default_main_program() if program is None else program
            fetches = [fetch_list] if values.is_value(fetch_list) else list(fetch_list or ())
            return _lowered(program, fetches).run({} if feed is None else feed, executor, scope)
    except DTensorError as error:
        name_in(error, "static.run")
        raise


class _Port(NamedTuple):
    """A feed or a fetch. `layout` is None for a dense one."""

    shape: Shape
    dtype: np.dtype
    layout: Layout | None

    @classmethod
    def of(cls, value: Value) -> "_Port":
        return cls(tuple(value.shape), values.dtype_of(value), values.layout_or_none(value))


class _Lowered:
    def __init__(self, program: Any, fetches: Sequence[Value]) -> None:
        mapping = pir.IrMapping()
        # Kept, so that no other program takes its address, by which it is remembered.
        self._original, self._program = program, program.clone(mapping)
        for name in ("lr_scheduler", "lr_name"):
            if hasattr(program, name):
                setattr(self._program, name, getattr(program, name))
        self._results = list(map(_Port.of, fetches))
        self._fetches: dict[int, Value] = {}
        self._feeds: dict[str, _Port] = {}
        self._required: set[str] = set()
        self._executor = paddle.static.Executor(devices.current_place())
        # The passes replace values, so each fetch is followed as the operand of a step that does nothing.
        holders = {steps.Step("static.run", lambda x, _: x): index for index in range(len(fetches))}
        with paddle.static.program_guard(self._program):
            for step, index in holders.items():
                layout = self._results[index].layout
                steps.append(step, mapping.look_up(fetches[index]), (), layout.mesh if layout else None)
        self._declared = {op.str_attr("name") for op in self._data_ops()}
        passes.lower(self._program, self._note_feeds)
        for op in self._program.global_block().ops:
            if (found := steps.step_of(op)) in holders:
                self._fetches[holders[found]] = op.operand_source(0)
                op.erase()
        self._fetched = list({value.id: value for value in self._fetches.values()}.values())

    def _data_ops(self) -> list[Any]:
        return [op for op in self._program.global_block().ops if op.name() == "pd_op.data"]

    def _note_feeds(self) -> None:
        for op in self._data_ops():
            self._feeds[op.str_attr("name")] = _Port.of(op.result(0))
            if not op.result(0).persistable:
                self._required.add(op.str_attr("name"))

    def run(self, feed: Mapping[str, Any], executor: Any, scope: Any) -> list[paddle.Tensor]:
        if not isinstance(feed, Mapping):
            raise ArgumentTypeError(f"feed is {tensors.describe(feed)}. Pass a dict from names to values.")
        if wrong := sorted((self._required - feed.keys()) | (feed.keys() - self._declared), key=str):
            raise ArgumentError(
                f"feed lacks or wrongly has {wrong}. Give a value for each of {sorted(self._required)}."
            )
        with modes.dygraph():
            pieces = {
                name: _fed_piece(name, feed[name], port) for name, port in self._feeds.items() if name in feed
            }
            fed = {name: piece.get_tensor() for name, piece in pieces.items()}
        with Patcher() as patcher, steps.own_errors():
            steps.run_in_order(patcher)
            outputs = (executor or self._executor).run(
                self._program, fed, self._fetched, scope=scope, return_numpy=False
            )
        found = {value.id: output for value, output in zip(self._fetched, outputs, strict=True)}
        with modes.dygraph():
            return [
                _result(port, found[self._fetches[index].id] if index in self._fetches else None)
                for index, port in enumerate(self._results)
            ]


_remembered: OrderedDict[Hashable, _Lowered] = OrderedDict()
os.register_at_fork(after_in_child=_remembered.clear)


def _lowered(program: Any, fetches: Sequence[Value]) -> _Lowered:
    if not isinstance(program, pir.Program):
        raise ArgumentTypeError(f"the program is {tensors.describe(program)}. Pass a paddle.static.Program.")
    for value in fetches:
        if not values.is_value(value) or value.block.program is not program:
            raise ArgumentTypeError(
                f"fetch_list holds {values.describe(value)}. List values of this program."
            )
    key = (id(program), str(program), *(value.id for value in fetches))
    lowered = _remembered[key] = _remembered.pop(key) if key in _remembered else _Lowered(program, fetches)
    if len(_remembered) > _MAX_LOWERED:
        _remembered.popitem(last=False)
    return lowered


def _fed_piece(name: str, value: Any, port: _Port) -> paddle.Tensor:
    if not isinstance(value, paddle.Tensor):
        value = convert.as_array(value)
    shape, rank = tuple(value.shape), world.rank()
    dtype = memory.dtype_of_values(value)
    fits = len(shape) == len(port.shape) and all(
        want in (-1, size) for want, size in zip(port.shape, shape, strict=True)
    )
    if not fits or dtype != port.dtype:
        raise LayoutError(
            f"the feed {name!r} is {dtype} of shape {list(shape)}, but the program takes {port.dtype} of the "
            f"global shape {list(port.shape)}. Pass the whole value, or your piece through dtensor_from_local."
        )
    spec = tensors.spec_or_none(value)
    mesh = port.layout.mesh if port.layout else spec.layout.mesh if spec else Mesh.of([1], [rank])
    layout = convert.layout_from(shape, mesh, port.layout.placements if port.layout else ())
    if spec is not None and not (spec.layout.mesh.same_grid(mesh) and rank in mesh):
        raise LayoutError(
            f"the feed {name!r} is on {spec.layout.mesh}, not on this rank's. Reshard it first."
        )
    if isinstance(value, paddle.Tensor):
        tensors.check_has_data(value)
    return tensors.local_of(shards.create(layout, dtype, None, value))


def _result(port: _Port, fetched: Any) -> paddle.Tensor | None:
    layout = port.layout
    if fetched is None:
        layout = layout and tensors.layout_or_placeholder(layout.shape, layout.mesh, layout.placements)
        return layout and tensors.spec_for(layout).unallocated(port.dtype)
    local = values.tensor_over(fetched, port.dtype)
    # Always a copy, since the next run reuses the executor's memory.
    local = memory.converted(local, port.dtype, devices.current())
    return local if layout is None else tensors.wrap(local, moves.sized(layout, local))
