"""Importing the modules that need Paddle on first use, so that the rest works without it."""

import importlib
from types import ModuleType

from .errors import SetupError


def import_for(name: str, module: str, package: str) -> ModuleType:
    """The `module` of `package` that the public `name` lives in."""
    try:
        return importlib.import_module(f".{module}", package)
    except ModuleNotFoundError as error:
        if error.name != "paddle":
            raise
        raise SetupError(
            f"{name} needs PaddlePaddle, which is not installed. Install paddlepaddle for CPUs or "
            "paddlepaddle-gpu for GPUs; this package's [cpu] and [gpu] extras do that."
        ) from error
