"""Runs the tests on each supported Paddle build, each in an environment of its own.

    python tools/matrix.py                                        # everything, on all builds
    python tools/matrix.py --builds 3.0.0 gpu-2.6.2 -- -m core    # what follows -- goes to pytest

Then every build saves a model made from one seed, and loads what each of the others saved.

`--only exchange` runs just that. Any release on PyPI can be named as a build. For a GPU wheel the CUDA kernels are
built too, with CUDACXX or the nvcc on PATH. To support a new release, add it to SUPPORTED here and to TESTED in
runtime/version.py. Differences belong in runtime/, and stand-ins for missing headers in csrc/private_abi/compat/.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).resolve().parents[1]
SUPPORTED = ("2.6.2", "gpu-2.6.2", "3.0.0", "3.2.2", "3.3.1")
HAS_KERNELS = """
from paddle_dtensor_ext.runtime import build
raise SystemExit(b".nv_fatbin" not in build.module_path().read_bytes())
"""


class Outcome(NamedTuple):
    passed: bool
    summary: str
    details: tuple[str, ...] = ()


class Environment:
    """A virtual environment with one Paddle build. The package itself is imported from the checkout."""

    def __init__(self, build: str, folder: Path) -> None:
        self.build = build
        self.folder = folder / build
        # Naming it makes the build take it, even if its version is not that of Paddle's CUDA.
        self.nvcc = shutil.which(os.environ.get("CUDACXX") or "nvcc") if build.startswith("gpu-") else None
        # A cache of its own, since the shared one may hold a module that was built without the kernels.
        self.cache = self.folder / "cache"

    def prepare(self, python: str) -> bool:
        wanted, record = requirements(self.build), self.folder / "requirements.txt"
        if record.exists() and record.read_text().splitlines() == wanted:
            return True
        created = (self.folder / "bin" / "pip").exists()
        if not created and subprocess.run([python, "-m", "venv", self.folder]).returncode:
            return False
        if not self.run("-m", "pip", "install", "--quiet", "--disable-pip-version-check", *wanted):
            return False
        record.write_text("\n".join(wanted) + "\n")
        return True

    def run(self, *arguments: str | Path) -> bool:
        scripts = self.folder / "bin"
        env = os.environ | {"PATH": f"{scripts}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
        if self.nvcc:
            env |= {"CUDACXX": self.nvcc, "PADDLE_DTENSOR_CACHE": str(self.cache)}
        return subprocess.run([scripts / "python", *arguments], cwd=ROOT, env=env).returncode == 0

    def check_kernels(self) -> Outcome:
        """The build goes on without them if nvcc does not work, which must not pass here."""
        if not self.nvcc:
            return Outcome(True, "there is no nvcc, so the CUDA kernels were NOT built")
        if self.run("-c", HAS_KERNELS):
            return Outcome(True, f"built with its CUDA kernels by {self.nvcc}")
        return Outcome(False, f"{self.nvcc} did not build the CUDA kernels; mend it, and delete {self.cache}")


def requirements(build: str) -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    release = build.removeprefix("gpu-")
    wheel = "paddlepaddle" if release == build else "paddlepaddle-gpu"
    # Paddle 2.6 was compiled against NumPy 1, and does not say so.
    numpy = ["numpy<2"] if release.startswith("2.") else []
    tools = [requirement for requirement in extras["cpu"] if not requirement.startswith("paddlepaddle")]
    ours = project["dependencies"] + extras["test"] + extras["examples"]
    return [f"{wheel}=={release}", *numpy, *tools, *ours]


def run_suite(environment: Environment, pytest_arguments: list[str]) -> Outcome:
    report = environment.folder / "report.xml"
    report.unlink(missing_ok=True)
    passed = environment.run("-m", "pytest", "-q", f"--junitxml={report}", *pytest_arguments)
    if not report.exists():
        return Outcome(False, "pytest ended without a report")
    return Outcome(passed, *read_report(report))


def read_report(report: Path) -> tuple[str, tuple[str, ...]]:
    """The counts, and a line for each failure and for each reason to skip."""
    passed, failures, skips = 0, [], Counter[str]()
    for case in ElementTree.parse(report).iter("testcase"):
        skip = case.find("skipped")
        if case.find("failure") is not None or case.find("error") is not None:
            failures.append(f"failed: {case.get('classname')}::{case.get('name')}")
        elif skip is None:
            passed += 1
        else:
            # A whole file's reason is in the text, and its message only says that it was skipped.
            whole_file = re.search(r"Skipped: (.*)['\"]\)$", skip.text or "")
            skips[whole_file[1] if whole_file else skip.get("message", "")] += 1
    reasons = [f"skipped {count}: {reason}" for reason, count in skips.most_common()]
    return f"{passed} passed, {skips.total()} skipped, {len(failures)} failed", (*failures, *reasons)


def run_exchange(environments: list[Environment]) -> dict[str, Outcome]:
    script = ROOT / "tools" / "matrix_exchange.py"
    with tempfile.TemporaryDirectory() as folder:
        saved = {each.build: Path(folder, each.build) for each in environments}
        savers = [each.build for each in environments if each.run(script, "save", saved[each.build])]
        outcomes = {}
        for each in environments:
            if each.build not in savers:
                outcomes[each.build] = Outcome(False, "could not save a checkpoint")
            elif each.run(script, "check", *(saved[build] for build in savers)):
                outcomes[each.build] = Outcome(True, f"same seeded model as, and loads, {', '.join(savers)}")
            else:
                outcomes[each.build] = Outcome(
                    False, "differs from another build, or cannot load its checkpoint"
                )
        return outcomes


def build_name(text: str) -> str:
    if not re.fullmatch(r"(gpu-)?\d+\.\d+\.\d+\w*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a release such as 3.0.0 or gpu-2.6.2")
    return text


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--builds", nargs="+", type=build_name, default=SUPPORTED, help=f"default: {' '.join(SUPPORTED)}")
    default_folder = os.environ.get("MATRIX_FOLDER") or ROOT / ".matrix"
    add("--folder", type=Path, default=default_folder, help="for the environments; $MATRIX_FOLDER or .matrix")
    add("--python", default=sys.executable, help="for new environments; Paddle 2.6.2 needs 3.12 or older")
    add("--only", choices=["environments", "suite", "exchange"], help="leave out the other steps")
    add("pytest_arguments", nargs="*")
    options = parser.parse_args()
    if shutil.which(options.python) is None:
        parser.error(f"there is no interpreter {options.python}")
    return options


def main() -> int:
    options = parse_arguments()
    ready: list[Environment] = []
    outcomes: list[tuple[str, Outcome]] = []
    for build in dict.fromkeys(options.builds):
        print(f"==== Paddle {build}", flush=True)
        environment = Environment(build, options.folder.absolute())
        if not environment.prepare(options.python):
            outcomes.append((build, Outcome(False, "cannot be installed; --python chooses another Python")))
        elif not environment.run("-m", "paddle_dtensor_ext", "build"):
            outcomes.append((build, Outcome(False, "the native module does not build or load")))
        else:
            ready.append(environment)
            if build.startswith("gpu-"):
                outcomes.append((build, environment.check_kernels()))
            if options.only in (None, "suite"):
                outcomes.append((build, run_suite(environment, options.pytest_arguments)))
    if options.only in (None, "exchange"):
        print("==== Checkpoints and seeds across the builds", flush=True)
        outcomes.extend(run_exchange(ready).items())

    print("==== Summary")
    for build, outcome in outcomes:
        print(f"{'ok' if outcome.passed else 'FAILED':<7}{build:<11}{outcome.summary}")
        for detail in outcome.details:
            print(f"{'':<18}{detail}")
    return 0 if all(outcome.passed for _, outcome in outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
