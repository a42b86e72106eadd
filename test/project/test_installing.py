"""The tools that install the package elsewhere: as users do, and beside each Paddle build."""

import subprocess
import sys

import pytest
from packaging.requirements import Requirement
from paths import TOOLS

from paddle_dtensor_ext.runtime import version
from tools import matrix

SAMPLE = """
import pytest
def test_passes(): pass
def test_fails(): assert False
@pytest.mark.parametrize("number", range(2))
def test_skips(number): pytest.skip("this Paddle has no wings")
"""


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_the_example_runs_in_a_new_environment(way):
    if not (TOOLS.parent / ".git").exists():
        pytest.skip("this is not a git checkout")
    subprocess.run([sys.executable, TOOLS / "check_install.py", way], check=True)


def test_the_matrix_covers_the_versions_that_get_no_warning():
    assert {build.removeprefix("gpu-") for build in matrix.SUPPORTED} == set(version.TESTED)


def test_the_matrix_reports_each_failure_and_each_reason_to_skip(tmp_path):
    (tmp_path / "test_some.py").write_text(SAMPLE)
    (tmp_path / "test_none.py").write_text("import pytest; pytest.skip('no PIR', allow_module_level=True)")
    subprocess.run(
        [sys.executable, "-m", "pytest", "--junitxml=report.xml"], cwd=tmp_path, capture_output=True
    )
    assert matrix.read_report(tmp_path / "report.xml") == (
        "1 passed, 3 skipped, 1 failed",
        ("failed: test_some::test_fails", "skipped 2: this Paddle has no wings", "skipped 1: no PIR"),
    )


def test_the_gpu_extra_cannot_take_the_old_wheel():
    extras = matrix.tomllib.loads((TOOLS.parent / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    wheel = Requirement(extras["gpu"][0])
    assert wheel.name == "paddlepaddle-gpu" and list(wheel.specifier.filter(["2.6.2", "3.3.1"])) == ["3.3.1"]
