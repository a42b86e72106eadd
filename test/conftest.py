"""The option --ranks (see helpers/ranks.py), and the marks `on_ranks` (helpers/cases.py) and `forks`."""

import contextlib
import os
from unittest import mock

import cases
import numpy as np
import pytest
import ranks
from s3_server import bucket, server  # noqa: F401

from paddle_dtensor_ext import testing

_NO_CLOUD = {
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    "AWS_ACCESS_KEY_ID": "made-up",
    "AWS_SECRET_ACCESS_KEY": "made-up",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_MAX_ATTEMPTS": "2",
    "STORAGE_EMULATOR_HOST": "http://127.0.0.1:9",
    "FSSPEC_GS_TOKEN": "anon",
    "FSSPEC_GCS_TOKEN": "anon",
}


def pytest_addoption(parser):
    parser.addoption(
        "--ranks",
        choices=["clean", "fresh", "forked"],
        default="clean",
        help="clean: forks of a server that holds only imports (default); fresh: new interpreters, as on GPUs; "
        "forked: forks of the test process",
    )
    parser.addoption(
        "--layouts",
        type=int,
        help="run every call of the conformance suite on this many layouts, and not just the seeded sample",
    )


def pytest_configure(config):
    patch, stack = pytest.MonkeyPatch(), contextlib.ExitStack()
    config.add_cleanup(stack.close)
    stack.callback(patch.undo)
    # A URL in any test, by mistake too, must find no real account, host or metadata server.
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_"))]:
        patch.delenv(name)
    for name, value in _NO_CLOUD.items():
        patch.setenv(name, value)
    # Before the test files import the name.
    patch.setattr(testing, "run_ranks", stack.enter_context(ranks.runner(config.getoption("ranks"))))
    if config.getoption("ranks") == "fresh":
        patch.setattr("paddle_dtensor_ext.comm.startup.can_fork_ranks", lambda: False)


def pytest_make_parametrize_id(val):
    """Shapes, dtypes and the like appear in a case's name as themselves, not as a number."""
    if (
        isinstance(val, tuple | list | dict | slice | np.dtype)
        and len(text := str(val)) <= 40
        and " at 0x" not in text
    ):
        return text
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("forks"):
        from paddle_dtensor_ext.comm import startup

        if not startup.can_fork_ranks():
            pytest.skip("this tests forked ranks, and ranks cannot be forked here")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    __tracebackhide__ = True
    if not pyfuncitem.get_closest_marker("on_ranks"):
        return None
    cases.run_on_ranks(pyfuncitem)
    return True


@pytest.fixture
def on_each_rank():
    """Takes a function, which each rank that this test starts then calls first."""
    yield ranks.preparations.append
    ranks.preparations.clear()


@pytest.fixture
def patch_on_ranks(on_each_rank):
    """Like `monkeypatch.setattr`, but on the ranks that this test starts."""
    return lambda owner, name, value: on_each_rank(lambda: mock.patch.object(owner, name, value).start())
