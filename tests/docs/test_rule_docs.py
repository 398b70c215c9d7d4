"""Every rule's bad example is found at its line, and its fix is clean."""

import re
from pathlib import Path

import process_groups
import pytest
import rule_pages
import scripts

from gradproof.analysis.rules import RULES


def examples(name):
    bad, fixed = re.findall(r"```python\n(.*?)```", RULES[name].doc, re.DOTALL)
    seeded = "import torch; torch.manual_seed(0)\n"
    return seeded + bad.replace("# <- here", f"# fault: {name}"), seeded + fixed


OPTIONS = {"not-learning": ["--trials"], "bad-trend": ["--guard"], "steps-stop": ["--guard"]}


def run(name, text):
    runner = process_groups if "init_process_group" in text else scripts
    return runner.run_text(text, *OPTIONS.get(name, []))


@pytest.mark.parametrize("name", RULES)
@pytest.mark.costly
def test_the_bad_example_is_found(name):
    report, marks = run(name, examples(name)[0])
    shown = [
        each for each in report["findings"] if each["severity"] != "note" or each["needs_check"]
    ]
    assert shown, scripts.describe(report)
    for finding in shown:
        assert scripts.points_at(finding | {"severity": "warning"}, marks), scripts.describe(report)
        assert finding["message"] and finding["label"]


@pytest.mark.parametrize("name", RULES)
@pytest.mark.costly
def test_the_fix_is_clean(name):
    report, _ = run(name, examples(name)[1])
    assert report["verdict"] == "ok", scripts.describe(report)


def test_the_page_is_up_to_date():
    page = Path(__file__).parents[2] / "docs" / "rules.md"
    assert page.read_text() == rule_pages.page(), "run `make docs`"
