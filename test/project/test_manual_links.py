"""Every link in the manual leads somewhere, and so does every mention of a page in the code."""

import re

import pytest
from manual import FENCE, PAGES
from paths import ROOT


def exists(path, anchor):
    if not path.exists() or not anchor:
        return path.exists()
    # A comment in a sample looks like a heading.
    headings = re.findall(r"(?m)^#+ (.*)", FENCE.sub("", path.read_text()))
    texts = [re.sub(r"\]\(.*?\)", "", heading) for heading in headings]
    return anchor in [re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in texts]


def dead_links(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", FENCE.sub("", page.read_text()))
    return [(path, anchor) for path, anchor in links if not exists(page.parent / (path or page.name), anchor)]


@pytest.mark.parametrize(
    "page",
    [*PAGES, ROOT / "CHANGELOG.md", ROOT / "examples/README.md"],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_links_lead_somewhere(page):
    assert dead_links(page) == []


def test_a_dead_link_or_anchor_is_found(tmp_path):
    (page := tmp_path / "page.md").write_text(
        "# Under dist.to_static\n```python\n# comment\n```\n"
        "[a](#under-distto_static) [b](page.md#under-dist-to-static) [c](#comment) [d](gone.md)"
    )
    assert dead_links(page) == [("page.md", "under-dist-to-static"), ("", "comment"), ("gone.md", "")]


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_pages_that_the_code_names_exist():
    sources = [ROOT / "Makefile", ROOT / ".ci/run", ROOT / "pyproject.toml"]
    for folder in ("paddle_dtensor_ext", "examples", "tools", "test"):
        sources += [
            path for path in (ROOT / folder).rglob("*") if path.suffix in (".py", ".h", ".cc", ".cu", ".sh")
        ]
    mentions = [
        (source, *mention)
        for source in sources
        for mention in re.findall(r"\b(docs/[\w-]+\.md)#?([\w-]*)", source.read_text())
    ]
    assert mentions and [each for each in mentions if not exists(ROOT / each[1], each[2])] == []
