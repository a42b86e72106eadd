"""Our own format as files, without Paddle: what every release must read, and what it must refuse."""

import collections
import io
import itertools
import json
import os
import re
import runpy
import shutil
import tracemalloc

import numpy as np
import pytest
import safetensors
import xxhash
from cases import naming
from paths import FIXTURES, TOOLS

from paddle_dtensor_ext import DTensorError, dtypes
from paddle_dtensor_ext.layout import Box
from paddle_dtensor_ext.storage import open_checkpoint
from paddle_dtensor_ext.storage.formats.native import series
from paddle_dtensor_ext.storage.formats.native.manifest import MANIFEST_NAME, checksum

# Saved by 4 ranks, with blocks of 32 bytes. Users hold files like these, so never write them again.
VERSION_1, VERSION_2 = FIXTURES / "native/version-1", FIXTURES / "native/version-2"
GRID = np.arange(35, dtype="float32").reshape(5, 7)
TENSORS = {
    "model.grid": GRID,
    "model.rows": (np.arange(54).reshape(9, 6) / 4).astype(dtypes.BFLOAT16),
    "model.tied": GRID,
    "ids": np.array([2**60, -1, 7]),
    "scalar": np.array(1.5),
    "empty": np.zeros((0, 3), "int8"),
    "掩码 1": np.array([True, False, True]),
    "waves": np.array([1 + 2j, -3j], "complex64"),
    "counts": np.array([1, 65535], "uint16"),
}
VALUES = {
    "step": 1200,
    "plain": [None, True, "名字\n", -(2**53) + 1, []],
    "floats": (0.1, -0.0, float("inf"), float("nan"), 1 - 2j),
    "others": [2**127 + 1, b"\0\xff", {3}, frozenset("a"), {(1, 2): {}}, np.float32(0.1)],
    "history.3.a.b": 0.5,
    **{f"seen.rank{rank}of4": 10 * rank for rank in range(4)},
}


def check_contents(path):
    stored = open_checkpoint(path)
    assert stored.keys() == TENSORS.keys()
    for key, expected in TENSORS.items():
        np.testing.assert_array_equal(stored[key].numpy(), expected, strict=True)
    assert repr(dict(stored.plain_values)) == repr(VALUES)
    assert stored.value_paths["history.3.a.b"] == ("history", 3, "a.b")


@pytest.fixture(params=[VERSION_1, VERSION_2], ids=lambda path: path.name)
def stored_folder(request):
    return request.param


@pytest.fixture
def copy(stored_folder, tmp_path):
    return shutil.copytree(stored_folder, tmp_path / "检查点 1")


@pytest.mark.core
def test_every_version_opens(stored_folder):
    check_contents(stored_folder)
    check_contents(stored_folder / MANIFEST_NAME)


def documented_checksum(content):
    return xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


def expanded(runs):
    return [n for run in runs for n in ([run] if type(run) is int else run[0] + run[1] * np.arange(run[2]))]


