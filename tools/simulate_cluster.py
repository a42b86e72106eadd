"""A save and two loads of a 70B-parameter model with its AdamW state, on thousands of simulated ranks.

    python -m tools.simulate_cluster [--ranks 1024 4096 16384] [--layers 80]

This process is rank 0: it holds real shards, and calls `checkpoint.save` and `checkpoint.load`. At each exchange all
ranks run the real exchange code over a simulated store, the others with messages like rank 0's. Their files are sparse
zeros. The run fails if the store's load for each rank, or a rank's metadata, grows with the job.
"""

import argparse
import collections
import ctypes
import gc
import multiprocessing
import os
import re
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np

from paddle_dtensor_ext import checkpoint, dtypes
from paddle_dtensor_ext.checkpoint import save_job
from paddle_dtensor_ext.checkpoint.reading import load_plan
from paddle_dtensor_ext.comm import control
from paddle_dtensor_ext.layout import REPLICATE, Mesh, Shard
from paddle_dtensor_ext.runtime import convert, memory, tensors
from paddle_dtensor_ext.storage.files import DataFile

from .simulated_store import SimulatedStore
from .write_large_checkpoint import write_zeros

HIDDEN, INNER, KEYS, VOCABULARY = 8192, 28672, 1024, 128256
COLUMNS, ROWS, VECTOR = (Shard(0), Shard(1)), (Shard(1), Shard(0)), (Shard(0), REPLICATE)
LAYER = {
    "self_attn.q_proj": ((HIDDEN, HIDDEN), COLUMNS),
    "self_attn.k_proj": ((HIDDEN, KEYS), COLUMNS),
    "self_attn.v_proj": ((HIDDEN, KEYS), COLUMNS),
    "self_attn.o_proj": ((HIDDEN, HIDDEN), ROWS),
    "mlp.gate_proj": ((HIDDEN, INNER), COLUMNS),
    "mlp.up_proj": ((HIDDEN, INNER), COLUMNS),
    "mlp.down_proj": ((INNER, HIDDEN), ROWS),
    "input_layernorm": ((HIDDEN,), VECTOR),
    "post_attention_layernorm": ((HIDDEN,), VECTOR),
}
OTHERS = {
    "embed_tokens": ((VOCABULARY, HIDDEN), ROWS),
    "norm": ((HIDDEN,), VECTOR),
    "lm_head": ((HIDDEN, VOCABULARY), COLUMNS),
}
FLOAT32 = np.dtype("float32")
PARTS = {"model.{}.weight": dtypes.BFLOAT16} | {
    f"optimizer.model.{{}}.weight.{name}": FLOAT32 for name in ("master_weight", "moment1", "moment2")
}
TENSOR_RANKS = 8
# By how much a figure for each rank may differ between two sizes of the job.
GROWTH = 1.25


