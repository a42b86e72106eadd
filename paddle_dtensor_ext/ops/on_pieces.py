"""The route that most calls take: operands to pieces, Paddle's dense kernel, and pieces to results."""

import functools
import math
import types
import warnings
from collections.abc import Sequence
from typing import Any

import paddle

from ..comm import trace
from ..comm.agreement import meet_to_read
from ..eager.gradients import needs_gradient
from ..errors import ArgumentError, ArgumentTypeError, LayoutError
from ..layout.rules import Operand, Plan, Port
from ..mapping import scope, trees
from ..params import drift
from ..runtime import convert, introspection, memory, native, tensors, world
from ..runtime.autograd import reaches_other_leaves
from . import autocast, causes, outside, weights, writing
from .crossing import Crossing, Visit, crossing_for, enter, entry, leave, way_out
from .routes import Arguments, Keywords, Route, Site


class OnPieces(Route):
    """The dense kernel on the pieces that `plan` asks for, or without one, on the gathered tensors."""

    def __init__(
        self,
        name: str,
        op: Any,
        operands: Sequence[Operand],
        given: Sequence[paddle.Tensor],
        plan: Plan | None,
        *,
        takes_site: bool = False,
    ) -> None:
        self.name, self.plan, self.mesh = name, plan, operands[0].layout.mesh
        self.native, self.is_member = native.load(), world.rank() in self.mesh
        self.fills = not self.is_member and outside.needs_filler(name, plan, operands)
        self.op = functools.partial(op, Site(plan, self.is_member)) if takes_site else op
        ports = plan.operands if plan else [Port.plain(x.layout.replicated) for x in operands]
        self.crossings = [
            crossing_for(x.layout, port, x.dtype, not tensors.is_dist(tensor), x.is_weight, self.fills)
            for x, port, tensor in zip(operands, ports, given, strict=True)
        ]
        self.causes = [causes.of_operand(name, plan, operands, at) for at in range(len(operands))]
        self.cause = causes.of_result(name)
        self.written = writing.written_operands(name, plan, operands)
        self.tracked = [needs_gradient(tensor) and writing.has_gradient(name) for tensor in given]
        # An operator without a rule may write to any piece, and so must have its own.
        self.shares = [plan is not None and at not in self.written for at in range(len(operands))]
        self.large_gather = causes.large_gather(self.crossings, self.causes)
        self.derives_weight = plan is not None and weights.derives(name, operands, self.crossings)
        self.meetings = weights.meetings(operands, self.tracked) if self.is_member else []
        self.regathered = [
            at
            for at, crossing in enumerate(self.crossings)
            if any(self.tracked)
            and plan
            and not self.written
            and crossing.is_weight
            and causes.gathers(crossing)
        ]
        self.attributes: Arguments | None = None
        if plan and plan.rule.attributes and self.is_member:
            port = plan.result(0, ()) if plan.rule.shape is not None else None
            shape = () if port is None else self._crossing(port, operands[0].dtype).padded_shape
            self.attributes = plan.rule.attributes(shape)
        # A user's function, unlike a kernel, can use tensors that it was not given.
        self._is_users = isinstance(op, types.FunctionType) and not takes_site and self.is_member
        self._is_read = name in causes.READS and self.is_member
        self._is_kernel = not isinstance(op, types.FunctionType)
        self._returns_written = writing.is_in_place(name) or writing.is_legacy(op)
        self._refuses_leaf = bool(self.written) and self.tracked[self.written[0]] and name != "assign_out_"
        self._results: dict[int, tuple[Any, Crossing | None]] = {}
        self._may_shortcut = self.is_member and not (
            self.derives_weight or self._is_users or self.regathered or self.meetings or self.large_gather
        )
        if self.written or plan is None:  # the shortcut can put no piece back, in memory or in the graph
            is_plain = all(crossing.is_plain for crossing in self.crossings) and not any(self.tracked)
            self._may_shortcut &= is_plain and (
                plan is not None or not (self.written or name.startswith("custom op"))
            )

    def __call__(self, operands: list[paddle.Tensor], args: Arguments, kwargs: Keywords) -> Any:
        if self._is_kernel and self.regathered and autocast.is_on():
            # Or the kernel would save its own cast of the gathered weight, which nothing could free.
            cast = autocast.cast_operands(self.name, operands)
            if any(cast[at] is not operands[at] for at in self.regathered):
                return self.native.call_with(self.op, args, kwargs, cast)
        if self.large_gather and not trace.active:
            _notice(self.large_gather)
        if self._is_read:
            meet_to_read(self.crossings[0].outer)
        if self._refuses_leaf and operands[self.written[0]].is_leaf:
            raise writing.leaf_error(self.name)
        for at, other, layout in self.meetings:
            if (parameter := weights.parameter_of(operands[at])) is not None:
                drift.note_batch(parameter, operands[other], layout)
        visit = Visit(self.derives_weight) if self.derives_weight or self.regathered else None
        pieces = [self.piece_at(at, x, visit) for at, x in enumerate(operands)]
        versions = None if self.plan else list(map(self.native.version_of, pieces))
        found = (self._run_users if self._is_users and self.plan else self.run_kernel)(pieces, args, kwargs)
        results = self.results_of(found, operands, pieces, args, kwargs, visit, versions)
        for at in self.regathered:
            assert visit is not None
            visit.release(pieces[at], operands[at], self.crossings[at])
        return weights.mark_derived(results, operands[0]) if self.derives_weight else results

    def piece_at(self, at: int, x: paddle.Tensor, visit: Visit | None = None) -> paddle.Tensor:
        crossing, cause = self.crossings[at], self.causes[at]
        if not self.tracked[at]:
            return crossing.piece_of(x, cause)
        if self.shares[at] and not self.derives_weight:
            return enter(x, crossing, cause, is_shared=True)
        return enter(x, crossing, cause, visit)

    def results_of(
        self,
        found: Any,
        operands: list[paddle.Tensor],
        pieces: list[paddle.Tensor],
        args: Arguments,
        kwargs: Keywords,
        visit: Visit | None = None,
        versions: list[int] | None = None,
    ) -> Any:
        """From what the kernel gave. Without a rule, the pieces' `versions` before it tell which it changed."""
        if changed := self._changed(found, pieces, versions) if versions else self.written:
            return self._write_back(found, operands, pieces, changed)
        is_view = self._is_view(found, pieces[0])
        results = self._leave(found, [0], visit)
        views = _flat(results) if is_view else []
        links = self._view_links(len(views), pieces, args, kwargs) if views else {}
        for index, link in links.items():
            self.native.record_view(views[index], operands[0], link)
        # A link serves every call only if the route's key covers all that it replays.
        if (
            self._may_shortcut
            and not trace.active
            and (not is_view or (self._is_kernel and len(pieces) == 1))
        ):
            self._take_shortcut(found, links)
        return results

    def run_kernel(self, pieces: list[paddle.Tensor], args: Arguments, kwargs: Keywords) -> Any:
        if self.attributes is not None:
            return self.op(pieces[0], *self.attributes)
        if not self.is_member and not self.fills:
            if self.name in outside.TAKE_NO_DENSE:
                pairs = zip(pieces, self.crossings, strict=True)
                pieces = [
                    piece if tensors.is_dist(piece) else crossing.stand_in() for piece, crossing in pairs
                ]
            # On tensors without data, Paddle only works out the results' shapes and builds the same nodes.
            return self.native.call_stock(self.op, *self.native.substitute(args, kwargs, pieces))
        try:
            return self.native.call_with(self.op, args, kwargs, pieces)
        except Exception as error:
            if scope.has_pieces() and any(crossing.is_dense for crossing in self.crossings):
                raise scope.closed_over_error(f"an operand of {self.name}") from error
            raise

    def _run_users(self, pieces: list[paddle.Tensor], args: Arguments, kwargs: Keywords) -> Any:
        versions = list(map(self.native.version_of, pieces))
        found = self.run_kernel(pieces, args, kwargs)
        if versions != list(map(self.native.version_of, pieces)):
            raise ArgumentError(
                f"{self.name} changed an argument in place, which may be a copy. Return the new value."
            )
        # Each rank would find only an addend of such a tensor's gradient.
        if reaches_other_leaves(_flat(found), [piece for piece in pieces if needs_gradient(piece)]):
            raise ArgumentTypeError(
                f"{self.name} used a tensor that needs a gradient and is not among its arguments. Pass that in, "
                "and give it a term in the rule."
            )
        return found

    def _take_shortcut(self, found: Any, links: dict[int, writing.ViewLink]) -> None:
        pieces = found if type(found) in (list, tuple) else [found]
        crossings = [
            self._results[at][1] if isinstance(x, paddle.Tensor) and at in self._results else None
            for at, x in enumerate(pieces)
        ]
        plain = [crossing for crossing in crossings if crossing is not None and crossing.is_plain]
        if not plain or len(plain) < len(pieces):
            self._may_shortcut = False
            return
        operands = [
            crossing.in_native(entry(crossing, cause, is_shared=True) if tracked else None)
            for crossing, cause, tracked in zip(self.crossings, self.causes, self.tracked, strict=True)
        ]
        results = [
            crossing.in_native(
                way_out(crossing, self.cause) if needs_gradient(pieces[at]) else None, links.get(at)
            )
            for at, crossing in enumerate(plain)
        ]
        self.shortcut = self.native.shortcut(
            self.op, self.attributes, operands, results, pieces is not found, []
        )

    def _leave(
        self, found: Any, count: list[int], visit: Visit | None, known: dict[int, Any] | None = None
    ) -> Any:
        """`count` numbers the tensors in `found`. `known` gives those that are operands, by their piece's identity."""
        if isinstance(found, paddle.Tensor):
            count[0] += 1
            if known and self.native.identity(found) in known:
                return known[self.native.identity(found)]
            crossing = self.result_crossing(count[0] - 1, found)
            return found if crossing is None else leave(found, crossing, self.cause, visit)
        if isinstance(found, list | tuple):
            items = [self._leave(item, count, visit, known) for item in found]
            return getattr(found, "_make", type(found))(items)
        if isinstance(found, dict):
            return trees.rebuild(
                found, iter([self._leave(leaf, count, visit, known) for leaf in _leaves(found)])
            )
        return found

    def result_crossing(self, index: int, piece: paddle.Tensor) -> Crossing | None:
        """None for a result that is handed on as it is."""
        facts = piece.shape, piece.dtype
        if (known := self._results.get(index)) is None or known[0] != facts:
            known = self._results[index] = facts, self._new_result_crossing(index, piece)
        return known[1]

    def _new_result_crossing(self, index: int, piece: paddle.Tensor) -> Crossing | None:
        shape = tuple(piece.shape)
        if self.is_member and tensors.is_dist(piece):
            raise ArgumentTypeError(
                f"{self.name} returned a DistTensor, so it used one that is not among its arguments. Pass that in."
            )
        has_value = tensors.is_dense(piece) and (memory.has_data(piece) or 0 in memory.shape_of(piece))
        if min(shape, default=0) < 0 or not (
            has_value if self.is_member or self.fills else tensors.is_dist(piece)
        ):
            return None
        try:
            port = (
                self.plan.result(index, shape)
                if self.plan
                else Port.plain(convert.layout_from(shape, self.mesh, ()))
            )
        except ValueError:
            raise LayoutError(
                f"result {index} of {self.name} has {len(shape)} dims, and its rule labels another number. Correct "
                "the rule; testing.check_rule tries it."
            ) from None
        return port and self._crossing(port, memory.dtype_of(piece))

    def _crossing(self, port: Port, dtype: Any) -> Crossing:
        """A result of one element is replicated at once, so that one rank alone can read it."""
        is_scalar = math.prod(port.layout.shape) == 1 and self.name not in _STAY_PARTIAL
        is_reduced = self.plan is not None and self.plan.rule.reduces_at_once
        outer = port.layout.replicated if is_scalar else port.layout.reduced if is_reduced else port.layout
        return crossing_for(outer, port, dtype, False, False, self.fills)

    def _changed(self, found: Any, pieces: list[Any], versions: list[int]) -> Sequence[int]:
        identity = self.native.identity
        returned = set(map(identity, _flat(found))) if self._returns_written else ()
        return [
            at
            for at, piece in enumerate(pieces)
            if at in self.written
            or identity(piece) in returned
            or versions[at] != self.native.version_of(piece)
        ]

    def _write_back(
        self, found: Any, operands: list[paddle.Tensor], pieces: list[Any], changed: Sequence[int]
    ) -> Any:
        """The kernel has overwritten pieces as it would whole tensors. Each takes its place in its tensor."""
        is_in_shards = self.plan is not None
        for at in changed:
            crossing: Crossing | None = self.crossings[at]
            if self.plan is None or not self.plan.rule.writes:
                crossing = (
                    self.result_crossing(0, pieces[at])
                    if self.plan
                    else self._new_result_crossing(0, pieces[at])
                )
            elif self.crossings[at].moves or self.tracked[at] or needs_gradient(pieces[at]):
                port, dtype = self.crossings[at].port, self.crossings[at].dtype
                plain = Port.plain(port.layout)._replace(sparse=port.sparse)
                crossing = crossing_for(port.layout, plain, dtype, False, False, self.fills)
            is_in_shards &= crossing is not None and writing.write_back(
                self.name, operands[at], pieces[at], crossing, self.causes[at]
            )
        self._may_shortcut &= is_in_shards
        if self._may_shortcut and not trace.active and self.shortcut is None:
            crossings = [crossing.in_native(None) for crossing in self.crossings]
            self.shortcut = self.native.shortcut(self.op, self.attributes, crossings, [], False, changed)
        return self._leave(
            found, [0], None, {self.native.identity(pieces[at]): operands[at] for at in changed}
        )

    def _is_view(self, found: Any, piece: paddle.Tensor) -> bool:
        first = found[0] if isinstance(found, list | tuple) and found else found
        if not (self.is_member and self.native.is_dense(first)):
            return False
        return self.native.shares_memory(first, piece) and not self.crossings[0].is_dense

    def _view_links(
        self, count: int, pieces: list[Any], args: Arguments, kwargs: Keywords
    ) -> dict[int, writing.ViewLink]:
        call_on = writing.replayable(self.op, self.attributes, pieces, args, kwargs)

        # It must not hold the route, which holds it where Python's collector cannot see.
        def replay(index: int, piece: paddle.Tensor) -> paddle.Tensor:
            return _flat(call_on(piece))[index]

        return {
            index: writing.ViewLink(self.crossings[0], functools.partial(replay, index), crossing, self.cause)
            for index in range(count)
            if (crossing := self._results[index][1]) is not None
        }


# The addends of a gradient norm, which are stacked and summed before anyone reads them.
_STAY_PARTIAL = ("squared_l2_norm", "stack")
_noticed: set[tuple[str, int]] = set()


def _leaves(found: Any) -> list[Any]:
    leaves: list[Any] = []
    trees.flatten(found, leaves)
    return leaves


def _flat(found: Any) -> list[paddle.Tensor]:
    return [leaf for leaf in _leaves(found) if isinstance(leaf, paddle.Tensor)]


def _notice(text: str) -> None:
    file, line, _ = introspection.callers_line()
    if (file, line) not in _noticed:
        _noticed.add((file, line))
        warnings.warn_explicit(text, UserWarning, file, line)
