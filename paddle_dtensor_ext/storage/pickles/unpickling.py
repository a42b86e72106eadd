"""An interpreter for pickles that imports nothing, calls nothing, and leaves bulk data in the file.

The standard unpickler cannot skip a payload, and trusts sizes and memo indices that damage makes wrong.
"""

from __future__ import annotations

import pickle
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from ...errors import CheckpointError
from ..files import DataFile, blaming
from ..limits import MAX_KEY_LENGTH, MAX_PICKLE_OPCODES, MAX_TENSORS, brief
from .pickled import Dialect, Global, Instance, Payload, PickledArray, build

_READ_AHEAD_BYTES = 16 << 10
_SCALARS = (str, int, float, bool, type(None))
_MEMOIZE, _BINGET, _BININT1, _STOP = pickle.MEMOIZE + pickle.BINGET + pickle.BININT1 + pickle.STOP

Handler = Callable[["_Machine"], None]
Read = Callable[[int, int], bytes | bytearray]


class Unpickled(NamedTuple):
    root: Any
    opcodes: int
    stop: int


def is_pickle(head: bytes | bytearray) -> bool:
    return len(head) > 1 and head.startswith(pickle.PROTO) and 2 <= head[1] <= 5


def unpickle(file: DataFile, dialect: type[Dialect] = Dialect) -> tuple[Any, int]:
    """The file's object, in built-in containers and the inert types of `pickled`, and its opcode count."""
    with blaming(file.path):
        if not is_pickle(file.read(0, 2)):
            file.refuse_pointer()
            raise CheckpointError("it does not start as a pickle does" if file.size else "it is empty")
        root, opcodes, stop = unpickle_part(dialect(file), file.read, 0, file.size)
        if stop < file.size:
            raise CheckpointError(f"it goes on after its pickle ends at byte {stop:,}")
        return root, opcodes


def unpickle_part(dialect: Dialect, read: Read, start: int, limit: int) -> Unpickled:
    """The pickle that starts at byte `start` of the dialect's file and ends by `limit`. Call it under `blaming`."""
    return _Machine(dialect, read, start, limit).run()


class _Machine:
    def __init__(self, dialect: Dialect, read: Read, start: int, limit: int) -> None:
        self.dialect = dialect
        self.stack: list[Any] = []
        self.outer_stacks: list[list[Any]] = []
        self.memo: dict[int, Any] = {}
        self._read = read
        self._limit = limit
        self._arrays = 0
        self._buffer = b""
        self._buffer_start = start
        self._cursor = 0

    @property
    def position(self) -> int:
        return self._buffer_start + self._cursor

    def run(self) -> Unpickled:
        memo = self.memo
        try:
            for count in range(MAX_PICKLE_OPCODES):
                buffer, at = self._buffer, self._cursor
                if at + 2 > len(buffer):
                    opcode = self.take(1)[0]
                else:
                    # Metadata of many ranks has millions of opcodes, and more than half of them are these.
                    opcode = buffer[at]
                    self._cursor = at + 1
                    if opcode == _MEMOIZE:
                        memo[len(memo)] = self.stack[-1]
                        continue
                    if opcode in (_BINGET, _BININT1):
                        self.stack.append(memo[buffer[at + 1]] if opcode == _BINGET else buffer[at + 1])
                        self._cursor = at + 2
                        continue
                if opcode == _STOP:
                    (result,) = self.stack
                    return Unpickled(result, count, self.position)
                _BY_NUMBER[opcode](self)
        except CheckpointError:
            raise
        except (LookupError, TypeError, ValueError):
            raise CheckpointError(f"its pickle makes no sense at byte {self.position:,}") from None
        raise CheckpointError(f"its pickle has more opcodes than the limit of {MAX_PICKLE_OPCODES:,}")

    def take(self, count: int) -> bytes:
        start = self._cursor
        if start + count > len(self._buffer):
            self._require(count)
            self._buffer_start, start = self.position, 0
            ahead = min(count + _READ_AHEAD_BYTES, self._limit - self._buffer_start)
            self._buffer = bytes(self._read(self._buffer_start, ahead))
        self._cursor = start + count
        return self._buffer[start : self._cursor]

    def number(self, size: int, signed: bool = False) -> int:
        return int.from_bytes(self.take(size), "little", signed=signed)

    def line(self) -> str:
        text = bytearray()
        while (byte := self.take(1)) != b"\n":
            text += byte
            if len(text) > MAX_KEY_LENGTH:
                raise ValueError
        return text.decode()

    def skip(self, count: int, encoding: str | None) -> Payload:
        self._require(count)
        payload = Payload(self.dialect.file, self.position, count, encoding)
        self._cursor += count
        return payload

    def text(self, count: int, encoding: str) -> str | Payload:
        """Long strings stay in the file too: protocol 2 stores arrays as text."""
        if count > MAX_KEY_LENGTH:
            return self.skip(count, encoding)
        return self.take(count).decode(encoding, "surrogatepass")

    def _require(self, count: int) -> None:
        if self.position + count > self._limit:
            raise CheckpointError(f"it is truncated, and ends inside its pickle at {self._limit:,} bytes")

    def mark(self) -> None:
        self.outer_stacks.append(self.stack)
        self.stack = []

    def marked(self) -> list[Any]:
        items, self.stack = self.stack, self.outer_stacks.pop()
        return items

    def last(self, count: int) -> list[Any]:
        items = self.stack[-count:]
        if len(items) < count:
            raise IndexError
        del self.stack[-count:]
        return items

    def append(self, items: list[Any]) -> None:
        target = self.stack[-1]
        if isinstance(target, list):
            target.extend(items)
        elif not isinstance(target, Instance):
            raise TypeError

    def assign(self, items: list[Any]) -> None:
        target = self.stack[-1]
        if isinstance(target, dict):
            target.update(zip(map(_checked_key, items[::2]), items[1::2], strict=True))
        elif not isinstance(target, Instance):
            raise TypeError

    def reduce(self) -> Any:
        result = self.dialect.call(*self.last(2))
        self._arrays += isinstance(result, PickledArray)
        if self._arrays > MAX_TENSORS:
            raise CheckpointError(f"it holds more tensors than the limit of {MAX_TENSORS:,}")
        return result

    def set_state(self) -> None:
        state = self.stack.pop()
        build(self.stack[-1], state)

    def remember(self, index: int) -> None:
        self.memo[index] = self.stack[-1]


