"""Folders that torch.distributed.checkpoint wrote from four real ranks."""

import os
import pickle
import shutil

import numpy as np
import pytest
from support import S, local, mesh_of, sharded, whole
from torch_files import assert_same_bits, expected_of, fuzzed, record_reads, written

from paddle_dtensor_ext import checkpoint
from paddle_dtensor_ext.errors import CheckpointError
from paddle_dtensor_ext.storage import open_checkpoint
from paddle_dtensor_ext.testing import run_ranks


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return written(tmp_path_factory, "dcp")


@pytest.mark.parametrize("path", ["dcp", "dcp/.metadata", "dcp/__2_0.distcp", "dcp_file_per_piece"])
def test_the_ranks_pieces_open_as_whole_tensors(files, path):
    assert_same_bits(open_checkpoint(files / path), expected_of(files / path.partition("/")[0]))


def test_entries_that_are_no_tensors_are_plain_values_or_skipped(files):
    stored = open_checkpoint(files / "dcp")
    values = stored.plain_values
    assert (values["step"], values["notes.a.b"], values["notes.3"]) == (7, "text", [1, 2])
    assert values["optimizer.param_groups.0.betas"] == (0.9, 0.999)
    assert stored.value_paths["notes.a.b"] == ("notes", "a.b")
    assert set(stored.skipped) == {"folder", "e8m0"} and stored.unread_tensors == ["e8m0"]


def test_a_dtensor_in_one_ranks_torch_save_does_not_pass_for_the_whole(files):
    stored = open_checkpoint(files / "one_rank.pt")
    assert list(stored) == ["w"] and stored.unread_tensors == ["piece"]
    assert "DTensor" in stored.skipped["piece"]


def test_a_piece_is_touched_only_when_a_read_meets_it(files, monkeypatch):
    reads = record_reads(monkeypatch)
    stored = open_checkpoint(files / "dcp")
    data_files = [name for name, _ in reads if name != ".metadata"]
    assert len(data_files) == len(set(data_files))  # One read each, for all of its plain values.
    reads.clear()
    stored["model.blocks"][3:, 4:].numpy()
    assert {name for name, _ in reads} == {"__3_0.distcp"} and len(reads) <= 2


def test_a_load_fills_another_layout(files):
    path = files / "dcp_small"
    expected = expected_of(path)["model.blocks"]

    def check():
        state = {"model.blocks": sharded(np.zeros((5, 7)), mesh_of(), S(1)), "step": 0}
        assert not checkpoint.load(state, path).missing
        assert local(state["model.blocks"]).shape[1] < 7 and state["step"] == 7
        np.testing.assert_array_equal(whole(state["model.blocks"]), expected)

    run_ranks(check, 2)


def replace_in(path, old, new):
    data = path.read_bytes()
    assert old in data
    path.write_bytes(data.replace(old, new))


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        (".metadata", os.unlink, r"\.metadata is missing.*never finished"),
        (".metadata", lambda path: path.write_bytes(pickle.dumps({})), "where PyTorch's metadata belongs"),
        (".metadata", lambda path: replace_in(path, b"__3_0.", b"../3_."), "not a file in its folder"),
        (".metadata", lambda path: replace_in(path, b"float32", b"float64"), "does not match.*not float64"),
        ("__3_0.distcp", os.unlink, "__3_0.distcp is missing"),
        ("__3_0.distcp", lambda path: os.truncate(path, 900), "__3_0.distcp is damaged.*truncated"),
        ("__3_0.distcp", lambda path: path.write_bytes(b"x" + path.read_bytes()), "is no torch.save at byte"),
    ],
)
def test_a_damaged_folder_is_refused_with_the_file_and_the_cause(files, tmp_path, name, damage, cause):
    damage(shutil.copytree(files / "dcp_small", tmp_path / "copy") / name)
    with pytest.raises(CheckpointError, match=cause):
        [tensor.numpy() for tensor in open_checkpoint(tmp_path / "copy").values()]


def test_a_save_without_collectives_is_refused_with_the_remedy(files):
    with pytest.raises(CheckpointError, match="use_collectives=False.*save it with collectives"):
        open_checkpoint(files / "dcp_no_collectives")


def test_safetensors_pieces_are_refused(files):
    with pytest.raises(CheckpointError, match="holds safetensors.*default serialization_format"):
        open_checkpoint(files / "dcp_safetensors")["model.blocks"].numpy()


def test_what_an_extension_encoded_is_skipped(files):
    stored = open_checkpoint(files / "dcp_encoded")
    assert not stored and not stored.plain_values and "model.blocks" in stored.unread_tensors
    assert all("stream.unchanged/1" in stored.skipped[key] for key in ("step", "model.blocks"))


def test_random_damage_is_read_or_refused_and_nothing_else(files):
    outcomes, failures = fuzzed([files / "dcp_small"], 300)
    assert not failures
    assert outcomes["read"] > 10 and outcomes["refused"] > 100
