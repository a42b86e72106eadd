"""The pytest plug-in that makes the fake device the current one, in the test process and on every rank."""

import os

import pytest

from . import library, path

os.environ["CUSTOM_DEVICE_ROOT"] = str(path().parent)
# A rank drops its parent's host buffers, so no copy from them may be left for it to run.
os.register_at_fork(before=library().drain)


def pytest_addoption(parser):
    parser.addoption("--transport", choices=["nccl", "staged"], default="nccl")


@pytest.fixture(autouse=True)
def on_fake_device(request, monkeypatch):
    import paddle

    from paddle_dtensor_ext.comm import startup

    from . import strict_nccl

    join_job = startup.join_job

    def join_job_on_device():
        join_job()
        paddle.set_device("fake:0")

    monkeypatch.setattr(startup, "join_job", join_job_on_device)
    paddle.set_device("fake:0")
    if request.config.getoption("transport") == "nccl":
        strict_nccl.install(monkeypatch, lambda device: not device.is_host)
