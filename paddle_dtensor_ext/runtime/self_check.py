"""The checks of csrc/private_abi/, which run when the native module loads, before anything relies on it.

A module built with the wrong headers or macros imports and runs, and corrupts the heap later. So the
sizes and offsets come first, then reads from tensors that Paddle made, and only then a tensor of our making.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle
from paddle.autograd import PyLayer
from paddle.base import core, dygraph, framework

from . import version, world

# A constructor leaves the padding after the last member unwritten. One more pointer is a mismatch.
_PADDING = 7
_SHAPE = (2, 3, 5)
# A name of its own keeps a probe from using up one of Paddle's numbered names.
_PROBE = "dtx_self_check"

# What is compared, the module's answer, and Paddle's.
_Comparison = tuple[str, Any, Any]


def first_mismatch(module: Any) -> str | None:
    """In words, or None. It stops at the first, since each step is safe only if those before it held."""
    # Making a tensor needs a tracer, and static mode has none.
    with framework._dygraph_guard(framework._dygraph_tracer() or dygraph.tracer.Tracer()):
        for subject, ours, paddles in _comparisons(module):
            if ours != paddles:
                return f"{subject} is {ours} to the module, but {paddles} to Paddle"
        for assumption, holds in module.checks.items():
            if not holds():
                return f"it assumes that {assumption}, which is not so"
        return None if _knows_nodes(module) else "a PyLayer's autograd node is of an unknown kind"


def _knows_nodes(module: Any) -> bool:
    contexts = []

    class Probe(PyLayer):
        @staticmethod
        def forward(ctx: Any, x: Any, _: Any) -> Any:
            contexts.append(ctx)
            return module.detached(x)

    leaf = core.eager.Tensor(
        value=np.zeros(1, "float32"), place=core.CPUPlace(), name=_PROBE, stop_gradient=False
    )
    with paddle.enable_grad():
        output = Probe.apply(leaf, module.detached(leaf))
    if not module.study_node(output, contexts[0], lambda: output.register_hook(lambda _: None)):
        return False
    return module.reaches_other_leaves([output], []) and not module.reaches_other_leaves([output], [leaf])


def _comparisons(module: Any) -> Iterator[_Comparison]:
    yield "Paddle's version", module.paddle_version, version.CODE
    for struct, (ours, written) in module.struct_sizes(core.eager.Tensor).items():
        yield f"the size of {struct}", ours, ours if 0 <= ours - written <= _PADDING else written
    # The bare constructor works under LazyGuard too, and touches no device.
    dense = core.eager.Tensor(value=np.zeros(_SHAPE, "int16"), place=core.CPUPlace(), name=_PROBE)
    dense._bump_inplace_version()
    yield from _dense_comparisons(module, dense)
    yield from _distributed_comparisons(module, dense)


def _dense_comparisons(module: Any, dense: Any) -> Iterator[_Comparison]:
    yield "whether a dense tensor is one", module.is_dense(dense), True
    yield from _member_comparisons(module, dense)
    expected = {
        "shape": _SHAPE,
        "strides": (15, 5, 1),
        "dtype": int(core.DataType.INT16),
        "address": dense.data_ptr(),
        "version": dense.inplace_version,
    }
    for field, ours in module.dense_fields(dense).items():
        yield f"a dense tensor's {field}", ours, expected[field]


def _distributed_comparisons(module: Any, dense: Any) -> Iterator[_Comparison]:
    rank = world.rank()
    whole = _distribute(dense, core.ProcessMesh([1], [rank], ["x"]), [core.Replicate()])
    yield from _member_comparisons(module, whole)
    yield "a shard's address", module.dense_fields(whole)["address"], whole._local_value().data_ptr()

    # Outside its mesh, a rank has no shard for Paddle to cut.
    others, names = [rank + 1, rank + 2], ["x", "y"]
    placements = [core.Shard(1), core.Partial(core.ReduceType.kRedSum)]
    codes = [(1, 1, 0), (2, 0, 0)]
    absent = _distribute(dense, core.ProcessMesh([1, 2], others, names), placements)
    yield "a DistTensor's layout", module.describe(absent), (_SHAPE, [1, 2], others, names, codes)

    made = module.Spec(_SHAPE, [1, 2], [rank, rank + 1], names, codes, _SHAPE).wrap(dense)
    yield "a new DistTensor's shape", list(_SHAPE), made.shape
    yield "a new DistTensor's ranks", [rank, rank + 1], made.process_mesh.process_ids
    yield "a new DistTensor's placements", placements, made.placements
    yield "a new DistTensor's address", dense.data_ptr(), made._local_value().data_ptr()


def _member_comparisons(module: Any, tensor: Any) -> Iterator[_Comparison]:
    for member, found in module.members_found(tensor).items():
        yield member, "in place" if found else "elsewhere", "in place"


def _distribute(dense: Any, mesh: Any, placements: list[Any]) -> Any:
    return core.eager.Tensor(
        dense, place=core.CPUPlace(), name=_PROBE, process_mesh=mesh, placements=placements
    )
