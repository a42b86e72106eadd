"""The public tensor functions, in dygraph mode."""
