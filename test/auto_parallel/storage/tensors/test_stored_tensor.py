"""Lazy views and partial reads, against NumPy."""

import math
import os
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cases import naming

from paddle_dtensor_ext import dtypes
from paddle_dtensor_ext.errors import CheckpointError, DTensorError
from paddle_dtensor_ext.layout import Box
from paddle_dtensor_ext.storage import concat, files
from paddle_dtensor_ext.storage.files import DataFile
from paddle_dtensor_ext.storage.hashing import BlockHasher
from paddle_dtensor_ext.storage.tensors import base, file_tensor
from paddle_dtensor_ext.storage.tensors.file_tensor import FileTensor, as_bytes
from paddle_dtensor_ext.storage.tensors.pieces import PiecedTensor, Tiling

ODD_OFFSET = 3


def store(path, array, block_bytes=None):
    path.write_bytes(bytes(ODD_OFFSET) + array.tobytes())
    hashes = None
    if block_bytes:
        hasher = BlockHasher(block_bytes)
        hasher.update(as_bytes(array))
        hashes = hasher.finish()
    return FileTensor(DataFile(path), ODD_OFFSET, array.shape, array.dtype, "w", hashes)


def counting(*shape):
    return np.arange(math.prod(shape), dtype=np.float32).reshape(shape)


def random_box(rng, shape):
    ends = [sorted(rng.sample(range(n + 1), 2)) if n and rng.random() < 0.6 else (0, n) for n in shape]
    return Box(tuple(low for low, _ in ends), tuple(high for _, high in ends))


def random_view(rng, stored, array):
    kind = rng.choice(["index", "transpose", "reshape", "concat"])
    if kind == "index":
        index = []
        for size, whole in zip(array.shape, random_box(rng, array.shape).slices, strict=True):
            stepped = slice(rng.choice([None, 1, -2]), None, rng.choice([2, 3, -1, -2]))
            index.append(rng.choice([whole, whole, stepped, rng.randrange(-size, size) if size else whole]))
        index.insert(rng.randint(0, len(index)), rng.choice([None, ...]))
        return stored[tuple(index)], np.asarray(array[tuple(index)])
    if kind == "transpose":
        order = rng.sample(range(array.ndim), array.ndim)
        return stored.transpose(order), array.transpose(order)
    if kind == "reshape" and array.size:
        shape = []
        for _ in range(rng.randint(0, 3)):
            left = array.size // math.prod(shape)
            shape.append(rng.choice([n for n in range(1, left + 1) if left % n == 0]))
        shape.insert(rng.randint(0, len(shape)), -1)
        return stored.reshape(*shape), array.reshape(shape)
    if array.ndim:
        axis = rng.randrange(-array.ndim, array.ndim)
        return concat([stored, stored[::-1]], axis), np.concatenate([array, array[::-1]], axis)
    return stored, array


@pytest.mark.parametrize("seed", range(4))
def test_any_box_of_any_chain_of_views_equals_numpy(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    for case in range(250):
        monkeypatch.setattr(file_tensor, "WINDOW_BYTES", rng.choice([8, 50, 256, 4096]))
        monkeypatch.setattr(file_tensor, "MAX_GAP_BYTES", rng.choice([0, 16, 4096]))
        monkeypatch.setattr(file_tensor, "MIN_SCATTER_BYTES", rng.choice([1, 1024]))
        monkeypatch.setattr(file_tensor, "_MIN_SCATTER_ROWS", 1)
        monkeypatch.setattr(base, "VIEW_BUFFER_BYTES", rng.choice([64, 4096]))
        with naming(f"{case} of seed {seed}"):
            array = counting(*(rng.choice([1, 2, 3, 4, 6]) for _ in range(rng.randint(0, 4))))
            stored = store(tmp_path / str(case), array, rng.choice([None, 7, 32, 100, 4096]))
            for _ in range(rng.randint(0, 4)):
                stored, array = random_view(rng, stored, array)
            assert stored.shape == array.shape
            np.testing.assert_array_equal(stored.numpy(), array)
            box = random_box(rng, array.shape)
            out = np.full(box.shape, -1, rng.choice([np.float32, np.float64]), order=rng.choice("CF"))
            stored.read_into(box, out)
            np.testing.assert_array_equal(out, array[box.slices])
            assert len(stored.files(box)) == bool(box.size)


@pytest.mark.parametrize("block_bytes", [None, 512 << 10])
def test_columns_and_transposes_of_a_large_tensor_are_right_until_its_file_shrinks(tmp_path, block_bytes):
    array = counting(1300, 1024)
    stored = store(tmp_path / "w", array, block_bytes)
    np.testing.assert_array_equal(stored[:, 700:].numpy(), array[:, 700:])
    np.testing.assert_array_equal(stored[::-1, :512].numpy(), array[::-1, :512])
    np.testing.assert_array_equal(stored.T[100:].numpy(), array.T[100:])
    np.testing.assert_array_equal(
        concat([stored, stored[:, 9:]], 1).numpy(), np.hstack([array, array[:, 9:]])
    )
    os.truncate(tmp_path / "w", 3 << 20)
    with pytest.raises(CheckpointError, match="truncated"):
        stored[:, 700:].numpy()


FLOATS = [dtype for dtype in dtypes.BY_NAME.values() if dtypes.is_float(dtype)]


@pytest.mark.parametrize("target", FLOATS)
@pytest.mark.parametrize("source", FLOATS)
def test_floats_are_cast_between_all_types(tmp_path, source, target):
    out = np.zeros(2, target)
    store(tmp_path / "w", np.array([1.5, -2], source)).read_into(Box.whole([2]), out)
    assert out.astype(float).tolist() == [1.5, -2]


def test_nothing_but_floats_is_cast(tmp_path):
    with pytest.raises(DTensorError, match="float32 is stored.*int32"):
        store(tmp_path / "w", counting(2)).read_into(Box.whole([2]), np.zeros(2, np.int32))


@pytest.mark.parametrize("index", [np.s_[:], np.s_[33], np.s_[:, 60:], np.s_[32, 1:3]])
def test_a_flipped_byte_fails_every_read_of_its_block_and_no_other(tmp_path, index):
    array = counting(64, 64)
    stored = store(tmp_path / "w", array, block_bytes=1024)
    with open(tmp_path / "w", "r+b") as file:
        file.seek(ODD_OFFSET + 8 * 1024)
        file.write(b"\x01")
    with pytest.raises(CheckpointError, match="w is damaged.*fails its hash"):
        stored[index].numpy()
    np.testing.assert_array_equal(stored[36:, 5:].numpy(), array[36:, 5:])
    stored.read_into(Box.whole(array.shape), np.empty_like(array), verify=False)


@pytest.mark.parametrize("block_bytes", [None, 4096])
@pytest.mark.parametrize(
    "take",
    [lambda w: w[4:8], lambda w: w[:, 4096:8192], lambda w: w.T[:, 3], lambda w: w.reshape(4, 4, -1)[2]],
    ids=["rows", "columns", "transposed", "reshaped"],
)
def test_a_read_takes_little_more_than_its_box_from_the_file(tmp_path, monkeypatch, block_bytes, take):
    stored = store(tmp_path / "w", counting(16, 65536), block_bytes)
    counts, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: counts.append(preadv(*args)) or counts[-1])
    view = take(stored)
    counts.clear()
    view.numpy()
    assert sum(counts) == view.nbytes


