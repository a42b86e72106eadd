"""The calls that are made of an fsspec file system. Whatever the back end raises leaves here as an OSError."""

import contextlib
import copy
import datetime
import errno
import glob
import os
import posixpath
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import xxhash

from ...errors import ArgumentError, SetupError
from .redaction import redacted, scrubbed

_EXTRAS = {"s3": ("s3fs", "s3"), "s3a": ("s3fs", "s3"), "gs": ("gcsfs", "gcs"), "gcs": ("gcsfs", "gcs")}
_VERSION_FIELDS = ("generation", "ETag", "etag", "Content-MD5", "Last-Modified")
_TIME_FIELDS = ("LastModified", "last_modified", "mtime", "created")
_ERROR_NUMBERS = {FileNotFoundError: errno.ENOENT, PermissionError: errno.EACCES}


class Entry(NamedTuple):
    """A file or a folder. `version` changes when a file is replaced; `modified` is by the store's clock."""

    is_folder: bool
    size: int
    version: str
    modified: float | None


class Store:
    """`answers` is None unless this is a snapshot, which asks each question once."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.url, self.options = url, dict(options)
        # A signed query belongs at the end of every path, not in the middle of a child's.
        plain, mark, query = url.partition("?") if url.startswith(("http://", "https://")) else (url, "", "")
        self._plain_url, self._query = plain, mark + query
        self.answers: dict[tuple[Any, ...], Any] | None = None
        self._opened: tuple[int, Any] | None = None
        self.root = ""
        self.root = self._open()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_opened": None}

    def _open(self) -> str:
        import fsspec

        try:
            system, root = fsspec.url_to_fs(self._plain_url, **self.options)
        except ImportError as error:
            protocols = [part.partition("://")[0] for part in self.url.split("::")]
            remedies = [
                f"It needs the package {package}: pip install 'paddle-dtensor-ext[{extra}]'"
                for package, extra in filter(None, map(_EXTRAS.get, protocols))
            ]
            raise SetupError(f"{redacted(self.url)} has no back end. {[*remedies, error][0]}.") from None
        except Exception as error:
            raise ArgumentError(
                f"{redacted(self.url)} is a URL that fsspec cannot open: {self._cause(error)}. "
                "Check it and its storage_options."
            ) from None
        self._opened = os.getpid(), system
        return root.rstrip("/")

    @property
    def system(self) -> Any:
        """A client does not survive a fork, so each process has its own."""
        if self._opened is None or self._opened[0] != os.getpid():
            self._open()
        assert self._opened is not None
        return self._opened[1]

    def snapshot(self, answers: dict[tuple[Any, ...], Any] | None = None) -> "Store":
        store = copy.copy(self)
        store.answers = {} if answers is None else answers
        return store

    def _spelled(self, path: str) -> str:
        before, found, after = self._plain_url.rpartition(self.root) if self.root else ("", "", "")
        return before + path + after.lstrip("/") if found else f"{self.url} at {path}"

    def show(self, path: str) -> str:
        return redacted(self._spelled(path))

    def address(self, path: str) -> str:
        """A digest of the whole URL. What `show` leaves out may be all that tells two files apart."""
        return xxhash.xxh3_128_hexdigest(ascii((path, self._spelled(path), self._query)).encode())

    @contextlib.contextmanager
    def calling(self) -> Iterator[Any]:
        try:
            yield self.system
        except Exception as error:  # The back ends' errors share no base.
            known = (number for kind, number in _ERROR_NUMBERS.items() if isinstance(error, kind))
            raise OSError(next(known, errno.EIO), self._cause(error)) from None

    def _cause(self, error: Exception) -> str:
        text = getattr(error, "strerror", None) or str(error)
        # Some back ends give the path alone, and the reason as the cause.
        if self.root and self.root in text and error.__cause__:
            text = f"{text} ({error.__cause__})"
        return scrubbed(text or type(error).__name__, self.url, self.options)[:500].rstrip(".")

    def entry(self, path: str, *, fresh: bool = False) -> Entry | None:
        answers = {} if fresh or self.answers is None else self.answers
        folder, name = posixpath.split(path)
        if answers.get(("list", folder)):
            return answers["list", folder].get(name)
        if ("entry", path) not in answers:
            try:
                with self.calling() as system:
                    system.invalidate_cache()
                    answers["entry", path] = _entry(system.info(path + self._query))
            except FileNotFoundError:
                answers["entry", path] = None
        return answers["entry", path]

    def entries(self, folder: str) -> dict[str, Entry]:
        """Empty if there is no such folder, since an object store has no empty ones."""
        answers = {} if self.answers is None else self.answers
        if ("list", folder) not in answers:
            found = []
            with contextlib.suppress(FileNotFoundError), self.calling() as system:
                system.invalidate_cache()
                found = system.ls(folder + self._query, detail=True)
            # Consoles mark a folder with an empty object of its own name.
            inside = (each for each in found if each["name"].strip("/") != folder.strip("/"))
            answers["list", folder] = {
                posixpath.basename(each["name"].rstrip("/")): _entry(each) for each in inside
            }
        return answers["list", folder]

    def require_bucket(self) -> None:
        """A mistyped bucket must not pass for a run that has saved nothing yet, nor be created."""
        bucket = self.root.partition("/")[0]
        if (
            bucket
            and ":" not in bucket
            and f"://{bucket}" in self.url.rpartition("::")[2]
            and self.entry(bucket) is None
        ):
            raise OSError(errno.ENXIO, f"there is no bucket {redacted(bucket)!r}")

    def fetch(self, path: str, start: int, stop: int) -> bytes:
        """Fewer bytes only at the end of the file."""
        with self.calling() as system:
            data = system.cat_file(path + self._query, start=start, end=stop)
        if len(data) > stop - start:
            raise OSError(errno.EIO, "the server does not serve parts of a file")
        return data

    def put(self, path: str, data: bytes, **condition: Any) -> None:
        with self.calling() as system:
            system.pipe_file(path, data, **condition)

    def condition(self, entry: Entry | None) -> dict[str, Any]:
        """What makes `put` fail unless the file is still `entry`. Empty for a back end that has no such thing."""
        if "s3" in self.system.protocol:
            return {"IfMatch": entry.version} if entry else {"mode": "create"}
        if "gcs" in self.system.protocol:
            return {"if_generation_match": int(entry.version) if entry else 0}
        return {}

    def obeys_conditions(self, scratch: str) -> bool:
        """Some servers that speak S3 ignore a condition, and others refuse all. `scratch` is a file to try on."""
        entry = self.entry(scratch, fresh=True)
        if entry is None or not self.condition(entry):
            return False
        for version, should_pass in ((entry.version, True), ("1", False)):
            try:
                self.put(scratch, b"-", **self.condition(entry._replace(version=version)))
                passed = True
            except OSError:
                passed = False
            if passed != should_pass:
                return False
        return True

    def make_folder(self, folder: str) -> None:
        """For file systems with real folders. An object store has none to make."""
        self.require_bucket()
        if not self.condition(None):
            with self.calling() as system:
                system.makedirs(folder, exist_ok=True)

    def move(self, source: str, target: str) -> None:
        """A rename or a copy inside the store: either way, `target` is never seen half written."""
        with self.calling() as system:
            # fsspec's own mv copies and removes, and takes both paths for patterns.
            if glob.has_magic(source + target) and (system.async_impl or _has_generic_mv(system)):
                system.cp_file(source, target)
                system.rm_file(source)
            else:
                system.mv(source, target)

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError), self.calling() as system:
            system.rm_file(path)


def _has_generic_mv(system: Any) -> bool:
    import fsspec

    return type(system).mv is fsspec.AbstractFileSystem.mv


def _entry(info: dict[str, Any]) -> Entry:
    time = next((info[field] for field in _TIME_FIELDS if info.get(field)), None)
    seconds = time.timestamp() if isinstance(time, datetime.datetime) else time
    modified = seconds if isinstance(seconds, int | float) else None
    version = next((info[field] for field in _VERSION_FIELDS if info.get(field)), modified)
    return Entry(info["type"] == "directory", info.get("size") or 0, str(version), modified)
