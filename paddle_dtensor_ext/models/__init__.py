"""Whole models and their optimizers, shard by shard: plans, and `materialize`."""
