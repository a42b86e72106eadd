"""Two launchers with --nnodes 2, as on two machines, but both on 127.0.0.1."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys

import pytest
from paths import ROOT

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext.runtime import native

HOST = "127.0.0.1"


def launch_on_two_nodes(folder, *command):
    """What each node's rank printed."""
    native.load()
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        master = f"{HOST}:{probe.getsockname()[1]}"
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment |= {"PADDLE_DISTRI_BACKEND": "gloo", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    environment |= {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT), "POD_IP": HOST}
    launchers, logs = [], [folder / f"node{node}" for node in range(2)]
    try:
        for node, log in enumerate(logs):
            options = [
                "--nnodes",
                "2",
                "--rank",
                node,
                "--nproc_per_node",
                "1",
                "--master",
                master,
                "--host",
                HOST,
            ]
            arguments = [
                sys.executable,
                "-m",
                "paddle.distributed.launch",
                *options,
                "--log_dir",
                log,
                *command,
            ]
            with log.with_suffix(".txt").open("w") as output:
                launchers.append(
                    subprocess.Popen(
                        list(map(str, arguments)),
                        env=environment,
                        cwd=folder,
                        stdout=output,
                        stderr=output,
                        start_new_session=True,
                    )
                )
        for launcher, log in zip(launchers, logs, strict=True):
            with contextlib.suppress(subprocess.TimeoutExpired):
                launcher.wait(150)
            assert launcher.returncode == 0, log.with_suffix(".txt").read_text()
    finally:
        for launcher in launchers:
            end(launcher)
    return [(log / "workerlog.0").read_text() for log in logs]


def end(launcher):
    launcher.terminate()  # It ends its ranks, which lead sessions of their own.
    try:
        launcher.wait(20)
    except subprocess.TimeoutExpired:
        os.killpg(launcher.pid, signal.SIGKILL)
        launcher.wait()


@pytest.mark.slow
def test_the_example_trains_like_the_dense_model_and_saves_across_two_nodes(tmp_path):
    example = ROOT / "examples" / "gpt2" / "run.py"
    printed, _ = launch_on_two_nodes(tmp_path, example, "--steps", "2", "--save", tmp_path / "saved")
    assert "on a 1 x 2 (data x tensor) mesh" in printed and "rank 1 holds" in printed
    losses = re.findall(r"step \d  loss ([\d.]+)  \(dense: ([\d.]+)\)", printed)
    assert len(losses) == 2 and all(abs(float(ours) - float(dense)) < 1e-4 for ours, dense in losses)
    assert any(key.startswith("optimizer.") for key in dtx.checkpoint.open(tmp_path / "saved"))