def state_of(ranks, tensor_ranks, layers, value):
    """Fully sharded over the data axis, and tensor parallel over the other."""
    mesh = Mesh.of([ranks // tensor_ranks, tensor_ranks])
    weights = {f"layers.{n}.{name}": each for n in range(layers) for name, each in LAYER.items()} | OTHERS
    state = {}
    for part, dtype in PARTS.items():
        for name, (shape, placements) in weights.items():
            tensor = tensors.spec_for(convert.layout_from(shape, mesh, placements)).allocate(dtype)
            memory.host_array(tensor)[...] = value
            state[part.format(name)] = tensor
    return state


def in_child(function):
    """So that its memory is not counted as this rank's."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=lambda: sender.send(function()))
    child.start()
    sender.close()
    try:
        return receiver.recv()
    finally:
        child.join()


class Job:
    """Stands in for the other ranks during one call, and collects its figures."""

    def __init__(self, size):
        self.size, self.figures = size, collections.Counter()
        self._exchange = control._exchange

    def measure(self, call):
        def aside(function):
            def run(*arguments):
                start = time.perf_counter()
                try:
                    return function(*arguments)
                finally:
                    self.figures["planning"] -= time.perf_counter() - start

            return run

        def counted_read(file, offset, count, read=DataFile.read):
            data = read(file, offset, count)
            self.figures["metadata"] += len(data)
            return data

        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        resident, start = kibibytes("VmRSS"), time.perf_counter()
        with (
            mock.patch.object(control, "_exchange", aside(self.exchange)),
            mock.patch.object(save_job, "write_pieces", aside(save_job.write_pieces)),
            mock.patch.object(load_plan.LoadPlan, "read", aside(load_plan.LoadPlan.read)),
            mock.patch.object(DataFile, "read", counted_read),
        ):
            call()
        self.figures["planning"] += time.perf_counter() - start
        self.figures["memory"] = (kibibytes("VmHWM") - resident) << 10
        return dict(self.figures)

    def exchange(self, channel, ranks, envelope, combine, hint):
        def simulate():
            message_of, store, figures = self._messages(envelope["value"], combine), SimulatedStore(), {}

            def timed(values):
                start = time.perf_counter()
                result = combine(values)
                figures["combining"] = time.perf_counter() - start
                return result

            def call(rank):
                answer = self._exchange(channel, ranks, {**envelope, "value": message_of(rank)}, timed, hint)
                return None if rank else answer

            outcomes = store.run(self.size, call)
            for outcome in outcomes:
                if isinstance(outcome, Exception):
                    raise outcome
            counts = {"requests": store.requests.total(), "bytes": store.bytes, "seconds": store.now}
            return outcomes[0], {**figures, **counts, "exchanges": 1}

        assert len(ranks) == self.size and "fault" not in envelope, envelope
        ranks = range(self.size)
        answer, figures = in_child(simulate)
        self.figures.update(figures)
        return answer

    def _messages(self, own, combine):
        """What each rank says, given what rank 0 does."""
        if combine is save_job._group_alike:
            return lambda rank: {name: own[name] for name in ("inventory", "blocking")} if rank else own
        if combine is save_job._merge:
            return lambda rank: (0, None, own[2]) if rank else own
        if getattr(combine, "__func__", None) is save_job.SaveJob._write_draft:
            sizes = self._write_files(combine.__self__)
            return lambda rank: (sizes[rank % TENSOR_RANKS], own[1])
        return lambda rank: own

    def _write_files(self, job):
        """Only the files near rank 0's, which it may read, get their hashes."""
        sizes = []
        for first in range(TENSOR_RANKS):
            paths = [job._files.data(rank) for rank in range(first, self.size, TENSOR_RANKS) if rank]
            sizes.append(write_zeros(paths[:4], job._plan, first))
            for path in paths[4:]:
                path.touch()
                os.truncate(path, sizes[-1])
        return sizes


def kibibytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def simulate(size, layers, root):
    """The figures of each call."""
    os.environ.update(PADDLE_TRAINER_ID="0", PADDLE_TRAINERS_NUM=str(size))
    state = state_of(size, TENSOR_RANKS, layers, 0)
    figures = {"save": Job(size).measure(lambda: checkpoint.save(state, root))}
    for name, tensor_ranks in (("load", TENSOR_RANKS), ("load on another mesh", TENSOR_RANKS // 2)):
        state.clear()
        state.update(state_of(size, tensor_ranks, layers, 1))
        figures[name] = Job(size).measure(lambda: checkpoint.load(state, root))
        if any(memory.host_array(tensor).any() for tensor in state.values()):
            raise AssertionError(f"the {name} gave wrong values")
    return figures


def growing(by_size):
    """The figures that grow faster than the ranks, or at all if they are one rank's."""
    small, large = min(by_size), max(by_size)
    return [
        f"{figure} of the {call}"
        for call, figures in by_size[large].items()
        for figure, scale in (("requests", large / small), ("bytes", large / small), ("metadata", 1))
        if figures.get(figure, 0) > GROWTH * scale * by_size[small][call].get(figure, 0)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1024, 4096, 16384])
    parser.add_argument("--layers", type=int, default=80)
    options, by_size = parser.parse_args(), {}
    print("| Call | Ranks | Store requests a rank | Store KiB a rank | In the store | Combining |", end="")
    print(" Metadata read | Planning | Memory |\n" + "|---" * 9 + "|", flush=True)
    for size in options.ranks:
        with tempfile.TemporaryDirectory() as root:
            by_size[size] = in_child(lambda size=size: simulate(size, options.layers, Path(root, "step")))
        for call, each in by_size[size].items():
            print(
                f"| {call} | {size:,} | {each['requests'] / size:.0f} | {each['bytes'] / size / 1024:.0f} "
                f"| {each['seconds']:.1f} s | {each['combining']:.2f} s | {each.get('metadata', 0) / 1024:,.0f} KiB "
                f"| {each['planning']:.2f} s | {each['memory'] / 2**20:.0f} MiB |",
                flush=True,
            )
    if faults := growing(by_size):
        sys.exit(f"These grow with the job: {', '.join(faults)}.")


if __name__ == "__main__":
    main()
