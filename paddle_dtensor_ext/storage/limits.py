"""Bounds on what a file may declare. They lie far above real checkpoints."""

import math
import reprlib
from collections.abc import Sequence

from ..errors import CheckpointError
from ..layout import Shape

MAX_HEADER_BYTES = 100_000_000
MAX_HEADER_MEMORY = 512 << 20
MAX_TENSORS = 1_000_000
MAX_GRID_NUMBERS = 1 << 23
MAX_NESTING = 64
MAX_KEY_LENGTH = 4096
MAX_PICKLE_OPCODES = 100_000_000
MAX_DIMS = 32
MAX_ELEMENTS = 2**56
MAX_EXPANDED_ELEMENTS = 2**32
MAX_LISTED = 10

_brief = reprlib.Repr()
_brief.maxstring = 200
_brief.maxlevel = 3


def brief(value: object) -> str:
    """A repr of bounded length, for something that a file supplied."""
    try:
        return _brief.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        return f"a huge {type(value).__name__}"


def listed(lines: Sequence[str], count: int | None = None) -> str:
    """The first few of `count` lines, to end a message with."""
    shown = list(lines[:MAX_LISTED])
    count = len(lines) if count is None else count
    if count > len(shown):
        shown.append(f"And {count - len(shown):,} more, {count:,} in all.")
    return "".join(f"\n  {line}" for line in shown)


def checked_shape(shape: object, what: str = "shape") -> Shape:
    """`shape` as a tuple of sizes. The caller adds the file and the key to the error."""
    if isinstance(shape, list | tuple) and len(shape) <= MAX_DIMS:
        for size in shape:
            if type(size) is not int or not 0 <= size <= MAX_ELEMENTS:
                break
        else:
            if math.prod(filter(None, shape)) <= MAX_ELEMENTS:
                return tuple(shape)
    raise CheckpointError(
        f"its {what} is {brief(shape)}, not a list of up to {MAX_DIMS} sizes with a product of at most 2**56"
    )
