"""Checkpoints in an S3 bucket: what arrives, and what it costs at the server."""

import json
import os
import subprocess
import sys
import traceback

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from resuming import adamw, bits, network, train
from s3_server import error
from support import MIB, P, R, S, local, mesh_of, peak_memory, read_placements, sharded, whole

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext import checkpoint, cli
from paddle_dtensor_ext.checkpoint.reading import read_teams
from paddle_dtensor_ext.comm import rounds
from paddle_dtensor_ext.testing import run_ranks

SECRET = "made-up/Secret+0123456789"


def values(number, shape=(1024, 1536)):
    return np.random.default_rng(number).random(shape, "float32")


def blank(shape, mesh, placements, dtype="float32"):
    return dtx.dtensor_from_fn(paddle.zeros, mesh, placements, shape, dtype=dtype)


def test_a_run_that_is_saved_on_2_ranks_resumes_on_3(bucket):
    root = f"{bucket.url}/run"

    def first():
        model = dtx.materialize(dtx.shard_parameters(network(lazy=True), mesh_of(), {"*.weight": [S(0)]}))
        state = {"model": model, "optimizer": adamw(model), "step": 0}
        assert checkpoint.latest(root) is None
        for state["step"] in (1, 2, 3):
            train(model, state["optimizer"], 1)
            checkpoint.save(state, f"{root}/step-{state['step']}", keep=2, blocking=state["step"] != 3)
        assert str(checkpoint.latest(root)) == f"{root}/step-3"
        return bits(model, state["optimizer"])

    def second():
        model = dtx.shard_parameters(network(1, lazy=True), mesh_of(), {"*.weight": [S(1)]})
        state = {"model": model, "optimizer": adamw(model), "step": 0}
        checkpoint.load(state, checkpoint.latest(root))
        assert state["step"] == 3
        return bits(model, state["optimizer"])

    assert run_ranks(first, 2)[0] == run_ranks(second, 3)[2]
    names = [name.split("/", 2)[2] for name in bucket.files.find(root)]
    assert {name.split("/")[0] for name in names} == {"step-2", "step-3"}
    assert all(name.endswith((".safetensors", "dtx-manifest.json")) for name in names)


@pytest.mark.parametrize(
    ("saved", "loaded"),
    [
        ("S0 S0", "R R"),
        ("S0 S0", "S1 S1"),
        ("S1 S1", "S0 S0"),
        ("R R", "R R"),
        ("S0 R", "S0 R"),
        ("S0 S1", "R S0"),
    ],
)
def test_four_ranks_fetch_each_byte_once(bucket, server, saved, loaded):
    url, shapes = f"{bucket.url}/step", {"a": (1024, 1536), "b": (3001, 1023), "c": (7, 5)}

    def save():
        placements = read_placements(saved)
        checkpoint.save(
            {k: sharded(values(1, s), mesh_of(2, 2), *placements) for k, s in shapes.items()}, url
        )

    def load():
        state = {key: blank(shape, mesh_of(2, 2), read_placements(loaded)) for key, shape in shapes.items()}
        checkpoint.load(state, url)
        for key, shape in shapes.items():
            np.testing.assert_array_equal(whole(state[key]), values(1, shape))

    run_ranks(save, 4)
    with server.counting() as count:
        run_ranks(load, 4)
    print(f"Two loads fetched {count.bytes / bucket.files.du(url):.3f} of the checkpoint.")
    assert 0.99 < count.bytes / bucket.files.du(url) <= 1.2


