"""Catching an optimizer that holds a parameter which a sharded copy has replaced in the model.

Such an optimizer would step for ever and change nothing. Sharding cannot tell it from one that trains the
original on purpose, so the check waits until the optimizer asks the original for its gradient.
"""

import gc
import weakref
from typing import Any

import paddle

from ..errors import GradientError
from ..runtime import hooks
from . import optimizers

_WATCH, _WATCHED_BY = "_grad_ivar", "_dtensor_replaces"


class _Watch:
    """Stands in for the original's `_grad_ivar`, through which every optimizer reads a gradient."""

    def __init__(self, original: paddle.Tensor) -> None:
        self.original = weakref.ref(original)
        self.copies: list[weakref.ref[paddle.Tensor]] = []
        # An original that still gets gradients was copied, not replaced.
        copies = self.copies
        original.register_hook(lambda _: copies.clear())

    def __call__(self) -> Any:
        original: Any = self.original()
        if self._is_stranded(original):
            gc.collect()  # an optimizer refers to itself, so a discarded one lingers
            if self._is_stranded(original):
                raise GradientError(
                    f"the optimizer holds the parameter {original.name!r}, but the gradient went to the copy "
                    "that shard_tensor made of it, which no optimizer holds. Build the optimizer after sharding, "
                    "or shard with shard_parameters, which keeps each parameter's identity."
                )
        return type(original)._grad_ivar(original)

    def _is_stranded(self, original: paddle.Tensor) -> bool:
        copies = (reference() for reference in self.copies)
        trained = [copy for copy in copies if copy is not None and type(copy)._grad_ivar(copy) is not None]
        return bool(trained and optimizers.holders_of([original]) and not optimizers.holders_of(trained))

    def __deepcopy__(self, memo: Any) -> "_Watch":
        return self  # Paddle copies a parameter's attributes, then drops those it does not know


@hooks.STALE_OPTIMIZER.implement
def watch(original: paddle.Tensor, copy: paddle.Tensor) -> None:
    if original.stop_gradient:
        return
    attributes = vars(original)
    if _WATCH not in attributes:
        attributes[_WATCH] = _Watch(original)
    watches = vars(copy)[_WATCHED_BY] = [*attributes.get(_WATCHED_BY, ()), attributes[_WATCH]]
    for each in watches:
        each.copies[:] = [*(alive for alive in each.copies if alive() is not None), weakref.ref(copy)]


def own_attributes(parameter: paddle.Tensor) -> dict[str, Any]:
    """The parameter's attributes, less those that this module gave it."""
    return {name: value for name, value in vars(parameter).items() if name not in (_WATCH, _WATCHED_BY)}
