"""hf://, through the hub's real client, against a small hub on this machine."""

import hashlib
import http.server
import json
import re
import threading
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from support import S, mesh_of, sharded, whole

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext import checkpoint, cli
from paddle_dtensor_ext.testing import run_ranks

TOKEN = "hf_madeUpForTests"
COMMITS = {"main": "a" * 40, "v1": "b" * 40}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The private repository `team/model`. Its tensor `w` holds 2 on main, and 1 at the tag v1."""
    for value, commit in zip((2, 1), COMMITS.values(), strict=True):
        checkpoint.export({"w": np.full(4, value, "float32")}, tmp_path / commit)
        checkpoint.export({"w": np.full(4, 7, "float32")}, tmp_path / commit / "encoder")
        checkpoint.export({"w": np.full(4, 8, "float32")}, tmp_path / commit / "paddle", format="pdparams")
        for name in ("config.json", "tokenizer.json", "pytorch_model.bin"):
            (tmp_path / commit / name).write_text("{}")
    asked = []

    def answer(path):
        if match := re.fullmatch(r"/api/models/team/model(?:/revision/(\w+))?", path):
            commit = COMMITS.get(match[1] or "main", match[1])
            return commit, json.dumps({"id": "team/model", "sha": commit}).encode()
        if match := re.fullmatch(r"/api/models/team/model/tree/(\w+)", path):
            files = [file for file in (tmp_path / match[1]).rglob("*") if file.is_file()]
            tree = [
                {
                    "type": "file",
                    "path": str(file.relative_to(tmp_path / match[1])),
                    "size": file.stat().st_size,
                    "oid": hashlib.sha1(file.read_bytes()).hexdigest(),
                }
                for file in files
            ]
            return match[1], json.dumps(tree).encode()
        match = re.fullmatch(r"/team/model/resolve/(\w+)/(.+)", path)
        return match and (match[1], (tmp_path / match[1] / match[2]).read_bytes())

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(f"{self.command} {(path := self.path.partition('?')[0])}")
            found = self.headers["Authorization"] == f"Bearer {TOKEN}" and answer(path)
            commit, body = found or ("", b"")
            self.send_response(200 if found else 401)
            etag = hashlib.sha1(body).hexdigest()
            for name, value in {"Content-Length": len(body), "X-Repo-Commit": commit, "ETag": etag}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        yield SimpleNamespace(
            asked=asked, options={"endpoint": endpoint, "cache_dir": str(tmp_path / "cache"), "token": TOKEN}
        )
        server.shutdown()


def loaded(url, options):
    state = {"w": sharded(np.zeros(4), mesh_of(), S(0))}
    checkpoint.load(state, url, storage_options=options)
    return whole(state["w"]).tolist()


def test_one_rank_asks_and_downloads_only_the_weights_that_it_needs(hub):
    assert run_ranks(loaded, 3, args=("hf://team/model", hub.options)) == [[2] * 4] * 3
    assert len(hub.asked) == len(set(hub.asked))
    fetched = {line.split("/", 5)[5] for line in hub.asked if "/resolve/" in line}
    assert fetched == {"model.safetensors", "config.json"}


@pytest.mark.parametrize(
    ("rest", "value"), [("@v1", 1), ("@v1/model.safetensors", 1), ("/encoder", 7), ("/paddle/", 8)]
)
def test_a_revision_a_folder_or_a_file_may_be_named(hub, rest, value):
    assert checkpoint.open(f"hf://team/model{rest}", storage_options=hub.options)["w"].numpy()[0] == value


def test_offline_the_cache_serves_and_the_hub_is_not_asked(hub):
    def offline():
        from huggingface_hub import constants

        constants.HF_HUB_OFFLINE = True
        with pytest.raises(dtx.CheckpointError, match="@v1 cannot be had from the hub or its cache"):
            loaded("hf://team/model@v1", options)
        return loaded("hf://team/model", options)

    options = hub.options
    checkpoint.open("hf://team/model", storage_options=options)
    hub.asked.clear()
    assert run_ranks(offline, 2) == [[2] * 4] * 2 and not hub.asked


def test_a_wrong_token_raises_on_every_rank_and_is_not_shown(hub):
    def check(options):
        with pytest.raises(dtx.CheckpointError, match="needs HF_TOKEN") as raised:
            loaded("hf://team/model", options)
        assert "hf_wrong" not in str(raised.value)

    run_ranks(check, 2, args=(hub.options | {"token": "hf_wrong"},))


def test_an_export_takes_the_tokenizer_from_the_hub_and_writes_nothing_there(hub, tmp_path):
    checkpoint.export("hf://team/model", tmp_path / "new", storage_options=hub.options)
    assert {file.name for file in (tmp_path / "new").iterdir()} == {
        "config.json",
        "tokenizer.json",
        "model.safetensors",
    }
    with pytest.raises(dtx.DTensorError, match="hf upload"):
        checkpoint.save({}, "hf://team/model", storage_options=hub.options)


def test_the_hub_and_a_bucket_each_get_their_own_options(hub, bucket, server, capsys):
    source, target = "hf://team/model", f"{bucket.url}/model"
    flat = ["--storage-options", json.dumps(hub.options)]
    with server.counting() as count:
        assert cli.main(["convert", source, target, *flat]) == cli.main(["diff", target, source, *flat]) == 2
        assert capsys.readouterr().err.count("under its scheme") == 2
        with pytest.raises(dtx.DTensorError, match="under its scheme"):
            checkpoint.export({"w": np.ones(4)}, target, like=source, storage_options=hub.options)
        with pytest.raises(dtx.DTensorError, match="under its scheme"):
            state = {"a": paddle.nn.Layer(), "b": paddle.nn.Layer()}
            checkpoint.load(state, {"a": target, "b": source}, storage_options=hub.options)
    assert not hub.asked and not count.requests

    server.requests.clear()
    options = {"hf": hub.options, "s3": {"key": "someone", "secret": "made-up"}}
    checkpoint.export(source, target, storage_options=options)
    assert cli.main(["diff", source, target, "--storage-options", json.dumps(options)]) == 0
    assert all("someone" in request.environ["HTTP_AUTHORIZATION"] for request in server.requests)
    assert TOKEN not in str([request.environ for request in server.requests])


@pytest.mark.parametrize("like", ["hf://team/model", "hf://team/model@v1/encoder"])
def test_an_export_is_checked_against_weights_that_are_not_in_the_cache(hub, tmp_path, like):
    (tmp_path / COMMITS["v1"] / "encoder/config.json").write_text("{}")
    for tensors, message in [({"v": np.ones(4)}, "'w' is missing"), ({"w": np.ones(5)}, r"not \[4\]")]:
        with pytest.raises(dtx.DTensorError, match=message):
            checkpoint.export(tensors, tmp_path / "new", like=like, storage_options=hub.options)
    checkpoint.export({"w": np.ones(4)}, tmp_path / "new", like=like, storage_options=hub.options)
    assert not list((tmp_path / "cache").rglob("*.safetensors"))


def test_an_export_that_cannot_be_checked_says_so(hub, tmp_path):
    (tmp_path / COMMITS["main"] / "model.safetensors").unlink()
    with pytest.warns(UserWarning, match="not checked.*no safetensors"):
        checkpoint.export(
            {"v": np.ones(4)}, tmp_path / "new", like="hf://team/model", storage_options=hub.options
        )
