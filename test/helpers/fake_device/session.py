"""The pytest plug-in that makes the fake device the current one, in the test process and on every rank.

    PYTHONPATH=test/helpers python -m pytest -p fake_device.session TEST_FILE

`--transport staged` takes the path of custom devices instead of NCCL's. The device has no kernels, so Paddle's
operators fall back to the CPU, where a few crash on DistTensors.
"""

import os

import pytest

from . import library, path

os.environ["CUSTOM_DEVICE_ROOT"] = str(path().parent)
# A rank drops its parent's host buffers, so no copy from them may be left for it to run.
os.register_at_fork(before=library().drain)


def pytest_addoption(parser):
    parser.addoption("--transport", choices=["nccl", "staged"], default="nccl")


@pytest.fixture(autouse=True)
def on_fake_device(request, on_each_rank):
    over_nccl = request.config.getoption("transport") == "nccl"
    _use_device(over_nccl)
    on_each_rank(lambda: _use_device(over_nccl))


def _use_device(over_nccl):
    import paddle

    from . import strict_nccl

    paddle.set_device("fake:0")
    if over_nccl:
        strict_nccl.install(lambda device: not device.is_host)
