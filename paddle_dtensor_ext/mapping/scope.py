"""The state of one running call, which the collectives inside it read and add to."""

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import paddle

from ..eager.gradients import needs_gradient
from ..errors import ArgumentTypeError, DTensorError, GradientError
from ..fill import draws
from ..layout import Mesh
from ..runtime import memory, tensors


class Scope:
    """`mesh` is None when the function runs on dense tensors, where every axis has size 1.

    `token` is a scalar that threads the call's collectives together, while an input needs a
    gradient. So every rank runs the same backward collectives in the same order, whatever
    its own graph happens to use.
    """

    # The module that knows this mode's operands: `is_dense`, `is_dist` and `describe`.
    operands: ClassVar[Any] = tensors

    # Defaults stand on the class, so that a small call pays only for what it changes.
    has_communicated = has_empty_inputs = is_dynamic = False
    token: paddle.Tensor | None = None
    # For each collective in the chain: stand-ins for its input and its token.
    collectives: tuple[tuple[paddle.Tensor, paddle.Tensor], ...] = ()
    history: Any = None
    # The function's arguments, and their specs.
    inputs: tuple[Sequence[Any], Sequence[Any]] | None = None

    def __init__(self, mesh: Mesh | None, is_manual: bool, check: bool, varying_axes: frozenset[int]) -> None:
        self.mesh, self.is_manual, self.check = mesh, is_manual, check
        # The axes along which the ranks may compute different things.
        self.varying_axes = varying_axes

    @functools.cached_property
    def reductions(self) -> dict[tuple[int, ...], int]:
        """How many there have been, by their ranks."""
        return {}

    @property
    def is_first(self) -> bool:
        """Whether this is the first call with its signature."""
        return self.history is not None and not self.history.calls

    def run(
        self,
        func: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        shared_axes: frozenset[int] | None = None,
    ) -> Any:
        """Call the user's function, with this as the current scope. Its draws are equal along `shared_axes`."""
        draws.mapped_calls += 1
        previous = current.set(self)
        inside: Any = None if shared_axes is None else (self.mesh, shared_axes, draws.mapped_calls, 0)
        outside = draws.inside.set(inside)
        try:
            return func(*args, **kwargs)
        except Exception as error:
            if not isinstance(error, DTensorError) and self.met_dist_tensor(error):
                raise closed_over_error("an argument") from error
            raise
        finally:
            draws.inside.reset(outside)
            current.reset(previous)

    def met_dist_tensor(self, error: Exception) -> bool:
        """Paddle turns a dense operand into a DistTensor when it meets one, which gives that cause away."""
        return self.inputs is not None and any(map(self.operands.is_dist, self.inputs[0]))


current: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("local_map_scope", default=None)


def run_dense(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call a mapped function that got no mesh. Inside another call, it is a part of that one."""
    previous = current.set(current.get() or Scope(None, False, False, frozenset()))
    try:
        return func(*args, **kwargs)
    finally:
        current.reset(previous)


def has_pieces() -> bool:
    """Whether a mapped function is running on pieces."""
    return (running := current.get()) is not None and running.mesh is not None


def count_write(tensor: Any) -> None:
    """For a write that Paddle does not count. A piece's count tells whether its DistTensor's views must follow."""
    if has_pieces() and tensors.is_dense(tensor):
        memory.mark_written(tensor)


def refuse_closed_over(tensor: Any) -> None:
    """For a DistTensor whose piece is about to be taken: inside a call, its gradient would be only an addend."""
    running = current.get()
    is_derived = running is not None and running.mesh is not None and not running.is_manual
    if is_derived and tensors.is_dist(tensor) and needs_gradient(tensor):
        raise closed_over_error("its argument")


def closed_over_error(what: str) -> ArgumentTypeError:
    return ArgumentTypeError(
        f"{what} is a DistTensor, so the function used one that is not among its arguments: one that it "
        "closes over, or a layer's parameter. Pass that tensor in as an argument, and the function gets its piece."
    )


def manual_mode_error() -> GradientError:
    return GradientError(
        "in_grad_placements puts this local_map in manual mode, whose gradients follow another "
        "convention. Drop that argument, use paddle.distributed here, or detach the tensor."
    )
