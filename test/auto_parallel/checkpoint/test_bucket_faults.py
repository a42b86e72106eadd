"""Whatever a bucket does, a call gives the right result, or an error on every rank and the old checkpoint."""

import collections
import os
import re
import signal
import threading

import numpy as np
import paddle.distributed as dist
import pytest
from s3_server import cut, error, slow
from support import S, mesh_of, sharded, whole

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext import checkpoint
from paddle_dtensor_ext.storage.formats.native import folder
from paddle_dtensor_ext.testing import RankFailure, run_ranks

SMALL = (4, 100)
# Each rank's file takes several parts to upload, and several requests to fetch.
LARGE = (2200, 2200)
IMPATIENT = {"config_kwargs": {"read_timeout": 1}}

pytestmark = pytest.mark.slow


def state_at(step, shape=SMALL, dim=0):
    return {"w": sharded(np.full(shape, step, "float32"), mesh_of(), S(dim)), "step": step}


def save(step, url, shape=SMALL, **options):
    checkpoint.save(state_at(step, shape), url, **options)


def whole_step(url):
    stored = checkpoint.open(url)
    assert (stored["w"].numpy() == stored.plain_values["step"]).all()
    return stored.plain_values["step"]


def has_no_debris(bucket, url):
    return len(bucket.files.ls(url)) == len(checkpoint.open(url).files) + 1


def is_commit(request):
    return request.method == "PUT" and request.path.endswith("dtx-manifest.json")


def without_conditions(request):
    for name in ("HTTP_IF_MATCH", "HTTP_IF_NONE_MATCH"):
        request.environ.pop(name, None)


def at_first_try(fault):
    """Each distinct request fails once."""
    seen = collections.Counter()

    def apply(request):
        seen[key := (request.method, request.path, request.query, request.environ.get("HTTP_RANGE"))] += 1
        return fault(request) if seen[key] == 1 else None

    return apply


def lost_reply(request):
    request.serve()
    return error(500, "InternalError")


PASSING = {
    "500": lambda request: error(500, "InternalError") if request.method != "HEAD" else None,
    "throttled": lambda request: error(503, "SlowDown") if ".safetensors" in request.path else None,
    "cut": lambda request: cut(request) if request.method == "GET" else None,
    "slow": lambda request: (
        slow(request, 1.5) if request.method == "GET" and "00001" in request.path else None
    ),
    "lost reply to the commit": lambda request: lost_reply(request) if is_commit(request) else None,
}


@pytest.mark.parametrize("fault", PASSING)
def test_a_fault_that_passes_changes_nothing(bucket, server, fault):
    url = f"{bucket.url}/last"
    checkpoint.save({"step": 0}, url)

    def check():
        save(1, url, LARGE)
        state = state_at(0, LARGE, dim=1)
        checkpoint.load(state, url, storage_options=IMPATIENT)
        assert state["step"] == 1 and (whole(state["w"]) == 1).all()

    with server.failing(at_first_try(PASSING[fault])):
        run_ranks(check, 2, timeout=180)
    assert has_no_debris(bucket, url)


LASTING = {
    "denied": (lambda r: r.method in ("PUT", "POST"), error(403, "AccessDenied", "Access Denied")),
    "denied to one rank": (lambda r: "00001" in r.path, error(403, "AccessDenied", "Access Denied")),
    "500 for a part": (lambda r: "partNumber=2" in r.query, error(500, "InternalError", "Access Denied")),
    "500 for the commit": (is_commit, error(500, "InternalError", "Access Denied")),
}


@pytest.mark.parametrize(
    ("fault", "blocking"), [*((name, True) for name in LASTING), ("denied to one rank", False)]
)
def test_a_write_that_keeps_failing_raises_on_every_rank(bucket, server, fault, blocking):
    url, (applies, reply) = f"{bucket.url}/last", LASTING[fault]
    checkpoint.save({"w": np.full(3, 1), "step": 1}, url)

    def check():
        with pytest.raises(
            dtx.CheckpointError, match=f"{url}.* cannot be written: Access Denied. Check the URL"
        ):
            checkpoint.save(state_at(2, LARGE), url, blocking=blocking).wait()

    with server.failing(lambda request: reply if applies(request) else None):
        run_ranks(check, 2)
    assert whole_step(url) == 1
    assert not bucket.files.list_multipart_uploads(bucket.url.removeprefix("s3://"))
    checkpoint.save({"w": np.full(3, 3), "step": 3}, url)
    assert whole_step(url) == 3 and has_no_debris(bucket, url)


def flipped(request):
    status, headers, (body,) = request.serve()
    return status, [pair for pair in headers if "checksum" not in pair[0]], [body[:-1] + b"\x55"]


def shortened(request):
    status, _, (body,) = request.serve()
    return status, [("Content-Length", str(len(body) - 1))], [body[:-1]]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda _: error(500, "InternalError", "It broke"), "00001.safetensors cannot be read: It broke"),
        (flipped, "00001.safetensors is damaged.*fails its hash"),
        (shortened, "00001.safetensors cannot be read: the store sent"),
    ],
    ids=["500", "a changed byte", "short"],
)
def test_a_read_that_keeps_failing_raises_on_every_rank(bucket, server, fault, message):
    url = f"{bucket.url}/last"
    run_ranks(save, 2, args=(1, url, LARGE))

    def check():
        state = state_at(0, LARGE, dim=1)
        with pytest.raises(dtx.CheckpointError, match=message):
            checkpoint.load(state, url)
        assert set(np.unique(whole(state["w"]))) <= {0, 1}

    with server.failing(lambda r: fault(r) if r.method == "GET" and "00001" in r.path else None):
        run_ranks(check, 3)


