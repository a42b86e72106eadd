"""Inert stand-ins for what a pickle names, and the few calls whose result is known without making them.

A shape that is not expected raises TypeError or ValueError, which the interpreter reports with its position.
"""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from ... import dtypes
from ...errors import CheckpointError
from ...layout import Box
from ..files import DataFile, FileError, damaged
from ..limits import MAX_HEADER_BYTES, brief, checked_shape
from ..tensors.base import ArrayTensor, StoredTensor, copy_cast
from ..tensors.file_tensor import WINDOW_BYTES, FileTensor

_TEXT_BLOCK_BYTES = 64 << 10
_BY_CODE = {dtype.str[1:]: dtype for dtype in dtypes.BY_NAME.values() if dtype.isbuiltin == 1}
_MODULE_ALIASES = {"__builtin__": "builtins"}


class Global:
    """The name of a class or a function."""

    def __init__(self, module: str, name: str) -> None:
        if not isinstance(module, str) or not isinstance(name, str):
            raise TypeError
        self.name = f"{_MODULE_ALIASES.get(module, module).replace('numpy._core', 'numpy.core')}.{name}"


class Instance:
    """An object of a class that is never imported."""

    __slots__ = ("name", "state")

    def __init__(self, name: str) -> None:
        self.name = name
        self.state: Any = None

    @classmethod
    def of(cls, kind: object) -> Instance:
        if not isinstance(kind, Global):
            raise TypeError
        return cls(kind.name)


class Payload:
    """Bytes, or text in `encoding`, left in the file. With `means_bytes`, each character is one byte."""

    def __init__(
        self, file: DataFile, offset: int, length: int, encoding: str | None, means_bytes: bool = False
    ) -> None:
        self.file = file
        self.offset = offset
        self.length = length
        self.encoding = encoding
        self.means_bytes = means_bytes

    @functools.cached_property
    def value(self) -> str | bytes:
        if self.length > MAX_HEADER_BYTES:
            raise CheckpointError(f"a plain value of {self.length:,} bytes is over the limit")
        data = self.file.read(self.offset, self.length)
        try:
            text = data.decode(self.encoding, "surrogatepass") if self.encoding else bytes(data)
            return text.encode("latin1") if self.means_bytes and isinstance(text, str) else text
        except UnicodeError:
            raise CheckpointError(f"the text at byte {self.offset:,} is not valid") from None


class PickledDtype:
    """`dtype` is None for what no tensor can be: strings, objects, records and big-endian numbers."""

    def __init__(self, code: str | Global) -> None:
        if isinstance(code, Global):
            self.name, self.dtype = code.name, dtypes.BY_NAME.get(code.name.removeprefix("ml_dtypes."))
        else:
            self.name, self.dtype = code, _BY_CODE.get(code)


class PickledArray:
    def __init__(self) -> None:
        self.state: tuple[Any, PickledDtype, bool, Any] | None = None

    def stored(self, key: str) -> StoredTensor | Instance:
        if self.state is None:
            raise CheckpointError("the array has no data")
        shape, kind, fortran_order, data = self.state
        if kind.dtype is None:
            return Instance(f"an array of {kind.name}")
        shape = checked_shape(shape)
        tensor = _row_major(data, shape[::-1] if fortran_order else shape, kind.dtype, key)
        return tensor.T if fortran_order else tensor


def _row_major(data: object, shape: tuple[int, ...], dtype: np.dtype, key: str) -> StoredTensor:
    nbytes = math.prod(shape) * dtype.itemsize
    if isinstance(data, str):  # Python 2 wrote bytes as strings.
        data = data.encode("latin1", "ignore")
    if isinstance(data, bytes) and len(data) == nbytes:
        return ArrayTensor(np.frombuffer(data, dtype).reshape(shape))
    if isinstance(data, Payload) and data.encoding != "utf-8" and data.length == nbytes:
        return FileTensor(data.file, data.offset, shape, dtype, key)
    if isinstance(data, Payload) and data.means_bytes and nbytes <= data.length <= 2 * nbytes:
        return _TextTensor(data, math.prod(shape), dtype).reshape(shape)
    raise CheckpointError(f"the data does not fit {dtype.name}{list(shape)}")


