"""A stand-in for a GPU (plugin.cc) and one for Paddle's NCCL groups (strict_nccl.py).

Paddle finds devices only as it starts, so tests get them in a pytest of their own, which can run any test file:

    PYTHONPATH=test/helpers python -m pytest -p fake_device.session --transport nccl test/auto_parallel/eager
"""

import ctypes
import functools
import importlib.util
import os
import subprocess
import tempfile
from pathlib import Path


class Counters(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in ("waits", "uploaded", "downloaded", "largest_transfer", "most_uploads_in_flight")
    )


@functools.cache
def _compiled():
    folder = tempfile.TemporaryDirectory(prefix="fake-device-")
    include = Path(importlib.util.find_spec("paddle").origin).with_name("include")
    source, target = Path(__file__).with_name("plugin.cc"), Path(folder.name, "libfake.so")
    compiler = os.environ.get("CXX", "c++").split()
    if "cuda_graph_launch" in (include / "paddle/phi/backends/device_ext.h").read_text():
        compiler.append("-DWITH_GRAPHS")
    subprocess.run(
        [*compiler, "-std=c++17", "-shared", "-fPIC", f"-I{include}", source, "-o", target], check=True
    )
    return folder


def path():
    """The plug-in, compiled on first use. Processes that start later load the same file."""
    if "FAKE_DEVICE_FOLDER" not in os.environ:
        os.environ["FAKE_DEVICE_FOLDER"] = _compiled().name
    return Path(os.environ["FAKE_DEVICE_FOLDER"], "libfake.so")


@functools.cache
def library():
    loaded = ctypes.CDLL(str(path()))
    loaded.reach.argtypes, loaded.reach.restype = [ctypes.c_void_p], ctypes.c_void_p
    return loaded


def counters():
    """The device's live counters."""
    return Counters.in_dll(library(), "counters")


def reset_counters():
    ctypes.memset(ctypes.addressof(counters()), 0, ctypes.sizeof(Counters))


def free_bytes():
    """What the driver says is free, as a value that a test can set."""
    return ctypes.c_size_t.in_dll(library(), "free_bytes")
