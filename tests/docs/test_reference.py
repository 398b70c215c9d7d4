"""The pages that list things list all of them, and nothing that is gone."""

import dataclasses
import inspect
import json
import re
import tomllib
import typing
from pathlib import Path

import pytest

import gradproof
from gradproof import callbacks, nn, ops, testing
from gradproof.report import dependence, json_file, learning, model

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "src" / "gradproof"


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text(encoding="utf-8")


def section(name, heading):
    return page(name).partition(f"\n## {heading}\n")[2].partition("\n## ")[0]


def quoted_words(text):
    code = re.findall(r"`([^`\n]+)`", re.sub(r"```.*?```", "", text, flags=re.DOTALL))
    return set(re.findall(r"[\w-]+", " ".join(code)))


def first_cells(text):
    """For each row of a table, what is quoted in its first cell."""
    return [re.findall(r"`(.+?)`", cell) for cell in re.findall(r"^\| (`.*?) \|", text, re.M)]


def test_the_readme_names_every_page():
    linked = set(re.findall(r"^\| \[.*\]\(docs/(.*)\)", (ROOT / "README.md").read_text(), re.M))
    assert linked == {path.name for path in (ROOT / "docs").glob("*.md")}


@pytest.mark.parametrize(
    ("module", "name"),
    [(gradproof, "api"), (callbacks, "api"), (ops, "ops"), (nn, "ops"), (testing, "numeric")],
)
def test_every_public_name_is_in_the_manual(module, name):
    assert set(module.__all__) <= quoted_words(page(name))


@pytest.mark.parametrize("name", ["watch", "guard"])
def test_the_signatures_are_the_real_ones(name):
    parameters = inspect.signature(getattr(gradproof, name)).parameters.values()
    arguments = ", ".join(f"{each.name}={each.default}" for each in parameters)
    assert f"`{name}(*, {arguments})`" in page("api")


def test_the_report_has_the_keys_of_its_table():
    listed = first_cells(page("report-format").partition("\n## ")[0])
    assert {key for (key,) in listed} == json.loads(json_file.dumps(model.Report(), "")).keys()


@pytest.mark.parametrize(
    ("heading", "kinds"),
    [
        ("Status", [model.Status]),
        ("Findings", [model.Finding, model.Related, model.Edit, model.Severity]),
        ("Locations", [model.Location]),
        ("Parameters", [model.Parameter, model.ParameterState]),
        ("Terms", [model.Term]),
        ("Learning", [learning.Learning, learning.Curve]),
        ("Dependence", [dependence.Dependence, dependence.DependenceMap]),
        ("Course", [model.Course, model.ModuleCourse]),
        ("Flow", [model.Flow]),
    ],
)
def test_every_inner_key_and_value_of_the_report_is_described(heading, kinds):
    for kind in kinds:
        names = typing.get_args(kind) or [field.name for field in dataclasses.fields(kind)]
        assert set(names) <= quoted_words(section("report-format", heading))


@pytest.mark.parametrize(
    ("heading", "package"), [("The layers", "gradproof"), ("Capture", "gradproof.capture")]
)
def test_the_layers_are_those_of_the_import_contract(heading, package):
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    (contract,) = [each for each in settings["contracts"] if each.get("containers") == [package]]
    rows = first_cells(section("architecture", heading))
    listed = [[Path(name).stem for name in row] for row in rows if row[0].endswith(("/", ".py"))]
    assert listed == [re.findall(r"\w+", layer) for layer in contract["layers"]]


def test_the_files_that_the_pages_name_exist():
    folders = [ROOT, SOURCE, *(SOURCE / part for part in ("capture", "numeric", "runner"))]
    text = "".join(map(page, ("architecture", "compatibility", "ops")))
    named = set(re.findall(r"`([\w/]+(?:/|\.py))`", text)) - {
        "rule_my_rule.py",
        "rule_no_update.py",
        "measure.py",
    }
    assert named
    assert [path for path in named if not any((each / path).exists() for each in folders)] == []
