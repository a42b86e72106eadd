"""Building the native module into a cache, once per Paddle build, however many processes ask."""

import contextlib
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock
import paddle
from paddle.base import libpaddle

from ..errors import SetupError
from . import version

SOURCES = Path(__file__).resolve().parent.parent / "csrc"
MODULE_NAME = "dtx_native"
_SHOWN_LINES = 40
# When each failure log was last written, as of this process's first try.
_old_failures: dict[Path, int | None] = {}


def cache_folder() -> Path:
    chosen = os.environ.get("PADDLE_DTENSOR_CACHE")
    if chosen:
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "paddle_dtensor_ext"


def module_path() -> Path:
    """Where the module for this Paddle, this Python and these sources is, or will be."""
    # The wheels of one release share a version and a commit, but not their structs. The library's
    # size tells apart those that CUDA's version does not, such as the ones for XPUs.
    paddle_build = (version.NAME, version.COMMIT, version.CUDA, os.path.getsize(libpaddle.__file__))
    digest = hashlib.sha256(repr((paddle_build, sysconfig.get_config_var("SOABI"))).encode())
    for source in sorted(path for path in SOURCES.rglob("*") if path.is_file()):
        digest.update(repr((source.relative_to(SOURCES).as_posix(), source.read_bytes())).encode())
    device = f"cuda{version.CUDA}" if version.CUDA else "cpu"
    return cache_folder() / f"{MODULE_NAME}-{version.NAME}-{device}-{digest.hexdigest()[:16]}.so"


def find_compiler() -> str | None:
    chosen = shlex.split(os.environ.get("CXX", ""))[:1]
    return next(filter(None, map(shutil.which, chosen or ("c++", "g++", "clang++"))), None)


def find_cmake() -> str | None:
    # The one in this environment comes first, and is found even when the environment is not activated.
    return shutil.which("cmake", path=sysconfig.get_path("scripts")) or shutil.which("cmake")


def missing_tools() -> list[str]:
    """What a build lacks, each with its remedy."""
    present = {
        "a C++17 compiler: install g++, or set CXX": find_compiler(),
        "CMake: pip install cmake": find_cmake(),
        "make or ninja: install either": shutil.which("make") or shutil.which("ninja"),
        "Python's C headers: install python3-dev": Path(sysconfig.get_path("include"), "Python.h").exists(),
    }
    return [tool for tool, found in present.items() if not found]


def cmake_settings() -> list[str]:
    return [
        f"-DDTX_PADDLE_DIR={Path(paddle.__file__).parent}",
        f"-DDTX_PADDLE_VERSION={version.CODE}",
        f"-DDTX_CUDA_VERSION={version.CUDA}",
        f"-DDTX_PYTHON_INCLUDE={sysconfig.get_path('include')}",
    ]


def ensure_built() -> Path:
    """The module's path. A filled cache is only read, so it needs no compiler and no write access."""
    path = module_path()
    if os.path.exists(path):
        return path
    failure = path.with_suffix(".failed")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        old_failure = _old_failures.setdefault(failure, _modified(failure))
        with _lock(path):
            if path.exists():
                return path
            # Or each waiting rank, and each later call, would repeat a build that has just failed.
            if _modified(failure) not in (None, old_failure):
                raise _build_error(failure)
            _build(path, failure)
    except OSError as error:
        raise SetupError(
            f"the native module cannot be built in {path.parent}: {error}. "
            "Set PADDLE_DTENSOR_CACHE to a folder that can be written."
        ) from error
    return path


def _modified(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except FileNotFoundError:
        return None


@contextlib.contextmanager
def _lock(path: Path) -> Iterator[None]:
    lock = filelock.FileLock(path.with_suffix(".lock"))
    # Some cluster file systems have no locks. Each process then builds its own, and any rename may win.
    with contextlib.suppress(NotImplementedError):
        lock.acquire()
        for abandoned in path.parent.glob(f"{path.stem}-build-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
    try:
        yield
    finally:
        lock.release()


def _build(path: Path, failure: Path) -> None:
    if missing := missing_tools():
        raise SetupError(
            f"the native module for {version.describe()} is not in {path.parent}, and building it needs "
            f"{'; '.join(missing)}. Or run `python -m paddle_dtensor_ext build` on a machine that has them, "
            "and point PADDLE_DTENSOR_CACHE at the result."
        )
    print(f"paddle_dtensor_ext: building the native module for {version.describe()}, once", file=sys.stderr)
    cmake = str(find_cmake())
    generator = "Unix Makefiles" if shutil.which("make") else "Ninja"
    # Beside its final place, so that the rename is atomic.
    with tempfile.TemporaryDirectory(prefix=f"{path.stem}-build-", dir=path.parent) as folder:
        for command in (
            [cmake, "-S", str(SOURCES), "-B", folder, "-G", generator, *cmake_settings()],
            [cmake, "--build", folder, "--parallel", str(min(len(os.sched_getaffinity(0)), 8))],
        ):
            result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
            if result.returncode:
                failure.write_bytes(result.stdout)
                raise _build_error(failure)
        built = Path(folder, f"{MODULE_NAME}.so")
        with built.open("rb") as file:
            os.fsync(file.fileno())
        built.replace(path)
    failure.unlink(missing_ok=True)


def _build_error(failure: Path) -> SetupError:
    lines = failure.read_text(errors="replace").splitlines()
    # The first error is the cause; those after it are mostly its echoes.
    errors = (number for number, line in enumerate(lines) if re.search(r"\berror\b", line, re.IGNORECASE))
    start = max(next(errors, len(lines)) - _SHOWN_LINES // 4, 0)
    shown = "\n".join(lines[start : start + _SHOWN_LINES])
    return SetupError(
        f"building the native module for {version.describe()} failed:\n{shown}\n"
        f"The whole output is in {failure}. The build needs g++ 9 or newer (set CXX to choose one) and a "
        "supported Paddle. `python -m paddle_dtensor_ext doctor` shows what was found."
    )
