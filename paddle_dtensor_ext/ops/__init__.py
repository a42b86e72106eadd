"""Paddle's ordinary operators on DistTensors: the gate, its routes, and what else they need to be right."""

from . import (
    accumulation,
    cpu_ranks,
    decompositions,
    fused,
    gate,
    lookups,
    losses,
    methods,
    optimizing,
    random_ops,
    scaling,
    split_factors,
    summaries,
)
