"""hf:// repositories, through the hub's own client and its cache."""

import fnmatch
import json
import os
import socket
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import filelock
import xxhash

from ...errors import CheckpointError, SetupError
from ...layout import Shape
from .redaction import redacted, scrubbed

# A repository often holds its weights in several formats. The first that it has is the one to download.
_WEIGHTS = (
    ("model*.safetensors", "model.safetensors.index.json"),
    ("model_state*.pdparams", "model_state.pdparams.index.json"),
    ("pytorch_model*.bin", "pytorch_model.bin.index.json"),
    (
        "dtx-*",
        "*.safetensors",
        "*.index.json",
        "*.pdparams",
        "*.pdopt",
        "*.distcp",
        "*.metadata",
        "*.pt",
        "*.pth",
    ),
)
# A later job may have the address and the launcher of an earlier one.
_NOTE_SECONDS = 600


def is_repository(url: object) -> bool:
    return str(url).startswith("hf://") and not str(url).startswith("hf://buckets/")


def download(url: str, options: Mapping[str, Any], patterns: tuple[str, ...] | None = None) -> Path:
    """The place of `url` in the hub's cache, with the weights there, or else the files that match `patterns`."""
    try:
        import huggingface_hub
    except ImportError:
        raise SetupError(
            f"{redacted(url)} needs the package huggingface_hub: pip install 'paddle-dtensor-ext[hub]'."
        ) from None
    try:
        if os.environ.get("PADDLE_TRAINERS_NUM", "1") == "1" or huggingface_hub.is_offline_mode():
            return _download(url, options, patterns)
        asked = repr((url, patterns, sorted(options.items()), huggingface_hub.constants.HF_HUB_CACHE))
        return _once_on_this_machine(asked, lambda: _download(url, options, patterns))
    except Exception as error:  # The client's errors share no base.
        raise CheckpointError(
            f"{redacted(url)} cannot be had from the hub or its cache: {_cause(error, url, options)}. Check the "
            "name and the revision; a private or gated model needs HF_TOKEN, or storage_options={'token': ...}."
        ) from None


def _cause(error: Exception, url: str, options: Mapping[str, Any]) -> str:
    return " ".join(scrubbed(str(error), url, options).split())[:600].rstrip(".")


def weight_shapes(url: str, options: Mapping[str, Any], cached: Path) -> dict[str, Shape]:
    """From the headers of the safetensors files on the hub, at the commit of the folder `cached`."""
    from huggingface_hub import HfApi, parse_hf_uri

    if options.get("local_files_only"):
        raise CheckpointError("local_files_only is set")
    try:
        uri = parse_hf_uri(url.rstrip("/"))
        start = f"{uri.path_in_repo}/" if uri.path_in_repo else ""
        api = HfApi(**{name: options[name] for name in ("endpoint", "token", "headers") if name in options})
        at = {"repo_type": uri.type, "revision": cached.parts[-1 - start.count("/")]}
        names = [
            name.removeprefix(start) for name in api.list_repo_files(uri.id, **at) if name.startswith(start)
        ]
        files = fnmatch.filter(names, "model.safetensors") or fnmatch.filter(
            names, "model-*-of-*.safetensors"
        )
        headers = [api.parse_safetensors_file_metadata(uri.id, start + name, **at) for name in files]
    except Exception as error:
        raise CheckpointError(_cause(error, url, options)) from None
    if not headers:
        raise CheckpointError("it has no safetensors files")
    return {key: tuple(tensor.shape) for header in headers for key, tensor in header.tensors.items()}


def _download(url: str, options: Mapping[str, Any], patterns: tuple[str, ...] | None) -> Path:
    from huggingface_hub import parse_hf_uri, snapshot_download

    uri = parse_hf_uri(url.rstrip("/"))
    options = {"repo_type": uri.type, **options, **({"revision": uri.revision} if uri.revision else {})}
    inside = uri.path_in_repo
    start = f"{inside}/" if inside else ""
    # The path may name one file, or an index whose shards lie beside it.
    stem, _, suffix = inside.removesuffix(".index.json").rpartition(".")
    itself = [inside, *([f"{stem}-*-of-*.{suffix}"] if inside.endswith(".index.json") else [])]
    for wanted in _WEIGHTS if patterns is None else (patterns,):
        snapshot = Path(
            snapshot_download(
                uri.id,
                allow_patterns=[*itself, *(start + name for name in (*wanted, "config.json"))],
                ignore_patterns=f"{start}*/*",
                **options,
            )
        )
        options["revision"] = snapshot.name
        if (snapshot / inside).is_file() or any(any((snapshot / inside).glob(name)) for name in wanted):
            break
    return snapshot / inside


def _once_on_this_machine(asked: str, ask: Callable[[], Path]) -> Path:
    """The first rank to come asks, and leaves a note. This needs no exchange, so `open` has it too."""
    from huggingface_hub import cached_assets_path

    name = xxhash.xxh3_128_hexdigest(f"{socket.gethostname()} {asked}".encode())
    note = cached_assets_path("paddle_dtensor_ext") / name
    job = [os.environ.get("PADDLE_MASTER") or os.environ.get("PADDLE_TRAINER_ENDPOINTS"), os.getppid()]
    with filelock.FileLock(f"{note}.lock"):
        if note.exists() and time.time() - note.stat().st_mtime < _NOTE_SECONDS:
            writer, place = json.loads(note.read_text())
            if writer == job and os.path.exists(place):
                return Path(place)
        place = ask()
        note.with_suffix(".new").write_text(json.dumps([job, str(place)]))
        note.with_suffix(".new").replace(note)
        return place
