"""Our own checkpoint format, which docs/checkpoint-format.md defines."""
