"""The samples in a page of the manual, and running them in the page's order, in one folder.

- A `python` block whose first line is `# name.py` is written to that file.
- Any other runs on 2 ranks, with the names of the blocks right before it. `<!-- ranks: N -->` in front of it starts a
  new job of N. Rank 0 must print the `text` block beneath it, or nothing if there is none.
- In a `console` block, each `$ ` line must succeed, and print the lines beneath it.
- An `sh` block is not run.
"""

import contextlib
import dataclasses
import functools
import io
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

from paths import ROOT

from paddle_dtensor_ext import testing

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"(?ms)^```(\w*)\n(.*?)^```$")
LAUNCH = re.compile(r"(?:\w+=\w+ )*python -m paddle\.distributed\.launch --nproc_per_node (\d+) (.*)")


@dataclasses.dataclass
class Sample:
    kind: str  # "file", "code" or "command"
    line: int
    text: str
    shown: str = ""
    new_job: int | None = None


def samples_in(page):
    text, samples, end = page.read_text(), [], 0
    previous = None
    for block in FENCE.finditer(text):
        language, body = block.groups()
        line, between = text.count("\n", 0, block.start()) + 2, text[end : block.start()]
        if language == "python":
            ranks = re.search(r"<!-- ranks: (\d+) -->", between)
            kind = "file" if re.match(r"# \w+\.py\n", body) else "code"
            samples.append(Sample(kind, line, body, new_job=ranks and int(ranks[1])))
        elif language == "text" and previous == "python" and not between.strip():
            assert samples[-1].kind == "code", f"{page.name}:{line}: a file prints nothing"
            samples[-1].shown = body
        elif language == "console":
            assert body.startswith("$ "), f"{page.name}:{line}: this output has no command"
            for found in re.finditer(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", body):
                samples.append(Sample("command", line + body.count("\n", 0, found.start()), *found.groups()))
        else:
            assert language in ("sh", "text", "json"), f"{page.name}:{line}: nothing runs {language!r}"
        previous, end = language, block.end()
    return samples


def run_page(page, folder, *, with_launcher=False):
    """Yields each sample with what it printed. Forked ranks stand in for the slow launcher, unless it is asked for."""
    samples, environment, ranks = samples_in(page), _environment(), 2
    if not with_launcher:  # It fails on an empty list of devices.
        environment["CUDA_VISIBLE_DEVICES"] = ""
    on_ranks = functools.partial(testing.run_ranks, device="cpu")  # The outputs shown are a CPU's.
    while samples:
        sample = samples.pop(0)
        if sample.kind == "file":
            (folder / sample.text.split()[1]).write_text(sample.text)
        elif sample.kind == "code":
            job, ranks = [sample], sample.new_job or ranks
            while samples and samples[0].kind == "code" and not samples[0].new_job:
                job.append(samples.pop(0))
            blocks = [(f"{page.name}:{each.line}", each.text) for each in job]
            yield from zip(job, on_ranks(_run_blocks, ranks, args=(folder, blocks))[0], strict=True)
        elif setting := re.match(r"export (\w+)=(\S+)", sample.text):
            environment[setting[1]] = setting[2]
        elif (launch := LAUNCH.fullmatch(sample.text)) and not with_launcher:
            command = shlex.split(launch[2], comments=True)
            yield sample, on_ranks(_run_script, int(launch[1]), args=(folder, command))[0]
        else:
            yield sample, _run_command(sample.text, folder, environment)


def stale_outputs(page, folder):
    return [
        f"{page.name}:{sample.line} shows\n{sample.shown}but prints\n{printed}"
        for sample, printed in run_page(page, folder)
        if lines_of(printed) != lines_of(sample.shown)
    ]


def lines_of(output):
    return [line.rstrip() for line in output.splitlines()]


def _run_blocks(folder, blocks):
    os.chdir(folder)
    names, printed = {"__name__": "__main__"}, []
    for place, code in blocks:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            try:
                exec(compile(code, "sample.py", "exec"), names)
            except Exception as error:
                raise AssertionError(f"the sample at {place} raised") from error
        printed.append(output.getvalue())
    return printed


def _run_script(folder, command):
    os.chdir(folder)
    sys.argv = command
    sys.path.insert(0, str(folder))
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(command[0], run_name="__main__")
    return output.getvalue()


def _environment():
    """Offline and on 127.0.0.1, with this interpreter's commands first."""
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment.pop("PADDLE_DISTRI_BACKEND", None)  # A page must say so itself.
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    return environment | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "POD_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }


def _run_command(command, folder, environment):
    # Unlike subprocess's SIGKILL, the SIGTERM of `timeout` lets a launcher end its ranks.
    done = subprocess.run(
        ["timeout", "--kill-after=20", "240", "bash", "-c", command],
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, f"{command} exited with {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout
