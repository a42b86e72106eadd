"""The routes of a call. The native gate calls one with the call's tensors, its arguments and its keywords."""

from collections.abc import Callable, Hashable
from typing import Any

import paddle

from ..comm import trace
from ..comm.trace import Cause
from ..eager.accumulation import accumulate_in_one_layout
from ..layout import Box, Layout
from ..layout.rules import Plan
from ..runtime import native, tensors, world

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


class Route:
    # Set once the native gate can make the call. See csrc/bindings/shortcut.cc.
    shortcut: Any = None

    def __call__(self, operands: list[paddle.Tensor], args: Arguments, kwargs: Keywords) -> Any:
        raise NotImplementedError


class Stock(Route):
    """Paddle's own sharding rule."""

    def __init__(self, op: Any) -> None:
        self.op = op

    def __call__(self, operands: list[paddle.Tensor], args: Arguments, kwargs: Keywords) -> Any:
        for operand in operands:
            tensors.restore(operand)
        result = native.load().call_stock(self.op, args, kwargs)
        for operand in operands:
            accumulate_in_one_layout(operand)
        return result


class Rewritten(Route):
    """A function that makes other calls in this one's place. Each of those passes the gate."""

    def __init__(
        self, cause: Cause, function: Callable[[list[paddle.Tensor], Arguments, Keywords], Any]
    ) -> None:
        self.cause, self.function = cause, function

    def __call__(self, operands: list[paddle.Tensor], args: Arguments, kwargs: Keywords) -> Any:
        if not trace.active:
            return self.function(operands, args, kwargs)
        with trace.because(self.cause):
            return self.function(operands, args, kwargs)


class Site:
    """For a kernel that must know where its pieces lie. Without a plan, or outside the mesh, they are whole."""

    def __init__(self, plan: Plan | None, is_member: bool) -> None:
        self._plan = plan if is_member else None
        self.is_member = is_member

    def span(self, label: Hashable, size: int) -> tuple[int, list[int], int]:
        """Where this rank's part of the label starts, the sizes of all parts, and which of them it is."""
        if self._plan is None:
            return 0, [size], 0
        layout = self._plan.layout_of_label(label)
        index = layout.mesh.ranks_along(world.rank(), layout.dim_axes[0]).index(world.rank())
        return layout.box(world.rank()).start[0], layout.sizes(0), index

    def box_of(self, position: int) -> Box | None:
        """This rank's part of an operand, under a rule that covers every call."""
        return None if self._plan is None else self._plan.operands[position].layout.box(world.rank())

    def layout_of(self, position: int, whole: Layout) -> Layout:
        return whole if self._plan is None else self._plan.operands[position].layout
