"""Every sample in the README, the manual and the public docstrings runs."""

import doctest
import inspect
import os
import re

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paths import ROOT

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext.runtime import version
from paddle_dtensor_ext.testing import run_ranks
from tools import operator_table

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

pytestmark = pytest.mark.skipif(
    version.NUMBERS < (3, 3, 0), reason="the manual's samples use features of Paddle 3.3"
)


def samples_in(page):
    """The page with all but its Python blocks blanked, so that a traceback gives the page's line numbers."""
    parts = re.split(r"(?ms)^```python\n(.*?)^```$", page.read_text())
    return "".join("\n" + part if index % 2 else "\n" * part.count("\n") for index, part in enumerate(parts))


def public_names():
    for name in dtx.__all__:
        value = getattr(dtx, name)
        if inspect.ismodule(value):
            yield from ((f"{name}.{inner}", getattr(value, inner)) for inner in value.__all__)
        else:
            yield name, value


@pytest.mark.parametrize(
    "page", [page for page in PAGES if samples_in(page).strip()], ids=lambda page: page.name
)
def test_the_samples_of_a_page_run(page, tmp_path):
    ranks = re.match(r"<!-- ranks: (\d+) -->", page.read_text())

    def worker():
        os.chdir(tmp_path)
        exec(compile(samples_in(page), str(page), "exec"), {"__name__": "__main__"})

    run_ranks(worker, int(ranks[1]) if ranks else 2)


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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [
                re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


def test_the_table_of_operators_is_current():
    assert operator_table.updated_page() == operator_table.PAGE.read_text(), (
        "Run python -m tools.operator_table"
    )
