"""The benchmark behind `make bench`: this package beside stock Paddle and PyTorch, in one run."""
