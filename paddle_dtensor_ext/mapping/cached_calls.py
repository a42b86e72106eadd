"""The fast path of a call that is like an earlier one, as nearly all in a training loop are."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import paddle

from ..comm import stock_calls
from ..eager.gradients import is_differentiable
from ..runtime import native
from ..runtime.tensors import ShardSpec
from . import graph
from .first_calls import History
from .graph import Tape, Tracked
from .output_shapes import OutputSpecs, shape_cache
from .plans import CallPlan
from .results import finish, refuse_closed_over
from .scope import Scope


class CachedCall:
    """What a call with flat arguments and flat, placed results worked out, for the next with the same key."""

    def __init__(
        self,
        plan: CallPlan,
        signature: tuple[Hashable, ...],
        specs: Sequence[ShardSpec | None],
        tracked: dict[int, Tracked],
        known: OutputSpecs,
        result: Any,
        history: History,
    ) -> None:
        assert plan.mesh is not None
        self._history = history
        self._plan, self._signature, self._specs, self.known = plan, signature, specs, known
        self._tracked, self._shape_cache = tuple(tracked.items()), shape_cache(plan.mesh)
        self._is_manual = plan.options.is_manual
        self._is_single = type(result) is not tuple
        placed = [spec for spec in known.specs if spec]
        values = (result,) if self._is_single else result
        self._recorded = [
            (index, placed[index]) for index, value in enumerate(values) if is_differentiable(value)
        ]
        self.unwrap = native.load().unwrapper([spec and spec.native for spec in specs])
        self._wrap = native.load().wrapper([spec.native for spec in placed], known.dtypes)

    def is_usable(self) -> bool:
        return self.known.is_current and not self._history.has_new_modes

    def run(
        self,
        func: Callable[..., Any],
        leaves: Sequence[Any],
        pieces: Sequence[Any],
        keywords: dict[str, Any],
        recording: bool,
    ) -> Any:
        """`leaves` are the positional arguments and then those of `keywords`. `pieces` is `unwrap(leaves)`."""
        plan, args, tape, tracked_inputs = self._plan, pieces, None, []
        running = Scope(plan.mesh, self._is_manual, False, plan.varying_axes)
        running.inputs, running.history = (pieces, self._specs), self._history
        calls_before = stock_calls.count() if recording else 0
        self._history.calls += 1
        if keywords:
            args, keywords = (
                pieces[: -len(keywords)],
                dict(zip(keywords, pieces[-len(keywords) :], strict=True)),
            )
        try:
            if recording and self._tracked:
                tape, running.token = Tape(running, calls_before), graph.new_leaf_token()
                for index, tracked in self._tracked:
                    tracked_inputs.append(leaves[index])
                    tape.enter(leaves[index], pieces[index], tracked)
            own_leaves = (*pieces, running.token) if recording else ()
            result = running.run(func, args, keywords, plan.shared_axes)
            values = (result,) if self._is_single else result
            wrapped = self._wrap(values, recording and tape is None) if type(values) is tuple else None
            if wrapped is None or not self.known.is_current:
                tape = tape or (Tape(running, calls_before) if recording else None)
                return finish(result, plan, self._signature, running, tracked_inputs, tape, own_leaves)[0]
            if tape is not None:
                refuse_closed_over(values, running, plan, own_leaves)
            self._shape_cache.calls += 1
            if tape is not None and self._recorded:
                results = []
                for index, spec in self._recorded:
                    tape.leave(values[index], spec)
                    results.append(wrapped[index])
                tape.record(tracked_inputs, results)
            return wrapped[0] if self._is_single else wrapped
        finally:
            running.token = running.inputs = None


def can_cache(known: OutputSpecs, result: Any) -> bool:
    values = result if type(result) is tuple else (result,)
    return bool(values) and all(known.specs) and all(isinstance(value, paddle.Tensor) for value in values)
