"""Whole models and their optimizers, shard by shard."""

from .materializing import materialize
from .sharding import shard_parameters

__all__ = ["materialize", "shard_parameters"]
