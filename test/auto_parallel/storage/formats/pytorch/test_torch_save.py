"""Files that real torch.save wrote, alone and in a hub's folder."""

import os
import pickle
import shutil
import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest
from torch_files import assert_same_bits, expected_of, fuzzed, record_reads, written

from paddle_dtensor_ext import dtypes
from paddle_dtensor_ext.checkpoint import export
from paddle_dtensor_ext.errors import CheckpointError
from paddle_dtensor_ext.layout import Box
from paddle_dtensor_ext.storage import open_checkpoint
from paddle_dtensor_ext.storage.tensors import strided

FORMS = ["", "_protocol5", "_legacy"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return written(tmp_path_factory, "saved", "large", "hub")


def repacked(source, target, change=lambda name, data: data, compression=zipfile.ZIP_STORED):
    """`change` gives a member's new bytes, or None to leave it out."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", compression) as new:
        for name in old.namelist():
            if (data := change(name.partition("/")[2], old.read(name))) is not None:
                new.writestr(name, data)
    return target


@pytest.mark.parametrize(
    "name",
    [f"{name}{form}.pt" for name in ("dtypes", "views") for form in FORMS]
    + ["random_views.pt", "bare.pt", "list.pt", "big_endian.pt", "no_checksums.pt", "cuda.pt", "hub"],
)
def test_every_tensor_has_the_bits_that_pytorch_sees(files, name):
    stored = open_checkpoint(files / name)
    assert_same_bits(stored, expected_of(files / name))
    assert not stored.skipped


def test_the_samples_cover_every_dtype_and_a_gpus_tag(files):
    assert set(expected_of(files / "dtypes.pt")) == set(dtypes.BY_NAME)
    assert b"cuda:3" in (files / "cuda.pt").read_bytes()


@pytest.mark.parametrize("name", ["random_views.pt", "views.pt"])
def test_a_view_that_outgrows_the_buffer_is_cast_into_a_strided_target(files, monkeypatch, name):
    monkeypatch.setattr(strided, "VIEW_BUFFER_BYTES", 40)
    stored = open_checkpoint(files / name)
    for key, array in expected_of(files / name).items():
        dtype = np.float64 if dtypes.is_float(array.dtype) else array.dtype
        out = np.zeros((2, *array.shape[::-1]), dtype).T[..., 1]
        stored[key].read_into(Box.whole(array.shape), out)
        np.testing.assert_array_equal(out, array.astype(dtype), err_msg=key)


@pytest.mark.parametrize("form", FORMS)
def test_a_training_run_opens_as_tensors_plain_values_and_skipped_objects(files, form):
    path = files / f"run{form}.pt"
    stored = open_checkpoint(path)
    assert_same_bits(stored, {**expected_of(path), "numpy": np.arange(3, dtype="uint16")})
    assert stored["model.0.weight"] is stored["model.2.weight"] is stored["parameters.0"]
    values = stored.plain_values
    assert (values["epoch"], values["size"], values["loss"]) == (3, (2, 3), 0.25)
    assert values["optimizer.param_groups"][0]["betas"] == (0.9, 0.999)
    assert stored.value_paths["scheduler.milestones.8"] == ("scheduler", "milestones", 8)
    assert set(stored.skipped) == {
        "args",
        "folder",
        "stage",
        "device",
        "dtype",
        "recent",
        "module",
        "stepper",
    }
    assert [values[f"counts.#{position}"] for position in range(3)] == [5, 6, 7]
    assert not stored.unread_tensors


def test_only_equal_views_of_a_storage_are_one_tensor(files):
    stored = open_checkpoint(files / "views.pt")
    assert stored["tied"] is stored["base"]
    assert len(set(map(id, stored.values()))) == len(stored) - 1


def test_a_tensor_that_cannot_be_read_blocks_only_itself(files):
    stored = open_checkpoint(files / "unread.pt")
    assert_same_bits(stored, expected_of(files / "unread.pt"))
    causes = {"coo": "sparse", "csr": "sparse", "quantized": "quantized", "e8m0": "float8_e8m0fnu"}
    causes |= {"meta": "without data", "nested": "nested", "vast": "over the limit"}
    assert set(stored.unread_tensors) == set(causes)
    for key, cause in causes.items():
        with pytest.raises(CheckpointError, match=f"{cause}.*is not read"):
            stored[key]


def test_a_zip64_archive_is_read(files, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", 1)  # Every size and offset takes the form that 4 GiB need.
        path = repacked(files / "views.pt", tmp_path / "wide.pt")
    assert b"PK\x06\x06" in path.read_bytes()
    assert_same_bits(open_checkpoint(path), expected_of(files / "views.pt"))


def test_opening_takes_a_few_reads_however_many_tensors_there_are(files, monkeypatch):
    reads = record_reads(monkeypatch)
    stored = open_checkpoint(files / "many.pt")
    assert len(stored) == 100 and len(reads) <= 4
    reads.clear()
    assert stored["50"][10:20].numpy().tolist() == stored["50"][:10].numpy().tolist() == [50] * 10
    assert len(reads) == 3 and sum(count for _, count in reads) < 200


@pytest.mark.parametrize(
    ("key", "strides"), [("rows", (4096, 1)), ("transposed", (1, 4096)), ("odd", (4099, 2))]
)
def test_a_large_view_is_read_in_bounded_memory(files, key, strides):
    tensor = open_checkpoint(files / "large.pt")[key]
    out = np.empty(tensor.shape, np.float64)
    tracemalloc.start()
    try:
        tensor.read_into(Box.whole(tensor.shape), out)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 6 << 20
    assert (out == np.add.outer(*(np.arange(n) * s for n, s in zip(out.shape, strides, strict=True)))).all()


def test_a_read_imports_no_pytorch(files):
    program = (
        "import sys; from paddle_dtensor_ext.storage import open_checkpoint\n"
        "count = sum(t.numpy().size for path in sys.argv[1:] for t in open_checkpoint(path).values())\n"
        "print(count > 0, [name for name in sys.modules if name.split('.')[0] == 'torch'])"
    )
    paths = [files / name for name in ("run.pt", "run_legacy.pt", "hub")]
    assert subprocess.check_output([sys.executable, "-c", program, *paths], text=True) == "True []\n"


@pytest.mark.parametrize("through", ["itself", "a tensor's rebuilder"])
def test_a_hostile_pickle_runs_nothing(tmp_path, through):
    made = str(tmp_path / "made")
    function, arguments = (pickle.dumps(part, 2)[2:-1] for part in (os.mkdir, (made,)))
    call = function + arguments + pickle.REDUCE
    if through != "itself":  # This one calls its first argument.
        call = b"ctorch._tensor\n_rebuild_from_type_v2\n(" + function + b"N" + arguments + b"NtR"
    with zipfile.ZipFile(tmp_path / "w.pt", "w") as archive:
        archive.writestr("w/data.pkl", b"\x80\x02}X\x01\0\0\0w" + call + b"s.")
    assert open_checkpoint(tmp_path / "w.pt").skipped == {"w": "posix.mkdir"}
    assert not os.path.exists(made)


def in_member(wanted, change):
    return lambda name, data: change(data) if name == wanted else data


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (in_member("data.pkl", lambda _: None), "not of one torch.save.*Unpack it"),
        (in_member("data.pkl", lambda data: data[:-9]), "ends inside its pickle"),
        (in_member("data.pkl", lambda data: data * 2), "goes on after its pickle"),
        (
            in_member("data.pkl", lambda data: data.replace(b"K\x02K\x03", b"K\x03K\x03")),
            "reaches past the 6",
        ),
        (in_member("data.pkl", lambda data: data.replace(b"Float", b"Other")), "unknown class"),
        (in_member("data/0", lambda _: None), "lacks 'bare/data/0'"),
        (in_member("data/0", lambda data: data[:-4]), "has 20 bytes instead of 24"),
        (in_member("byteorder", lambda _: b"middle"), "neither little nor big"),
    ],
)
def test_an_archive_whose_members_do_not_fit_is_refused(files, tmp_path, change, cause):
    with pytest.raises(CheckpointError, match=f"bad.pt.*{cause}"):
        open_checkpoint(repacked(files / "bare.pt", tmp_path / "bad.pt", change))


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("bare.pt", lambda data: data[:-30], "no sound directory, as when it is truncated"),
        ("bare.pt", lambda data: data.replace(b"K\x02K\x03", b"K\x01K\x03"), "fails its checksum"),
        ("many.pt", lambda data: data.replace(b"many/data/50", b"many/data/xx", 1), "is not where"),
        ("views_legacy.pt", lambda data: data[:-1], "is truncated"),
        ("views_legacy.pt", lambda data: data.replace((120).to_bytes(8, "little"), bytes(8)), "wrong length"),
        ("module.pt", bytes, r"Linear.*save its state_dict\(\)"),
        ("script.pt", bytes, r"save its state_dict\(\)"),
    ],
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(files, tmp_path, name, change, cause):
    (tmp_path / name).write_bytes(change((files / name).read_bytes()))
    with pytest.raises(CheckpointError, match=f"{name}.*{cause}"):
        [tensor.numpy() for tensor in open_checkpoint(tmp_path / name).values()]


def test_a_recompressed_archive_is_refused_with_the_remedy(files, tmp_path):
    path = repacked(files / "bare.pt", tmp_path / "small.pt", compression=zipfile.ZIP_DEFLATED)
    with pytest.raises(CheckpointError, match="small.pt.*compressed.*zip -0"):
        open_checkpoint(path)


def folder_of(files, folder, names):
    """The first name holds the key "tensor", and the others do not."""
    for number, name in enumerate(names):
        if name.endswith(".safetensors"):
            export({"other" if number else "tensor": np.ones(1)}, folder / name)
        elif name.endswith(".index.json"):
            (folder / name).write_text('{"weight_map": {}}')
        elif name.endswith(".npz"):
            np.savez(folder / name, other=np.ones(1))
        else:
            shutil.copyfile(files / ("list.pt" if number else "bare.pt"), folder / name)
    return folder


@pytest.mark.parametrize(
    "names",
    [
        ["pytorch_model.bin", "training_args.bin", "optimizer.pt", "scheduler.pt", "rng_state.pth"],
        ["adapter_model.bin", "training_args.bin", "optimizer.pt"],
        ["weights", "training_args.bin", "statistics.npz"],
        ["model.safetensors", "pytorch_model.bin", "training_args.bin"],
        ["model.safetensors", "pytorch_model.bin.index.json"],
        ["model.safetensors", "pytorch_model-00001-of-00002.bin"],
        ["adapter_model.safetensors", "adapter_model.bin"],
        ["diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin.index.json"],
    ],
    ids=" ".join,
)
def test_a_folder_gives_its_weights_and_safetensors_first(files, tmp_path, names):
    assert list(open_checkpoint(folder_of(files, tmp_path, names))) == ["tensor"]


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["pytorch_model-00001-of-00002.bin"], "pytorch_model.bin.index.json is missing"),
        (["pytorch_model.bin", "pytorch_model.bin.index.json"], "several checkpoints"),
        (["best.pt", "last.pt"], r"several checkpoints \(best.pt, last.pt\)"),
        (["training_args.bin"], "holds no checkpoint"),
    ],
)
def test_a_folder_without_exactly_one_whole_model_is_refused(files, tmp_path, names, cause):
    with pytest.raises(CheckpointError, match=cause):
        open_checkpoint(folder_of(files, tmp_path, names))


def test_random_damage_is_read_or_refused_and_nothing_else(files):
    names = ["views.pt", "views_legacy.pt", "run.pt", "dtypes_protocol5.pt", "unread.pt", "bare.pt", "hub"]
    outcomes, failures = fuzzed([files / name for name in names], 500)
    assert not failures
    assert outcomes["read"] > 40 and outcomes["refused"] > 200
