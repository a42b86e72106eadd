"""The commands that are about this installation: `build` and `doctor`."""

import importlib.metadata
import os
import platform
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from ..errors import DTensorError, SetupError
from . import cards
from .output import FINDING, SUCCESS

_PADDLE_WHEELS = ("paddlepaddle", "paddlepaddle-gpu")
_INSTALL_PADDLE = f'pip install "paddle-dtensor-ext[cpu]", or for GPUs, {cards.INSTALL}'
_WITHOUT_PADDLE = "inspect, verify, diff and convert work without it"
_MISSING = "missing"


def build() -> int:
    """Fill the cache, check that the module loads, and print its path."""
    if problem := _paddle_problem():
        raise SetupError(f"this needs {problem}.")
    from ..runtime import build, native

    native.load()
    print(build.module_path())
    return SUCCESS


def doctor() -> int:
    """Print what is installed and what is missing. Alone, it compiles nothing; as a rank, it also tries the job."""
    findings = list(_findings())
    for finding in findings:
        _say(*finding)
    if any(subject == _MISSING for subject, _ in findings):
        return FINDING
    if "PADDLE_TRAINER_ID" not in os.environ:
        print("Nothing is missing.")
        return SUCCESS
    from .cluster import check_cluster

    passed = check_cluster(_say)
    print("Every check passed." if passed else "A check FAILED.")
    return SUCCESS if passed else FINDING


def _say(subject: str, finding: str) -> None:
    print(f"{subject + ':':<16}{finding}", flush=True)


def _findings() -> Iterator[tuple[str, str]]:
    yield "package", f"{_installed('paddle-dtensor-ext') or 'not installed'}, in {Path(__file__).parents[1]}"
    yield "Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    if problem := _paddle_problem():
        yield _MISSING, f"{problem}. ({_WITHOUT_PADDLE}.)"
        return
    from ..comm import startup
    from ..runtime import build, version

    yield "Paddle", version.describe()
    if all(map(_installed, _PADDLE_WHEELS)):
        yield (
            _MISSING,
            "one Paddle: both its wheels are installed, and share files. Uninstall both, install one.",
        )
    yield "GPUs", str(startup.gpu_count()) if version.CUDA else "none, as this Paddle is a CPU build"
    found = cards.visible()
    if found:
        yield "cards", ", ".join(dict.fromkeys(map(str, found)))
    for misfit in cards.misfits(found, version.CUDA, version.gpu_architectures()):
        yield _MISSING, misfit
    if (found and not version.CUDA) or (version.CUDA and version.NUMBERS < (3, 3)):
        yield "advice", f"for every feature on GPUs, {cards.INSTALL}"
    yield "compiler", _tool(build.find_compiler())
    yield "CMake", _tool(build.find_cmake())
    if version.CUDA:
        yield "nvcc", _tool(_find_nvcc(), line_with="release")
    yield "cache", str(build.cache_folder())
    yield from _native_module()


def _native_module() -> Iterator[tuple[str, str]]:
    from ..runtime import build, native

    path = build.module_path()
    if os.path.exists(path):
        try:
            native.load()
        except DTensorError as error:
            yield _MISSING, f"a working native module: {error}"
        else:
            yield "native module", f"{path.name}, which loads"
        return
    yield "native module", "not built yet; the first use builds it, and so does the build command"
    for tool in build.missing_tools():
        yield _MISSING, tool
    nearest = next(folder for folder in path.parents if os.path.exists(folder))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        yield _MISSING, f"a cache that can be written, which {nearest} is not: set PADDLE_DTENSOR_CACHE"


def _paddle_problem() -> str | None:
    try:
        import paddle  # noqa: F401
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "paddle":
            return f"Paddle, which is not installed: {_INSTALL_PADDLE}"
        return f"a Paddle that can be imported; this one raises {type(error).__name__}: {error}"
    return None


def _installed(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _find_nvcc() -> str | None:
    homes = filter(None, (os.environ.get("CUDA_HOME"), "/usr/local/cuda"))
    names = (os.environ.get("CUDACXX", ""), "nvcc", *(f"{home}/bin/nvcc" for home in homes))
    return next(filter(None, map(shutil.which, names)), None)


def _tool(path: str | None, line_with: str = "") -> str:
    """The tool's path, and what it says of its version."""
    if path is None:
        return "not found"
    try:
        answer = subprocess.run(
            [path, "--version"], capture_output=True, text=True, errors="replace", timeout=20
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"{path}, which does not run: {error}"
    lines = (line for line in answer.stdout.splitlines() if line_with in line)
    return f"{path}, {next(lines, 'of unknown version')}"
