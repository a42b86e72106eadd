"""Building the native module into a cache, once per Paddle build, however many processes ask."""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import filelock
import paddle

from ..errors import SetupError
from . import version

SOURCES = Path(__file__).resolve().parent.parent / "csrc"
MODULE_NAME = "dtx_native"


def cache_folder() -> Path:
    chosen = os.environ.get("PADDLE_DTENSOR_CACHE")
    if chosen:
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "paddle_dtensor_ext"


def module_path() -> Path:
    """Where the module for this Paddle, this Python and these sources is, or will be."""
    # The CPU and GPU wheels of one release share a version and a commit, but not their structs.
    abi = sysconfig.get_config_var("SOABI")
    digest = hashlib.sha256(repr((version.NAME, version.COMMIT, version.CUDA, abi)).encode())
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
    if path.exists():
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.with_suffix(".lock")):
            if not path.exists():
                _build(path)
    except OSError as error:
        raise SetupError(
            f"the native module cannot be built in {path.parent}: {error}. "
            "Set PADDLE_DTENSOR_CACHE to a folder that can be written."
        ) from error
    return path


def _build(path: Path) -> None:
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
    with tempfile.TemporaryDirectory(prefix="build-", dir=path.parent) as folder:
        _run([cmake, "-S", str(SOURCES), "-B", folder, "-G", generator, *cmake_settings()])
        _run([cmake, "--build", folder, "--parallel", str(min(len(os.sched_getaffinity(0)), 8))])
        built = Path(folder, f"{MODULE_NAME}.so")
        with built.open("rb") as file:
            os.fsync(file.fileno())
        built.replace(path)


def _run(command: list[str]) -> None:
    result = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    if result.returncode:
        output = "\n".join(result.stdout.splitlines()[-60:])
        raise SetupError(
            f"building the native module for {version.describe()} failed:\n{output}\n"
            "It needs g++ 9 or newer (set CXX to choose one) and a supported Paddle. "
            "`python -m paddle_dtensor_ext doctor` shows what was found."
        )
