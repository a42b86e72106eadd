"""The samples in the README, the manual and the public docstrings run, and print what is shown."""

import doctest
import importlib.util
import inspect
import os
import re

import manual
import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paths import ROOT

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext.runtime import version
from paddle_dtensor_ext.testing import RankFailure, run_ranks
from tools import operator_table

pytestmark = pytest.mark.skipif(
    version.NUMBERS < (3, 3, 0), reason="the manual's samples use features of Paddle 3.3"
)

# The commands that may stand in an `sh` block, which is not run, and why.
NOT_RUN = {
    r"pip install |make |export ": "it sets up an environment",
    r"paddle-dtensor (build|doctor)\b": "its output describes the machine",
    r"paddle-dtensor (convert hf://|inspect bert$)": "it needs the hub",
    r"python -m paddle.distributed.launch --nnodes 2 ": "it needs two machines",
}


def public_names():
    for name in dtx.__all__:
        value = getattr(dtx, name)
        if inspect.ismodule(value):
            yield from ((f"{name}.{inner}", getattr(value, inner)) for inner in value.__all__)
        else:
            yield name, value


@pytest.mark.parametrize("page", [*filter(manual.samples_in, manual.PAGES)], ids=lambda page: page.name)
def test_the_samples_of_a_page_print_what_it_shows(page, tmp_path):
    if "from transformers" in page.read_text() and not importlib.util.find_spec("transformers"):
        pytest.skip("transformers is not installed")
    stale = manual.stale_outputs(page, tmp_path)
    assert not stale, "\n".join(stale)


@pytest.mark.skipif(paddle.is_compiled_with_cuda(), reason="the README launches CPU ranks")
def test_the_readme_works_as_typed_under_the_real_launcher(tmp_path):
    for sample, printed in manual.run_page(ROOT / "README.md", tmp_path, with_launcher=True):
        rest = iter(manual.lines_of(printed))  # The launcher's own messages lie between those shown.
        assert all(line in rest for line in manual.lines_of(sample.shown)), printed


def test_only_commands_that_cannot_run_here_are_left_out():
    blocks = [block for page in manual.PAGES for block in manual.FENCE.findall(page.read_text())]
    commands = [line for language, body in blocks if language == "sh" for line in body.splitlines()]
    assert [line for line in commands if not re.match("|".join(NOT_RUN), line)] == []


@pytest.mark.parametrize(
    ("text", "is_stale"),
    [
        ("```python\nprint(1)\n```\n\n```text\n1\n```", False),
        ("```python\nprint(1)\n```\n\n```text\n2\n```", True),
        ("```python\nprint(1)\n```", True),
        ("```python\npass\n```\n\n```text\n1\n```", True),
        ("```python\nprint(print(1))\n```\n\n```text\n1\n```", True),
        ("```console\n$ echo 1\n1\n$ echo 2\n3\n```", True),
        (
            "```python\n# a.py\nprint(1)\n```\n"
            "```console\n$ python -m paddle.distributed.launch --nproc_per_node 2 a.py\n2\n```",
            True,
        ),
    ],
    ids=["current", "changed", "not shown", "not printed", "a stray None", "a command's", "a job's"],
)
def test_an_output_that_is_not_the_one_shown_is_found(text, is_stale, tmp_path):
    (page := tmp_path / "page.md").write_text(text)
    assert bool(manual.stale_outputs(page, tmp_path)) == is_stale


def test_a_page_may_change_its_ranks_and_a_failure_on_any_names_the_sample(tmp_path):
    block = "```python\nimport paddle.distributed as dist\nassert dist.get_rank() < 2\n```\n"
    (page := tmp_path / "page.md").write_text(f"{block}<!-- ranks: 3 -->\n{block}")
    with pytest.raises(RankFailure, match=r"page\.md:7 raised"):
        manual.stale_outputs(page, tmp_path)


@pytest.mark.parametrize("name", dict(public_names()))
def test_a_public_name_has_an_example_that_runs_and_a_row_in_the_api_page(name, tmp_path):
    assert re.search(rf"`{re.escape(name)}[(`]", (ROOT / "docs/api.md").read_text())
    text = inspect.getdoc(dict(public_names())[name])

    def worker():
        os.chdir(tmp_path)
        names = {"paddle": paddle, "dist": dist, "np": np, "dtx": dtx}
        examples = doctest.DocTestParser().get_doctest(text, names, name, None, 0)
        return tuple(doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(examples))

    ((failed, attempted),) = run_ranks(worker, 1)
    assert (failed, attempted > 0) == (0, True)


def test_the_table_of_operators_is_current():
    assert operator_table.updated_page() == operator_table.PAGE.read_text(), (
        "Run python -m tools.operator_table"
    )
