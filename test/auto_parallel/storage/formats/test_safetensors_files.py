"""Safetensors files, indexes and folders, against the safetensors library."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from paddle_dtensor_ext import checkpoint, dtypes
from paddle_dtensor_ext.errors import CheckpointError
from paddle_dtensor_ext.storage import open_checkpoint
from paddle_dtensor_ext.storage.formats.safetensors import PIECE_FILE_PREFIX, PIECE_MARKER

WEIGHTS = {
    "层 0.weight": np.arange(12, dtype="f4").reshape(3, 4),
    "mask": np.array([True, False, True]),
    "step": np.array(7),
    "empty": np.zeros((0, 5), "f2"),
}


def assert_holds(stored, expected):
    assert set(stored) == set(expected)
    for key, array in expected.items():
        np.testing.assert_array_equal(np.asarray(stored[key]), array, strict=True)


@pytest.mark.core
def test_a_file_of_the_library_is_read_whatever_its_name(tmp_path):
    save_file(WEIGHTS, tmp_path / "my 模型.bin")
    assert_holds(open_checkpoint(tmp_path / "my 模型.bin"), WEIGHTS)


def test_the_library_reads_what_we_write(tmp_path):
    tensors = {**WEIGHTS, "transposed": WEIGHTS["层 0.weight"].T}
    checkpoint.export(tensors, tmp_path / "w.safetensors")
    assert_holds(load_file(tmp_path / "w.safetensors"), tensors)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_index_is_followed_through_links_with_a_bom_and_crlf(tmp_path, encoding):
    (tmp_path / "model").mkdir()
    for number, (key, array) in enumerate(WEIGHTS.items()):
        save_file({key: array}, tmp_path / f"blob{number}")
        (tmp_path / "model" / f"{number}.safetensors").symlink_to(f"../blob{number}")
    index = {"weight_map": {key: f"{number}.safetensors" for number, key in enumerate(WEIGHTS)}}
    text = json.dumps(index, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "model/model.safetensors.index.json").write_bytes(text.encode(encoding))
    assert_holds(open_checkpoint(tmp_path / "model"), WEIGHTS)
    assert_holds(open_checkpoint(str(tmp_path / "model/model.safetensors.index.json")), WEIGHTS)


@pytest.mark.parametrize(("writer", "dtype"), [("np", dtypes.BFLOAT16), ("pt", np.uint16)])
def test_u16_is_bfloat16_unless_another_framework_wrote_it(tmp_path, writer, dtype):
    save_file({"w": np.array([16320, 49152], "u2")}, tmp_path / "w", {"format": writer})
    assert_holds(open_checkpoint(tmp_path / "w"), {"w": np.array([16320, 49152], "u2").view(dtype)})


@pytest.mark.parametrize("name", ["", "model.safetensors"], ids=["folder", "file"])
def test_the_pieces_of_an_unfinished_save_are_never_taken_for_tensors(tmp_path, name):
    piece = tmp_path / f"{PIECE_FILE_PREFIX}0.safetensors"
    save_file(WEIGHTS, piece, {PIECE_MARKER: "1"})
    with pytest.raises(CheckpointError, match="never finished"):
        open_checkpoint(tmp_path)
    piece.rename(tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match="never finished"):
        open_checkpoint(tmp_path / name)


def test_a_missing_key_is_a_key_error_with_near_names(tmp_path):
    save_file(WEIGHTS, tmp_path / "w")
    with pytest.raises(KeyError, match="no tensor 'masks'. Near names: 'mask'"):
        open_checkpoint(tmp_path / "w")["masks"]
