"""All of static mode. `run` is the public part; `api` calls the rest while a program is being built."""

from .running import run

__all__ = ["run"]
