"""What conftest.py promises the other tests."""

import os
import re
import subprocess
import sys

import paths
import pytest
from cases import naming
from support import S

from paddle_dtensor_ext.testing import run_ranks

SAMPLE = """
import os
import paddle.distributed as dist
import pytest

seen = []

@pytest.mark.parametrize(
    "case", ["first", "raises", "next", pytest.param("skipped", marks=pytest.mark.skip), "shares", "dies", "last"]
)
@pytest.mark.on_ranks
def test_it(case):
    seen.append(case)
    assert case != "shares" or seen == ["next", "shares"]
    assert (case, dist.get_rank()) != ("raises", 1)
    if (case, dist.get_rank()) == ("dies", 1):
        os._exit(3)
    dist.barrier()
"""


@pytest.fixture
def unforked(request):
    if request.config.getoption("ranks") == "forked":
        pytest.skip("--ranks=forked lets ranks inherit")


def test_ranks_inherit_no_patch(unforked, monkeypatch):
    def is_patched():
        return paths.ROOT is None

    monkeypatch.setattr(paths, "ROOT", None)
    assert run_ranks(is_patched, 1) == [False]


def test_paddles_objects_may_not_travel_to_the_ranks(unforked):
    with pytest.raises(TypeError, match="a Shard would travel"):
        run_ranks(print, args=[S(0)])


def test_a_failure_among_drawn_cases_names_its_case():
    with pytest.raises(AssertionError, match="in the case 7: division by zero"), naming(7):
        print(1 / 0)


def test_cases_share_a_run_and_only_those_that_fail_are_blamed(tmp_path):
    (tmp_path / "test_sample.py").write_text(SAMPLE)
    folders = os.pathsep.join(str(paths.ROOT / name) for name in (".", "test", "test/helpers"))
    command = [sys.executable, "-m", "pytest", "-p", "conftest", "-v"]
    environment = {**os.environ, "PYTHONPATH": folders}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
    assert dict(re.findall(r"test_it\[(\w+)\] ([A-Z]+)", done.stdout)) == {
        **dict.fromkeys(["first", "next", "shares", "last"], "PASSED"),
        **dict.fromkeys(["raises", "dies"], "FAILED"),
        "skipped": "SKIPPED",
    }, done.stdout + done.stderr
    assert "assert ('raises', 1) != ('raises', 1)" in done.stdout
