"""The place that a caller means: a local path, or an fsspec URL."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from ..errors import ArgumentError, ArgumentTypeError, kind_of
from .remote import hub
from .remote.redaction import redacted
from .remote.store import Store
from .remote.url import Url

Place: TypeAlias = Path | Url
PathLike: TypeAlias = str | os.PathLike[str] | Url
Options: TypeAlias = Mapping[str, Any] | None

# `Path` turns s3://bucket into s3:/bucket, so the scheme is all that is left of a URL.
_SCHEME = re.compile(r"([a-z0-9]+::)*[a-z][a-z0-9+.-]*:", re.IGNORECASE)
_URL = re.compile(rf"{_SCHEME.pattern}//", re.IGNORECASE)


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike | Url)


def is_url(path: object) -> bool:
    return isinstance(path, Url) or (isinstance(path, str) and bool(_URL.match(path)))


def options_for(path: object, options: Options) -> dict[str, Any]:
    if options is not None and not isinstance(options, Mapping):
        raise ArgumentTypeError(f"storage_options is {kind_of(options)}. Pass a dict for fsspec.")
    return {**(path.store.options if isinstance(path, Url) else {}), **(options or {})}


def place_of(path: Any, options: Options = None) -> Place:
    """`options` go to a URL's file system. A local path has no use for them."""
    options = options_for(path, options)
    if isinstance(path, Url):
        return Url(Store(path.store.url, options), path.path)
    if not is_url(path):
        return _local_path(path)
    if path.startswith(("file://", "local://")):
        return _local_path(path.partition("://")[2])
    store = Store(path, options)
    return Url(store, store.root)


def place_to_write(path: Any, options: Options = None) -> Place:
    if hub.is_repository(path):
        raise ArgumentError(
            f"{redacted(path)} is a repository on the hub, where each file would be a commit. Write a folder, "
            "and send it with `hf upload`."
        )
    return place_of(path, options)


def _local_path(path: Any) -> Path:
    """`path` with a leading ~ expanded. Raises where a URL or a ~ would become a folder of that name."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fsdecode(path):
        raise ArgumentTypeError(f"the path is {redacted(repr(path)):.80}. Pass that of a file or a folder.")
    text = os.path.expanduser(os.fsdecode(path))
    parts = text.split("/")
    for count, part in enumerate(parts, 1):
        is_home = part == "~" or (count == 1 and part.startswith("~"))
        # Further on, such a name is taken literally if it exists.
        if (is_home or _SCHEME.fullmatch(part)) and not (
            count > 1 and os.path.isdir("/".join(parts[:count]))
        ):
            raise ArgumentError(
                f"{text!r} holds {part!r}, which names no home folder there. Pass the full path."
                if is_home
                else f"{redacted(text)!r} is a URL that was taken for a local path. Pass it as a string that "
                f"starts with {part}//; Path would drop a slash."
            )
    return Path(text)
