"""Importing this module calls `install()`."""

from . import install

install()
