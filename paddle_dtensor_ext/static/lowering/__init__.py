"""Turning a distributed program into the dense one that a rank runs."""
