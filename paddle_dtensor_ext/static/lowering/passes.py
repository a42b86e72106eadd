"""From a distributed program to the dense one that this rank runs: Paddle's passes, and our part in them."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import paddle
from paddle.base import core
from paddle.base.libpaddle import pir

from ...errors import UnsupportedError
from ...layout import Layout, Mesh
from ...runtime import convert, devices, hooks, modes, world
from ...runtime.patcher import Patcher
from .. import moves, steps, values
from ..operators import gate
from ..values import Operation, Value
from . import operands, stock_collectives

# Dropping a relabelling step would give these the step's operand, which may be a parameter.
_OUTPUTS = ("builtin.shadow_output", "builtin.set_parameter", "pd_op.fetch", "cf.yield")


class ReshardBySteps:
    """A reshard function for Paddle's pass that takes any two layouts, with uneven shards and on a CPU too.

    Where `prefers_stock()`, it leaves Paddle's own functions the cases that they get right.
    """

    def __init__(self, prefers_stock: Callable[[], bool]) -> None:
        self._prefers_stock = prefers_stock

    def is_suitable(self, source_attr: Any, target_attr: Any) -> bool:
        return True

    def reshard(self, source_attr: Any, target_attr: Any, value: Value, target_type: Any) -> Value:
        source, target = (values.layout_in(attr, target_type.shape) for attr in (source_attr, target_attr))
        if self._prefers_stock() and _suits_stock(source, target):
            for function in reshard_functions():
                if not isinstance(function, ReshardBySteps) and function.is_suitable(
                    source_attr, target_attr
                ):
                    return function.reshard(source_attr, target_attr, value, target_type)
        step = moves.step_between(source, target, values.dtype_of(value), "reshard")
        result = moves.append(step, value, source, target, as_piece=False).value
        result.set_type(target_type)
        return result


def _suits_stock(source: Layout, target: Layout) -> bool:
    """Paddle's functions sort a mesh's ranks, need even and known sizes, and give a new Partial to rank 0."""
    return target.partials.keys() <= source.partials.keys() and all(
        not values.uneven_axes(layout)
        and not values.is_dynamic(layout)
        and [*layout.mesh.ranks] == sorted(layout.mesh.ranks)
        for layout in (source, target)
    )


def reshard_functions() -> list[Any]:
    """Paddle's list, of which the first suitable function is used."""
    from paddle.distributed.auto_parallel.static import pir_pass  # noqa: F401 (it fills the list)
    from paddle.distributed.auto_parallel.static.reshard_funcs import base_reshard_func

    return base_reshard_func._g_reshard_func_list


def lower(program: Any, before_dense: Callable[[], object]) -> None:
    """Lower `program` in place. `before_dense` is called while it still has this rank's distributed values."""
    from paddle.distributed.auto_parallel.static import mix_to_dist_pass, pir_pass, utils

    with paddle.static.program_guard(program), gate.standing_aside():
        mix_to_dist_pass.apply_mix2dist_pass(program)
        utils.set_all_ops_op_role(program.global_block(), pir_pass.OpRole.Forward)
        operands.gather_where_rules_err(program)
        pir_pass.apply_partition_pass(program)
        with Patcher() as patcher:
            reshard_by_steps(patcher)
            pir_pass.ReshardPasses.apply_reshard_pass(program)
        utils._complete_op_dist_attr(program)
        mark_other_ranks_ops(program)
        pir_pass.RemovePasses.remove_other_rank_op_pass(program)
        before_dense()
        make_dense(program, getattr(pir.apply_dist2dense_pass, "__wrapped__", pir.apply_dist2dense_pass))


@hooks.LOWERING.implement
def reshard_by_steps(patcher: Patcher, prefers_stock: Callable[[], bool] = lambda: False) -> None:
    functions, ours = reshard_functions(), ReshardBySteps(prefers_stock)
    functions.insert(0, ours)
    patcher.callback(functions.remove, ours)


def complete_meshes(stock: Any, program: Any, block: Any = None) -> None:
    """Paddle gives a dense op the mesh of its operands, and raises if an optional one is absent. One stands in."""
    absent = []
    for op in (block or program.global_block()).ops:
        present = [value for value in op.operands_source() if value is not None and value.initialized()]
        for operand in op.operands() if op.dist_attr is None and present else ():
            if not any(operand.source() is not None and operand.source().is_same(value) for value in present):
                absent.append(operand)
                operand.set_source(present[0])
    stock(program, block)
    for operand in absent:
        operand.set_source(pir.Value())


