"""What a model's folder holds beside its weights: the config and the tokenizer."""

import collections
import fnmatch
import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .. import dtypes
from ..errors import ArgumentError, CheckpointError
from .files import DataFile, UnreadableError, damaged
from .folders import is_file, is_folder, names_in, snapshot_of
from .formats.hub import is_leftover
from .json_text import read_json
from .key_patterns import Ignored
from .limits import listed
from .opening import open_place
from .paths import Options, PathLike, Place, options_for, place_of
from .remote import hub
from .remote.redaction import redacted
from .tensors.scaled import ScaledTensor

CONFIG = "config.json"
_PATTERNS = (
    *(CONFIG, "generation_config.json", "*processor_config.json", "modeling_*.py", "configuration_*.py"),
    *("tokeniz*", "special_tokens_map.json", "added_tokens.json", "chat_template.*"),
    *("vocab.*", "merges.txt", "*.model", "*.tiktoken"),
)


def folder_of(path: PathLike, options: Options) -> Place | None:
    """None unless `path` is a folder with a config."""
    if hub.is_repository(path):
        folder: Place = hub.download(str(path), options_for(path, options), _PATTERNS)
    else:
        folder = snapshot_of(place_of(path, options))
    return folder if is_folder(folder) and is_file(folder / CONFIG) else None


def carried_over(
    folder: Place, tensors: Mapping[str, Any], changes: Any, for_paddle: bool
) -> dict[str, bytes]:
    """The files by name. The config tells of `tensors`, since loaders cast the weights to the type that it names."""
    names = [name for name in names_in(folder) if any(fnmatch.fnmatchcase(name, each) for each in _PATTERNS)]
    files = {name: DataFile(folder / name) for name in names if is_file(folder / name)}
    for file in files.values():
        file.refuse_pointer()
    config = read_json(folder / CONFIG)
    if not isinstance(config, dict):
        raise damaged(folder / CONFIG, "it is not a JSON object")
    try:
        config |= json.loads(json.dumps({**changes}))
    except (TypeError, ValueError) as error:
        raise ArgumentError(
            f"export: config= cannot be written ({error}). Pass a dict of JSON values."
        ) from None
    elements: collections.Counter[str] = collections.Counter()
    for tensor in tensors.values():
        if dtypes.is_float(tensor.dtype):
            elements[tensor.dtype.name] += tensor.source.size
    if not any(name.startswith("float8") for name in elements) and elements:
        config = _with_dtype(config, elements.most_common(1)[0][0])
        if for_paddle or "torch_dtype" not in config:
            config["dtype"] = elements.most_common(1)[0][0]
        quantization = config.get("quantization_config")
        if isinstance(quantization, dict) and "fp8" in str(quantization.get("quant_method")):
            del config["quantization_config"]
    contents = {name: bytes(file.read(0, file.size)) for name, file in files.items()}
    return contents | {CONFIG: json.dumps(config, indent=2).encode() + b"\n"}


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """In the configs of its parts too, as a model of text and images has."""
    return {
        key: _with_dtype(value, dtype)
        if isinstance(value, dict) and key.endswith("_config")
        else (dtype if key in ("dtype", "torch_dtype") else value)
        for key, value in config.items()
    }


def require_alike(
    like: PathLike,
    folder: Place,
    tensors: Mapping[str, Any],
    ignored: Ignored,
    has_new_config: bool,
    options: Options,
) -> None:
    """A loader fills a missing weight with random numbers, and drops one that it does not know."""
    try:
        original = open_place(folder)
    except UnreadableError:
        raise
    except CheckpointError:  # The folder may hold a config alone, as the hub's cache does after a resume.
        if not hub.is_repository(like):
            return
        try:
            shapes = hub.weight_shapes(str(like), options_for(like, options), Path(str(folder)))
        except CheckpointError as error:
            warnings.warn(
                f"export: the keys and shapes are not checked against those of {redacted(like)}, whose weights "
                f"are not in the cache: {error}.",
                stacklevel=1,
            )
            return
        spare = {key + ending for key in shapes for ending in ("_scale", "_scale_inv")}
    else:
        shapes = {key: tensor.shape for key, tensor in original.items()}
        covered = {id(tensor) for key, tensor in original.items() if key in tensors}
        covered |= {id(each.scale) for each in original.values() if isinstance(each, ScaledTensor)}
        spare = {key for key, tensor in original.items() if id(tensor) in covered}
    config = read_json(folder / CONFIG)
    # Some tied models store a copy of the head all the same, which the loader does not need.
    if isinstance(config, dict) and config.get("tie_word_embeddings") is True:
        spare.add("lm_head.weight")
    problems = [
        f"{key!r} is missing."
        for key in shapes
        if not (key in tensors or key in spare or is_leftover(key, shapes) or key in ignored)
    ]
    for key, tensor in tensors.items():
        if key not in shapes:
            problems += [] if key in ignored else [f"{key!r} is not one of its tensors."]
        elif tensor.shape != shapes[key] and not (ignored.spells_out(key) and has_new_config):
            problems.append(f"{key!r} has shape {list(tensor.shape)}, not {list(shapes[key])}.")
    if problems:
        raise ArgumentError(
            "export: the tensors are not those of the model in like=, so its config would not describe them. Pass "
            "the mapping that it was loaded with. For a changed head, name it in ignore=, and pass its entries, such "
            "as id2label, in config=." + listed(problems)
        )
