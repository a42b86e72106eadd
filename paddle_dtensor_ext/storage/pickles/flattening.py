"""Take a pickle's nested containers apart into tensors, plain values and objects, by flat key."""

from typing import Any

from ...errors import CheckpointError
from ..contents import flat_key
from ..files import FileError, blaming
from ..limits import MAX_KEY_LENGTH, MAX_NESTING, brief
from ..tensors.base import StoredTensor
from .pickled import Global, Instance, Payload, PickledArray, PickledDtype

KEY_OF_A_BARE_TENSOR = "tensor"


class _NotPlain(Exception):
    """A list holds a tensor or an object."""


class Flattener:
    def __init__(self, path: str, opcodes: int = 0) -> None:
        self.tensors: dict[str, StoredTensor] = {}
        self.values: dict[str, Any] = {}
        self.skipped: dict[str, str] = {}
        self.paths: dict[str, tuple[Any, ...]] = {}
        self._path = path
        self._visits_left = 100_000
        self.allow(opcodes)

    def allow(self, opcodes: int) -> None:
        """A pickle can refer to one list many times, so the work is bounded by its length."""
        self._visits_left += 8 * opcodes

    def add_items(self, steps: tuple[Any, ...], items: Any) -> None:
        for position, (name, value) in enumerate(items):
            if isinstance(
                name, Instance | Global | PickledArray
            ):  # Only its place tells an object from another.
                name = f"#{position}"
            elif not isinstance(name, int | float | None):
                name = str(name)
            self.add((*steps, name), value)

    def add(self, steps: tuple[Any, ...], value: Any) -> None:
        key, depth = flat_key(steps), len(steps)
        self._visit(depth)
        if len(key) > MAX_KEY_LENGTH:
            raise CheckpointError(f"the key {brief(key)} is longer than the limit of {MAX_KEY_LENGTH:,}")
        if isinstance(value, dict) and value:
            self.add_items(steps, value.items())
            return
        if isinstance(value, PickledArray):
            with blaming(self._path, key):
                value = value.stored(key)
        if isinstance(value, StoredTensor):
            self.put(self.tensors, key, value)
        elif isinstance(value, Instance | Global | PickledDtype):
            self.put(self.skipped, key, value.name)
        else:
            try:
                self.put(self.values, key, self._plain(value, depth))
                self.paths[key] = steps
            except _NotPlain:
                self.add_items(steps, enumerate(value))

    def put(self, table: dict[str, Any], key: str, value: object) -> None:
        if key in self.tensors or key in self.values or key in self.skipped:
            raise FileError(f"{self._path} has two entries whose key is {brief(key)} once flat. Rename one.")
        table[key] = value

    def _plain(self, value: Any, depth: int) -> Any:
        self._visit(depth)
        if isinstance(value, list | tuple):
            return type(value)(self._plain(item, depth + 1) for item in value)
        if isinstance(value, dict):
            return {self._plain(key, depth): self._plain(item, depth + 1) for key, item in value.items()}
        if isinstance(value, PickledArray | PickledDtype | Instance | Global):
            raise _NotPlain
        return value.value if isinstance(value, Payload) else value

    def _visit(self, depth: int) -> None:
        self._visits_left -= 1
        if depth > MAX_NESTING:
            raise CheckpointError(f"it is nested deeper than the limit of {MAX_NESTING}")
        if self._visits_left < 0:
            raise CheckpointError("its containers repeat each other far more often than a checkpoint's do")
