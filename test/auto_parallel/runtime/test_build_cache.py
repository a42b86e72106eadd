"""The cache of native modules, and the self-check that a module passes before it is used."""

import os
import re
import shutil
import subprocess
import sys
import threading
import types
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import paddle
import pytest
from paths import ROOT

from paddle_dtensor_ext.errors import SetupError
from paddle_dtensor_ext.runtime import build, native, self_check, version

NOTICE = "building the native module"
USE = """
import numpy, paddle.distributed as dist, paddle_dtensor_ext as dtx
tensor = dtx.shard_tensor(numpy.arange(6), dist.ProcessMesh([0, 1], ["x"]), [dist.Shard(0)])
print(dtx.dtensor_to_local(tensor).tolist())
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache, with the usual module as `.spare`."""
    native.load()
    spare, folder = build.module_path(), tmp_path / "cache"
    folder.mkdir()
    monkeypatch.setenv("PADDLE_DTENSOR_CACHE", str(folder))
    return types.SimpleNamespace(folder=folder, spare=spare)


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """A copy of the C++ sources, from which the module is now built."""
    monkeypatch.setattr(build, "SOURCES", Path(shutil.copytree(build.SOURCES, tmp_path / "csrc")))
    return build.SOURCES


def python(code, **env):
    env = {**os.environ, "PYTHONPATH": str(ROOT), **env}
    return subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True, timeout=900)


def load_anew():
    return native.load.__wrapped__()


def break_every_file(sources):
    for source in sources.rglob("*.cc"):
        source.write_text('#include "no_such_header.h"\n')


@pytest.mark.slow
def test_eight_processes_on_an_empty_cache_compile_once_and_all_work(cache):
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(python, [USE] * 8))
    assert [result.stdout for result in results] == ["[0, 1, 2]\n"] * 8, results[0].stderr
    assert sum(result.stderr.count(NOTICE) for result in results) == 1
    assert [path for path in cache.folder.iterdir() if path.suffix != ".lock"] == [build.module_path()]


@pytest.mark.core
def test_a_filled_cache_works_read_only_and_without_a_compiler(cache):
    shutil.copy(cache.spare, cache.folder)
    cache.folder.chmod(0o555)
    # Permissions do not stop root, but any file made or removed would show in the folder's time.
    modified = cache.folder.stat().st_mtime_ns
    result = python(USE, CXX="no-such-compiler")
    assert result.stdout == "[0, 1, 2]\n", result.stderr
    assert cache.folder.stat().st_mtime_ns == modified


