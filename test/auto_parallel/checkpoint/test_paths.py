"""A URL or a ~ never becomes a local folder of that name."""

import os
from pathlib import Path

import numpy as np
import pytest

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext import checkpoint

STATE = {"w": np.arange(2)}
CALLS = {
    "save": lambda path: checkpoint.save(STATE, path),
    "export": lambda path: checkpoint.export(STATE, path),
    "load": lambda path: checkpoint.load(STATE, path),
    "open": lambda path: checkpoint.open(path),
    "latest": lambda path: checkpoint.latest(path),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    "path",
    [
        "no-such-scheme://x",
        Path("s3://b/k"),
        "cache::memory://b",
        "out/s3://b/k",
        "~no-such-user/run",
        "out/~/run",
    ],
    ids=str,
)
def test_what_names_no_local_place_is_refused(tmp_path, monkeypatch, call, path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(dtx.DTensorError, match="is a URL|names no home folder"):
        CALLS[call](path)
    assert not os.listdir()


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    checkpoint.latest(tmp_path)  # The native module is found under the real home.
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    checkpoint.save(STATE, "~/run/step-1")
    checkpoint.export("~/run/step-1", Path("~/hub"))
    assert checkpoint.latest("~/run") == tmp_path / "home/run/step-1"
    assert checkpoint.open("~/hub")["w"].numpy().tolist() == [0, 1]
    assert os.listdir() == ["home"]


@pytest.mark.parametrize("name", ["s3:", "~"])
def test_a_folder_that_has_such_a_name_opens_by_its_full_path(tmp_path, name):
    checkpoint.save(STATE, tmp_path / "12:30")
    (tmp_path / "12:30").rename(tmp_path / name)
    assert checkpoint.open(tmp_path / name)["w"].numpy().tolist() == [0, 1]
