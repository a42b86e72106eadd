"""Paddle's store and thousands of ranks in one process, on a simulated clock. The ranks run the real exchange code."""

import collections
import contextlib
import heapq
import itertools
import os
import random
from unittest import mock

import greenlet

from paddle_dtensor_ext.comm import store
from paddle_dtensor_ext.runtime import world

# One thread serves the requests in turn. Twenty polls a second from each of 2,600 ranks fill it.
REQUESTS_PER_SECOND = 52_000
BYTES_PER_SECOND = 1.25e9


class SimulatedStore:
    """It is also the clock. `requests` counts by rank."""

    def __init__(self):
        self.requests, self.bytes, self.now = collections.Counter(), 0, 0.0
        self._values, self._busy_until = {}, 0.0
        self._due, self._order, self._rank = [], itertools.count(), 0

    def run(self, size, call, lateness=None):
        """The result or the error of `call(rank)` on each rank. They arrive within a second, plus `lateness[rank]`."""
        outcomes, arrivals = [None] * size, random.Random(0)

        def run_rank():
            rank = self._rank
            try:
                outcomes[rank] = call(rank)
            except Exception as error:
                outcomes[rank] = error

        self._main = greenlet.getcurrent()
        for rank in range(size):
            arrival = self.now + arrivals.random() + (lateness or {}).get(rank, 0)
            heapq.heappush(self._due, (arrival, next(self._order), rank, greenlet.greenlet(run_rank)))
        with contextlib.ExitStack() as patches:
            patches.enter_context(mock.patch.dict(os.environ, PADDLE_TRAINERS_NUM=str(size)))
            patches.enter_context(mock.patch.object(world, "rank", lambda: self._rank))
            patches.enter_context(mock.patch.multiple(store, connection=lambda: self, time=self))
            while self._due:
                self.now, _, self._rank, runner = heapq.heappop(self._due)
                runner.switch()
        return outcomes

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        heapq.heappush(self._due, (self.now + seconds, next(self._order), self._rank, greenlet.getcurrent()))
        self._main.switch()

    def add(self, key, count):
        self._serve(1, len(key) + 16)
        self._values[key] = self._values.get(key, 0) + count
        return self._values[key]

    def set(self, key, text):
        self._serve(1, len(key) + len(text))
        self._values[key] = text.encode()

    def get(self, key):
        # Paddle's client sends a wait ahead of each get.
        self._serve(2, 2 * len(key) + len(self._values[key]))
        return self._values[key]

    def _serve(self, count, nbytes):
        self.requests[self._rank] += count
        self.bytes += nbytes
        work = count / REQUESTS_PER_SECOND + nbytes / BYTES_PER_SECOND
        self._busy_until = max(self._busy_until, self.now) + work
        self.sleep(self._busy_until - self.now)
