"""`gradproof run`, `rule` and `demo`, on real scripts."""

import json
from pathlib import Path

import pytest
from shell import CUT_LINE, FAULTY, FIXED, forked, fresh

from gradproof.analysis.rules import RULES

NOISY = """\
import atexit, ctypes, os, subprocess, sys
print("from python")
ctypes.CDLL(None).puts(b"from C")
subprocess.run(["echo", "from a child"])
atexit.register(print, "from an exit handler")
print(sys.argv[1:])
os.chdir("/")
"""


@pytest.fixture
def run(tmp_path):
    def call(source, *flags):
        (tmp_path / "train.py").write_text(source)
        return forked("gradproof", "run", *flags, "train.py", cwd=tmp_path)

    return call


def test_nothing_that_the_script_prints_reaches_machine_output(tmp_path):
    (tmp_path / "train.py").write_text(NOISY + FAULTY)
    flags = ["--output-format", "json", "--steps", "3"]
    result = fresh("-m", "gradproof", "run", *flags, "train.py", "--steps", "7", cwd=tmp_path)
    assert (result.code, result.json["steps"]) == (1, 3)
    assert result.json["findings"][0]["location"]["file"] == str(tmp_path / "train.py")
    for words in ("python", "C", "a child"):
        assert f"from {words}\n" in result.err
    assert "from an exit handler" not in result.err  # the stop runs none
    assert "['--steps', '7']" in result.err


def test_a_fault_is_shown_at_its_line_after_the_scripts_own_output(run):
    script = FAULTY + "    print('loss', end='')\nimport sys; sys.stdout.close()"
    code, out, _ = run(script, "--steps", "100", "--explain", "encoder.0.weight")
    assert code == 1
    assert out.startswith("loss" * 64 + "\nerror[graph-cut]: ")
    assert f"--> train.py:{CUT_LINE}:16" in out
    assert f"{CUT_LINE} +         code = Normal(mean, 0.1).rsample()" in out
    assert "the gradient does not reach encoder.0.weight" in out


def test_the_output_file_and_its_paths_survive_a_change_of_directory(run, tmp_path):
    code, out, err = run("import os; os.chdir('/'); print('hello')\n" + FAULTY, "-o", "report.txt")
    assert (code, out) == (1, "hello\n")
    assert "gradproof: wrote report.txt" in err
    assert "--> train.py:" in (tmp_path / "report.txt").read_text()


def test_a_module_runs_under_the_projects_settings_and_flags_win(tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.gradproof]\nsteps = 4\nignore = ["graph-cut"]')
    (tmp_path / "train.py").write_text(FAULTY)

    def check(*flags):
        arguments = ["run", "--output-format=json", *flags, "-m", "train", "--verbose"]
        result = forked("gradproof", *arguments, cwd=tmp_path)
        return result.code, result.json["status"], result.json["steps"]

    assert check() == (0, "clean", 4)
    assert check("--select=graph-cut", "--steps=3", "--exit-zero") == (0, "findings", 3)


@pytest.mark.parametrize("format", ["full", "json"])
def test_a_crash_shows_its_traceback_once(run, format):
    code, out, err = run("{}['key']", "--output-format", format)
    assert code == 3
    assert (out if format == "full" else err).count("KeyError: 'key'") == 1
    assert "KeyError" not in err or json.loads(out)["status"] == "script-failed"


def test_a_crash_after_the_report_leaves_one_document_and_updates_a_file(run, tmp_path):
    script = FIXED + "raise OSError('disk full')"
    result = run(script, "--keep-going", "--output-format", "json")
    assert (result.code, result.json["status"]) == (3, "clean")
    assert "OSError: disk full" in result.err
    assert run(script, "--keep-going", "-o", "report.json").code == 3
    assert json.loads((tmp_path / "report.json").read_text())["status"] == "script-failed"


def test_a_slow_script_shows_progress_on_stderr(run):
    script = FIXED + "    import time; time.sleep(2.1)\n"
    result = run(script, "--steps", "3", "--output-format", "json")
    assert result.json["status"] == "clean"
    assert "gradproof: step 2 of 3" in result.err


@pytest.mark.parametrize(
    ("header", "encoding", "newline", "indent"),
    [("", "utf-8-sig", "\r\n", "    "), ("# coding: latin-1", "latin-1", "\n", "\t")],
)
def test_scripts_as_people_save_them_give_the_right_columns(
    tmp_path, header, encoding, newline, indent
):
    source = header + "\n" + FAULTY.replace("    ", indent).replace("code =", "größe = code =")
    (tmp_path / "my träining.py").write_text(source, encoding, newline=newline)
    result = forked("gradproof", "run", "--output-format=json", "my träining.py", cwd=tmp_path)
    (finding,) = result.json["findings"]
    where, line = finding["location"], source.splitlines()[CUT_LINE]
    assert (where["line"], where["source"]) == (CUT_LINE + 1, line)
    assert line[where["column"] - 1 : where["end_column"] - 1] == "Normal(mean, 0.1).sample()"


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "usage: gradproof"),
        (["train.py"], "did you mean `gradproof run train.py`?"),
        (["run"], "name the script"),
        (["run", "-m"], "name the module"),
        (["run", "absent.py"], "absent.py"),
        (["run", "--step", "3", "train.py"], "did you mean '--steps'?"),
        (["run", "--steps", "0", "train.py"], "at least 1"),
        (["run", "--select", ",", "train.py"], "at least one rule"),
        (["run", "--ignore", "graphcut", "train.py"], "did you mean 'graph-cut'?"),
        (["run", "-o", "absent/report.json", "train.py"], "there is no folder"),
        (["run", "-o", ".", "train.py"], "it is a folder"),
        (["run", "-o", "./train.py", "train.py"], "would overwrite train.py"),
        (["show", "absent.json"], "cannot read absent.json: No such file"),
        (["rule", "nonfinite"], "did you mean 'non-finite'?"),
    ],
)
def test_wrong_usage_is_refused_before_the_script_starts(command, arguments, complaint):
    Path("train.py").write_text("open('started', 'w')")
    code, out, err = command(*arguments)
    assert (code, out) == (2, "")
    assert complaint in err
    assert "Traceback" not in err
    assert not Path("started").exists()


def test_rule_lists_and_explains(command):
    assert [line.split()[0] for line in command("rule").out.splitlines()] == list(RULES)
    assert RULES["graph-cut"].doc.strip() in command("rule", "graph-cut").out


def test_the_demo_scripts_differ_in_one_line():
    assert FAULTY.replace(".sample()", ".rsample()") == FIXED != FAULTY


def test_flags_still_decide_the_exit_code_of_a_script_that_must_be_ended_by_force(run):
    stubborn = "try:\n        optimizer.step()\n    except BaseException:\n        pass"
    code, out, _ = run(FAULTY.replace("optimizer.step()", stubborn), "--exit-zero")
    assert code == 0
    assert out.count("error[graph-cut]") == 1