class _TextTensor(StoredTensor):
    """A flat array under protocol 2: UTF-8 text with a character per byte, so one or two bytes for each."""

    def __init__(self, payload: Payload, size: int, dtype: np.dtype) -> None:
        super().__init__((size,), dtype)
        self._payload = payload

    @functools.cached_property
    def _decoded_starts(self) -> list[int]:
        """For each block of the text, how many characters begin before it. This takes one pass."""
        starts = [0]
        for block in range(-(-self._payload.length // _TEXT_BLOCK_BYTES)):
            text = np.frombuffer(self._text(block * _TEXT_BLOCK_BYTES, _TEXT_BLOCK_BYTES), np.uint8)
            starts.append(starts[-1] + int(np.count_nonzero(text & 0xC0 != 0x80)))
        if starts[-1] != self.nbytes:
            raise self._damaged()
        return starts

    def _text(self, start: int, count: int) -> bytearray:
        return self._payload.file.read(self._payload.offset + start, min(count, self._payload.length - start))

    def _damaged(self) -> FileError:
        return damaged(self._payload.file.path, f"the array at byte {self._payload.offset:,} does not decode")

    def _decoded(self, start: int, stop: int) -> bytes:
        starts = self._decoded_starts
        first, last = bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, stop)
        text = self._text(first * _TEXT_BLOCK_BYTES, (last - first) * _TEXT_BLOCK_BYTES + 1)
        # A block's edge may cut a character in two.
        whole = text[text[0] & 0xC0 == 0x80 : len(text) - (text[-1] >= 0xC0)]
        try:
            data = whole.decode().encode("latin1")[start - starts[first] : stop - starts[first]]
        except UnicodeError:
            raise self._damaged() from None
        if len(data) != stop - start:
            raise self._damaged()
        return data

    def _read(self, box: Box, out: np.ndarray, verify: bool) -> None:
        itemsize = self.dtype.itemsize
        for part in box.chunks(WINDOW_BYTES // itemsize):
            data = self._decoded(part.start[0] * itemsize, part.stop[0] * itemsize)
            copy_cast(out[part.relative_to(box).slices], np.frombuffer(data, self.dtype))
        self._payload.file.check()

    def _files(self, box: Box) -> Iterable[DataFile]:
        return (self._payload.file,)

    def _form(self) -> object:
        return self._payload.file.identity, self._payload.offset


class Dialect:
    """What the calls in a file's pickle stand for. A writer with types of its own has a subclass."""

    def __init__(self, file: DataFile) -> None:
        self.file = file

    def call(self, function: object, arguments: object) -> Any:
        if not isinstance(function, Global) or not isinstance(arguments, tuple):
            raise TypeError
        if (result := known_call(self.file, function, arguments)) is NotImplemented:
            raise FileError(
                f"{self.file.path} can be loaded only by calling {brief(function.name)}, and no code that a file "
                "names is ever run. If you trust the file, load it with the library that wrote it, and save its "
                "tensors and plain values again."
            )
        return result

    def persistent(self, identifier: object) -> Any:
        """The object that the writer stored outside the pickle."""
        raise TypeError


def known_call(file: DataFile, function: Global, arguments: tuple[Any, ...]) -> Any:
    """What `function(*arguments)` stands for, if it makes an array or a plain value; else NotImplemented."""
    match (function.name, *arguments[:5]):
        case ("numpy.core.multiarray._reconstruct", *_):
            return PickledArray()
        case ("numpy.core.numeric._frombuffer", data, PickledDtype() as kind, shape, "C" | "F" as order):
            array = PickledArray()
            array.state = shape, kind, order == "F", data
            return array
        case ("numpy.dtype", str() | Global() as code, *_):
            return PickledDtype(code)
        case ("numpy.core.multiarray.scalar", PickledDtype() as kind, data):
            return _scalar(kind, data)
        case ("_codecs.encode", str() as text, "latin1"):
            return text.encode("latin1")
        case ("_codecs.encode", Payload() as text, "latin1"):
            return Payload(file, text.offset, text.length, text.encoding, means_bytes=True)
        case ("builtins.bytes",):
            return b""
        case ("builtins.tuple" | "builtins.set" | "builtins.frozenset", tuple() | list() as items):
            return items
        case ("builtins.complex", float() as real, float() as imaginary):
            return complex(real, imaginary)
        case ("builtins.eval", "data", {"data": PickledArray() as array}):  # How Paddle writes a DenseTensor.
            return array
        case ("collections.OrderedDict",) | ("collections.defaultdict", *_):
            return {}
        case ("collections.Counter", dict() as counts):
            return counts
        case ("collections.OrderedDict", list() as pairs):  # Python 2 passed the items as an argument.
            return {key: value for key, value in pairs if isinstance(key, str)}
    return NotImplemented


def _scalar(kind: PickledDtype, data: object) -> Any:
    if kind.dtype is None:
        return Instance(f"a scalar of {kind.name}")
    return _row_major(data, (), kind.dtype, "a scalar").numpy().item()


def build(target: object, state: Any) -> None:
    """What `target.__setstate__(state)` stands for."""
    match target, state:
        case Instance() as instance, _:
            instance.state = state
        case PickledArray() as array, (1, shape, PickledDtype() as kind, int() as fortran_order, data):
            array.state = shape, kind, bool(fortran_order), data
        case PickledDtype() as kind, (int(), "<" | "|" | "=", *_):
            pass
        case PickledDtype() as kind, (int(), ">", *_):
            kind.name, kind.dtype = "big-endian numbers", None
        case dict(), _:  # An OrderedDict's attributes are no part of the state.
            pass
        case _:
            raise TypeError
