"""Plain values as JSON that keeps their type and their bits through any JSON tool."""

import base64
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .... import dtypes
from ....errors import ArgumentTypeError, CheckpointError, kind_of
from ...limits import MAX_NESTING, brief

# Many JSON tools hold every number in a double.
_EXACT_INTEGERS = range(1 - 2**53, 2**53)


def encode(value: Any) -> Any:
    """What JSON holds exactly stays as it is. The rest becomes an object whose one key names its type."""
    if isinstance(value, np.generic) and not isinstance(value, str | bytes):
        if value.dtype.name not in dtypes.BY_NAME:
            raise ArgumentTypeError(f"a NumPy {value.dtype} cannot be stored. Convert it to a number.")
        return {"numpy": [value.dtype.name, value.tobytes().hex()]}
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, int):
        return int(value) if int(value) in _EXACT_INTEGERS else {"int": hex(value)}
    if isinstance(value, float):
        return {"float": repr(float(value))}
    if isinstance(value, complex):
        return {"complex": [repr(value.real), repr(value.imag)]}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, list):
        return list(map(encode, value))
    if isinstance(value, tuple):
        return {"tuple": list(map(encode, value))}
    if isinstance(value, set | frozenset):
        # Sorted, since the order of a set of strings differs between processes.
        return {"set" if isinstance(value, set) else "frozenset": sorted(map(encode, value), key=json.dumps)}
    if isinstance(value, Mapping):
        return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
    raise ArgumentTypeError(f"{kind_of(value)} cannot be stored. Use a number or a string.")


def decode(code: Any, depth: int = 0) -> Any:
    """Raises a CheckpointError with the bare cause for anything that `encode` does not write."""
    if code is None or isinstance(code, int | str):
        return code
    if depth > 4 * MAX_NESTING:
        raise CheckpointError("a value is nested too deeply")
    if isinstance(code, list):
        return [decode(item, depth + 1) for item in code]
    try:
        ((tag, content),) = code.items()
        return _DECODERS[tag](decode(content, depth + 1))
    except CheckpointError:
        raise
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
        raise CheckpointError(f"{brief(code)} is not a known kind of value") from None


def _numpy_scalar(content: list[str]) -> np.generic:
    name, digits = content
    (scalar,) = np.frombuffer(bytes.fromhex(digits), dtypes.BY_NAME[name])
    return scalar


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "int": lambda digits: int(digits, 16),
    "float": float,
    "complex": lambda parts: complex(*map(float, parts)),
    "bytes": lambda text: base64.b64decode(text, validate=True),
    "numpy": _numpy_scalar,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "dict": dict,
}
