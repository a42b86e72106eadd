"""Tell what a path holds, and open it."""

import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from stat import S_ISREG

import xxhash

from .contents import Checkpoint, merged
from .files import DataFile, FileError, MissingCheckpointError, PathLike, unreadable
from .formats import distcp, flex, hub, static_parallel
from .formats.native.reading import NativeCheckpoint, open_native
from .formats.pdparams import flatten_pickle
from .formats.pytorch import dcp, hub_names
from .formats.pytorch.saved import is_torch_save, open_torch_save
from .formats.safetensors import PIECE_FILE_PREFIX, is_safetensors
from .paths import local_path
from .pickles.unpickling import is_pickle, unpickle
from .tensors.scaled import scaled_tensors

# Asked first, with any file or folder; each returns None for what is not its own.
_OWN_FORMATS: tuple[Callable[[Path], Checkpoint | None], ...] = (open_native,)

_HEAD_BYTES = 1024
_FLEET_NAME = re.compile(
    r".*\.(tp|pp)[0-9]+.*\.(pdparams|pdopt|safetensors)|mp_[0-9]+_sharding_[0-9]+_pp_[0-9]+"
)


def open_checkpoint(path: PathLike) -> Checkpoint:
    """Open a checkpoint file or folder, of any known format, as a mapping from keys to lazy stored tensors.

    Reads headers only, and does not communicate. A stored tensor has `.shape`, `.dtype` and `.numpy()`;
    slices, `.T`, `.transpose` and `.reshape` give views that read nothing until they are loaded.

    >>> dtx.checkpoint.export({"qkv": np.arange(12).reshape(2, 6)}, "model.safetensors")
    >>> dtx.checkpoint.open("model.safetensors")["qkv"][:, 2:4].T.numpy().tolist()
    [[2, 8], [3, 9]]
    """
    path = local_path(path)
    checkpoint = _open(path)
    checkpoint.origin = checkpoint.save_id if isinstance(checkpoint, NativeCheckpoint) else _identity(path)
    origins = frozenset([checkpoint.origin])
    tensors = dict(checkpoint.items())
    for tensor in tensors.values():
        tensor.origins = origins
    checkpoint.replace(scaled_tensors(tensors, checkpoint.skipped, path if path.is_dir() else path.parent))
    return checkpoint


def _identity(path: Path) -> str:
    """Of a file, a folder or a prefix: its place, and the sizes and times of its files."""
    path = path.resolve()
    folder, start = (path, "") if path.is_dir() else (path.parent, path.name)
    state = xxhash.xxh3_128(os.fsencode(path))
    for name in [start] if path.is_file() else _names_in(folder):
        with contextlib.suppress(OSError):
            if name.startswith(start) and S_ISREG((status := os.stat(folder / name)).st_mode):
                state.update(f"{name!a} {status.st_size} {status.st_mtime_ns}".encode())
    return state.hexdigest()


def _open(path: Path) -> Checkpoint:
    for reader in _OWN_FORMATS:
        if (found := reader(path)) is not None:
            return found
    if os.path.isdir(path):
        return _open_folder(path)
    return _open_file(path) if os.path.lexists(path) else _open_prefix(path)