def test_views_of_a_hub_file_are_fetched_once_too(bucket, server):
    url, fused = f"{bucket.url}/hub", values(0, (2048, 1536))
    checkpoint.export({"qkv": fused, "norm": fused[0]}, url)
    mapping = checkpoint.WeightMap(checkpoint.WeightRule(["q", "k", "v"], "qkv", transpose=True, axis=0))

    def load():
        state = {
            name: blank([512, 2048], mesh_of(), [S(dim)], "float16")
            for dim, name in zip((0, 1, 0), "qkv", strict=True)
        }
        state["norm"] = np.zeros(1536, "float32")
        checkpoint.load(state, url, mapping=mapping)
        np.testing.assert_array_equal(
            np.concatenate([whole(state[n]) for n in "qkv"]), fused.T.astype("float16")
        )
        np.testing.assert_array_equal(state["norm"], fused[0])

    with server.counting() as count:
        run_ranks(load, 4)
    assert 0.99 < count.bytes / bucket.files.du(url) <= 1.2


@pytest.mark.parametrize("loaded", ["S0", "S1", "R"])
def test_2000_tiny_tensors_take_under_100_requests(bucket, server, loaded):
    url = f"{bucket.url}/step"

    def save():
        state = {f"t{n}": sharded(np.full((8, 8), n), mesh_of(), S(0) if n % 3 else R()) for n in range(2000)}
        checkpoint.save(state, url)

    def load():
        state = {f"t{n}": blank([8, 8], mesh_of(), read_placements(loaded)) for n in range(2000)}
        checkpoint.load(state, url)
        assert all((local(state[f"t{n}"]) == n).all() for n in range(2000))

    for step in (save, load):
        with server.counting() as count:
            run_ranks(step, 4)
        print(f"The {step.__name__} made {count.requests} requests.")
        assert count.requests < 100
    assert count.bytes <= 1.2 * bucket.files.du(url)


def test_ranks_may_want_different_things(bucket, tmp_path):
    url, array = f"{bucket.url}/step", values(0, (6, 6))
    checkpoint.save({"a": array, "b": array + 1, "none": array[:0], "one": np.array(3.0)}, url)
    bucket.files.get(url, str(tmp_path / "copy"), recursive=True)

    def load():
        rank, stored = dist.get_rank(), checkpoint.open(url)
        state = {
            "stage": blank([6, 6], mesh_of(ranks=[1, 2]), [S(1)]),
            "partial": sharded(0 * array, mesh_of(), P()),
            "empty shards": blank([2, 6], mesh_of(), [S(0)]),
            "own": np.zeros((6, 6), "float32"),
            "none": np.zeros((0, 6), "float32"),
            "one": paddle.zeros([], "float64"),
        }
        views = {"stage": stored["a"], "partial": stored["b"], "empty shards": stored["a"][1::3]}
        own = stored["a"].T if rank else stored["a"]
        checkpoint.load(state, views | {"own": own, "none": stored["none"], "one": stored["one"]})
        assert not rank or (whole(state["stage"]) == array).all()
        assert (whole(state["partial"]) == array + 1).all() and state["one"].item() == 3
        assert (whole(state["empty shards"]) == array[1::3]).all()
        assert (state["own"] == (array.T if rank else array)).all()

        state = {"b": blank([6, 6], mesh_of(), [S(0)])}
        checkpoint.load(state, url if rank else tmp_path / "copy")
        assert (whole(state["b"]) == array + 1).all()

    run_ranks(load, 3)


def test_memory_is_the_shard_and_a_fixed_buffer(bucket):
    url, shape = f"{bucket.url}/step", [8192, 10240]

    def check():
        checkpoint.save({"w": blank([2, 2], mesh_of(), [S(0)])}, url)
        checkpoint.load({"w": blank([2, 2], mesh_of(), [S(1)])}, url)
        tensor = dtx.dtensor_from_fn(paddle.ones, mesh_of(), [S(0)], shape)
        with peak_memory() as saving:
            checkpoint.save({"w": tensor}, url)
        tensor = dtx.dtensor_from_fn(paddle.full, mesh_of(), [S(1)], shape, 2.0)
        with peak_memory() as loading:
            checkpoint.load({"w": tensor}, url)
        assert local(tensor).min() == local(tensor).max() == 1
        return saving.bytes // MIB, loading.bytes // MIB

    peaks = run_ranks(check, 2, timeout=300)
    print(f"MiB to save and to load, by rank: {peaks}")
    assert np.max(peaks) < 128, peaks


