"""Tell what a path holds, and open it."""

import os
from collections.abc import Callable
from pathlib import Path

from ..errors import ArgumentTypeError
from .contents import Checkpoint
from .files import DataFile, FileError, PathLike
from .hub import open_index, open_safetensors
from .safetensors import PIECE_FILE_PREFIX, is_safetensors

# Asked first, with any file or folder; each returns None for what is not its own.
_OWN_FORMATS: tuple[Callable[[Path], Checkpoint | None], ...] = ()


def open_checkpoint(path: PathLike) -> Checkpoint:
    """Open a checkpoint file or folder as a mapping from keys to lazy stored tensors."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"checkpoint.open takes a path, not {type(path).__name__}.")
    path = Path(path)
    for reader in _OWN_FORMATS:
        if (found := reader(path)) is not None:
            return found
    if path.is_dir():
        if any(path.glob(f"{PIECE_FILE_PREFIX}*")):
            raise FileError(
                f"{path} holds a save that never finished: it has no manifest. Use an earlier one."
            )
        files = sorted(path.glob("*.index.json")) or sorted(path.glob("*.safetensors"))
        if len(files) != 1:
            raise FileError(f"{path} holds {len(files)} checkpoints. Give the path of one file.")
        path = files[0]
    return open_safetensors(path) if is_safetensors(DataFile(path).read(0, 64)) else open_index(path)
