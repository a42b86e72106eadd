"""Importing this module calls `install()`."""

from .patches import install

install()