def test_a_listing_of_over_1000_keys_is_read_to_its_end(bucket, server):
    root = f"{bucket.url}/run"
    checkpoint.save({"step": 1}, f"{root}/step-1")
    server.put_directly({f"{root}/{folder}a-{n}.log": b"" for folder in ("", "step-2/") for n in range(1010)})
    checkpoint.save({"step": 0, "w": np.zeros(2)}, f"{root}/step-2")
    checkpoint.save({"step": 2, "w": np.ones(2)}, f"{root}/step-2", keep=1)
    assert checkpoint.open(checkpoint.latest(root))["w"].numpy().tolist() == [1, 1]
    assert not bucket.files.exists(f"{root}/step-1") and len(bucket.files.ls(f"{root}/step-2")) == 1012


def test_another_jobs_save_is_seen_at_once(bucket):
    root = f"{bucket.url}/run"
    for step in (1, 2):
        run_ranks(lambda step=step: checkpoint.save({"step": step}, f"{root}/step-{step}"), 1)
        assert checkpoint.latest(root).name == f"step-{step}"


def test_a_file_that_is_replaced_after_opening_is_not_mixed_in(bucket):
    url = f"{bucket.url}/model.safetensors"
    checkpoint.export({"w": values(0)}, url)
    stored = checkpoint.open(url)
    checkpoint.export({"w": values(1)}, url)
    with pytest.raises(dtx.CheckpointError, match="was changed after the checkpoint was opened"):
        stored["w"].numpy()


def test_a_cast_that_overflows_raises_on_every_rank(bucket):
    url = f"{bucket.url}/step"
    checkpoint.save({"w": np.full((4, 4), 1e6, "float32")}, url)

    def load():
        with pytest.raises(dtx.CheckpointError, match=r"'w' holds 1e\+06, which overflows float16"):
            checkpoint.load({"w": blank([4, 4], mesh_of(), [S(0)], "float16")}, url)

    run_ranks(load, 2)


def test_every_command_takes_a_url(bucket, server, tmp_path, capsys, monkeypatch):
    url, state = f"{bucket.url}/step", {"w": values(0), "b": values(1, (3,))}
    checkpoint.save(state, url)
    checkpoint.export(state | {"t": state["w"].T}, tmp_path)
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    options = ["--storage-options", json.dumps({"endpoint_url": server.endpoint})]
    assert cli.main(["inspect", url, *options]) == cli.main(["verify", url, *options]) == 0
    assert cli.main(["convert", url, f"{bucket.url}/hub", "--max-shard-size", "1MB", *options]) == 0
    assert cli.main(["diff", url, f"{bucket.url}/hub", *options]) == 0
    stored = checkpoint.open(url, storage_options={"endpoint_url": server.endpoint})
    views = {**stored, "t": stored["w"].T}
    checkpoint.export(views, f"{bucket.url}/hub", storage_options={"endpoint_url": server.endpoint})
    assert cli.main(["diff", str(tmp_path), f"{bucket.url}/hub", *options]) == 0
    assert "Every hash matches" in capsys.readouterr().out
    assert [os.path.basename(name) for name in bucket.files.ls(f"{bucket.url}/hub")] == ["model.safetensors"]


def test_the_process_ends_only_after_a_save_in_flight(bucket, server):
    url = f"{bucket.url}/step-1"
    code = f"import paddle_dtensor_ext as dtx; dtx.checkpoint.save({{'step': 1}}, {url!r}, blocking=False, keep=1)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
    assert checkpoint.open(url).plain_values == {"step": 1}


