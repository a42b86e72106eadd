"""Tell what a path holds, and open it."""

import contextlib
import os
import re
from collections.abc import Callable

import xxhash

from ..errors import CheckpointError
from .contents import Checkpoint, merged
from .files import DataFile, FileError, MissingCheckpointError, unreadable
from .folders import exists, is_file, is_folder, names_in, snapshot_of
from .formats import distcp, flex, hub, static_parallel
from .formats.native.reading import NativeCheckpoint, open_native
from .formats.pdparams import flatten_pickle
from .formats.pytorch import dcp, hub_names
from .formats.pytorch.saved import is_torch_save, open_torch_save
from .formats.safetensors import PIECE_FILE_PREFIX, is_safetensors
from .paths import Options, PathLike, Place, options_for, place_of
from .pickles.unpickling import is_pickle, unpickle
from .remote import hub as remote_hub
from .remote.url import Url
from .tensors.base import REMOTE
from .tensors.scaled import scaled_tensors

# Asked first, with any file or folder; each returns None for what is not its own.
_OWN_FORMATS: tuple[Callable[[Place], Checkpoint | None], ...] = (open_native,)

_HEAD_BYTES = 1024
_FLEET_NAME = re.compile(
    r".*\.(tp|pp)[0-9]+.*\.(pdparams|pdopt|safetensors)|mp_[0-9]+_sharding_[0-9]+_pp_[0-9]+"
)


def open_checkpoint(path: PathLike, *, storage_options: Options = None) -> Checkpoint:
    """Open a checkpoint file or folder, of any known format, as a mapping from keys to lazy stored tensors.

    `path` may be an fsspec URL or `hf://owner/name`. Reads headers only, and does not communicate. A stored
    tensor has `.shape`, `.dtype` and `.numpy()`; slices, `.T`, `.transpose` and `.reshape` give views that read
    nothing until they are loaded.

    The mapping also has `format`, `plain_values`, `parameter_names` (Paddle's internal ones, where the file records
    them) and `skipped` (the kind of each entry that is not read).

    A folder is tried for this package's format, Paddle's and PyTorch's `.distcp`, a flex checkpoint, the hub's
    names, static files, and then any single checkpoint. Of a hub model's formats only the first is downloaded:
    safetensors, then Paddle's, then PyTorch's.

    >>> dtx.checkpoint.export({"qkv": np.arange(12).reshape(2, 6)}, "model.safetensors")
    >>> dtx.checkpoint.open("model.safetensors")["qkv"][:, 2:4].T.numpy().tolist()
    [[2, 8], [3, 9]]
    """
    if not remote_hub.is_repository(path):
        return open_place(snapshot_of(place_of(path, storage_options)))
    cached = remote_hub.download(str(path), options_for(path, storage_options))
    # The cache's path ends in the commit, so machines with caches of their own can tell that they agree.
    checkpoint = open_place(cached, origin=str(cached).rpartition("/snapshots/")[2])
    checkpoint.path = str(path)
    return checkpoint


def open_place(path: Place, origin: str | None = None) -> Checkpoint:
    checkpoint = _open(path)
    checkpoint.origin = (
        checkpoint.save_id if isinstance(checkpoint, NativeCheckpoint) else origin or _identity(path)
    )
    origins = frozenset([checkpoint.origin, *([REMOTE] if isinstance(path, Url) else [])])
    tensors = dict(checkpoint.items())
    for tensor in tensors.values():
        tensor.origins = origins
    checkpoint.replace(scaled_tensors(tensors, checkpoint.skipped, path if is_folder(path) else path.parent))
    return checkpoint


def _identity(path: Place) -> str:
    """Of a file, a folder or a prefix: its place, and the sizes and times of its files."""
    path = path.resolve()
    folder, start = (path, "") if is_folder(path) else (path.parent, path.name)
    state = xxhash.xxh3_128(os.fsencode(str(path)))
    for name in [start] if is_file(path) else names_in(folder):
        with contextlib.suppress(CheckpointError):
            if name.startswith(start) and is_file(folder / name):
                state.update(ascii(DataFile(folder / name).identity).encode())
    return state.hexdigest()


def _open(path: Place) -> Checkpoint:
    for reader in _OWN_FORMATS:
        if (found := reader(path)) is not None:
            return found
    if is_folder(path):
        return _open_folder(path)
    return _open_file(path) if exists(path) else _open_prefix(path)


def _open_file(path: Place) -> Checkpoint:
    # One rank's file stands for its whole checkpoint: alone, its pieces would pass for tensors.
    if match := distcp.DATA_NAME.fullmatch(path.name):
        metadata = path.with_name(f"{match[1]}.metadata")
        if match[2] == "distcp" or exists(metadata):
            return distcp.open_distcp(metadata)
    if dcp.FILE_NAME.fullmatch(path.name):
        return dcp.open_dcp(path.parent, names_in(path.parent))
    match = static_parallel.RANK_FILE.fullmatch(path.name)
    if match and exists(path.with_suffix(".pdattr")):
        return static_parallel.open_static(path.parent, match[1], names_in(path.parent))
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


def _open_prefix(path: Place) -> Checkpoint:
    """Paddle's own loaders take the common start of a checkpoint's file names."""
    names = names_in(path.parent) if is_folder(path.parent) else []
    if path.name in static_parallel.static_prefixes(names):
        return static_parallel.open_static(path.parent, path.name, names)
    files = [
        path.with_name(name) for name in (f"{path.name}.pdparams", f"{path.name}.pdopt") if name in names
    ]
    if not files:
        raise MissingCheckpointError(str(unreadable(path, FileNotFoundError())))
    return merged(str(path), [("", _open_file(file)) for file in files])


def _open_folder(folder: Place) -> Checkpoint:
    names = names_in(folder)
    if any(name.startswith(PIECE_FILE_PREFIX) for name in names):
        raise FileError(f"{folder} holds a save that never finished: it has no manifest. Use an earlier one.")
    if metadata := distcp.newest_metadata(folder, names):
        return distcp.open_distcp(metadata)
    if any(map(dcp.DATA_NAME.fullmatch, names)):
        return dcp.open_dcp(folder, names)
    if (trained := flex.open_flex(folder, names, names_in)) is not None:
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


def _holds_tensors(path: Place) -> bool:
    if not is_file(path):
        return False
    head = DataFile(path).read(0, _HEAD_BYTES)
    return is_safetensors(head) or is_pickle(head) or hub_names.is_torch_zip(path.name, head)


def _only(folder: Place, names: list[str]) -> str:
    if len(names) > 1:
        raise FileError(f"{folder} holds several checkpoints ({_listing(names)}). Give the path of one.")
    return names[0]


def _listing(names: list[str]) -> str:
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")
