"""The path that a caller means."""

import os
import re
from pathlib import Path
from typing import Any

from ..errors import ArgumentError, ArgumentTypeError

# `Path` turns s3://bucket into s3:/bucket, so the scheme is all that is left of a URL.
_SCHEME = re.compile(r"([a-z0-9]+::)*[a-z][a-z0-9+.-]*:", re.IGNORECASE)


def local_path(path: Any) -> Path:
    """`path` with a leading ~ expanded. Raises where a URL or a ~ would become a folder of that name."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fsdecode(path):
        raise ArgumentTypeError(f"the path is {path!r:.80}. Pass that of a file or a folder.")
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
                else f"{text!r} is a URL, not a path in the file system. Mount the storage or copy the "
                "files, and pass a local path."
            )
    return Path(text)
