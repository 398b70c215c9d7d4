from pathlib import Path

import pytest
from samples import ROOT, at, broken, finding

from gradproof import config
from gradproof.config import Settings, SettingsError

TABLE = """\
[tool.gradproof]  # réglages
steps = 3
ignore = ["broadcast"]
untrained = ["teacher"]

[tool.gradproof.per-file-ignores]
\t"old/*.py" = ["graph-cut"]
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_settings_are_read_however_they_were_saved(tmp_path, encoding, newline):
    (tmp_path / "pyproject.toml").write_text(TABLE, encoding, newline=newline)
    assert config.load(tmp_path) == Settings(
        None, {"broadcast"}, {"old/*.py": {"graph-cut"}}, 3, ("teacher",), tmp_path
    )


def test_the_nearest_table_wins_and_other_projects_are_passed_over(tmp_path):
    for folder, text in {"": TABLE, "a": "[tool.gradproof]\nsteps = 5", "a/b": "[broken"}.items():
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "pyproject.toml").write_text(text)
    assert config.load(tmp_path / "a/b/train.py") == Settings(steps=5, folder=tmp_path / "a")
    assert config.load(Path("/nowhere/train.py"), tmp_path).steps == 3


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("step = 3", "no setting 'step'; did you mean 'steps'?"),
        ("per_file_ignores = {}", "did you mean 'per-file-ignores'?"),
        (
            'ignore = ["graph_cut"]',
            "ignore: there is no rule 'graph_cut'; did you mean 'graph-cut'?",
        ),
        ('select = ["E501"]', "choose from "),
        ('select = "graph-cut"', "select must be a list of strings"),
        ("untrained = [1]", "untrained must be a list of strings"),
        ('per-file-ignores = ["a.py"]', "per-file-ignores must be a table"),
        ('per-file-ignores = {"a.py" = ["brodcast"]}', "did you mean 'broadcast'?"),
        ("steps = 0", "at least 1, not 0"),
        ("steps = true", "at least 1, not True"),
        ("steps =", "line 2"),
        ("# réglages", "line 2 is not UTF-8"),
    ],
)
def test_a_mistake_names_the_file_and_the_cause(tmp_path, line, complaint):
    file = tmp_path / "pyproject.toml"
    file.write_text(f"[tool.gradproof]\n{line}\n", "latin-1")
    with pytest.raises(SettingsError) as error:
        config.load(tmp_path)
    assert str(error.value).startswith(f"{file}: ")
    assert complaint in str(error.value)


def test_flags_win():
    def kept(settings):
        report = broken(finding(), finding(rule="broadcast"))
        return [found.rule for found in settings.apply(report).findings]

    project = Settings(ignore=frozenset({"graph-cut"}))
    assert kept(project.with_flags()) == ["broadcast"]
    assert kept(project.with_flags(select=["graph-cut"])) == ["graph-cut"]
    assert kept(project.with_flags(ignore=["broadcast"])) == []
    assert kept(project.with_flags(["ALL"], ["broadcast"])) == ["graph-cut"]


@pytest.mark.parametrize(
    ("pattern", "ignored"),
    [
        *(
            (p, True)
            for p in ["net.py", "old/*", "./old/", "old/**/*.py", "**/net.py", "old\\net.py"]
        ),
        *((p, False) for p in ["new/*", "et.py", "project", "old/other.py"]),
    ],
)
def test_per_file_ignores(pattern, ignored):
    where = at("x", "x", file="old/net.py")
    report = broken(finding(location=where), finding(location=where, rule="broadcast"))
    settings = Settings(per_file_ignores={pattern: {"graph-cut"}}, folder=Path(ROOT))
    assert len(settings.apply(report).findings) == 2 - ignored


@pytest.mark.parametrize(
    ("patterns", "rule", "status"),
    [
        (("encoder",), "graph-cut", "clean"),
        (("*.weight", "encoder.?.bias"), "unused-parameter", "clean"),
        (("encoder.0",), "graph-cut", "findings"),
        (("enc",), "graph-cut", "findings"),
        (("encoder",), "non-finite", "findings"),
    ],
)
def test_a_finding_goes_if_it_only_starves_what_is_meant_to_stay_untrained(patterns, rule, status):
    assert Settings(untrained=patterns).apply(broken(finding(rule=rule))).status == status


def test_untrained_parameters_are_not_called_starved():
    report = Settings(untrained=("encoder.0",)).apply(broken())
    assert [p.state for p in report.parameters[::2]] == ["idle", "starved", "updated"]