@pytest.mark.parametrize("call", ["save", "load", "latest", "export"])
@pytest.mark.parametrize("where", ["option", "endpoint", "url"])
def test_no_secret_reaches_an_error(bucket, server, call, where):
    hidden, url = "hunter2-Secret", f"{bucket.url}/step"
    options = {
        "option": {"key": "someone", "secret": hidden},
        "endpoint": {"endpoint_url": server.endpoint.replace("://", f"://someone:{hidden}@")},
        "url": None,
    }[where]
    url = url.replace("://", f"://someone:{hidden}@") if where == "url" else url
    arguments = [url] if call == "latest" else [{"w": np.ones(2)}, url]
    with (
        server.failing(lambda _: error(403, "AccessDenied", f"Not with {hidden}")),
        pytest.raises(dtx.DTensorError) as raised,
    ):
        getattr(checkpoint, call)(*arguments, storage_options=options)
    assert hidden not in "".join(traceback.format_exception(raised.value))


def test_no_secret_is_stored_or_shown(bucket):
    options = {"key": "someone", "secret": SECRET}
    checkpoint.save({"w": np.ones(2)}, f"{bucket.url}/run/step-1", storage_options=options)
    found = checkpoint.latest(f"{bucket.url}/run", storage_options=options)
    stored = b"".join(bucket.files.cat(bucket.url, recursive=True, on_error="omit").values())
    assert SECRET not in f"{found} {found!r} {checkpoint.open(found)!r} {stored}" and b"save_id" in stored


@pytest.mark.parametrize(
    ("saved", "loaded"), [("S0 S0", "R R"), ("S0 R", "S1 R"), ("S0 R", "S0 S1"), ("R R", "S0 S0")]
)
def test_the_way_of_large_jobs_fetches_each_byte_once_too(bucket, server, saved, loaded):
    url, shapes = f"{bucket.url}/step", {"a": (3001, 2047), "b": (7, 5), "c": (1, 3), "d": (0, 2)}

    def save():
        mesh, placements = mesh_of(2, 2), read_placements(saved)
        checkpoint.save({k: sharded(values(1, s), mesh, *placements) for k, s in shapes.items()}, url)

    def load():
        read_teams.MAX_READERS, read_teams._MIN_RUN_BYTES, rounds.BRANCH_RANKS = 1, 4 << 20, 3
        state = {key: blank(shape, mesh_of(2, 2), read_placements(loaded)) for key, shape in shapes.items()}
        checkpoint.load(state, url)
        for key, shape in shapes.items():
            np.testing.assert_array_equal(whole(state[key]), values(1, shape))

    run_ranks(save, 4)
    with server.counting() as count:
        run_ranks(load, 4)
    assert 0.99 < count.bytes / bucket.files.du(url) <= 1.2


def test_a_reader_that_fails_leaves_no_replica_waiting(bucket):
    url = f"{bucket.url}/step"
    checkpoint.save({"a": values(1)}, url)
    (name,) = bucket.files.glob(f"{url}/*.safetensors")
    data = bytearray(bucket.files.cat(name))
    data[-5000] ^= 1
    bucket.files.pipe(name, bytes(data))

    def load():
        read_teams.MAX_READERS = 1
        with pytest.raises(dtx.DTensorError, match="fails its hash"):
            checkpoint.load({"a": blank([1024, 1536], mesh_of(), [R()])}, url)

    run_ranks(load, 4)


def test_a_doubled_slash_does_not_hide_a_step_from_latest_and_keep(bucket, server):
    root = f"{bucket.url}/run/"
    for step in (1, 2):
        checkpoint.save({"step": step}, f"{root}/step-{step}", keep=1)
    assert checkpoint.latest(root).name == "step-2"
    assert checkpoint.open(f"{root}/step-2").plain_values == {"step": 2}
    assert list(server.contents(f"{bucket.url}/run")) == ["step-2/dtx-manifest.json"]


def test_another_programs_key_with_a_doubled_slash_is_read(bucket, server, tmp_path):
    checkpoint.export({"w": np.ones(2)}, tmp_path)
    server.put_directly({f"{bucket.url}/a//model.safetensors": (tmp_path / "model.safetensors").read_bytes()})
    assert checkpoint.open(f"{bucket.url}/a//model.safetensors")["w"].numpy().tolist() == [1, 1]


