"""`MultiRankTestCase`."""

import functools
import os
import unittest
from collections.abc import Mapping
from typing import Any

from .running import DEFAULT_TIMEOUT, run_ranks


class MultiRankTestCase(unittest.TestCase):
    """Runs each test method on `ranks` processes, through `run_ranks`.

    `setUp` and `tearDown` run once, in the calling process, so a folder made there is shared by the
    ranks. What a test method stores on `self` stays on its rank.

    The class attributes `timeout`, `env` and `device` go to `run_ranks`.

    >>> import unittest
    >>> class TestWorld(dtx.testing.MultiRankTestCase):
    ...     ranks = 3
    ...     def test_has_three_ranks(self):
    ...         self.assertEqual(dist.get_world_size(), 3)
    >>> TestWorld("test_has_three_ranks").run(unittest.TestResult()).wasSuccessful()
    True
    """

    ranks: int = 2
    timeout: float = DEFAULT_TIMEOUT
    env: Mapping[str, str] | None = None
    device: str | None = None

    def __init__(self, methodName: str = "runTest") -> None:
        super().__init__(methodName)
        method = getattr(self, methodName, None)
        if method is None:
            return

        @functools.wraps(method)  # Keeps the marks of skip and expectedFailure.
        def on_ranks() -> None:
            __tracebackhide__ = True
            # Without its outcome, a failed subTest raises instead of being noted in a copy of the result.
            state: dict[str, Any] = {**vars(self), "_outcome": None, "_cleanups": []}
            del state[methodName]
            arguments = (type(self), methodName, state)
            run_ranks(
                _call, self.ranks, args=arguments, timeout=self.timeout, env=self.env, device=self.device
            )

        setattr(self, methodName, on_ranks)

    @property
    def rank(self) -> int:
        return int(os.environ.get("PADDLE_TRAINER_ID", "0"))


def _call(case_type: type[MultiRankTestCase], name: str, state: dict[str, Any]) -> None:
    case = case_type.__new__(case_type)
    vars(case).update(state)
    try:
        getattr(case, name)()
    finally:
        for function, args, kwargs in reversed(state["_cleanups"]):
            function(*args, **kwargs)