def test_an_empty_cache_without_a_compiler_says_what_to_install(cache, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(SetupError, match="install g\\+\\+, or set CXX.*paddle_dtensor_ext build"):
        load_anew()


def test_a_cache_that_cannot_be_written_names_the_variable(cache, monkeypatch):
    (cache.folder / "file").touch()
    monkeypatch.setenv("PADDLE_DTENSOR_CACHE", str(cache.folder / "file" / "below"))
    with pytest.raises(SetupError, match="Set PADDLE_DTENSOR_CACHE"):
        load_anew()


def test_a_failed_build_shows_the_compilers_message_and_is_not_repeated(cache, sources, capsys):
    break_every_file(sources)
    abandoned = cache.folder / f"{build.module_path().stem}-build-killed"
    abandoned.mkdir()
    together = threading.Barrier(3)

    def attempt(_):
        together.wait()
        with pytest.raises(SetupError, match="no_such_header.h") as caught:
            build.ensure_built()
        return str(caught.value)

    with ThreadPoolExecutor(3) as pool:
        (message,) = set(pool.map(attempt, range(6)))
    assert capsys.readouterr().err.count(NOTICE) == 1
    log = Path(re.search(r"The whole output is in (\S+)\. ", message)[1])
    assert [path for path in cache.folder.iterdir() if path.suffix != ".lock"] == [log]


def test_a_new_process_tries_again_after_a_failure(cache, monkeypatch):
    build.module_path().with_suffix(".failed").write_text("error: of yesterday")
    monkeypatch.setattr(build, "_build", lambda path, failure: shutil.copy(cache.spare, path))
    assert build.ensure_built().exists()


def test_a_file_system_without_locks_still_gets_its_module(cache, monkeypatch):
    def refuse(*args, **kwargs):
        raise NotImplementedError("FileSystem does not appear to support flock")

    monkeypatch.setattr(filelock.FileLock, "acquire", refuse)
    monkeypatch.setattr(build, "_build", lambda path, failure: shutil.copy(cache.spare, path))
    assert build.ensure_built().exists()


@pytest.mark.parametrize("name", ["NAME", "COMMIT", "CUDA"])
def test_each_paddle_build_has_a_module_of_its_own(name, monkeypatch):
    before = build.module_path()
    monkeypatch.setattr(version, name, "9.9")
    assert build.module_path() != before


def test_each_source_text_has_a_module_of_its_own(sources):
    before = build.module_path()
    (sources / "bindings" / "common.h").write_text("")
    assert build.module_path() != before


@pytest.mark.parametrize("kept", [0, 40, 100_000])
def test_a_module_that_was_copied_in_part_is_explained(cache, kept):
    build.module_path().write_bytes(cache.spare.read_bytes()[:kept])
    with pytest.raises(SetupError, match=f"does not load.*Delete {build.module_path()}"):
        load_anew()


def test_without_paddle_tensor_functions_say_what_to_install():
    code = """
import sys
class HidePaddle:
    def find_spec(name, *_):
        if name == "paddle":
            raise ModuleNotFoundError(name=name)
sys.meta_path.insert(0, HidePaddle)
import paddle_dtensor_ext as dtx
for name in ("shard_tensor", "dtensor_from_fn", "local_map", "collectives", "checkpoint.load"):
    try:
        eval(f"dtx.{name}({{}}, 'path')")
    except dtx.DTensorError as error:
        print(error)
"""
    result = python(code)
    assert result.stdout.count("paddlepaddle-gpu") == 5, result.stdout + result.stderr


@pytest.mark.core
def test_the_self_check_passes_in_any_mode_and_uses_up_no_name():
    module = native.load()

    def next_number():
        return int(paddle.to_tensor([1.0]).name.rpartition("_")[2])

    first, second = next_number(), next_number()
    assert self_check.first_mismatch(module) is None
    assert next_number() - second == second - first
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(self_check.first_mismatch, module).result() is None
    with paddle.LazyGuard():
        assert self_check.first_mismatch(module) is None
    paddle.enable_static()
    try:
        assert self_check.first_mismatch(module) is None
        assert not paddle.in_dynamic_mode()
    finally:
        paddle.disable_static()


def test_a_module_for_another_version_is_refused(monkeypatch):
    built_for = native.load().paddle_version
    monkeypatch.setattr(version, "CODE", 40000)
    with pytest.raises(SetupError, match=f"version is {built_for} to the module, but 40000 to Paddle"):
        load_anew()


def test_an_unknown_version_gets_one_warning_and_works():
    native.load()
    code = "from paddle_dtensor_ext.runtime import version; version.TESTED = ('1.0.0',)\n"
    result = python(code + USE + "import warnings; warnings.simplefilter('always')" + USE)
    assert result.stdout == "[0, 1, 2]\n" * 2, result.stderr
    assert result.stderr.count(f"is tested with Paddle 1.0.0, and this is {version.NAME}") == 1


def test_a_tested_version_gets_no_warning(monkeypatch):
    monkeypatch.setattr(version, "TESTED", (version.NAME,))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert load_anew().paddle_version == version.CODE


PROPERTIES = "std::unique_ptr<StorageProperties> storage_properties_{nullptr};"
HOLDER = "std::shared_ptr<phi::Allocation> holder_;"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edits", "finding"),
    [
        ({PROPERTIES: f"static inline {PROPERTIES}"}, "the size of DenseTensor is"),
        ({HOLDER: "", PROPERTIES: PROPERTIES + HOLDER}, "DenseTensor's storage is elsewhere"),
    ],
    ids=["a member missing", "two members swapped"],
)
def test_a_module_built_with_a_wrong_header_is_refused(cache, tmp_path, edits, finding):
    name = "paddle/phi/core/dense_tensor.h"
    text = Path(paddle.__file__).with_name("include").joinpath(name).read_text()
    for right, wrong in edits.items():
        assert text.count(right) == 1
        text = text.replace(right, wrong)
    header = tmp_path / "include" / name
    header.parent.mkdir(parents=True)
    header.write_text(text)

    result = python(USE, CXXFLAGS=f"-I{tmp_path / 'include'}")
    assert result.returncode == 1
    assert f"the native module does not fit {version.describe()}: {finding}" in result.stderr


@pytest.mark.parametrize("subject", ["GetDefaultPlace", "strided_copy", "SetDeviceId", "statistics", "Gloo"])
def test_a_paddle_that_fails_a_check_of_its_private_abi_is_refused(monkeypatch, subject):
    module = native.load()
    (assumption,) = (text for text in module.checks if subject in text)
    monkeypatch.setitem(module.checks, assumption, lambda: False)
    monkeypatch.setattr(native, "_import", lambda _: module)
    with pytest.raises(SetupError, match=f"does not fit .*: it assumes that {assumption}, which is not so"):
        load_anew()
