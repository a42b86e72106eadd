"""The copy that GPUs make with Paddle's strided_copy kernel. The CPU has that kernel too, so it runs here."""

import random

import numpy as np
import pytest
from cases import naming
from support import dense, local

from paddle_dtensor_ext.layout import Box
from paddle_dtensor_ext.runtime import convert, devices, memory, native, streams


def enqueue_copy(target, target_start, source, source_start, shape):
    native.load().enqueue_copy(
        target, target_start, source, source_start, shape, streams.handle(devices.current())
    )


@pytest.mark.core
def test_a_box_of_any_dtype_and_alignment_is_copied_as_numpy_does():
    draw = random.Random(0)
    for case in range(500):
        shape = [draw.choice([1, 2, 3, 4, 8]) for _ in range(draw.randint(0, 5))]
        dtype = draw.choice(sorted(convert.DTYPE_CODES, key=str))
        boxes = [Box.at([draw.choice([0, 0, 1, 4]) for _ in shape], shape) for _ in range(2)]
        numbers = np.random.default_rng(case)
        into, values = (
            numbers.integers(0, 99, [stop + draw.choice([0, 0, 1]) for stop in box.stop]).astype(dtype)
            for box in boxes
        )
        with naming((dtype, boxes)):
            target = dense(into)
            enqueue_copy(target, boxes[0].start, dense(values), boxes[1].start, shape)
            into[boxes[0].view_index] = values[boxes[1].view_index]
            assert local(target).tobytes() == into.tobytes()


@pytest.mark.core
def test_views_with_an_offset_and_permuted_strides_are_read_and_written():
    values = np.arange(24, dtype="float32").reshape(2, 3, 4)
    target = dense(np.zeros((3, 4, 2), "float32"))
    source = dense(values).as_strided([4, 2], [1, 12], 16)
    assert memory.run_of(source, Box.whole([4, 2])) is None
    enqueue_copy(target.as_strided([4, 2], [2, 1], 32), (0, 0), source, (0, 0), (4, 2))
    assert local(target).tolist() == [[[0, 0]] * 4, values[:, 1].T.tolist(), [[0, 0]] * 4]


def test_a_box_past_the_end_is_refused():
    with pytest.raises(IndexError):
        enqueue_copy(dense([1, 2]), (1,), dense([1, 2]), (0,), (2,))
