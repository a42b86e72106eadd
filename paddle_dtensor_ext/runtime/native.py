"""Loading the native module, and calling its custom ops."""

import functools
import importlib.util
import warnings
from pathlib import Path
from typing import Any

import paddle
from paddle.base import core

from ..errors import SetupError
from . import build, self_check, version


@functools.cache
def load() -> Any:
    """The native module, built first if the cache lacks it."""
    if version.NAME not in version.TESTED:
        warnings.warn(
            f"paddle_dtensor_ext is tested with Paddle {', '.join(version.TESTED)}, and this is "
            f"{version.NAME}. It goes on if the native module builds and passes its self-check.",
            stacklevel=2,
        )
    path = build.ensure_built()
    module = _import(path)
    if mismatch := self_check.first_mismatch(module):
        raise SetupError(
            f"the native module does not fit {version.describe()}: {mismatch}. Using it would corrupt memory. "
            f"Delete {path} and unset CXXFLAGS, so that it is built again; if that does not help, "
            f"use one of Paddle's releases {', '.join(version.TESTED)}."
        )
    core.load_op_meta_info_and_register_op(str(path))
    return module


def _import(path: Path) -> Any:
    spec = importlib.util.spec_from_file_location(build.MODULE_NAME, path)
    assert spec is not None and spec.loader is not None
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise SetupError(
            f"the native module does not load: {error}. Delete {path}, so that it is built again."
        ) from error
    return module


def run_op(name: str, *args: Any) -> list[Any]:
    """The outputs of one of our custom ops, given its inputs and then its attributes."""
    load()
    run = getattr(paddle._C_ops, "_run_custom_op", None) or core.eager._run_custom_op
    return run(name, *args)
