"""Element types. Every layer names them by NumPy dtype; ml_dtypes supplies those that NumPy lacks."""

import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT8_E4M3FN = np.dtype(ml_dtypes.float8_e4m3fn)
FLOAT8_E5M2 = np.dtype(ml_dtypes.float8_e5m2)

_NARROW_FLOATS = (np.dtype(np.float16), BFLOAT16, FLOAT8_E4M3FN, FLOAT8_E5M2)
_NATIVE_NAMES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float32", "float64", "complex64", "complex128"),
)
BY_NAME: dict[str, np.dtype] = {
    dtype.name: dtype for dtype in (*map(np.dtype, _NATIVE_NAMES), *_NARROW_FLOATS)
}


def name_of(dtype: object) -> str:
    """Paddle's types print as paddle.float16, and NumPy's scalar types have a name."""
    return getattr(dtype, "__name__", str(dtype)).removeprefix("paddle.")


def is_narrow_float(dtype: np.dtype) -> bool:
    """Whether sums of this type must be accumulated in float32."""
    return dtype in _NARROW_FLOATS


def is_differentiable(dtype: np.dtype) -> bool:
    return dtype.kind == "c" or is_float(dtype)


def is_float(dtype: np.dtype) -> bool:
    """Whether the type is a real floating-point one; NumPy's `kind` misses those of ml_dtypes."""
    return dtype.kind == "f" or dtype in _NARROW_FLOATS
