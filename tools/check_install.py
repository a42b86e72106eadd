"""Installs the package as users do, in new virtual environments outside the checkout, and runs the example.

    python tools/check_install.py [wheel] [git]

`wheel` builds one from the working tree, by way of an sdist. `git` installs the last commit.
Each has an empty cache, so it compiles the C++ sources that the installation carries.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LAUNCH = ["-m", "paddle.distributed.launch", "--host", "127.0.0.1", "--nproc_per_node", "2"]


def wheel_requirement(folder: Path) -> str:
    # From a copy, since setuptools would leave files in the checkout, and pack stale ones that it finds there.
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (folder / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / "source" / name)
    command = [sys.executable, "-m", "build", "--outdir", str(folder / "dist"), str(folder / "source")]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    shutil.rmtree(folder / "source")
    (wheel,) = (folder / "dist").glob("*.whl")
    return f"{wheel}[cpu]"


def git_requirement(folder: Path) -> str:
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True).strip()
    # The pip that comes with Python 3.11 takes no URL without a host here.
    url = ROOT.as_uri().replace("file://", "git+file://localhost", 1)
    return f"paddle-dtensor-ext[cpu] @ {url}@{commit}"


REQUIREMENTS = {"wheel": wheel_requirement, "git": git_requirement}


def check(way: str, folder: Path) -> None:
    scripts, cache = folder / "venv" / "bin", folder / "cache"
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env |= {"PADDLE_DTENSOR_CACHE": str(cache), "PADDLE_DISTRI_BACKEND": "gloo", "GLOO_SOCKET_IFNAME": "lo"}

    def run(program: str, *arguments: str) -> None:
        subprocess.run([str(scripts / program), *arguments], cwd=folder, env=env, check=True, timeout=1800)

    venv.create(scripts.parent, with_pip=True)
    run("pip", "install", "--quiet", "--disable-pip-version-check", REQUIREMENTS[way](folder))
    # The example puts its parent on the path, so it must not run beside the checkout's package.
    shutil.copytree(ROOT / "examples", folder / "examples")
    run("python", *LAUNCH, "examples/gpt2/run.py")
    run("paddle-dtensor", "doctor")
    if len(list(cache.glob("*.so"))) != 1:
        sys.exit(f"{way}: the example did not build one native module")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("ways", nargs="*", metavar="wheel|git", help="default: both")
    ways = parser.parse_args().ways or list(REQUIREMENTS)
    if not REQUIREMENTS.keys() >= set(ways):
        parser.error(f"the ways to install are {' and '.join(REQUIREMENTS)}")
    for way in ways:
        print(f"==== Installing from {way}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            try:
                check(way, Path(folder))
            except subprocess.SubprocessError as error:
                print(f"FAILED {way}: {error}")
                return 1
    print(f"ok: the example runs after an installation from {' and from '.join(ways)}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
