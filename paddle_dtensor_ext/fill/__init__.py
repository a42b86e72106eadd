"""Filling a rank's box: from formulas, random streams, initializers and arrays."""
