"""Adding up a leaf's gradients. They wait as Partials, to be reduced together and as late as memory allows."""

import functools
import math
import os
import weakref
from collections.abc import Callable
from typing import Any

import paddle

from ..comm import buckets, trace
from ..comm.trace import Cause
from ..comm.transfer import redistribute
from ..layout import Layout, Mesh, Partial
from ..runtime import backward_errors, memory, native, tensors
from . import views

_REGISTER_HOOK = vars(paddle.Tensor)["_register_grad_hook"]
_CAUSE = Cause("backward", "gradients that must stay split are added up, a bucket at a time")

# By the id of a leaf: a weak reference to it, and the number of its hook.
_hooked_leaves: dict[int, tuple[Any, int]] = {}
# By the id of a leaf: from its layout to its gradient's, where that is split further.
_splitters: dict[int, Callable[[Layout], Layout]] = {}
# For each mesh, the leaves whose gradient is larger than their shard until it is reduced, with its layout then.
# These references are strong, since all ranks must agree on what a bucket holds.
_oversized: dict[Mesh, dict[int, tuple[paddle.Tensor, Layout, int]]] = {}
os.register_at_fork(after_in_child=_oversized.clear)


def accumulate_in_one_layout(tensor: paddle.Tensor | None) -> None:
    """If `tensor` is a leaf, have each gradient that arrives and its `.grad` take one layout before they are added.

    Paddle adds the shards whatever their labels.
    """
    if tensor is None or id(tensor) in _hooked_leaves or not tensor.is_leaf or tensor.stop_gradient:
        return
    identity = id(tensor)
    reference = weakref.ref(tensor, lambda _: _hooked_leaves.pop(identity, None))
    hook = backward_errors.kept(functools.partial(_to_one_layout, reference))
    _hooked_leaves[identity] = reference, _REGISTER_HOOK(tensor, hook)


def accumulate_last(tensor: paddle.Tensor) -> None:
    """Move the hook of `accumulate_in_one_layout` behind the tensor's others."""
    if found := _hooked_leaves.pop(id(tensor), None):
        tensor._remove_grad_hook(found[1])
        accumulate_in_one_layout(tensor)


def split_gradient(leaf: paddle.Tensor, splitter: Callable[[Layout], Layout]) -> None:
    _splitters[id(leaf)] = splitter
    weakref.finalize(leaf, _splitters.pop, id(leaf), None)


def reduce_oversized(mesh: Mesh) -> None:
    requests = []
    for leaf, target, _ in _oversized.pop(mesh, {}).values():
        spec = tensors.supported_spec(leaf.grad)
        if spec and spec.layout.partials and _holds_values(leaf.grad):
            requests.append((leaf.grad, target))
    with trace.because(_CAUSE):
        for gradient, reduced in buckets.reduced(requests):
            native.load().adopt(gradient, reduced)


def _holds_values(gradient: paddle.Tensor) -> bool:
    """A rank with an empty shard must answer as its peers do."""
    return memory.has_data(gradient) or 0 in memory.shape_of(gradient)


def _to_one_layout(reference: Any, gradient: paddle.Tensor) -> paddle.Tensor | None:
    leaf = reference()
    own, arriving = tensors.supported_spec(leaf), tensors.supported_spec(gradient)
    if own is None or own.box is None:
        return None
    if tensors.is_dense(gradient) and memory.has_data(gradient):
        # From an operator that ran before the leaf became a DistTensor.
        arriving = tensors.spec_for(own.layout.replicated)
        gradient = arriving.wrap(gradient)
    if arriving is None:
        return gradient
    if arriving.layout.partials:
        gradient = _within_a_bucket(leaf, own.layout.reduced, gradient)
    earlier, source, dtype = leaf.grad, tensors.layout_of(gradient), memory.dtype_of(gradient)
    spec = tensors.supported_spec(earlier)
    if spec is None or spec.box is None:
        return gradient
    views.expire_views_of(earlier)
    if source.matches(spec.layout):
        return gradient
    layout = spec.layout
    if any(axis not in layout.partials for axis in source.partials):
        # A whole value becomes an addend without communication, so the sum can wait for the step.
        layout = source.replacing(list(layout.partials), Partial())
        if _holds_values(earlier):
            native.load().adopt(earlier, redistribute(earlier, spec.layout, layout, memory.dtype_of(earlier)))
            views.expire_views_of(earlier)
        else:
            layout = spec.layout
    return redistribute(gradient, source, layout, dtype)


def _within_a_bucket(leaf: paddle.Tensor, own: Layout, gradient: paddle.Tensor) -> paddle.Tensor:
    """As in sharding stages 2 and 3. A rank holds one bucket of such gradients, and reduces a larger one at once."""
    source, dtype = tensors.layout_of(gradient), memory.dtype_of(gradient)
    target = _splitters[id(leaf)](own) if id(leaf) in _splitters else own
    if source.partials.keys().isdisjoint(target.shard_axes):
        return gradient
    size = math.prod(source.shape) * dtype.itemsize // source.mesh.size(source.shard_axes)
    if size > buckets.BUCKET_BYTES:
        with trace.because(_CAUSE):
            return redistribute(gradient, source, target, dtype)
    others = (held for key, (_, _, held) in _oversized.get(own.mesh, {}).items() if key != id(leaf))
    if size + sum(others) > buckets.BUCKET_BYTES:
        reduce_oversized(own.mesh)
    _oversized.setdefault(own.mesh, {})[id(leaf)] = leaf, target, size
    return gradient
