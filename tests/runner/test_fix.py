"""`--fix` and `--diff`, with real trials; and the run with `--eager` that finds a line."""

import os
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
from projects import CUT_LINE, TO_FILE
from shell import FAULTY, FIXED, forked

from gradproof.report import Edit, Parameter, Report, Term
from gradproof.runner import fix
from gradproof.runner.draft import Draft, Unfit
from gradproof.source.location import Location

slow = pytest.mark.slow
TWO_LAYERS = """\
import torch
torch.manual_seed(0)
a, b, c = layers = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(3))
optimizer = torch.optim.SGD(layers.parameters(), lr=0.01)
for _ in range(20):
    optimizer.zero_grad()
    h = a(torch.randn(8, 4))
    {first}
    h = b(h)
    {second}
    c(h).square().mean().backward()
    optimizer.step()
"""


def run(project, *flags, script="train.py"):
    return forked("gradproof", "run", *flags, script, cwd=project.folder)


@pytest.mark.parametrize(
    ("header", "encoding", "newline"),
    [("", "utf-8-sig", "\r\n"), ("# coding: latin-1", "latin-1", "\n"), ("", "utf-8", "\r")],
)
def test_a_file_keeps_its_encoding_line_ends_and_mode(project, header, encoding, newline):
    def saved(text):
        text = header + "\n" + text.replace("code =", "größe = code =").rstrip()
        return text.replace("\n", newline).encode(encoding)

    (project / "real.py").write_bytes(saved(FAULTY))
    (project / "real.py").chmod(0o750)
    (project / "train.py").symlink_to("real.py")
    result = run(project, "--fix")
    assert (result.code, "fixed graph-cut at train.py:17" in result.out) == (0, True), result
    assert (project / "real.py").read_bytes() == saved(FIXED)
    assert (project / "real.py").stat().st_mode & 0o777 == 0o750
    assert (project / "train.py").is_symlink()


@pytest.mark.parametrize("newline", [pytest.param("\n", marks=slow), "\r\n"])
def test_diff_changes_nothing_and_git_applies_it(project, newline):
    first_line = "open('result.txt', 'w')\n"
    (project / "my net.py").write_text(first_line + FAULTY.rstrip(), newline=newline)
    before = project.contents()
    command = f'"{sys.executable}" -m gradproof run --diff --steps 99 "my net.py"'
    done = subprocess.run(command, shell=True, cwd=project.folder, capture_output=True)
    assert (done.returncode, b"error[graph-cut]" in done.stderr) == (1, True)
    assert project.contents() == before
    subprocess.run(["git", "apply"], input=done.stdout, cwd=project.folder, check=True)
    assert (project / "my net.py").read_text() == first_line + FIXED.rstrip()


def test_it_goes_round_and_into_imported_files(project):
    text = TWO_LAYERS.format(first="h = h.data", second="h = h.detach()")
    project.write({"net.py": text, "train.py": "import net"})
    assert run(project, "--fix", "--unsafe-fixes").code == 0
    without = TWO_LAYERS.replace("    {first}\n", "").replace("    {second}\n", "")
    assert (project / "net.py").read_text() == without


@pytest.mark.parametrize("flag", ["--fix", "--diff"])
def test_a_detach_is_shown_and_stays_unless_unsafe_fixes_are_asked_for(project, flag):
    text = TWO_LAYERS.format(first="h = 2 * h.detach()  # must stay frozen", second="pass")
    project.write({"train.py": text})
    result = run(project, flag)
    assert (result.code, (project / "train.py").read_text()) == (1, text)
    assert "--unsafe-fixes" in result.out + result.err
    if flag == "--diff":  # shown, in lines that `git apply` passes over
        assert "# +++ " in result.out
        assert all(line.startswith("# ") for line in result.out.splitlines())


@pytest.mark.parametrize("flags", [[], ["--select", "graph-cut"]])
def test_an_edit_that_brings_a_new_fault_is_refused(project, flags):
    text = TWO_LAYERS.format(first="h = (h - h.clone()).sqrt() + h", second="h = h.data")
    project.write({"train.py": text})
    result = run(project, "--fix", *flags)
    assert (result.code, (project / "train.py").read_text()) == (1, text)
    assert (
        "did not fix graph-cut at train.py:10: the next run finds non-finite at train.py:8"
        in result.out
    )


def test_an_edit_that_crashes_the_script_is_refused(project):
    text = TWO_LAYERS.format(first="h = 1 * h.data; assert not h.requires_grad", second="pass")
    project.write({"train.py": text})
    assert "the script then fails with AssertionError" in run(project, "--fix").out
    assert (project / "train.py").read_text() == text


def test_an_installed_library_is_not_edited(project):
    project.write({"site-packages/net.py": FAULTY})
    edit = Edit(Location(str(project / "site-packages/net.py"), 1, 1, 1, 1), "pass; ")
    with pytest.raises(Unfit, match="installed library"):
        Draft().edited([edit])


def test_work_that_was_saved_during_the_trials_is_not_overwritten(project):
    project.write({"a.py": "x = 1\n"})
    draft = Draft().edited([Edit(Location(str(project / "a.py"), 1, 5, 1, 6, "x = 1"), "2")])
    project.write({"a.py": "x = 1\ny = 3\n"})
    with pytest.raises(Unfit, match="was changed"):
        draft.save()
    assert (project / "a.py").read_text() == "x = 1\ny = 3\n"


def test_a_term_or_a_parameter_that_loses_its_gradient_refutes_an_edit():
    def term(line, *modules):
        return Term(Location("train.py", line, 1, line, 2), list(modules))

    fed = Parameter("a.weight", "a", [2], "updated", True, [1.0])
    before = Report(parameters=[fed], terms=[term(1, "a", "b"), term(2, "a", "b")])

    def loss(**changes):
        attempts = (fix.Attempt(Draft(), r) for r in (before, replace(before, **changes)))
        return fix._lost_reach(*attempts)

    assert loss(terms=[term(1, "a", "b", "c"), term(2, "a", "b")]) is None
    assert "train.py:2" in loss(terms=[term(1, "a", "b"), term(2, "b")])
    assert "a.weight" in loss(parameters=[replace(fed, gradient_norms=[0.0])])


@slow
def test_a_command_is_fixed_too(project):
    project.write({"train.py": FAULTY, "train.sh": f'"{sys.executable}" -u train.py --lr 1'})
    assert project.command("--fix", "--", "sh", "train.sh").code == 0
    assert (project / "train.py").read_text() == FIXED


@slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_trial_leaves_the_file_as_it_was(project, number):
    wait = "h.requires_grad and (open('trying', 'w'), __import__('time').sleep(99))"
    text = TWO_LAYERS.format(first=f"h = h.data.tanh(); {wait}", second="pass")
    project.write({"train.py": text})
    running = project.start("--fix", "train.py", TMPDIR=str(project.folder))
    project.wait_for("trying")
    os.killpg(running.pid, number)
    assert running.wait(60) != 0
    assert (project / "train.py").read_text() == text


def test_a_cut_inside_compiled_code_is_located_by_a_second_run(project):
    project.script("""\
        forward = torch.compile(lambda x: head(body(x).data).square().mean(), backend="eager")
        while True:
            optimizer.zero_grad()
            forward(torch.randn(8, 4)).backward()
            optimizer.step()
    """)
    assert run(project, *TO_FILE).code == 1
    assert project.findings == [("graph-cut", CUT_LINE + 7, [])]
    assert "--eager" in project.report["findings"][0]["details"][-1]
