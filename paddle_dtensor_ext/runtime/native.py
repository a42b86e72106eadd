"""Loading the native module, and calling its custom ops."""

import functools
import importlib.util
import struct
import warnings
from pathlib import Path
from typing import Any

import paddle
from paddle.base import core

from ..errors import SetupError
from . import build, hooks, self_check, version

# Of a 64-bit ELF header: the magic, and the start, entry size and length of the table that ends the file.
_ELF_HEADER = struct.Struct("=4s36xQ10xHH")


@hooks.CUSTOM_OPS.implement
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
        _check_complete(path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except (ImportError, OSError) as error:
        raise SetupError(
            f"the native module does not load: {error}. Delete {path}, so that it is built again."
        ) from error
    return module


def _check_complete(path: Path) -> None:
    """The loader maps a file that was copied in part, and the process then dies of SIGBUS."""
    with path.open("rb") as file:
        header = file.read(_ELF_HEADER.size).ljust(_ELF_HEADER.size, b"\0")
    magic, sections_start, section_size, sections = _ELF_HEADER.unpack(header)
    if magic == b"\x7fELF" and path.stat().st_size < sections_start + section_size * sections:
        raise ImportError("the file is cut short")


def run_op(name: str, *args: Any) -> list[Any]:
    """The outputs of one of our custom ops, given its inputs and then its attributes."""
    load()
    run = getattr(paddle._C_ops, "_run_custom_op", None) or core.eager._run_custom_op
    return run(name, *args)
