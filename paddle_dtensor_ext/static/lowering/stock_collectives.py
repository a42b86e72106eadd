"""Paddle's own collective ops in a program for CPUs, as steps.

On a CPU most have no kernel, and the rest all run on the first group that any of them used.
"""

import functools
from collections.abc import Callable, Sequence

import paddle
from paddle.distributed import collective
from paddle.distributed.auto_parallel.static import process_group

from ...comm.transport import current_transport
from ...errors import UnsupportedError
from ...layout import Box, Move
from ...runtime import convert, memory, world
from .. import steps, values
from ..values import Operation

# These name a group, but only copy or slice.
_LOCAL = ("c_identity", "c_split")
Run = Callable[[paddle.Tensor], paddle.Tensor]


def communicates(op: Operation) -> bool:
    return bool(op.has_attr("ring_id")) and _kind(op) not in _LOCAL


def replace(op: Operation) -> None:
    if not communicates(op):
        return
    ranks = _ranks_of(op.attrs()["ring_id"])
    run, is_in_place = _equivalent(op, ranks), op.name().endswith("_")

    def run_step(x: paddle.Tensor, _: paddle.Tensor) -> paddle.Tensor:
        result = run(x)
        if is_in_place:
            memory.copy_into(x, result)
        return result

    step = steps.Step(_kind(op), run_step, peers=ranks, purpose=f"paddle.distributed's {_kind(op)}")
    with steps.in_front_of(op):
        result = steps.append(step, op.operand_source(0), tuple(op.result(0).shape), None).value
    op.result(0).replace_all_uses_with(result)
    op.erase()


def _kind(op: Operation) -> str:
    return str(op.name().removeprefix("pd_op.").rstrip("_"))


def _ranks_of(ring: int) -> Sequence[int]:
    if ring == 0:
        return range(world.size())
    group = process_group.get_process_group(ring) or collective._get_group_map().get(ring)
    if group is None:
        raise UnsupportedError(
            f"a collective names group {ring}, which does not exist. Make it with new_group."
        )
    return list(group.ranks)


def _equivalent(op: Operation, ranks: Sequence[int]) -> Run:
    kind, attrs = _kind(op), op.attrs()

    def rows(x: paddle.Tensor, parts: int) -> list[int]:
        return [memory.shape_of(x)[0] // parts] * len(ranks)

    if kind in ("all_reduce", "c_allreduce_sum", "mp_allreduce_sum"):
        reduction = convert.REDUCTIONS[attrs.get("reduce_type", 0)]
        return lambda x: current_transport().all_reduce(x, ranks, reduction)
    if kind == "all_gather":
        return lambda x: current_transport().all_gather(x := _with_rows(x), ranks, 0, rows(x, 1))
    if kind == "reduce_scatter":
        return lambda x: current_transport().reduce_scatter(x, ranks, "sum", 0, rows(x, len(ranks)))
    if kind == "all_to_all":
        return lambda x: current_transport().all_to_all(
            x, ranks, 0, rows(x, len(ranks)), 0, rows(x, len(ranks))
        )
    if kind == "broadcast":
        return functools.partial(_broadcast, ranks=ranks, root=ranks[attrs["root"]])
    raise UnsupportedError(
        f"{op.name()} of {values.describe(op.operand_source(0)) if op.num_operands() else 'nothing'} cannot run on "
        "CPU ranks. Use this package's collectives or reshard, or turn off the strategy that adds it."
    )


def _with_rows(x: paddle.Tensor) -> paddle.Tensor:
    return x if memory.shape_of(x) else memory.reinterpret(x, 0, [1], memory.dtype_of(x))


def _broadcast(x: paddle.Tensor, ranks: Sequence[int], root: int) -> paddle.Tensor:
    result, whole = memory.allocate_like(x), Box.whole(memory.shape_of(x))
    sends = [Move(rank, whole) for rank in ranks] if world.rank() == root else []
    current_transport().move(x, sends, result, [Move(root, whole)], ranks)
    return result