def test_the_format_page_is_enough_to_read_and_verify_a_checkpoint():
    manifest = json.loads((VERSION_2 / MANIFEST_NAME).read_text())
    assert manifest.pop("checksum") == documented_checksum(manifest)
    entries = {key: entry for key, entry in manifest["tensors"].items() if "same_as" not in entry}
    found = {key: np.zeros(entry["shape"], dtypes.BY_NAME[entry["dtype"]]) for key, entry in entries.items()}
    pieces = collections.defaultdict(list)
    for key, entry in sorted(entries.items(), key=lambda item: item[1]["place"]):
        grid = manifest["grids"][entry["grid"]]
        cells = itertools.product(*(itertools.pairwise(expanded(edges)) for edges in grid["edges"]))
        for rank, cell in zip(expanded(grid["files"]), cells, strict=True):
            pieces[rank].append((found[key][(*itertools.starmap(slice, cell), ...)], entry["entry_bytes"]))
    for rank, own in pieces.items():
        name = f"dtx-piece-{manifest['save_id']}-{rank:05}.safetensors"
        file = io.BytesIO((VERSION_2 / name).read_bytes())
        blocks = [file.read(200 + -(-sum(room for _, room in own) // 8) * 8)]
        for piece, _ in own:
            data = file.read(piece.nbytes)
            piece[...] = np.frombuffer(data, piece.dtype).reshape(piece.shape)
            blocks += [data[at : at + 32] for at in range(0, len(data), 32)]
        mask = xxhash.xxh3_64_intdigest(name.encode())
        assert np.frombuffer(file.read(), "<u8").tolist() == [
            xxhash.xxh3_64_intdigest(b) ^ mask for b in blocks
        ]
    for key, values in found.items():
        np.testing.assert_array_equal(values, TENSORS[key], strict=True)


def test_and_one_of_version_1():
    manifest = json.loads((VERSION_1 / MANIFEST_NAME).read_text())
    assert manifest.pop("checksum") == documented_checksum(manifest)
    entry = manifest["tensors"]["model.grid"]
    grid, values, hashes = manifest["grids"][entry["grid"]], np.zeros(entry["shape"], entry["dtype"]), ""
    for number, cell in enumerate(np.ndindex(*(len(edges) - 1 for edges in grid["edges"]))):
        piece = values[
            tuple(slice(*edges[at : at + 2]) for edges, at in zip(grid["edges"], cell, strict=True))
        ]
        file = VERSION_1 / manifest["files"][grid["files"][number]]["name"]
        data = file.read_bytes()[entry["offsets"][number] :][: piece.nbytes]
        piece[...] = np.frombuffer(data, piece.dtype).reshape(piece.shape)
        hashes += "".join(xxhash.xxh3_64_hexdigest(data[at : at + 32]) for at in range(0, len(data), 32))
    np.testing.assert_array_equal(values, GRID)
    assert hashes == entry["hashes"]


def test_the_safetensors_library_reads_the_data_files(stored_folder):
    pieces = {
        name: piece
        for file in stored_folder.glob("*.safetensors")
        for name, piece in safetensors.deserialize(file.read_bytes())
    }
    assert bytes(pieces["model.grid[3:5, 4:7]"]["data"]) == GRID[3:, 4:].tobytes()
    assert (pieces["waves[0:2]"]["dtype"], pieces["waves[0:2]"]["shape"]) == ("F32", [2, 2])


def test_any_box_is_read_from_just_the_files_that_it_meets(stored_folder):
    stored, rng = open_checkpoint(stored_folder)["model.grid"], np.random.default_rng(0)
    for _ in range(100):
        rows, columns = (sorted(rng.integers(size + 1, size=2).tolist()) for size in GRID.shape)
        box = Box(*zip(rows, columns, strict=True))
        with naming(box):
            np.testing.assert_array_equal(stored[box.slices].numpy(), GRID[box.slices])
            assert len(stored.files(box)) == len(
                {(r // 3, c // 4) for r in range(*rows) for c in range(*columns)}
            )


@pytest.mark.parametrize("number", range(5))
def test_a_flipped_bit_anywhere_is_reported_with_its_file(copy, number):
    path = sorted(copy.iterdir())[number]
    with path.open("r+b") as file:
        for at, byte in list(enumerate(file.read()))[::5]:
            with naming(f"byte {at}"):
                os.pwrite(file.fileno(), bytes([byte ^ 1]), at)
                with pytest.raises(DTensorError, match=path.name):
                    [tensor.numpy() for tensor in open_checkpoint(copy).values()]
                os.pwrite(file.fileno(), bytes([byte]), at)
    check_contents(copy)


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode(),
        lambda text: json.dumps(json.loads(text), indent=4, ensure_ascii=False).encode(),
        lambda text: text.encode("utf-16"),
    ],
    ids=["BOM and CRLF", "pretty-printed", "UTF-16"],
)
def test_a_manifest_that_an_editor_wrote_again_still_opens(copy, rewrite):
    manifest = copy / MANIFEST_NAME
    manifest.write_bytes(rewrite(manifest.read_text()))
    check_contents(copy)
    assert series.newest_complete(copy.parent) == (copy, [])


def test_a_checkpoint_of_symbolic_links_opens(stored_folder, tmp_path):
    for file in stored_folder.iterdir():
        (tmp_path / file.name).symlink_to(file)
    check_contents(tmp_path)


NONSENSE = [
    ("version", 3, "has format version 3.*Upgrade"),
    ("block_bytes", 2**40, "not a valid block size"),
    ("grid/edges/0", [0, 3, 2, 5], "the pieces overlap"),
    ("grid/edges/0", [1, 3, 5], "the pieces are incomplete"),
    ("grid/edges/0", [0, 3, 4], r"its pieces make \[4, 7\], not its shape"),
    ("grid/edges/0", [[0, 1, 2**40]], "over the limit"),
    ("grid/files", [0, 1, 2], "the pieces are incomplete"),
    ("grid/files", [[0, -1, 4]], "no grid of whole numbers"),
    ("tensors/model.grid/dtype", "object", "lacks a known dtype"),
    ("tensors/model.tied/same_as", "model.tied", "has no pieces"),
    ("values/step/value", {"pickle": ""}, "not a known kind of value"),
]


@pytest.mark.parametrize(
    ("stored_folder", "field", "value", "message"),
    [
        *((version, *case) for version in (VERSION_1, VERSION_2) for case in NONSENSE),
        (VERSION_1, "files/0/name", "../other", "not the name of a data file"),
        (VERSION_1, "grid/files/0", 9, "a file that is not listed"),
        (VERSION_1, "tensors/model.grid/offsets", [], "are incomplete"),
        (VERSION_1, "tensors/model.grid/offsets/0", 10**6, "lies outside its file"),
        (VERSION_2, "save_id", "../other", "not hexadecimal"),
        (VERSION_2, "grid/files", [0, 1, 1, 2], "two pieces in one file"),
        (VERSION_2, "tensors/model.grid/place", 0, "that of another tensor"),
        (VERSION_2, "tensors/model.grid/place", 99, "do not count from 0"),
        (VERSION_2, "tensors/model.grid/entry_bytes", -1, "the place of its pieces"),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_a_manifest_that_makes_no_sense_is_refused_with_the_cause(copy, field, value, message):
    manifest = json.loads((copy / MANIFEST_NAME).read_text())
    place = (
        {**manifest, "grid": manifest["grids"][manifest["tensors"]["model.grid"]["grid"]]}
        if "/" in field
        else manifest
    )
    *steps, last = (int(step) if step.isdigit() else step for step in field.split("/"))
    for step in steps:
        place = place[step]
    place[last] = value
    (copy / MANIFEST_NAME).write_text(json.dumps({**manifest, "checksum": checksum(manifest)}))
    with pytest.raises(DTensorError, match=f"{MANIFEST_NAME}.*{message}"):
        open_checkpoint(copy)["model.grid"].numpy()


def test_a_newer_format_is_not_passed_over_as_damage(copy):
    manifest = copy / MANIFEST_NAME
    manifest.write_text(re.sub('"version":.', '"version":3', manifest.read_text()))
    with pytest.raises(DTensorError, match="Upgrade"):
        series.newest_complete(copy.parent)


def test_fuzzing_raises_nothing_but_errors_that_name_a_file(stored_folder):
    outcomes, failures = runpy.run_path(str(TOOLS / "fuzz_formats.py"))["fuzz"]([stored_folder], 150, 0)
    assert not failures
    assert outcomes["refused"] > 100


def test_the_checkpoint_for_the_benchmark_loads_and_a_rank_meets_only_its_files(tmp_path):
    runpy.run_path(str(TOOLS / "write_large_checkpoint.py"))["write_large_checkpoint"](tmp_path, 64, 60)
    stored = open_checkpoint(tmp_path)
    tensor = stored["layer.51.weight"]
    assert (len(stored), tensor.shape, len(tensor.files())) == (60, (512, 65), 64)
    assert len(tensor[64:128].files()) == 8
    assert not tensor.numpy().any()
    manifest = json.loads((tmp_path / MANIFEST_NAME).read_text())
    assert manifest.pop("checksum") == documented_checksum(manifest)


def test_two_files_of_one_size_that_changed_names_are_refused(tmp_path):
    runpy.run_path(str(TOOLS / "write_large_checkpoint.py"))["write_large_checkpoint"](tmp_path, 2, 1)
    first, second = sorted(tmp_path.glob("*.safetensors"))
    shutil.copyfile(second, first)
    with pytest.raises(DTensorError, match=f"{first.name} is damaged"):
        open_checkpoint(tmp_path)["layer.0.weight"].numpy()


def test_a_manifest_takes_under_6_bytes_a_piece_to_open(tmp_path):
    runpy.run_path(str(TOOLS / "write_large_checkpoint.py"))["write_large_checkpoint"](tmp_path, 1024, 1000)
    tracemalloc.start()
    try:
        assert len(open_checkpoint(tmp_path)) == 1000
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 6 * 1024 * 1000
