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


def run(text):
    return (process_groups if "init_process_group" in text else scripts).run_text(text)


@pytest.mark.parametrize("name", RULES)
def test_the_bad_example_is_found(name):
    report, marks = run(examples(name)[0])
    assert scripts.outcome(report, marks) == "located", scripts.describe(report)
    (finding,) = scripts.alarms(report)
    assert finding["message"] and finding["fix"] and finding["label"]


@pytest.mark.parametrize("name", RULES)
def test_the_fix_is_clean(name):
    report, _ = run(examples(name)[1])
    assert report["status"] == "clean", scripts.describe(report)


def test_the_page_is_up_to_date():
    page = Path(__file__).parents[2] / "docs" / "rules.md"
    assert page.read_text() == rule_pages.page(), "run `make docs`"
