"""Code in the docs and in docstrings runs, and links between pages lead somewhere."""

import doctest
import re
from pathlib import Path

import pytest

from gradproof import checker, guardian, watcher

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_in(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


# The rules' examples are faulty on purpose, and test_rule_docs.py runs them.
@pytest.mark.parametrize(
    "page", [p for p in PAGES if code_in(p) and p.name != "rules.md"], ids=lambda page: page.name
)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = tmp_path / "page.py"
    file.write_text("\n".join(code_in(page)))
    exec(compile(file.read_text(), str(file), "exec"), {"__name__": "page"})


def anchors_of(page):
    """As GitHub makes them from the headings."""
    text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    text = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors_of(target), f"{file}#{anchor}"


@pytest.mark.parametrize("module", [checker, guardian, watcher])
def test_docstring_examples(module):
    result = doctest.testmod(module)
    assert result.attempted and not result.failed