@pytest.mark.parametrize("name", ["lr[0.1]", "all*", "why?"])
def test_a_name_is_not_taken_for_a_pattern(bucket, server, name):
    def unconditional(request):
        for header in ("HTTP_IF_MATCH", "HTTP_IF_NONE_MATCH"):
            request.environ.pop(header, None)

    root = f"{bucket.url}/{name}"
    checkpoint.export({"w": np.ones(2)}, f"{root}/hub")
    with server.failing(unconditional):
        checkpoint.save({"step": 1}, f"{root}/step-1")
    assert set(server.contents(bucket.url)) == {
        f"{name}/hub/model.safetensors",
        f"{name}/step-1/dtx-manifest.json",
    }
    assert checkpoint.open(checkpoint.latest(root)).plain_values == {"step": 1}
    assert list(checkpoint.open(f"{root}/hub")) == ["w"]


@pytest.mark.parametrize("how", ["s3", "http"])
def test_files_whose_urls_differ_in_the_query_alone_are_told_apart(bucket, server, tmp_path, how):
    name = bucket.url.removeprefix("s3://")
    bucket.files.call_s3("put_bucket_versioning", Bucket=name, VersioningConfiguration={"Status": "Enabled"})
    expected, views = {"old": values(0, (200, 200)), "new": values(1, (200, 200))}, {}
    for key, array in expected.items():
        checkpoint.export({"w": array}, file := tmp_path / "model.safetensors")
        put = bucket.files.call_s3(
            "put_object", Bucket=name, Key=file.name, Body=file.read_bytes(), ACL="public-read"
        )
        start, options = (
            (bucket.url, {"version_aware": True}) if how == "s3" else (f"{server.endpoint}/{name}", {})
        )
        views[key] = checkpoint.open(
            f"{start}/{file.name}?versionId={put['VersionId']}", storage_options=options
        )["w"]
    state = {key: np.zeros_like(array) for key, array in expected.items()}
    checkpoint.load(state, views)
    checkpoint.export(views, tmp_path / "both")
    for key, array in expected.items():
        assert (state[key] == array).all() and (
            checkpoint.open(tmp_path / "both")[key].numpy() == array
        ).all()


def test_the_same_url_on_two_servers_is_two_files(bucket, server, tmp_path):
    def from_the_mirror(request):
        if "mirror" in request.environ.get("HTTP_AUTHORIZATION", ""):
            for field in ("PATH_INFO", "RAW_URI", "REQUEST_URI"):
                request.environ[field] = request.environ[field].replace("/own.", "/mirrored.")

    for number, name in enumerate(["own", "mirrored"]):
        checkpoint.export({"w": values(number, (200, 200))}, f"{bucket.url}/{name}.safetensors")
    state = {key: np.zeros((200, 200), "float32") for key in ("own", "mirror")}
    with server.failing(from_the_mirror):
        url = f"{bucket.url}/own.safetensors"
        views = {
            key: checkpoint.open(url, storage_options={"key": key, "secret": SECRET})["w"] for key in state
        }
        checkpoint.load(state, views)
    assert all((array == values(number, (200, 200))).all() for number, array in enumerate(state.values()))


@pytest.mark.parametrize("refused", ["", ".safetensors"], ids=["everything", "the data"])
def test_verify_does_not_take_a_refusal_for_damage(bucket, server, refused):
    checkpoint.save({"w": values(0, (3,))}, url := f"{bucket.url}/step")
    with server.failing(lambda request: request.path.endswith(refused) and error(403, "AccessDenied")):
        assert cli.main(["verify", url]) == 2


def test_the_best_step_stays_in_a_bucket(bucket, server):
    for step, loss in enumerate([0.9, 0.2, 0.5, None]):
        checkpoint.save({"loss": loss}, f"{bucket.url}/step-{step}", keep=1, keep_best=("loss", "min"))
    assert checkpoint.best(bucket.url, ("loss", "min")).name == "step-1"
    assert {key.partition("/")[0] for key in server.contents(bucket.url)} == {"step-1", "step-3"}
