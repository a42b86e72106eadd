"""Random layouts, and what each rank holds according to NumPy alone."""

import math
from typing import NamedTuple

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from paddle_dtensor_ext.layout import REPLICATE, Box, Layout, Mesh, Partial, Shard, SplitRule

REDUCTIONS = {"sum": np.sum, "avg": np.mean, "max": np.max, "min": np.min, "prod": np.prod}


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=HealthCheck,
    )


class Request(NamedTuple):
    """A layout as a user spells it. The oracle reads this, and never the normalized `Layout`."""

    shape: tuple
    mesh: Mesh
    placements: list
    rule: SplitRule

    @property
    def layout(self):
        return Layout.of(*self)

    @property
    def grid(self):
        return np.reshape(self.mesh.ranks, self.mesh.shape)

    def piece(self, array, rank):
        coordinates = np.argwhere(self.grid == rank)[0]
        shards = sorted((p.order, axis, p.dim) for axis, p in enumerate(self.placements) if type(p) is Shard)
        for _, axis, dim in shards:
            array = split(array, self.mesh.shape[axis], dim, self.rule, coordinates[axis])
        return array

    def value(self, locals_by_rank):
        """The global value of the ranks' local arrays. Replicas must agree."""
        ids = element_ids(self.shape)
        spread = np.full((*self.mesh.shape, ids.size), np.nan)
        for coordinates, rank in np.ndenumerate(self.grid):
            spread[coordinates][self.piece(ids, rank).ravel()] = locals_by_rank[rank].ravel()
        for axis, placement in enumerate(self.placements):
            if type(placement) is Shard:
                spread = np.fmax.reduce(spread, axis, keepdims=True)
        for axis, placement in enumerate(self.placements):
            if type(placement) is Partial:
                spread = REDUCTIONS[placement.op](spread, axis, keepdims=True)
        replicas = spread.reshape(math.prod(spread.shape[:-1]), ids.size)
        assert (replicas == replicas[0]).all()
        return replicas[0].reshape(self.shape)


def split(array, parts, dim, rule, index):
    if rule is SplitRule.BALANCED:
        return np.array_split(array, parts, dim)[index]
    step = math.ceil(array.shape[dim] / parts)
    return np.take(array, np.arange(array.shape[dim])[step * index : step * (index + 1)], dim)


def element_ids(shape):
    return np.arange(math.prod(shape)).reshape(shape)


rules = st.sampled_from(SplitRule)
# Hypothesis favours the first choices, and a tensor with no elements tests little.
shapes = st.lists(st.sampled_from([5, 7, 3, 9, 4, 2, 6, 1, 0]), max_size=3).map(tuple)


@st.composite
def meshes(draw):
    """Up to 12 of the first 14 ranks in any order, so that two meshes may share all, some or none."""
    sizes = st.lists(st.sampled_from([2, 3, 4, 1]), min_size=1, max_size=3)
    shape = draw(sizes.filter(lambda shape: math.prod(shape) <= 12))
    size = math.prod(shape)
    return Mesh.of(shape, draw(st.permutations(range(draw(st.sampled_from([size, 14])))))[:size])


@st.composite
def requests(draw, shape=None, mesh=None, rule=None, ops=()):
    shape = draw(shapes) if shape is None else shape
    mesh = mesh or draw(meshes())
    shards = [Shard(dim, order) for dim in range(-len(shape), len(shape)) for order in (0, 1)]
    kinds = [kind for kind in (shards, [Partial(op) for op in ops], [REPLICATE], shards) if kind]
    placements = [draw(st.sampled_from(draw(st.sampled_from(kinds)))) for _ in mesh.shape]
    return Request(shape, mesh, placements, rule or draw(rules))


@st.composite
def boxes_in(draw, shape):
    ranges = [sorted(draw(st.tuples(st.integers(0, size), st.integers(0, size)))) for size in shape]
    # Two random edges alone would mostly give empty boxes.
    ranges = [
        (low, min(high + draw(st.sampled_from([2, 1, 0])), size))
        for (low, high), size in zip(ranges, shape, strict=True)
    ]
    return Box(tuple(low for low, _ in ranges), tuple(high for _, high in ranges))