@pytest.mark.parametrize("call", ["save", "load", "latest", "export"])
def test_a_missing_bucket_raises_on_every_rank_and_is_not_made(bucket, call):
    url = f"{bucket.url}-typo/run"

    def check():
        with pytest.raises(dtx.CheckpointError, match=f"{url}.*(no bucket|is missing)"):
            getattr(checkpoint, call)(*[state_at(1)] * (call != "latest"), url)

    run_ranks(check, 2)
    assert not bucket.files.exists(f"{bucket.url}-typo")


def test_a_listing_that_is_denied_does_not_pass_for_an_empty_run(bucket, server):
    checkpoint.save({}, f"{bucket.url}/run/step-1")
    with (
        server.failing(lambda _: error(403, "AccessDenied")),
        pytest.raises(dtx.CheckpointError, match="cannot be read"),
    ):
        checkpoint.latest(f"{bucket.url}/run")


@pytest.mark.parametrize("target", ["step-2", "step-3"], ids=["overwriting", "pruning"])
def test_a_crash_before_any_write_leaves_the_old_checkpoint_or_the_new(bucket, server, target):
    """A crash leaves the bucket as it is at that moment, so one save yields a copy for every moment."""
    root, moments, steps = f"{bucket.url}/run", [], []

    def copy_first(request):
        if request.method not in ("GET", "HEAD"):
            moments.append(server.contents(root))

    run_ranks(lambda: [save(step, f"{root}/step-{step}") for step in (1, 2)], 2)
    with server.failing(copy_first):
        run_ranks(lambda: save(3, f"{root}/{target}", keep=1), 2)
    for number, files in enumerate(moments):
        crash = f"{bucket.url}/crash{number}"
        server.put_directly({f"{crash}/{name}": data for name, data in files.items()})
        steps.append(whole_step(checkpoint.latest(crash)))
        for name in files:
            if name.endswith("dtx-manifest.json"):
                whole_step(f"{crash}/{name}")
        checkpoint.save({"w": np.full(3, 4), "step": 4}, f"{crash}/{target}")
        assert whole_step(checkpoint.latest(crash)) == 4 and has_no_debris(bucket, f"{crash}/{target}")
    assert steps == sorted(steps) and set(steps) == {2, 3} and len(steps) > 8


@pytest.mark.parametrize(
    ("moment", "victim", "step"),
    [("partNumber=2", 1, 1), ("PUT.*manifest", 0, 1), ("DELETE", 0, 2)],
    ids=["in an upload", "at the commit", "after the commit"],
)
def test_a_kill_leaves_a_whole_checkpoint(bucket, server, tmp_path, moment, victim, step):
    url = f"{bucket.url}/last"
    checkpoint.save({"w": np.full(3, 1), "step": 1}, url)

    def run():
        (tmp_path / str(dist.get_rank())).write_text(str(os.getpid()))
        save(2, url, LARGE)

    def kill(request):
        if not re.search(moment, f"{request.method} {request.path} {request.query}"):
            return None
        if is_alive.acquire(blocking=False):
            os.kill(int((tmp_path / str(victim)).read_text()), signal.SIGKILL)
        return error(500, "InternalError")

    is_alive = threading.Lock()
    with server.failing(kill), pytest.raises(RankFailure, match="SIGKILL"):
        run_ranks(run, 2, echo=False)
    assert whole_step(url) == step
    checkpoint.save({"w": np.full(3, 3), "step": 3}, url)
    assert whole_step(url) == 3 and has_no_debris(bucket, url)


@pytest.mark.parametrize("conditions", ["obeyed", "ignored"])
@pytest.mark.parametrize("held_at", [".safetensors", ".draft", "dtx-manifest.json"])
@pytest.mark.parametrize("is_new", [False, True], ids=["overwriting", "new"])
def test_two_writers_never_mix(bucket, server, conditions, held_at, is_new):
    """One job stands still before a write, while another saves from start to end."""
    url, is_held = f"{bucket.url}/last", threading.Lock()
    if not is_new:
        checkpoint.save({"w": np.full(3, 0), "step": 0}, url)

    def overtake(request):
        if conditions == "ignored":
            without_conditions(request)
        if request.method == "PUT" and request.path.endswith(held_at) and is_held.acquire(blocking=False):
            checkpoint.save({"w": np.full(3, 2), "step": 2}, url)

    def slower():
        try:
            save(1, url)
        except dtx.CheckpointError as refusal:
            assert "another process saved into" in str(refusal)
            return 2
        return 1

    with server.failing(overtake):
        outcomes = run_ranks(slower, 2)
    assert outcomes == [whole_step(url)] * 2
    assert outcomes[0] == (1 if (conditions, held_at) == ("ignored", "dtx-manifest.json") else 2)


def test_without_conditional_writes_debris_stays_until_it_is_old(bucket, server, monkeypatch):
    url = f"{bucket.url}/last"
    bucket.files.pipe({f"{url}/dtx-piece-{'0' * 16}{end}": b"x" for end in (".lock", "-00000.safetensors")})
    with server.failing(without_conditions):
        checkpoint.save({"step": 1}, url)
        assert len(bucket.files.ls(url)) == 3
        monkeypatch.setattr(folder, "SECONDS_TO_ABANDON", 0)
        checkpoint.save({"step": 2}, url)
    assert has_no_debris(bucket, url)