def _names_in(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError as error:
        raise unreadable(folder, error) from error


def _open_file(path: Path) -> Checkpoint:
    # One rank's file stands for its whole checkpoint: alone, its pieces would pass for tensors.
    if match := distcp.DATA_NAME.fullmatch(path.name):
        metadata = path.with_name(f"{match[1]}.metadata")
        if match[2] == "distcp" or os.path.exists(metadata):
            return distcp.open_distcp(metadata)
    if dcp.FILE_NAME.fullmatch(path.name):
        return dcp.open_dcp(path.parent, _names_in(path.parent))
    match = static_parallel.RANK_FILE.fullmatch(path.name)
    if match and os.path.exists(path.with_suffix(".pdattr")):
        return static_parallel.open_static(path.parent, match[1], _names_in(path.parent))
    file = DataFile(path)
    head = file.read(0, _HEAD_BYTES)
    if is_safetensors(head):
        return hub.open_safetensors(file)
    if is_torch_save(head):
        return open_torch_save(file)
    if is_pickle(head):
        root, opcodes = unpickle(file)
        return (
            distcp.open_distcp(path, root)
            if distcp.is_metadata(root)
            else flatten_pickle(file, root, opcodes)
        )
    if hub.is_json(head):
        return hub.open_index(path)
    file.refuse_pointer()
    cause = f"starts with {bytes(head[:16])!r}" if head else "is empty"
    raise FileError(
        f"{path} {cause}, so it is not safetensors, an index or a file of paddle.save or torch.save. If it "
        "should be, it is damaged: copy or download it again."
    )


def _open_prefix(path: Path) -> Checkpoint:
    """Paddle's own loaders take the common start of a checkpoint's file names."""
    names = _names_in(path.parent) if os.path.isdir(path.parent) else []
    if path.name in static_parallel.static_prefixes(names):
        return static_parallel.open_static(path.parent, path.name, names)
    files = [
        path.with_name(name) for name in (f"{path.name}.pdparams", f"{path.name}.pdopt") if name in names
    ]
    if not files:
        raise MissingCheckpointError(str(unreadable(path, FileNotFoundError())))
    return merged(str(path), [("", _open_file(file)) for file in files])


def _open_folder(folder: Path) -> Checkpoint:
    names = _names_in(folder)
    if any(name.startswith(PIECE_FILE_PREFIX) for name in names):
        raise FileError(f"{folder} holds a save that never finished: it has no manifest. Use an earlier one.")
    if metadata := distcp.newest_metadata(folder, names):
        return distcp.open_distcp(metadata)
    if any(map(dcp.DATA_NAME.fullmatch, names)):
        return dcp.open_dcp(folder, names)
    if (trained := flex.open_flex(folder, names, _names_in)) is not None:
        return trained
    if families := hub.families(folder, names):
        return merged(str(folder), [(prefix, _open_file(path)) for prefix, path in families])
    if prefixes := static_parallel.static_prefixes(names):
        return static_parallel.open_static(folder, _only(folder, prefixes), names)
    if shards := [name for name in names if _FLEET_NAME.fullmatch(name)]:
        raise FileError(
            f"{folder} holds Fleet shards ({_listing(shards)}), which do not record how they were split. "
            "Open each one, and join their tensors with checkpoint.concat(tensors, axis)."
        )
    visible = hub_names.without_companions(folder, [name for name in names if not name.startswith(".")])
    if indexes := [name for name in visible if name.endswith(".index.json")]:
        return _open_file(folder / _only(folder, indexes))
    weights = [name for name in visible if name.endswith((".safetensors", ".pdparams"))]
    optimizers = [name for name in visible if name.endswith(".pdopt")]
    if len(weights) == len(optimizers) == 1:
        return merged(str(folder), [("", _open_file(folder / name)) for name in weights + optimizers])
    candidates = weights + optimizers or [name for name in visible if _holds_tensors(folder / name)]
    if not candidates:
        found = f"holds no checkpoint, only {_listing(names)}" if names else "is empty"
        raise FileError(f"{folder} {found}. Give the path of one checkpoint.")
    return _open_file(folder / _only(folder, candidates))


def _holds_tensors(path: Path) -> bool:
    if not os.path.isfile(path):
        return False
    head = DataFile(path).read(0, _HEAD_BYTES)
    return is_safetensors(head) or is_pickle(head) or hub_names.is_torch_zip(path.name, head)


def _only(folder: Path, names: list[str]) -> str:
    if len(names) > 1:
        raise FileError(f"{folder} holds several checkpoints ({_listing(names)}). Give the path of one.")
    return names[0]


def _listing(names: list[str]) -> str:
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")
