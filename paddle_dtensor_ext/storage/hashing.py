"""Hashes of a tensor's bytes, block by block, so that a partial read is verified too."""

from collections.abc import Sequence
from typing import NamedTuple

import xxhash

# Small enough to be hashed while it is still in the CPU's cache.
BLOCK_BYTES = 512 << 10
MAX_BLOCK_BYTES = 4 << 20

digest = xxhash.xxh3_64_intdigest


class BlockHashes(NamedTuple):
    """One xxh3-64 per `block_bytes`, counted from the tensor's first byte. The last block may be short."""

    block_bytes: int
    digests: Sequence[int]


class BlockHasher:
    """Hashes bytes that arrive in chunks of any size."""

    def __init__(self, block_bytes: int = BLOCK_BYTES) -> None:
        self._block_bytes = block_bytes
        self._digests: list[int] = []
        self._state = xxhash.xxh3_64()
        self._filled = 0

    def update(self, data: memoryview) -> None:
        while data:
            count = min(len(data), self._block_bytes - self._filled)
            self._state.update(data[:count])
            data = data[count:]
            self._filled += count
            if self._filled == self._block_bytes:
                self._end_block()

    def finish(self) -> BlockHashes:
        if self._filled:
            self._end_block()
        return BlockHashes(self._block_bytes, self._digests)

    def _end_block(self) -> None:
        self._digests.append(self._state.intdigest())
        self._state.reset()
        self._filled = 0
