"""Random layouts for the property tests on four ranks, and an oracle that shares no code with reshard."""

import math
import pickle

import numpy as np
import paddle.distributed as dist
from support import P, R, S, dense, local, mesh_of

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext.comm import control
from paddle_dtensor_ext.layout import Partial
from paddle_dtensor_ext.runtime import convert, memory, tensors, version, world


def draw_mesh(draw):
    shape = draw.choice([(1,), (2,), (3,), (4,), (4,), (2, 2), (2, 2), (2, 2), (1, 3), (2, 1, 2)])
    return mesh_of(*shape, ranks=draw.sample(range(4), math.prod(shape)))


def draw_placements(draw, mesh, ndim, partial=True):
    placements, split = [], set()
    for _ in mesh.shape:
        dims = [dim for dim in range(ndim) if version.HAS_NESTED_SHARDS or dim not in split]
        choice = draw.choice([*dims, *dims, "R", "R", *(["sum", "avg"] if partial else [])])
        if choice in split and draw.random() < 0.3:
            # The later axis splits first.
            placements = [
                S(choice, shard_order=1) if p.is_shard() and p.get_dim() == choice else p for p in placements
            ]
        split.add(choice if choice in dims else None)
        placements.append(S(choice) if choice in dims else R() if choice == "R" else P(choice))
    return placements


def spread(values, mesh, placements, numbers):
    """A DistTensor of `values` whose Partial axes have addends that all differ."""
    layout, rank = convert.as_layout(values.shape, mesh, placements), dist.get_rank()
    own = layout.mesh.coordinates(rank) if rank in layout.mesh else [0] * len(mesh.shape)
    addend = np.array(values)
    for axis, partial in layout.partials.items():
        count = layout.mesh.shape[axis]
        noise = numbers.integers(-5, 5, (count, *values.shape)).astype(values.dtype)
        noise[0] += addend * (count if partial.op == "avg" else 1) - noise.sum(0)
        addend = noise[own[axis], ...]
    piece = addend[layout.box(rank).view_index] if rank in layout.mesh else addend
    return dtx.dtensor_from_local(dense(piece), mesh, placements, shape=values.shape)


def gradient_of(tensor):
    """Its `.grad`. On a rank outside the mesh, Paddle 2.6 has None for the gradient that holds no data."""
    held = tensors.spec_of(tensor)
    if version.NUMBERS < (3,) and held.box is None and tensor.grad is None:
        return held.of_gradient.unallocated(memory.dtype_of(tensor))
    return tensor.grad


def value_of(tensor):
    """The global value, put together on the host from every rank's shard. Replicas must agree."""
    layout = tensors.layout_of(tensor)
    piece = pickle.dumps(local(tensor) if memory.has_data(tensor) else None).hex()
    pieces = control.exchange("oracle", range(world.size()), piece, purpose="value_of")
    values, seen = np.zeros(layout.shape, memory.dtype_of(tensor)), {}
    scale = layout.mesh.size([axis for axis, p in layout.partials.items() if p == Partial("avg")])
    for rank in layout.mesh.ranks:
        piece = pickle.loads(bytes.fromhex(pieces[rank]))
        role = tuple(
            c for axis, c in enumerate(layout.mesh.coordinates(rank)) if axis not in layout.replica_axes
        )
        if role not in seen:
            values[layout.box(rank).view_index] += piece
        np.testing.assert_array_equal(seen.setdefault(role, piece), piece, err_msg="replicas differ")
    return values / scale
