"""The boundary in dygraph mode. Meshes, placements and dtypes arrive here as ours, not as Paddle's."""
