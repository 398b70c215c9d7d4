"""Findings that a team already knows do not fail the run. New ones do."""

from dataclasses import replace
from pathlib import Path

import pytest
from projects import Project
from samples import ROOT, at, broken, finding
from shell import FAULTY, forked

from gradproof import config
from gradproof.report import json_file

KNOWN = finding(location=at("h = net(x).data", "net(x).data"))


def moved(found, **changes):
    return replace(found, location=replace(found.location, **changes))


@pytest.fixture
def failing(tmp_path):
    """Which of these findings fail, in a checkout that is not where the baseline was made."""
    (tmp_path / "known.json").write_text(json_file.dumps(broken(KNOWN), ROOT))
    (tmp_path / "pyproject.toml").write_text('[tool.gradproof]\nbaseline = "known.json"')
    settings = config.load(tmp_path)

    def call(*findings):
        here = [moved(f, file=f.location.file.replace(ROOT, str(tmp_path))) for f in findings]
        report = settings.apply(broken(*here))
        assert settings.apply(report) == report
        return [found.location.line for found in report.findings if found.fails]

    return call


def test_a_known_finding_may_move_and_gain_a_comment(failing):
    assert failing(KNOWN) == []
    assert failing(moved(KNOWN, line=99, end_line=99, source="h = net(x).data  # old")) == []


def test_another_rule_file_or_code_is_new(failing):
    assert failing(replace(KNOWN, rule="broadcast"))
    assert failing(moved(KNOWN, file=f"{ROOT}/copy/{Path(KNOWN.location.file).name}"))
    assert failing(moved(KNOWN, source="g = net(y).data"))


def test_one_saved_finding_excuses_one(failing):
    copy = replace(moved(KNOWN, line=1, end_line=1), parameters=["other.weight"])
    assert failing(copy, KNOWN) == [1]


@pytest.mark.parametrize(("content", "cause"), [(None, "No such file"), ("[]", "not a gradproof")])
def test_a_baseline_that_cannot_be_used_stops_the_command(command, content, cause):
    Path("train.py").touch()
    if content:
        Path("known.json").write_text(content)
    code, _, err = command("run", "--baseline", "known.json", "train.py")
    assert (code, "--baseline: cannot" in err, cause in err) == (2, True, True)


def test_the_command_and_pytest_take_it(tmp_path):
    def call(module, *arguments):
        return forked(module, *arguments, cwd=tmp_path).code

    project = Project(tmp_path)
    project.write({"train.py": FAULTY, "test_it.py": "def test_it():\n    import train"})
    assert call("gradproof", "run", "-o", "known.json", "train.py") == 1
    project.write({"train.py": "# moved\n\n" + FAULTY})
    assert call("gradproof", "run", "--baseline", "known.json", "-o", "known.json", "train.py") == 0
    assert call("gradproof", "run", "--baseline", "known.json", "train.py") == 0
    assert call("pytest", "--gradproof") == 1
    assert call("pytest", "--gradproof", "--gradproof-baseline=known.json") == 0
