"""How the tests start their ranks.

GPU ranks are new interpreters, which inherit nothing from the test. Those take seconds each, so by default
ranks are forked from a server that holds only imports, and get their function by cloudpickle as GPU ranks do.
"""

import contextlib
import functools
import io
import marshal
import os
import pickle
import subprocess
import sys
import types
import warnings
from multiprocessing.connection import Connection, Pipe

import cloudpickle
import s3_server

from paddle_dtensor_ext.testing import run_ranks

# Functions that each rank calls before the test's own. Tests add to them through the fixture `on_each_rank`.
preparations = []


@contextlib.contextmanager
def runner(kind):
    """Yields a stand-in for `run_ranks` whose ranks are "clean", "fresh" or "forked"."""
    with _server() if kind == "clean" else contextlib.nullcontext(run_ranks) as start:

        @functools.wraps(run_ranks)
        def run(target, ranks=2, *, args=(), kwargs=None, **options):
            __tracebackhide__ = True
            if not callable(target):
                return run_ranks(target, ranks, args=args, kwargs=kwargs, **options)
            calls = [*preparations, functools.partial(target, *args, **(kwargs or {}))]
            if kind != "forked":
                calls = [functools.partial(_load_and_call, _pickled(call)) for call in calls]
            results = start(functools.partial(_call_all, calls), ranks, **options)
            return [result and pickle.loads(result) for result in results]

        yield run


class _Pickler(cloudpickle.Pickler):
    def persistent_id(self, value):
        # Whether these survive a pickle depends on the version of Paddle.
        if type(value).__module__ in ("paddle", "paddle.base.libpaddle"):
            raise TypeError(f"a {type(value).__name__} would travel to the ranks. Make it there.")

    def reducer_override(self, value):
        if isinstance(value, types.CodeType):  # cloudpickle drops the file's name, which tracebacks need.
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _pickled(call):
    _Pickler(buffer := io.BytesIO()).dump(call)
    return buffer.getvalue()


def _load_and_call(data):
    return pickle.loads(data)()


def _call_all(calls):
    """The last result, as bytes, so that the server never builds anything of a test's."""
    return pickle.dumps([call() for call in calls][-1])


@contextlib.contextmanager
def _server():
    ours, theirs = Pipe()
    code = f"import sys; sys.path[:] = {sys.path!r}; import ranks; ranks.serve({theirs.fileno()})"
    with theirs:
        process = subprocess.Popen([sys.executable, "-c", code], pass_fds=[theirs.fileno()])

    def start(target, ranks, **options):
        __tracebackhide__ = True
        ours.send((dict(os.environ), os.getcwd(), sys.path, target, ranks, options))
        outcome, output, errors = ours.recv()
        sys.stdout.write(output)
        sys.stderr.write(errors)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    try:
        yield start
    finally:
        ours.close()
        process.kill()
        process.wait()


def serve(descriptor):
    connection = Connection(descriptor)
    connection.poll(None)  # Tests without ranks need not pay for the imports.
    _import_for_ranks()
    with contextlib.suppress(EOFError):
        while True:
            environment, folder, sys.path[:], target, ranks, options = connection.recv()
            os.environ.clear()
            os.environ.update(environment)
            os.chdir(folder)
            output, errors = io.StringIO(), io.StringIO()
            with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
                try:
                    outcome = run_ranks(target, ranks, **options)
                except Exception as error:
                    outcome = error
            connection.send((outcome, output.getvalue(), errors.getvalue()))


def _import_for_ranks():
    """The slow ones, which each rank would otherwise repeat."""
    warnings.filterwarnings("ignore", "No ccache found")
    import numpy.testing  # noqa: F401
    import paddle  # noqa: F401
    import pytest  # noqa: F401
    import scipy.stats  # noqa: F401

    with contextlib.suppress(ImportError):
        import s3fs  # noqa: F401

        s3_server.share_client_data()
