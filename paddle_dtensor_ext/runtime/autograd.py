"""Our nodes in Paddle's autograd graph, and looking at that graph."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle.autograd import PyLayer

from . import devices, memory, native, version


class Node(PyLayer):
    """A PyLayer that serves a second backward and paddle.grad, unlike Paddle's. Call `record`, not `apply`.

    Its context lives as long as the graph, so it should hold descriptions rather than large tensors.
    """

    @classmethod
    def record(cls, *args: Any) -> Any:
        result = cls.apply(*args)
        _mender()(result[-1] if type(result) is tuple else result)
        return result


@functools.cache
def _mender() -> Callable[[paddle.Tensor], None]:
    contexts = []

    class Probe(PyLayer):
        @staticmethod
        def forward(ctx: Any, x: paddle.Tensor, _: paddle.Tensor) -> paddle.Tensor:
            contexts.append(ctx)
            return memory.detached(x)

    leaf = memory.allocate((), np.dtype(np.float32), devices.HOST)
    leaf.stop_gradient = False
    with paddle.enable_grad():
        output = Probe.apply(leaf, memory.detached(leaf))
    if not native.load().study_node(output, contexts[0]):
        warnings.warn(
            f"{version.describe()} has autograd nodes of an unknown kind, so a second backward through one "
            "graph (retain_graph=True) may crash, and paddle.grad may refuse a local_map. Use a tested Paddle.",
            stacklevel=2,
        )
    return native.load().mend_node


def reaches_outside(outputs: Sequence[paddle.Tensor], entry: Any) -> bool:
    """Whether the outputs depend on a tensor that needs a gradient, other than through the node `entry`."""
    seen = {entry.node_ptr} if entry else set()
    pending = [output.grad_fn for output in outputs if not output.stop_gradient]
    while pending:
        node = pending.pop()
        if node is None or node.name().startswith("GradNodeAccumulation"):
            return True
        if node.node_ptr not in seen:
            seen.add(node.node_ptr)
            pending += filter(None, node.next_functions)
    return False
