"""Stored tensors: lazy, read box by box, and alike for every format."""
