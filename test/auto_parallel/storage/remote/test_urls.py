"""Every format and view behind a URL, and other file systems than S3."""

import itertools
import random
import shutil
import sys
import uuid
from pathlib import Path

import fsspec
import numpy as np
import pytest
from cases import naming
from stored import counting
from torch_files import written

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext import checkpoint, cli
from paddle_dtensor_ext.layout import Box
from paddle_dtensor_ext.storage.paths import place_of
from paddle_dtensor_ext.storage.remote import reading
from paddle_dtensor_ext.storage.remote.redaction import redacted
from paddle_dtensor_ext.storage.tensors import regions

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def memory():
    url = f"memory://{uuid.uuid4().hex}"
    yield url
    fsspec.filesystem("memory").store.clear()


def assert_reads_alike(folder, name, memory):
    fsspec.filesystem("memory").put(str(folder), memory, recursive=True)
    assert list(checkpoint.open(f"{memory}/{name}")) == list(checkpoint.open(folder / name)) != []
    assert (
        cli.main(["diff", str(folder / name), f"{memory}/{name}"])
        == cli.main(["verify", f"{memory}/{name}"])
        == 0
    )


@pytest.mark.parametrize(
    "name",
    [
        "native/version-1",
        "3.3.1/distcp",
        "3.3.1/flattened",
        "3.3.1/static/model",
        "3.3.1/pair/model",
        "3.3.1/protocol2.pdparams",
        "3.3.1/nested.pdparams",
    ],
)
def test_paddles_formats_and_ours_read_as_they_do_locally(memory, name):
    assert_reads_alike(FIXTURES, name, memory)


def test_pytorchs_formats_read_as_they_do_locally(memory, tmp_path_factory):
    folder = written(tmp_path_factory, "saved")
    for name in ("views.pt", "dtypes.pt"):
        assert_reads_alike(folder, name, f"{memory}/{name}-copy")


def test_regions_tile_any_view_and_its_spans_hold_all_that_it_reads(memory, monkeypatch):
    monkeypatch.setattr(regions, "REGION_BYTES", 64)
    monkeypatch.setattr(reading, "REQUEST_BYTES", 100)
    monkeypatch.setattr(reading, "_JOINED_GAP_BYTES", 0)
    rng, array = random.Random(0), counting(6, 4, 10)
    checkpoint.export({"a": array[:, :, :3].copy(), "b": array[:, :, 3:].copy()}, memory)
    joined = checkpoint.concat(list(checkpoint.open(memory).values()), 2)
    monkeypatch.setattr(reading, "_header_span", None)
    for case in range(150):
        view, expected = joined, array
        for _ in range(rng.randrange(4)):
            order = rng.sample(range(view.ndim), view.ndim)
            index = tuple(
                slice(rng.choice([None, n // 2]), None, rng.choice([1, 1, 2, -1])) for n in view.shape
            )
            shape = rng.choice([(-1,), (view.shape[0], -1), (-1, 1, view.shape[-1])])
            name, argument = rng.choice([("transpose", order), ("__getitem__", index), ("reshape", shape)])
            view, expected = getattr(view, name)(argument), getattr(expected, name)(argument)
        with naming(case):
            found, counts = np.zeros_like(expected), np.zeros(view.shape, int)
            for region in regions.regions(0, view, Box.whole(view.shape), 4):
                view.read_into(region.box, found[region.box.slices])
                counts[region.box.slices] += 1
            assert (counts == 1).all() and (found == expected).all()


def test_requests_cover_what_is_wanted_and_no_byte_twice(memory, monkeypatch):
    monkeypatch.setattr(reading, "REQUEST_BYTES", 50)
    monkeypatch.setattr(reading, "_JOINED_GAP_BYTES", 4)
    rng, file = random.Random(0), place_of(memory)
    for _ in range(300):
        starts = rng.choices(range(400), k=rng.randrange(1, 12))
        wanted = [reading.Extent(file, start, start + rng.choice([1, 9, 70, 130])) for start in starts]
        requests = reading.joined(wanted)
        fetched = list(itertools.chain(*(range(*request[1:]) for request in requests)))
        assert len(fetched) == len(set(fetched)) and all(
            0 < stop - start <= 50 for _, start, stop in requests
        )
        assert set(fetched) >= set(itertools.chain(*(range(*extent[1:]) for extent in wanted)))


@pytest.mark.parametrize("scheme", ["memory://", "file://", "dir::file://"])
def test_other_file_systems_save_prune_and_resume(tmp_path, memory, scheme):
    root = {"memory://": memory, "file://": f"file://{tmp_path}/run"}.get(
        scheme, f"dir://run::file://{tmp_path}"
    )
    assert checkpoint.latest(root) is None
    for step in (1, 2, 2):
        checkpoint.save(
            {"w": np.full(3, step), "step": step},
            f"{root}/step-{step}" if "::" not in root else root.replace("://run", f"://run/step-{step}"),
            keep=1,
        )
    state = {"w": np.zeros(3, int), "step": 0}
    checkpoint.load(state, found := checkpoint.latest(root))
    assert (found.name, state["step"], state["w"].tolist()) == ("step-2", 2, [2, 2, 2])
    system, path = fsspec.url_to_fs(root)
    assert len(system.find(path)) == 2


def test_a_chained_url_reads_inside_an_archive(tmp_path):
    checkpoint.save({"w": counting(3)}, tmp_path / "run/step-1")
    archive = shutil.make_archive(tmp_path / "all", "zip", tmp_path / "run")
    assert checkpoint.open(f"zip://step-1::file://{archive}")["w"].numpy().tolist() == [0, 1, 2]


def test_a_signed_http_url_is_read_and_its_signature_not_shown(bucket):
    checkpoint.export({"w": counting(3)}, f"{bucket.url}/model.safetensors")
    signed = bucket.files.url(f"{bucket.url}/model.safetensors")
    stored = checkpoint.open(signed)
    assert (
        stored["w"].numpy().tolist() == [0, 1, 2]
        and "Signature" in signed
        and "Signature" not in repr(stored)
    )
    with pytest.raises(dtx.CheckpointError, match="other.safetensors is missing") as raised:
        checkpoint.open(signed.replace("model.", "other."))
    assert "Signature" not in str(raised.value)


@pytest.mark.parametrize(("scheme", "package"), [("s3", "s3fs"), ("gs", "gcsfs")])
def test_a_missing_back_end_is_named(monkeypatch, scheme, package):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, scheme, raising=False)
    with pytest.raises(dtx.DTensorError, match=f"needs the package {package}: pip install"):
        checkpoint.open(f"{scheme}://bucket/run")


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://key:se/cr+et@bucket/run", "s3://bucket/run"),
        ("sftp://me:p@ss@host:22/run", "sftp://host:22/run"),
        ("https://host/w.safetensors?sig=abc&x=1", "https://host/w.safetensors"),
        ("zip://a::https://token@host/b.zip?sig=1", "zip://a::https://host/b.zip"),
        ("hf://team/model@v1/encoder", "hf://team/model@v1/encoder"),
        ("http://host:80/a@b", "http://host:80/a@b"),
        ("runs/what?/a@b", "runs/what?/a@b"),
    ],
)
def test_a_url_is_shown_without_its_secrets(url, shown):
    assert redacted(url) == shown
