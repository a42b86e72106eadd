"""What the tests of pickled files share."""

import math
import pickle

import numpy as np


def counting(*shape):
    return np.arange(math.prod(shape), dtype=np.float32).reshape(shape)


def assert_holds(stored, expected):
    assert set(stored) == set(expected)
    for key, array in expected.items():
        np.testing.assert_array_equal(stored[key].numpy(), array, strict=True)
        inner = tuple(slice(1, None) for _ in array.shape)
        np.testing.assert_array_equal(stored[key][inner].numpy(), array[inner])


def dump(path, value, protocol=4):
    path.write_bytes(pickle.dumps(value, protocol))
    return path
