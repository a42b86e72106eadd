"""Our nodes in Paddle's autograd graph, and looking at that graph."""

from collections.abc import Sequence
from typing import Any

import paddle
from paddle.autograd import PyLayer
from paddle.base import core

from . import memory, native

# Paddle's own method. A hook prepares the leaves that other PyLayers take, which our nodes do themselves.
APPLY = vars(core.eager.PyLayer)["apply"]


class Node(PyLayer):
    """A PyLayer that serves a second backward, paddle.grad and hooks, unlike Paddle's. Call `record`, not `apply`.

    Its context lives as long as the graph, but `ctx.retained` is set to None by a backward that does not
    retain the graph, so large things belong there.
    """

    @classmethod
    def record(cls, *args: Any) -> Any:
        result = APPLY(cls, *args)
        native.load().mend_node(result[-1] if type(result) is tuple else result)
        return result


def without_data(tensor: paddle.Tensor) -> paddle.Tensor:
    """A stand-in with the same place in the graph and the same `.grad`, which keeps no memory alive."""
    return native.load().without_data(tensor)


def take_gradients(leaves: Sequence[paddle.Tensor]) -> list[paddle.Tensor | None]:
    """Move the gradients out of `leaves`, so that another backward starts from none."""
    gradients = [leaf.grad for leaf in leaves]
    taken = [
        memory.detached(each) if each is not None and memory.has_data(each) else None for each in gradients
    ]
    for leaf in leaves:
        leaf.clear_gradient(False)
    return taken


def reaches_other_leaves(outputs: Sequence[Any], leaves: Sequence[Any]) -> bool:
    """Whether the outputs depend on a tensor that needs a gradient, other than `leaves`."""
    return native.load().reaches_other_leaves(outputs, leaves)


def nodes_of(tensors: Sequence[paddle.Tensor]) -> list[Any]:
    """Each tensor's node. A leaf shows its own only as the next of another."""
    joined = _Join.apply(*tensors) if tensors else None
    return [] if joined is None else list(filter(None, joined.grad_fn.next_functions))


class _Join(PyLayer):
    @staticmethod
    def forward(ctx: Any, *tensors: paddle.Tensor) -> paddle.Tensor:
        return memory.detached(tensors[0])
