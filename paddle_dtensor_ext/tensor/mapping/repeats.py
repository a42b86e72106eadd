"""The short way through a call that is like an earlier one, as nearly all in a training loop are."""

from collections.abc import Hashable, Sequence
from typing import Any

import paddle

from ...runtime import native
from ...runtime.tensors import Holding
from ..gradients import is_differentiable
from . import graph
from .graph import Tape, Tracked
from .output_shapes import Remembered, mesh_memory
from .plans import Plan


class Repeat:
    """What a call with flat arguments and flat, placed results worked out, for the next with the same key."""

    def __init__(
        self,
        plan: Plan,
        signature: tuple[Hashable, ...],
        holdings: Sequence[Holding | None],
        tracked: dict[int, Tracked],
        remembered: Remembered,
        result: Any,
    ) -> None:
        assert plan.mesh is not None
        self.plan, self.signature, self.holdings, self.remembered = plan, signature, holdings, remembered
        self._tracked, self._memory = tracked, mesh_memory(plan.mesh)
        self._is_single = type(result) is not tuple
        placed = [held for held in remembered.holdings if held]
        values = (result,) if self._is_single else result
        self._recorded = [
            (index, placed[index]) for index, value in enumerate(values) if is_differentiable(value)
        ]
        inputs = [held and held.spec for held in holdings]
        route = native.load().Route(inputs, [held.spec for held in placed], remembered.dtypes)
        self.unwrap, self._wrap = route.unwrap, route.wrap

    def enter(self, args: Sequence[Any], pieces: Sequence[Any], tape: Tape) -> list[paddle.Tensor]:
        """Put the arguments that need a gradient on the tape, and return them."""
        carriers = []
        for index, tracked in self._tracked.items():
            carriers.append(args[index])
            tape.enter(args[index], pieces[index], tracked)
        if carriers:
            tape.scope.token = graph.new_leaf_token()
        return carriers

    def wrap(self, result: Any, carriers: list[paddle.Tensor], tape: Tape | None) -> Any:
        """The finished result, or None if it is not like the earlier one and has to go the long way."""
        values = (result,) if self._is_single else result
        wrapped = self._wrap(values, tape is not None and not carriers) if type(values) is tuple else None
        if wrapped is None or not self.remembered.is_current:
            return None
        self._memory.calls += 1
        if tape is not None and carriers and self._recorded:
            results = []
            for index, held in self._recorded:
                tape.leave(values[index], held)
                results.append(wrapped[index])
            tape.record(carriers, results)
        return wrapped[0] if self._is_single else wrapped


def can_repeat(remembered: Remembered, result: Any) -> bool:
    values = result if type(result) is tuple else (result,)
    return (
        bool(values)
        and all(remembered.holdings)
        and all(isinstance(value, paddle.Tensor) for value in values)
    )