def mark_other_ranks_ops(program: Any) -> None:
    """Give dense ops the mesh of the pieces that they work on, where this rank is outside it.

    Paddle loses track of it at a list of values, and then aborts on removing an op whose result is still used.
    """
    foreign: dict[int, Mesh] = {}
    for op in values.ops_in(program.global_block().ops):
        if op.dist_attr is not None:
            is_own = world.rank() in op.dist_attr.process_mesh.process_ids
            mesh = None if is_own else convert.as_mesh(op.dist_attr.process_mesh)
        else:
            mesh = next((foreign[each.id] for each in op.operands_source() if each.id in foreign), None)
            if mesh is not None and op.name().startswith(("pd_op.", "custom_op.")) and not op.num_regions():
                values.place_on(op, mesh)
        if mesh is not None:
            foreign.update((result.id, mesh) for result in op.results())


def make_dense(program: Any, stock_pass: Callable[[Any], object]) -> None:
    """Paddle's last pass, with exact local shapes before it and with what a CPU needs after it."""
    block = program.global_block()
    _refuse_repeated_draws(block.ops)
    with modes.static(), paddle.static.program_guard(program):
        for op in list(values.ops_in(block.ops)):
            _fit_local_shapes(op)
        with _sparing_dense_reshapes(block):
            stock_pass(program)
        for op in list(values.ops_in(block.ops)):
            step = steps.step_of(op)
            if step is not None and step.run is None:
                _drop(op)
            elif op.has_attr("ring_id") and devices.current().is_host:
                stock_collectives.replace(op)
        _match_lists_to_items(list(values.ops_in(block.ops)))


@contextlib.contextmanager
def _sparing_dense_reshapes(block: Any) -> Iterator[None]:
    """Paddle's pass writes the result's shape into every reshape, and raises or errs if that is not known yet."""
    spared = []
    for op in block.ops:
        if op.name() == "pd_op.reshape" and not op.result(0).is_dist():
            with steps.in_front_of(op):
                decoy = paddle._C_ops.full_int_array(op.result(0).shape, core.DataType.INT64, core.CPUPlace())
            spared.append((op, op.operand_source(1), decoy))
            op.operand(1).set_source(decoy)
    yield
    for op, shape, decoy in spared:
        op.operand(1).set_source(shape)
        decoy.get_defining_op().erase()


def _refuse_repeated_draws(ops: Sequence[Operation]) -> None:
    draws = Counter(step for step in map(steps.step_of, values.ops_in(ops)) if step and step.is_random)
    if max(draws.values(), default=0) > 1:
        raise UnsupportedError(
            "dtensor_from_fn: recompute would draw other random values for the backward. "
            "Draw them outside the recomputed part, and pass them in."
        )


def _fit_local_shapes(op: Operation) -> None:
    """Paddle gives every rank the largest piece's shape, and writes it into feeds, constants and reshapes."""
    for result in op.results():
        layout = _layout_if_sharded(result)
        if layout is not None and (shape := list(values.local_shape(layout))) != list(result._local_shape):
            result.set_type(pir.cvt_to_dist_type(result.type(), result.dist_attr(), shape))
        if layout is not None and op.name() == "pd_op.full":
            op.set_int_array_attr("shape", shape)


def _layout_if_sharded(value: Value) -> Layout | None:
    is_sharded = values.is_dist(value) and max(value.dist_attr().dims_mapping, default=-1) >= 0
    return values.distributed_layout(value) if is_sharded else None


def _drop(op: Operation) -> None:
    out, token = op.results()
    if not (out.persistable or any(user.name() in _OUTPUTS for user in out.all_used_ops())):
        out.replace_all_uses_with(op.operand_source(0))
        token.replace_all_uses_with(op.operand_source(1))
        op.erase()


def _match_lists_to_items(ops: Sequence[Operation]) -> None:
    for op in ops:
        if op.name() == "builtin.combine":
            op.result(0).set_type(pir.create_vec_type([item.type() for item in op.operands_source()]))
        elif op.name() == "builtin.split" and all(item.initialized() for item in op.results()):
            op.operand_source(0).set_type(pir.create_vec_type([item.type() for item in op.results()]))


def with_erasable_ops(stock: Any, program: Any) -> None:
    """For a pass that asks an op its name after erasing it, and so reads freed memory."""
    block = SimpleNamespace(ops=list(map(_Erasable, program.global_block().ops)))
    stock(SimpleNamespace(global_block=lambda: block))


class _Erasable:
    def __init__(self, op: Any) -> None:
        self._op = op

    def __getattr__(self, name: str) -> Any:
        return getattr(self._op, name)

    def erase(self) -> None:
        self._op.erase()
        self._op = SimpleNamespace(name=lambda: "")
