"""The place that a caller means: a local path, or an fsspec URL."""

import contextlib
import os
import re
from collections.abc import Iterable, Mapping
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
_DOUBLED_SLASH = re.compile("(?<=[^/])//+")


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike | Url)


def is_url(path: object) -> bool:
    return isinstance(path, Url) or (isinstance(path, str) and bool(_URL.match(path)))


def options_for(path: object, options: Options) -> dict[str, Any]:
    if options is not None and not isinstance(options, Mapping):
        raise ArgumentTypeError(f"storage_options is {kind_of(options)}. Pass a dict for fsspec.")
    if options and is_url(path) and _are_by_scheme(options):
        schemes = _schemes(path)
        options = {scheme: dict(each) for scheme, each in options.items() if scheme in schemes}
        options = options if len(schemes) > 1 else options.get(schemes[0])
    return {**(path.store.options if isinstance(path, Url) else {}), **(options or {})}


def _schemes(url: object) -> list[str]:
    """Of each link of a chain."""
    links = (url.store.url if isinstance(url, Url) else str(url)).split("::")
    return [link.partition("://")[0] for link in links if "://" in link or link.isalnum()]


def _are_by_scheme(options: Mapping[str, Any]) -> bool:
    """As in {"s3": {...}, "hf": {...}}, which is how fsspec takes those of a chained URL."""
    import fsspec

    known = {"hf", *fsspec.available_protocols(), *fsspec.registry}
    return all(scheme in known and isinstance(each, Mapping) for scheme, each in options.items())


def require_one_recipient(paths: Iterable[object], options: Options) -> None:
    """For a call with several paths. The hub, S3 and Google each take a `token`, and must not get another's."""
    schemes = {_schemes(path)[-1] for path in paths if is_url(path)} - {"file", "local"}
    if len(schemes) > 1 and isinstance(options, Mapping) and options and not _are_by_scheme(options):
        example = ", ".join(f'"{scheme}": {{...}}' for scheme in sorted(schemes))
        raise ArgumentError(
            f"storage_options would go to {' and '.join(sorted(schemes))} alike, credentials included. Put "
            f"each one's under its scheme, as in {{{example}}}."
        )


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
    return Url(store, _without_doubled_slashes(store))


def _without_doubled_slashes(store: Store) -> str:
    """A store takes run//step-1 literally, where no listing of run finds it. Another program's files may be there."""
    plain = store.root if "://" in store.root else _DOUBLED_SLASH.sub("/", store.root)
    if plain != store.root:
        with contextlib.suppress(OSError):  # The first use reports it.
            if store.entry(plain) is None and store.entry(store.root) is not None:
                return store.root
    return plain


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
