"""The random streams in NumPy, written from docs/random.md and sharing no code with the kernels."""

import math

import numpy as np

LOW_WORD = np.uint64(0xFFFFFFFF)
SHIFT = np.uint64(32)


def philox(key, position, attempt=0):
    """The four words of each counter, along the last axis."""
    position = np.asarray(position, np.uint64)
    zero = np.zeros_like(position)
    state = [
        position & LOW_WORD,
        position >> SHIFT,
        zero + np.uint64(attempt % 2**32),
        zero + np.uint64(attempt >> 32),
    ]
    for step in range(10):
        key0 = np.uint64((key + step * 0x9E3779B9) % 2**32)
        key1 = np.uint64(((key >> 32) + step * 0xBB67AE85) % 2**32)
        left, right = state[0] * np.uint64(0xD2511F53), state[2] * np.uint64(0xCD9E8D57)
        state = [
            (right >> SHIFT) ^ state[1] ^ key0,
            right & LOW_WORD,
            (left >> SHIFT) ^ state[3] ^ key1,
            left & LOW_WORD,
        ]
    return np.stack(state, axis=-1).astype(np.int64)


def indices(shape, box):
    """The row-major index of each element of the box."""
    index = np.zeros((), np.int64)
    for size, start, stop in zip(shape, box.start, box.stop, strict=True):
        index = index[..., None] * size + np.arange(start, stop)
    return index


def word(key, number):
    """Word `number` of the key's blocks, laid end to end."""
    return np.take_along_axis(philox(key, number // 4), (number % 4)[..., None], axis=-1)[..., 0]


def fraction(first, second):
    return ((first >> 5) * 2**26 + (second >> 6)) / 2**53


def unit(key, index, dtype):
    if dtype == "float64":
        return fraction(word(key, 2 * index), word(key, 2 * index + 1))
    return (word(key, index) >> 8) / 2**24


def normal(key, index, dtype):
    """In float64, with NumPy's own logarithm and cosine."""
    if dtype == "float64":
        return _wide_normal(philox(key, index // 2), index % 2)
    first, second = word(key, index // 2 * 2), word(key, index // 2 * 2 + 1)
    u = ((first >> 1).astype(np.float32).astype(float) + ((second & 255) + 0.5) / 256) / 2**31
    return _box_muller(u.astype(np.float32).astype(float), ((second >> 8) + 0.5) / 2**24, index % 2)


def truncated_normal(key, index, dtype, low, high):
    values = normal(key, index, dtype)
    for position in np.flatnonzero((values < low) | (values > high)):
        element = int(index[position])
        if low + high < 0:
            values[position] = -_redrawn(key, element, -high, -low)
        else:
            values[position] = _redrawn(key, element, low, high)
    return values


def integers(key, index, low, high):
    count, values = high - low, []
    for element, first, second in zip(
        index.tolist(), word(key, 2 * index), word(key, 2 * index + 1), strict=True
    ):
        attempt = 0
        while (product := (int(first) << 32 | int(second)) * count) % 2**64 < 2**64 % count:
            attempt += 1
            first, second = philox(key, element, attempt)[:2]
        values.append(low + (product >> 64))
    return np.array(values)


def _box_muller(u, turn, odd):
    return np.sqrt(-2 * np.log(u)) * np.where(odd, np.sin(2 * np.pi * turn), np.cos(2 * np.pi * turn))


def _wide_normal(words, odd):
    w0, w1, w2, w3 = np.moveaxis(words, -1, 0)
    return _box_muller(fraction(w0, w1) + 2.0**-53, (w2 + ((w3 >> 11) + 0.5) / 2**21) / 2**32, odd)


def _redrawn(key, element, low, high):
    peak = max(low, 0)
    for attempt in range(1, 257):
        words = philox(key, element, attempt)
        p, q = fraction(words[0], words[1]), fraction(words[2], words[3])
        if high**2 - peak**2 <= 4:
            z = low + p * (high - low)
            accepted = z**2 - peak**2 <= -2 * math.log(q + 2.0**-53)
        elif low >= 0.5:
            z = math.sqrt(low**2 - 2 * math.log(p + 2.0**-53))
            accepted = q * z <= low and z <= high
        else:
            z = float(_wide_normal(words, False))
            accepted = low <= z <= high
        if accepted:
            return z
    return peak
