"""A place in a store, with as much of `Path`'s interface as naming a file takes."""

from __future__ import annotations

import posixpath

from .store import Store


class Url:
    """It carries its `storage_options`, and prints without credentials.

    It is no `os.PathLike`, so that nothing can take it for a local folder.
    """

    def __init__(self, store: Store, path: str) -> None:
        self.store, self.path = store, path
        self._text, self.address = store.show(path), store.address(path)

    def __truediv__(self, name: str) -> Url:
        return self if name == "." else Url(self.store, f"{self.path}/{name}" if self.path else name)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.path)[1]

    @property
    def parent(self) -> Url:
        return Url(self.store, self.path.rpartition("/")[0])

    def with_name(self, name: str) -> Url:
        return self.parent / name

    def with_suffix(self, suffix: str) -> Url:
        return self.with_name(self.name.removesuffix(self.suffix) + suffix)

    def absolute(self) -> Url:
        return self

    def resolve(self) -> Url:
        return self

    def unlink(self, missing_ok: bool = True) -> None:
        self.store.remove(self.path)

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"Url({self._text!r})"

    def __eq__(self, other: object) -> bool:
        """The options count too, since they may name another server."""
        return (
            isinstance(other, Url)
            and self.address == other.address
            and (self.store.options is other.store.options or self.store.options == other.store.options)
        )

    def __hash__(self) -> int:
        return hash(self.address)
