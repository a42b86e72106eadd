"""Operators that are done with others, so that nothing is gathered. Importing a module registers its operators."""

from . import composites, fused, lookups, losses, random_ops, summaries
