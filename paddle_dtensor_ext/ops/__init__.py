"""Paddle's ordinary operators on DistTensors: the gate, its routes, and what else they need to be right."""

from . import (
    accumulation,
    cpu_ranks,
    decompositions,
    gate,
    methods,
    optimizing,
    scaling,
    seeds,
    split_factors,
)
