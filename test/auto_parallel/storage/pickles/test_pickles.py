"""Pickles of arrays, read without running them."""

import argparse
import collections
import os
import pickle

import numpy as np
import pytest
from stored import assert_holds, counting, dump

from paddle_dtensor_ext import dtypes
from paddle_dtensor_ext.errors import CheckpointError
from paddle_dtensor_ext.storage import open_checkpoint
from paddle_dtensor_ext.storage.pickles import pickled


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_a_large_pickled_array_stays_in_the_file_until_it_is_read(tmp_path, monkeypatch, protocol):
    monkeypatch.setattr(pickled, "_TEXT_BLOCK_BYTES", 1001)
    array = np.random.default_rng(0).standard_normal((300, 500), "f4")
    dump(tmp_path / "model.pdmodel", collections.OrderedDict(c=array, f=array.T), protocol)
    counts, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: counts.append(preadv(*args)) or counts[-1])
    stored = open_checkpoint(tmp_path)
    assert sum(counts) < array.nbytes / 5
    assert_holds(stored, {"c": array, "f": array.T})
    for row in range(0, 300, 7):
        np.testing.assert_array_equal(stored["c"][row, row:].numpy(), array[row, row:])


@pytest.mark.parametrize("size", [3, 3000])
def test_bytes_that_python_2_pickled_as_strings_are_read(tmp_path, size):
    array = -counting(size)
    data, payload = pickle.dumps({"w": array}, 3), array.tobytes()
    opcodes = (
        (pickle.SHORT_BINBYTES, pickle.SHORT_BINSTRING, 1)
        if size == 3
        else (pickle.BINBYTES, pickle.BINSTRING, 4)
    )
    at = data.index(payload) - opcodes[2] - 1
    assert data[at : at + 1] == opcodes[0]
    (tmp_path / "w").write_bytes(data[:at] + opcodes[1] + data[at + 1 :])
    assert_holds(open_checkpoint(tmp_path / "w"), {"w": array})


@pytest.mark.parametrize("name", [name for name in dtypes.BY_NAME if name != "uint16"])
def test_every_dtype_is_read_from_a_pickle(tmp_path, name):
    # Among all the others, since a pickle shares what its arrays have in common.
    arrays = {key: counting(2, 2).astype(dtype) for key, dtype in dtypes.BY_NAME.items() if key != "uint16"}
    stored = open_checkpoint(dump(tmp_path / "all", arrays))
    assert set(stored) == set(arrays)
    assert_holds({name: stored[name]}, {name: arrays[name]})


def test_objects_beside_the_tensors_are_listed_and_not_read(tmp_path):
    state = {
        "w": counting(2),
        "args": argparse.Namespace(lr=1),
        "words": np.array(["a"]),
        "big": np.ones(1, ">f4"),
    }
    stored = open_checkpoint(dump(tmp_path / "w", state))
    assert_holds(stored, {"w": counting(2)})
    assert set(stored.skipped) == {"args", "words", "big"} and stored.skipped["args"] == "argparse.Namespace"


@pytest.mark.parametrize("name", ["posix.mkdir", "builtins.eval"])
def test_no_callable_that_a_pickle_names_is_run(tmp_path, name):
    class Call:
        def __init__(self, *call):
            self.call = call

        def __reduce__(self):
            return self.call

    made = str(tmp_path / "made")
    call = (
        Call(os.mkdir, (made,))
        if name == "posix.mkdir"
        else Call(eval, (f"open({made!r}, 'w')", {"data": counting(1)}))
    )
    with pytest.raises(CheckpointError, match=f"only by calling '{name}'"):
        open_checkpoint(dump(tmp_path / "w", {"w": call}))
    assert not os.path.exists(made)
