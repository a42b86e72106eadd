"""Times each job on this package, stock Paddle and PyTorch in turn, and fails if a target is missed."""

import argparse
import json
import logging
import os
import subprocess
import sys
import tempfile
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")

from paddle_dtensor_ext.testing import run_ranks

from . import extras, floors, report
from .jobs import JOBS, SIDE, load
from .measuring import MIB, slowest
from .paddle_backends import Ours, Stock

GROWING_JOBS = ("uniform", "load", "load-swapped", "load-tiny", "save", "reshard")
# They are over in a moment, in which a shared machine may run at half its speed. So they get more rounds.
BRIEF_JOBS = ("operator", "operator-grad", "token", "load-tiny", "map", "map-grad")
MAX_TOLL, MAX_SHARE = 0.3e-6, 0.01


class Bench:
    def __init__(self, scratch):
        self._scratch = scratch
        command = [sys.executable, "-m", f"{__package__}.torch_backend"]
        self._torch = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def close(self):
        self._torch.stdin.close()
        self._torch.wait()

    def on_paddle(self, job, backend=Ours, *arguments, ranks=2):
        """Every measurement gets new processes and an empty folder."""
        with tempfile.TemporaryDirectory(dir=self._scratch) as parent:
            folder = Path(parent, "files")
            by_rank = run_ranks(
                lambda: job(backend(), folder, *arguments), ranks, timeout=900, device="cpu", echo=False
            )
        return slowest(by_rank)

    def on_torch(self, name):
        with tempfile.TemporaryDirectory(dir=self._scratch) as parent:
            print(json.dumps([name, f"{parent}/files"]), file=self._torch.stdin, flush=True)
            answer = self._torch.stdout.readline()
        return json.loads(answer) if answer else sys.exit("The PyTorch side failed; its error is above.")

    def one_round(self, name):
        job = JOBS[name]
        figures = {"ours": self.on_paddle(job.run, Ours, 1), "torch": self.on_torch(name)}
        if "stock" in job.must:
            figures["stock"] = self.on_paddle(job.run, Stock, 1)
        if job.floor:
            figures["floor"] = self.on_paddle(getattr(floors, job.floor))
        return figures


def show(title, figures):
    text = f"| {title} | {report.duration(figures['seconds'])} | {figures['peak'] / MIB:.0f} |"
    if "rchar" in figures:
        text += (
            f" {figures['rchar'] / MIB:.0f} MiB asked for, {figures['read_bytes'] / MIB:.0f} MiB from disk"
        )
    print(f"{text} |", flush=True)


def show_overheads(bench):
    """Returns the lines of those that are over their limits."""
    toll, share = (
        bench.on_paddle(extras.toll, ranks=1)["seconds"],
        bench.on_paddle(extras.share_of_checks)["share"],
    )
    lines = {
        f"The gate adds {report.duration(toll)} to a dense call (limit {report.duration(MAX_TOLL)}).": toll
        > MAX_TOLL,
        f"The checks of replicas take {share:.2%} of 500 steps (limit {MAX_SHARE:.0%}).": share > MAX_SHARE,
    }
    print("", *lines, sep="\n", flush=True)
    return [line for line, is_over in lines.items() if is_over]


def show_extras(bench):
    print("\n| Ours alone | Time | Peak MiB per rank | Read per rank |\n|---|---|---|---|")
    show("Pause of a non-blocking save of 512 MiB", bench.on_paddle(extras.save_pause))
    show("Load 512 MiB from a cold page cache", bench.on_paddle(load(8, SIDE, 0, cold=True), Ours, 1))
    show("The same, S(0) as S(1)", bench.on_paddle(load(8, SIDE, 1, cold=True), Ours, 1))
    show(
        "One rank's load from 1,024 ranks x 1,000 tensors",
        bench.on_paddle(extras.load_from_large_job, ranks=1),
    )
    try:
        source = extras.weights.find_folder("distilbert/distilgpt2")
    except OSError as error:
        print(f"distilgpt2 is left out, since the hub cannot be reached: {error}", file=sys.stderr)
    else:
        show("distilgpt2 from file to first token", bench.on_paddle(extras.first_token(source)))
    for name in GROWING_JOBS:
        show(f"{JOBS[name].title}, x10", bench.on_paddle(JOBS[name].run, Ours, 10))
        show(f"{JOBS[name].title}, 4 ranks", bench.on_paddle(JOBS[name].run, Ours, 1, ranks=4))


def main():
    parser = argparse.ArgumentParser(prog="python -m tools.bench", description=__doc__)
    parser.add_argument(
        "jobs", nargs="*", metavar="JOB", help=f"any of {', '.join(JOBS)}, overheads, extras (default: all)"
    )
    parser.add_argument(
        "--rounds", type=int, default=3, help="how often the contenders alternate (default: 3)"
    )
    parser.add_argument("--folder", help="where checkpoints are written (default: the temporary folder)")
    parser.add_argument("--chart", default="docs/benchmark.png", help="drawn after a run of all jobs")
    arguments = parser.parse_args()
    chosen = arguments.jobs or [*JOBS, "overheads", "extras"]
    if unknown := set(chosen) - {*JOBS, "overheads", "extras"}:
        parser.error(f"there is no job {', '.join(sorted(unknown))}")

    logging.disable(
        logging.INFO
    )  # Paddle turns it on for every library, whose lines would break up the tables
    bench, results, misses = Bench(arguments.folder), {}, []
    try:
        print(report.HEADER)
        for name in (name for name in JOBS if name in chosen):
            rounds = arguments.rounds * (3 if name in BRIEF_JOBS else 1)
            results[name] = [bench.one_round(name) for _ in range(rounds)]
            print(report.row(name, results[name]), flush=True)
        if len(results) == len(JOBS):
            report.draw(results, arguments.chart)
        if "overheads" in chosen:
            misses += show_overheads(bench)
        if "extras" in chosen:
            show_extras(bench)
    finally:
        bench.close()
    if aims := report.misses(results, "aim"):
        print("\nAims that are not reached:", *aims, sep="\n")
    if misses := misses + report.misses(results, "must"):
        sys.exit("\nMissed:\n" + "\n".join(misses))
    print("\nEvery target that was measured holds.")


if __name__ == "__main__":
    main()