def _checked_key(key: Any) -> Any:
    """Hashing a tuple that nests without bound would overflow the C stack."""
    if type(key) is str or isinstance(key, (*_SCALARS, Instance, Global, PickledArray)):
        return key
    if isinstance(key, tuple) and len(key) <= 64 and all(isinstance(part, _SCALARS) for part in key):
        return key
    raise CheckpointError(f"it has the dict key {brief(key)}, which is too long or not a string or a number")


def _push(make: Callable[[_Machine], Any]) -> Handler:
    def handler(machine: _Machine) -> None:
        value = make(machine)  # This may switch the stack.
        machine.stack.append(value)

    return handler


def _drop(take: Callable[[_Machine], Any]) -> Handler:
    def handler(machine: _Machine) -> None:
        take(machine)

    return handler


_HANDLERS: dict[bytes, Handler] = {
    pickle.PROTO: _drop(lambda m: m.take(1)),
    pickle.FRAME: _drop(lambda m: m.take(8)),
    pickle.MARK: _Machine.mark,
    pickle.POP: _drop(lambda m: m.stack.pop()),
    pickle.POP_MARK: _drop(_Machine.marked),
    pickle.MEMOIZE: lambda m: m.remember(len(m.memo)),
    pickle.BINPUT: lambda m: m.remember(m.number(1)),
    pickle.LONG_BINPUT: lambda m: m.remember(m.number(4)),
    pickle.BINGET: lambda m: m.stack.append(m.memo[m.number(1)]),
    pickle.LONG_BINGET: lambda m: m.stack.append(m.memo[m.number(4)]),
    pickle.NONE: lambda m: m.stack.append(None),
    pickle.NEWTRUE: lambda m: m.stack.append(True),
    pickle.NEWFALSE: lambda m: m.stack.append(False),
    pickle.BININT1: lambda m: m.stack.append(m.number(1)),
    pickle.BININT2: lambda m: m.stack.append(m.number(2)),
    pickle.BININT: lambda m: m.stack.append(m.number(4, signed=True)),
    pickle.LONG1: lambda m: m.stack.append(m.number(m.number(1), signed=True)),
    pickle.INT: lambda m: m.stack.append(int(m.line())),
    pickle.BINFLOAT: lambda m: m.stack.extend(struct.unpack(">d", m.take(8))),
    pickle.SHORT_BINUNICODE: lambda m: m.stack.append(m.text(m.number(1), "utf-8")),
    pickle.BINUNICODE: lambda m: m.stack.append(m.text(m.number(4), "utf-8")),
    pickle.BINUNICODE8: lambda m: m.stack.append(m.text(m.number(8), "utf-8")),
    pickle.SHORT_BINSTRING: lambda m: m.stack.append(m.text(m.number(1), "latin1")),
    pickle.BINSTRING: lambda m: m.stack.append(m.text(m.number(4), "latin1")),
    pickle.SHORT_BINBYTES: lambda m: m.stack.append(m.skip(m.number(1), None)),
    pickle.BINBYTES: lambda m: m.stack.append(m.skip(m.number(4), None)),
    pickle.BINBYTES8: lambda m: m.stack.append(m.skip(m.number(8), None)),
    pickle.BYTEARRAY8: lambda m: m.stack.append(m.skip(m.number(8), None)),
    pickle.EMPTY_TUPLE: lambda m: m.stack.append(()),
    pickle.TUPLE1: lambda m: m.stack.append((m.stack.pop(),)),
    pickle.TUPLE2: lambda m: m.stack.append(tuple(m.last(2))),
    pickle.TUPLE3: lambda m: m.stack.append(tuple(m.last(3))),
    pickle.TUPLE: _push(lambda m: tuple(m.marked())),
    pickle.EMPTY_LIST: lambda m: m.stack.append([]),
    pickle.APPEND: lambda m: m.append(m.last(1)),
    pickle.APPENDS: lambda m: m.append(m.marked()),
    pickle.EMPTY_SET: lambda m: m.stack.append([]),
    pickle.ADDITEMS: lambda m: m.append(m.marked()),
    pickle.FROZENSET: _push(_Machine.marked),
    pickle.EMPTY_DICT: lambda m: m.stack.append({}),
    pickle.SETITEM: lambda m: m.assign(m.last(2)),
    pickle.SETITEMS: lambda m: m.assign(m.marked()),
    pickle.GLOBAL: lambda m: m.stack.append(Global(m.line(), m.line())),
    pickle.STACK_GLOBAL: lambda m: m.stack.append(Global(*m.last(2))),
    pickle.BINPERSID: lambda m: m.stack.append(m.dialect.persistent(m.stack.pop())),
    pickle.REDUCE: _push(_Machine.reduce),
    pickle.NEWOBJ: lambda m: m.stack.append(Instance.of(m.last(2)[0])),
    pickle.NEWOBJ_EX: lambda m: m.stack.append(Instance.of(m.last(3)[0])),
    pickle.BUILD: _Machine.set_state,
}
_BY_NUMBER = {opcode[0]: handler for opcode, handler in _HANDLERS.items()}
