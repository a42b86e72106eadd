"""FP8 weights that are stored with a scale. Their value is the product.

The scale has one factor for the tensor, for each row, or for each block. A block's size comes from the
`quantization_config` of a config.json beside the file; without one it is 128 where that fits, and else an even
split.
"""

from collections.abc import Container, Iterable, Mapping, Sequence

import numpy as np

from ... import dtypes
from ...errors import CheckpointError
from ...layout import Box, Shape
from ..folders import is_file
from ..json_text import read_json
from ..limits import brief
from ..paths import Place
from .base import VIEW_BUFFER_BYTES, StoredTensor

# Despite its name, the first is a factor too.
_SCALE_SUFFIXES = ("_scale_inv", "_scale")
_FLOAT8 = (dtypes.FLOAT8_E4M3FN, dtypes.FLOAT8_E5M2)
_USUAL_BLOCK = 128


class ScaledTensor(StoredTensor):
    """`unscaled` times `scale`, as float32. `scale` is None if it is stored in a type that is not read.

    It has one factor for the tensor, for each row, or for each block; `block` is what the model's config says.
    """

    __slots__ = ("_block", "_key", "scale", "unscaled")

    def __init__(self, key: str, unscaled: StoredTensor, scale: StoredTensor | None, block: Shape) -> None:
        super().__init__(unscaled.shape, np.dtype(np.float32), unscaled.origins)
        self._key, self.unscaled, self.scale, self._block = key, unscaled, scale, block

    def storage_order(self) -> Shape:
        return self.unscaled.storage_order()

    def _factors(self) -> tuple[StoredTensor, list[int]]:
        """The scale with this tensor's number of dims, and how many indices share a factor in each."""
        scale = self.scale
        if scale is None or not dtypes.is_float(scale.dtype):
            raise self._refusal("its scale is not of a known floating-point type")
        if scale.size == 1:
            return scale.reshape((1,) * self.ndim), list(self.shape)
        if scale.shape == self.shape[: scale.ndim]:
            scale = scale.reshape(scale.shape + (1,) * (self.ndim - scale.ndim))
        given = ((None,) * self.ndim + self._block)[len(self._block) :]
        lengths = list(map(_block_length, self.shape, scale.shape, given))
        if scale.ndim != self.ndim or not all(lengths):
            raise self._refusal(f"its scale of shape {list(scale.shape)} does not fit {list(self.shape)}")
        return scale, lengths

    def _refusal(self, cause: str) -> CheckpointError:
        return CheckpointError(
            f"{brief(self._key)} is {self.unscaled.dtype.name} with a scale, but {cause}. For the stored "
            "numbers, take its .unscaled from checkpoint.open."
        )

    def _read(self, box: Box, out: np.ndarray, verify: bool) -> None:
        if out.dtype in _FLOAT8:
            raise self._refusal("would fill a float8 tensor without that scale")
        scale, lengths = self._factors()
        for part in box.chunks(VIEW_BUFFER_BYTES // 4):
            blocks = [np.arange(low, high) // n for low, high, n in zip(*part, lengths, strict=True)]
            cover = Box(tuple(int(each[0]) for each in blocks), tuple(int(each[-1]) + 1 for each in blocks))
            values, factors = np.empty(part.shape, self.dtype), np.empty(cover.shape, self.dtype)
            self.unscaled._read(part, values, verify)
            scale._read(cover, factors, verify)
            for dim in reversed(range(self.ndim)):
                if factors.shape[dim] > 1:
                    factors = factors.take(blocks[dim] - cover.start[dim], dim)
            values *= factors
            out[part.relative_to(box).view_index] = values

    def _parts(self, box: Box) -> Iterable[tuple[StoredTensor, Box]]:
        scale, lengths = self._factors()
        first = tuple(low // length for low, length in zip(box.start, lengths, strict=True))
        last = tuple(-(-high // length) for high, length in zip(box.stop, lengths, strict=True))
        return [(self.unscaled, box), (scale, Box(first, last))]

    def _form(self) -> object:
        return self._block

    def cuts(self) -> Sequence[Sequence[int]]:
        return self.unscaled.cuts()


def _block_length(size: int, count: int, given: int | None) -> int:
    """How many of `size` indices share each of `count` factors, the last block aside; 0 if none fits."""
    if count in (1, size):
        return size // count
    candidates = [given] if given else [_USUAL_BLOCK, size // count if count and not size % count else 0]
    return next((length for length in candidates if length and -(-size // length) == count), 0)


def scaled_tensors(
    tensors: Mapping[str, StoredTensor], skipped: Container[str], folder: Place | None = None
) -> dict[str, ScaledTensor]:
    """What stands for each FP8 tensor that has a scale beside it. `folder` may hold the model's config."""
    scale_keys = {
        key: key + suffix
        for key, tensor in tensors.items()
        if tensor.dtype in _FLOAT8
        for suffix in reversed(_SCALE_SUFFIXES)
        if key + suffix in tensors or key + suffix in skipped
    }
    block = _configured_block(folder / "config.json") if scale_keys and folder else ()
    return {
        key: ScaledTensor(key, tensors[key], tensors.get(name), block) for key, name in scale_keys.items()
    }


def _configured_block(path: Place) -> Shape:
    match read_json(path) if is_file(path) else None:
        case {"quantization_config": {"weight_block_size": Sequence() as block}} if all(
            type(length) is int and length > 0 for length in block
        ):
            return tuple(block)
    return ()
