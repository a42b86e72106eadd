"""Many cases in one run of ranks, or in one loop, with failures that still name their case."""

import contextlib
import inspect
import tempfile
import types
import unittest
from pathlib import Path

import pytest

from paddle_dtensor_ext import testing

_FAILURE = pytest.StashKey()


@contextlib.contextmanager
def naming(case):
    """Puts a drawn case into whatever the block raises."""
    try:
        yield
    except (Exception, pytest.fail.Exception) as error:
        raise AssertionError(f"in the case {case}: {error}") from error


def run_on_ranks(item):
    """Runs a test that is marked `on_ranks`, along with its later cases, unless an earlier one has run it.

    Its arguments must all come from `parametrize`. It may use fixtures through `usefixtures`.
    """
    __tracebackhide__ = True
    while _FAILURE not in item.stash:
        later = item.session.items[item.session.items.index(item) :]
        _run_together([other for other in later if _shares_run(item, other) and _FAILURE not in other.stash])
    if failure := item.stash[_FAILURE]:
        raise failure


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _arguments(item):
    return {name: _parameters(item)[name] for name in inspect.signature(item.function).parameters}


def _setting(item):
    """The parameters that hold for a whole run: those of fixtures, and `ranks`, the number of ranks."""
    arguments = _arguments(item)
    return {
        name: value for name, value in _parameters(item).items() if name not in arguments or name == "ranks"
    }


def _shares_run(item, other):
    return other is item or (
        getattr(other, "function", None) is item.function
        and _setting(other) == _setting(item)
        and not other.get_closest_marker("skip")
        and not any(mark.args[0] for mark in other.iter_markers("skipif"))
    )


def _run_together(items):
    """A failure ends the run, since it leaves the ranks out of step. Cases not yet finished stay pending."""
    first, cases = items[0], [_arguments(item) for item in items]
    mark = first.get_closest_marker("on_ranks")
    ranks = _setting(first).get("ranks") or (mark.args[0] if mark.args else 2)
    # A copy travels by value, and so keeps pytest's rewritten assertions.
    function = types.FunctionType(first.function.__code__, first.function.__globals__)
    with tempfile.TemporaryDirectory() as folder:
        try:
            testing.run_ranks(_run_cases, ranks, args=(function, cases, folder), **mark.kwargs)
            finished = len(items)
        except unittest.SkipTest:
            pytest.fail("A skip on the ranks would hide other cases. Mark the case with skipif.")
        except testing.RankFailure as failure:
            progress = [len(list(Path(folder).glob(f"{rank}-*"))) for rank in range(ranks)]
            finished = min(progress)
            failed = min(finished if failure.rank is None else progress[failure.rank], len(items) - 1)
            items[failed].stash[_FAILURE] = failure
    for item in items[:finished]:
        item.stash.setdefault(_FAILURE, None)


def _run_cases(function, cases, folder):
    import paddle.distributed as dist

    for index, arguments in enumerate(cases):
        function(**arguments)
        Path(folder, f"{dist.get_rank()}-{index}").touch()
