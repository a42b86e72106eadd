import contextlib
import io
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import paddle
import paddle.distributed as dist
import pytest

from paddle_dtensor_ext import checkpoint
from paddle_dtensor_ext.cli import main
from paddle_dtensor_ext.comm.transport import current_transport
from paddle_dtensor_ext.runtime import build, memory, native, version
from paddle_dtensor_ext.testing import run_ranks

CHECKS = [
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "permute",
    "reshard",
    "random bits",
    "checkpoint",
    "operators",
    "dropout",
    "training",
    "resume",
]


@pytest.fixture(autouse=True)
def built():
    native.load()


@pytest.mark.core
def test_build_prints_the_module_and_doctor_finds_nothing_missing(capsys):
    assert main(["build"]) == 0
    assert Path(capsys.readouterr().out.strip()).is_file()
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    for fact in (version.describe(), build.find_compiler(), str(build.cache_folder()), "Nothing is missing"):
        assert fact in report


def test_doctor_names_a_missing_compiler_and_a_cache_that_cannot_be_made(capsys, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CXX", str(tmp_path / "no-compiler"))
    monkeypatch.setenv("PADDLE_DTENSOR_CACHE", str(tmp_path / "file" / "cache"))
    assert main(["doctor"]) == 1
    missing = [line for line in capsys.readouterr().out.splitlines() if line.startswith("missing:")]
    assert len(missing) == 2 and "set CXX" in missing[0] and "set PADDLE_DTENSOR_CACHE" in missing[1]


@pytest.mark.parametrize(("command", "code"), [("doctor", 1), ("build", 2)])
def test_without_paddle_the_commands_say_what_to_install(command, code):
    script = (
        "import sys; sys.modules['paddle'] = None; from paddle_dtensor_ext.cli import main; sys.exit(main())"
    )
    root = Path(build.__file__).parents[2]
    result = subprocess.run([sys.executable, "-c", script, command], capture_output=True, text=True, cwd=root)
    assert result.returncode == code
    assert 'pip install "paddle-dtensor-ext[cpu]"' in result.stdout + result.stderr
    assert "Traceback" not in result.stderr


def doctor_in(folder):
    os.chdir(folder)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        code = main(["doctor"])
    lines = (line.partition(":") for line in output.getvalue().splitlines())
    return code, {subject: finding.strip() for subject, _, finding in lines if subject in CHECKS}


@pytest.mark.core
def test_doctor_on_ranks_tries_the_job_and_leaves_nothing_behind(tmp_path):
    for code, findings in run_ranks(doctor_in, 3, args=[tmp_path]):
        assert {name: finding.split(",")[0] for name, finding in findings.items()} == dict.fromkeys(
            CHECKS, "ok"
        )
        assert code == 0
    assert not list(tmp_path.iterdir())


def test_doctor_reports_wrong_values_and_an_unshared_folder_on_every_rank(tmp_path):
    def worker():
        transport = type(current_transport())
        all_reduce = transport.all_reduce
        if dist.get_rank() == 1:
            transport.all_reduce = lambda *args: memory.fill(all_reduce(*args), 0)
        folder = tmp_path / str(dist.get_rank())
        folder.mkdir()
        return doctor_in(folder)

    for code, findings in run_ranks(worker):
        assert code == 1
        failed = [name for name in CHECKS if "FAILED" in findings[name]]
        assert failed == ["all_reduce", "checkpoint", "operators", "training", "resume"]
        assert "wrong values" in findings["all_reduce"] and "rank 1" in findings["all_reduce"]
        assert "share" in findings["checkpoint"]


def test_doctor_finds_a_mask_that_follows_the_mesh_and_a_load_that_forgets_the_optimizer(tmp_path):
    def worker():
        dropout, load = paddle.nn.functional.dropout, checkpoint.load
        paddle.nn.functional.dropout = lambda x, p: dropout(
            x, p if len(x.process_mesh.process_ids) == 1 else 0.4
        )
        checkpoint.load = lambda state, folder: load(dict([next(iter(state.items()))]), folder)
        return doctor_in(tmp_path)

    for code, findings in run_ranks(worker):
        assert code == 1 and [name for name in CHECKS if "FAILED" in findings[name]] == ["dropout", "resume"]
        assert "differs from dense" in findings["resume"]


@pytest.mark.parametrize(
    ("cuda", "architectures", "visible", "missing"),
    [
        (
            "11.8",
            (61, 70, 75, 80, 86),
            "0,1",
            "NVIDIA H200 (compute capability 9.0): this wheel has code for 6.1,",
        ),
        ("11.8", (61, 70, 75, 80, 86), "GPU-b", "NVIDIA H200"),
        ("11.8", (61, 70, 75, 80, 86), "0", None),
        ("12.6", (80, 90), "0,1", None),
        ("12.6", (), "0,1", None),
        ("13.0", (80, 90), "1", "a driver for CUDA 13.0"),
        ("", (), "0,1", None),
    ],
)
def test_doctor_names_a_wheel_that_does_not_fit_the_card(
    capsys, monkeypatch, tmp_path, cuda, architectures, visible, missing
):
    (tmp_path / "nvidia-smi").write_text(
        "#!/bin/sh\n"
        '[ $# = 0 ] && echo "| NVIDIA-SMI 560.35.03   Driver Version: 560.35.03   CUDA Version: 12.6 |" && exit\n'
        'printf "0, GPU-a1, NVIDIA L4, 8.9\\n1, GPU-b2, NVIDIA H200, 9.0\\n"\n'
    )
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(build, "module_path", mock.Mock(return_value=build.module_path()))
    monkeypatch.setattr(version, "CUDA", cuda)
    monkeypatch.setattr(version, "gpu_architectures", lambda: architectures)
    assert main(["doctor"]) == bool(missing)
    report = capsys.readouterr().out
    found = [line for line in report.splitlines() if line.startswith("missing:")]
    assert [missing in line and "installation guide" in line for line in found] == [True] * bool(missing)
    assert cuda or "advice:" in report


@pytest.mark.core
def test_a_gpu_wheel_tells_which_cards_it_has_code_for():
    assert bool(version.gpu_architectures()) == bool(version.CUDA)
