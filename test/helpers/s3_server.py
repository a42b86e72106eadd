"""A real S3 server on this machine, which counts what it serves and can be told to misbehave."""

import contextlib
import functools
import logging
import os
import ssl
import threading
import time
import uuid
from types import SimpleNamespace

import pytest


class Server:
    """`fault(request)` may return a reply in place of the server's. `request.serve()` gives the server's own."""

    def __init__(self):
        from moto.server import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
        self._app = create_backend_app("s3")
        # S3 checks a condition and writes in one step, which moto does not.
        self._turn = threading.Lock()
        self.fault, self.requests = None, []
        self._server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        self.endpoint = f"http://127.0.0.1:{self._server.port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def _answer(self, environ, start_response):
        from werkzeug.test import run_wsgi_app

        def serve():
            with self._turn:
                body, status, headers = run_wsgi_app(self._app, environ, buffered=True)
            return status, list(headers), [b"".join(body)]

        request = SimpleNamespace(
            method=environ["REQUEST_METHOD"], path=environ["PATH_INFO"], query=environ["QUERY_STRING"], sent=0
        )
        request.serve, request.environ = serve, environ
        self.requests.append(request)
        status, headers, body = (self.fault and self.fault(request)) or serve()
        if isinstance(body, list) and request.method == "GET":
            request.sent = len(body[0])
        start_response(status, headers)
        return body

    @contextlib.contextmanager
    def failing(self, fault):
        self.fault = fault
        try:
            yield
        finally:
            self.fault = None

    @contextlib.contextmanager
    def counting(self):
        first, count = len(self.requests), SimpleNamespace()
        yield count
        count.requests = len(self.requests) - first
        count.bytes = sum(request.sent for request in self.requests[first:])

    def put_directly(self, contents):
        """By URL, without a request for each."""
        for url, data in contents.items():
            _backend().put_object(*url.removeprefix("s3://").split("/", 1), data)

    def contents(self, url):
        """The files under a URL, by the rest of theirs."""
        name, prefix = f"{url}/".removeprefix("s3://").split("/", 1)
        with self._turn:
            keys = _backend().get_bucket(name).keys
            return {key.removeprefix(prefix): keys[key].value for key in list(keys) if key.startswith(prefix)}

    def close(self):
        self._server.shutdown()


def share_client_data():
    """Each client reads megabytes of JSON and the world's certificates. Forks of this process share one reading."""
    from aiobotocore.httpsession import AIOHTTPSession
    from botocore.loaders import JSONFileLoader, Loader

    loader = Loader()
    read, services = functools.cache(JSONFileLoader().load_file), loader.list_available_services
    JSONFileLoader.load_file = lambda _, path: read(path)
    Loader.list_available_services = lambda _, type_name: services(type_name)
    for name in ("endpoints", "partitions", "sdk-default-configuration"):
        loader.load_data(name)
    for kind in ("service-2", "endpoint-rule-set-1"):
        loader.load_service_model("s3", kind)
    context = ssl.create_default_context()
    AIOHTTPSession._build_verify_context = lambda *_: context


def _backend():
    from moto.core import DEFAULT_ACCOUNT_ID
    from moto.s3.models import s3_backends

    return s3_backends[DEFAULT_ACCOUNT_ID]["aws"]


def error(status, code, message="As the test wishes"):
    text = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()
    return (
        f"{status} {code}",
        [("Content-Type", "application/xml"), ("Content-Length", str(len(text)))],
        [text],
    )


def cut(request):
    """Half of the promised body, and then the connection ends."""
    status, headers, (body,) = request.serve()

    def half():
        yield body[: len(body) // 2]
        raise ConnectionError

    return status, headers, half()


def slow(request, seconds):
    time.sleep(seconds)
    return request.serve()


@pytest.fixture(scope="module")
def server():
    pytest.importorskip("moto")
    pytest.importorskip("s3fs")
    with contextlib.closing(Server()) as started:
        yield started


@pytest.fixture
def bucket(server, monkeypatch):
    """A new bucket's `url`, and a client `files`. The environment leads there, and to no other host."""
    import s3fs

    monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
    monkeypatch.setenv("no_proxy", ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy")])))
    s3fs.S3FileSystem.clear_instance_cache()
    files, name = s3fs.S3FileSystem(use_listings_cache=False), f"runs-{uuid.uuid4().hex[:8]}"
    files.mkdir(name)
    yield SimpleNamespace(url=f"s3://{name}", files=files)
    server.fault = None
    _backend().reset()
    server.requests.clear()
