"""Which environment the Makefile picks, by what nvidia-smi says."""

import os
import subprocess

import pytest
from paths import ROOT


@pytest.mark.parametrize(
    ("listing", "arguments", "environment"),
    [
        ("0\n1", ["test"], ".venv-gpu"),
        ("0\n1", ["test", "DEVICE=cpu"], ".venv"),
        ("0\n1", ["demo"], ".venv"),
        ("0", ["test"], ".venv"),
        ("0", ["demo", "DEVICE=gpu"], ".venv-gpu"),
        ("NVIDIA-SMI has failed", ["test"], ".venv"),
    ],
)
def test_only_the_tests_take_the_gpu_wheel_unasked_and_only_with_two_gpus(
    tmp_path, listing, arguments, environment
):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{listing}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    commands = subprocess.check_output(
        ["make", "--dry-run", *arguments],
        cwd=ROOT,
        env={"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"},
        text=True,
    )
    assert commands.splitlines()[-1].startswith(f"{environment}/bin/python")
