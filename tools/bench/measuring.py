"""Timing one job on one rank, with its peak memory."""

import ctypes
import gc
import os
import re
import statistics
import time
from pathlib import Path

MIB = 1 << 20
REPEATS = 5
_CORES = sorted(os.sched_getaffinity(0))


def process_figure(file, field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self", file).read_text())[1])


def timed(backend, run, check, *, repeats=REPEATS, calls=1, before=None):
    """The median seconds of `run()` between two barriers, and the rise in resident memory.

    `check` gets every result, outside the clock. `before` runs ahead of each repeat, also outside it.
    """
    seconds, peaks = [], []
    # A barrier can wake two ranks on one core, which doubles a short time.
    os.sched_setaffinity(0, {_CORES[backend.rank % len(_CORES)]})
    for _ in range(repeats):
        if before:
            before()
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        resident = process_figure("status", "VmRSS")
        backend.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            result = run()
        seconds.append((time.perf_counter() - start) / calls)
        backend.barrier()
        peaks.append((process_figure("status", "VmHWM") - resident) * 1024)
        check(result)
        del result
    return {"seconds": statistics.median(seconds), "peak": max(peaks)}


def slowest(by_rank):
    """A job takes as long as its slowest rank."""
    return {key: max(figures[key] for figures in by_rank) for key in by_rank[0]}
