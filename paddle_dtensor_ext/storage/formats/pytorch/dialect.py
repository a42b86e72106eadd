"""What PyTorch's calls in a pickle stand for. As in `pickled`, a shape that is not expected raises TypeError."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .... import dtypes
from ....errors import CheckpointError
from ...contents import UNREAD_TENSOR
from ...files import DataFile
from ...limits import MAX_ELEMENTS, MAX_EXPANDED_ELEMENTS, brief, checked_shape
from ...pickles.pickled import Dialect, Global, Instance, PickledArray, known_call
from ...tensors.base import StoredTensor
from ...tensors.strided import Storage, StridedTensor, View, span

# The element of each class of storage. Newer types are saved as untyped bytes, with the dtype beside them.
_ELEMENTS = {
    f"{kind}Storage": dtypes.BY_NAME[name]
    for name, kinds in {
        "bool": ["Bool"],
        "uint8": ["Byte", "Untyped", "_Untyped", "QUInt8", "QUInt4x2", "QUInt2x4"],
        "int8": ["Char", "QInt8"],
        "int16": ["Short"],
        "int32": ["Int", "QInt32"],
        "int64": ["Long"],
        "float16": ["Half"],
        "bfloat16": ["BFloat16"],
        "float32": ["Float"],
        "float64": ["Double"],
        "complex64": ["ComplexFloat"],
        "complex128": ["ComplexDouble"],
    }.items()
    for kind in kinds
}
_UNREAD = {
    "_rebuild_sparse_tensor": "in a sparse layout",
    "_rebuild_sparse_csr_tensor": "in a sparse layout",
    "_rebuild_qtensor": "of a quantized type",
    "_rebuild_nested_tensor": "in a nested layout",
    "_rebuild_meta_tensor_no_storage": "on the meta device, without data",
}
# Each adds something other than values to its first argument.
_WRAPPERS = (
    "Parameter",
    "_rebuild_parameter",
    "_rebuild_parameter_with_state",
    "_rebuild_device_tensor_from_cpu_tensor",
    "_rebuild_device_tensor_from_numpy",
)
_SUBCLASSERS = ("_rebuild_from_type", "_rebuild_from_type_v2")


def unread(kind: str) -> Instance:
    return Instance(f"{UNREAD_TENSOR} {kind}")


def dtype_of(pickled: object) -> np.dtype | Instance:
    """The dtype, or what to list a tensor of it as."""
    if not isinstance(pickled, Global):
        raise CheckpointError(f"its dtype is {brief(pickled)}")
    name = pickled.name.removeprefix("torch.")
    return dtypes.BY_NAME[name] if name in dtypes.BY_NAME else unread(f"of the unknown dtype {brief(name)}")


def _torch_name(function: object) -> str:
    """Without the module, since PyTorch has moved its functions between modules."""
    name = function.name if isinstance(function, Global) else ""
    return name.rpartition(".")[2] if name.startswith("torch.") else ""


class _StorageId(Instance):
    """Elements of the storage `key`, from `offset` on."""

    def __init__(self, key: str, element: np.dtype, offset: int) -> None:
        super().__init__("a storage without a tensor")
        self.key, self.element, self.offset = key, element, offset


class _PickledTensor(PickledArray):
    def __init__(self, dialect: TorchDialect, arguments: tuple[Any, ...]) -> None:
        super().__init__()
        self._dialect, self._arguments = dialect, arguments

    def stored(self, key: str) -> StoredTensor | Instance:
        return self._dialect.tensor(key, *self._arguments)


class TorchDialect(Dialect):
    """Any other call stands for an object that is not read: a training run saves paths, enums and the like.

    `sizes` has the bytes of each storage that the pickle names. Set `find` before asking for a tensor.
    """

    find: Callable[[str], Storage]

    def __init__(self, file: DataFile) -> None:
        super().__init__(file)
        self.sizes: dict[str, int] = {}
        self.elements: dict[str, np.dtype] = {}
        self.big_endian = False
        self._tensors: dict[tuple[str, View], StridedTensor] = {}

    def call(self, function: object, arguments: object) -> Any:
        if not isinstance(function, Global | Instance) or not isinstance(arguments, tuple):
            raise TypeError
        name = _torch_name(function)
        match (name, *arguments[:9]):
            case (
                "_rebuild_tensor" | "_rebuild_tensor_v2",
                _StorageId() as at,
                offset,
                shape,
                strides,
                *rest,
            ):
                return _PickledTensor(self, (at, at.element, offset, shape, strides, *rest[2:3]))
            case ("_rebuild_tensor_v3", _StorageId() as at, offset, shape, strides, _, _, dtype, *flags):
                return _PickledTensor(self, (at, dtype_of(dtype), offset, shape, strides, *flags[:1]))
            case ("_rebuild_tensor" | "_rebuild_tensor_v2" | "_rebuild_tensor_v3", *_):
                raise TypeError
            case ("_rebuild_wrapper_subclass", Global() as kind, *_):
                return unread(f"of the class {brief(kind.name)}")
            case (_, PickledArray() | Instance() as tensor, *_) if name in _WRAPPERS:
                return tensor
            case (_, make, _, inner, _) if name in _SUBCLASSERS and _torch_name(make) not in _SUBCLASSERS:
                return self.call(make, inner)
            case ("Size", tuple() | list() as sizes):
                return tuple(sizes)
        if name in _UNREAD:
            return unread(_UNREAD[name])
        result = (
            known_call(self.file, function, arguments) if isinstance(function, Global) else NotImplemented
        )
        return Instance(function.name) if result is NotImplemented else result

    def persistent(self, identifier: object) -> Any:
        match identifier:
            case ("module", Global() as kind, *_):  # The old format keeps a Module's source beside its class.
                return kind
            case ("storage", Global() as kind, str() as key, _device, int() as count, *part) if count >= 0:
                if (element := _ELEMENTS.get(kind.name.rpartition(".")[2])) is None:
                    raise CheckpointError(f"it has a storage of the unknown class {brief(kind.name)}")
                nbytes = count * element.itemsize
                if count > MAX_ELEMENTS or self.sizes.setdefault(key, nbytes) != nbytes:
                    raise CheckpointError(f"the size of its storage {brief(key)} makes no sense")
                self.elements.setdefault(key, element)
                match part:
                    case [] | [None]:
                        return _StorageId(key, element, 0)
                    case [(_, int() as offset, _)] if offset >= 0:  # Before 0.4, a storage could be a view.
                        return _StorageId(key, element, offset)
        raise TypeError

    def tensor(
        self,
        key: str,
        at: _StorageId,
        dtype: np.dtype | Instance,
        offset: object,
        shape: Any,
        strides: Any,
        flags: object = None,
    ) -> StoredTensor | Instance:
        """Equal views of a storage, such as tied weights, give one object."""
        if isinstance(dtype, Instance):
            return dtype
        shape, flags = checked_shape(shape), {} if flags is None else flags
        if not (
            type(offset) is int
            and isinstance(strides, tuple | list)
            and len(strides) == len(shape)
            and all(type(number) is int and 0 <= number < 2**63 for number in (offset, *strides))
        ):
            raise CheckpointError(
                f"the offset {brief(offset)} and the strides {brief(strides)} make no sense"
            )
        if not isinstance(flags, dict) or flags.keys() - {"conj", "neg"} or (flags and dtype.kind == "b"):
            return unread(f"with the unknown flags {brief(flags)}")
        # A flag counts by being there, whatever its value.
        conjugated, negated = "conj" in flags and dtype.kind == "c", "neg" in flags
        view = View(dtype, at.offset + offset, shape, tuple(strides), self.big_endian, conjugated, negated)
        storage, size = self.find(at.key), math.prod(shape)
        if storage.nbytes != self.sizes[at.key]:
            raise CheckpointError(
                f"its storage has {storage.nbytes:,} bytes instead of {self.sizes[at.key]:,}"
            )
        held = storage.nbytes // dtype.itemsize
        if size and view.offset + span(shape, view.strides) > held:
            raise CheckpointError(
                f"the shape {list(shape)} reaches past the {held:,} elements of its storage"
            )
        if size > max(held, MAX_EXPANDED_ELEMENTS):
            return unread(f"that expands {held:,} elements to {size:,}, over the limit")
        return self._tensors.setdefault((at.key, view), StridedTensor(storage, view, key))
