"""dtensor_from_callback on real ranks."""

import numpy as np
import paddle
import pytest
from support import R, S, local, mesh_of, whole

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext.runtime import world
from paddle_dtensor_ext.testing import run_ranks

VALUES = np.arange(35, dtype="float32").reshape(5, 7)


@pytest.mark.core
def test_a_callback_is_asked_once_for_this_ranks_box_and_its_result_is_copied():
    def check():
        asked, source = [], VALUES.copy()

        def read(slices):
            asked.append(slices)
            return source[slices]

        made = dtx.dtensor_from_callback(read, [5, 7], mesh_of(2, 2), [S(1), S(0)])
        source[:] = 0
        assert asked == [
            ([slice(0, 3), slice(3, 5)][world.rank() % 2], [slice(0, 4), slice(4, 7)][world.rank() // 2])
        ]
        np.testing.assert_array_equal(whole(made), VALUES)
        # The last rank's box is empty.
        made = dtx.dtensor_from_callback(lambda box: np.arange(3)[box], [3], mesh_of(), [S(0)])
        assert whole(made).tolist() == [0, 1, 2]
        halves = paddle.to_tensor(VALUES.T).astype("bfloat16").t()
        made = dtx.dtensor_from_callback(lambda box: halves[box], [5, 7], mesh_of(), [S(1)], dtype="bfloat16")
        np.testing.assert_array_equal(whole(made).astype("float32"), VALUES)
        assert local(dtx.dtensor_from_callback(lambda box: np.array(2.5)[box], [], mesh_of(), [])) == 2.5

    run_ranks(check, 4)


@pytest.mark.parametrize(
    ("callback", "options", "message"),
    [
        (lambda _: VALUES[:3], {}, r"shape \[3, 7\] for the box \[3:5, 0:7\].*rank 1"),
        (
            lambda box: VALUES[box].astype(["float32", "int32"][world.rank()]),
            {},
            "float32 on rank 0, but int32",
        ),
        (lambda box: VALUES[box], {"dtype": "float64"}, "returned float32, but dtype is float64"),
        (lambda box: {0: VALUES}[world.rank()][box], {}, "KeyError.*rank 1"),
        (lambda _: None, {}, "NoneType"),
        (lambda _: dtx.shard_tensor(VALUES, mesh_of(), []), {}, "returned a DistTensor"),
        (VALUES, {}, "Pass a function"),
    ],
)
@pytest.mark.on_ranks
def test_a_callbacks_wrong_shape_dtype_or_error_is_raised_on_every_rank(callback, options, message):
    with pytest.raises(dtx.DTensorError, match=f"^dtensor_from_callback: .*{message}"):
        dtx.dtensor_from_callback(callback, [5, 7], mesh_of(), [S(0)], **options)


def test_a_check_finds_callbacks_whose_replicas_differ():
    def check():
        with pytest.raises(dtx.DTensorError, match="differs between rank 0 and rank 1"):
            dtx.dtensor_from_callback(lambda _: VALUES + world.rank(), [5, 7], mesh_of(), [R()])

    run_ranks(check, 2, env={"PADDLE_DTENSOR_CHECK": "1"})
