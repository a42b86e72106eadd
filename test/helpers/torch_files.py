"""What the tests of PyTorch's files share. PyTorch itself runs only in `torch_writer.py`'s process."""

import importlib.util
import pickle
import random
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from paths import TOOLS

from paddle_dtensor_ext import dtypes
from paddle_dtensor_ext.storage.files import DataFile


def written(tmp_path_factory, *groups):
    if importlib.util.find_spec("torch") is None:
        pytest.skip("PyTorch, which writes the files, is not installed")
    folder = tmp_path_factory.mktemp("torch")
    writer = Path(__file__).with_name("torch_writer.py")
    subprocess.run([sys.executable, writer, folder, *groups], check=True, timeout=300)
    return folder


def expected_of(path):
    return {
        key: np.frombuffer(data, dtypes.BY_NAME[dtype]).reshape(shape)
        for key, (dtype, shape, data) in pickle.loads(Path(f"{path}.expected").read_bytes()).items()
    }


def assert_same_bits(stored, expected):
    """Of each whole tensor, and of some boxes."""
    assert set(stored) == set(expected)
    rng = random.Random(0)
    for key, array in expected.items():
        boxes = [[sorted(rng.choices(range(size + 1), k=2)) for size in array.shape] for _ in range(6)]
        for index in [..., *((*(slice(*ends) for ends in box), ...) for box in boxes)]:
            found, wanted = stored[key][index].numpy(), array[index]
            assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape), key
            assert found.tobytes() == wanted.tobytes(), (key, index)


def record_reads(monkeypatch):
    """A list that gets the file's name and the length of every read."""
    reads, read_into = [], DataFile.read_into

    def recording(file, offset, target):
        reads.append((Path(file.path).name, len(target)))
        read_into(file, offset, target)

    monkeypatch.setattr(DataFile, "read_into", recording)
    return reads


def fuzzed(samples, cases):
    return runpy.run_path(str(TOOLS / "fuzz_formats.py"))["fuzz"](samples, cases, seed=0)