@pytest.mark.parametrize(("data", "message"), [(b"short", "truncated"), (bytes(19), "was changed")])
def test_a_file_that_is_rewritten_after_opening_is_refused(tmp_path, data, message):
    stored = store(tmp_path / "w", counting(4))
    os.utime(tmp_path / "w", (1, 1))
    stored.numpy()
    (tmp_path / "w").write_bytes(data)
    with pytest.raises(CheckpointError, match=message):
        stored.numpy()


def test_many_files_are_read_by_many_threads_through_few_descriptors(tmp_path):
    before = len(os.listdir("/proc/self/fd"))
    joined = concat([store(tmp_path / str(n), counting(1, 4) + 4 * n) for n in range(300)])
    with ThreadPoolExecutor(3) as pool:
        for result in pool.map(lambda whole: whole[:, 1:].numpy(), [joined] * 3):
            np.testing.assert_array_equal(result, counting(300, 4)[:, 1:])
    assert len(os.listdir("/proc/self/fd")) <= before + files.MAX_OPEN_FILES
    del joined
    assert len(os.listdir("/proc/self/fd")) <= before


def test_only_the_pieces_under_a_box_are_asked_for_and_checked(tmp_path):
    tiling = Tiling((1024,), Box.whole([1024]).split(0, [1] * 1024))
    asked = []

    def piece(number):
        asked.append(number)
        return FileTensor(DataFile(tmp_path / str(number), size=4), 0, (1,), np.dtype("f4"), "w")

    (file,) = PiecedTensor(tiling, np.dtype("f4"), piece)[500:].files(Box((2,), (3,)))
    assert asked == [502]
    with pytest.raises(CheckpointError, match="502 is missing"):
        file.check()
    (tmp_path / "502").write_bytes(b"abc")
    with pytest.raises(CheckpointError, match="truncated, with 3 bytes instead of 4"):
        file.check()


def test_a_tiling_is_accepted_exactly_when_it_holds_each_element_once():
    rng = random.Random(0)
    accepted = 0
    for _ in range(2000):
        boxes = [random_box(rng, (2, 3)) for _ in range(rng.randint(1, 3))]
        counts = np.zeros((2, 3))
        for box in boxes:
            counts[box.slices] += 1
        with naming(boxes):
            if (counts == 1).all():
                accepted += Tiling((2, 3), boxes).shape == (2, 3)
            else:
                with pytest.raises(CheckpointError, match="overlap|incomplete"):
                    Tiling((2, 3), boxes)
    assert accepted > 50


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda w: w[2], "out of range for dim 0"),
        (lambda w: w[0, 0, 0], "does not fit"),
        (lambda w: w[[0, 1]], "checkpoint.concat"),
        (lambda w: w[True], "takes integers"),
        (lambda w: w[::0], "non-zero step"),
        (lambda w: w.transpose(0, 0), "each of the tensor's 2 dims once"),
        (lambda w: w.reshape(4, -1), "do not fill"),
        (lambda w: w.reshape(-2, -3), "do not fill"),
        (lambda w: w.reshape(1.5), "takes integers"),
        (lambda w: concat([w, w.T]), "dim 0 only"),
        (lambda w: concat([w], 2), "not a dim"),
        (lambda w: concat(w), "a list of one or more"),
        (lambda w: w.read_into(Box.whole([3, 3]), counting(3, 3)), "lies outside"),
        (lambda w: w.read_into(Box.whole([2, 3]), counting(3, 2)), "writable array of shape"),
    ],
)
def test_a_bad_view_is_refused_with_its_cause(tmp_path, mistake, message):
    with pytest.raises(DTensorError, match=message):
        mistake(store(tmp_path / "w", counting(2, 3)))
