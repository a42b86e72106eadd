"""The boundary in static programs. `run` is the public part; the tensor functions build on the rest."""

from .running import run

__all__ = ["run"]
