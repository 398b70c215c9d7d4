"""`--guard` is the user's real run: it is told of faults at once, and otherwise left alone."""

import os
import signal
import subprocess
import sys
import time

import pytest
from projects import CUT_LINE, PRELUDE, TO_FILE, torchrun
from shell import forked, fresh

slow = pytest.mark.slow
POISON = """\
def poisoned_step():
    optimizer.zero_grad()
    (-head(body(torch.randn(8, 4))).abs()).sqrt().mean().backward()
    optimizer.step()
"""
POISON_LINE = PRELUDE.count("\n") + 3


def onsets(project):
    return [(f["rule"], f["location"]["line"], f["step"]) for f in project.report["findings"]]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_late_fault_is_said_once_and_the_run_goes_on_to_its_own_results(project):
    project.write({"best.txt": "older"})
    code = "train(50); train(50, cut=True); print(head.weight.tolist(), file=open('best.txt', 'w'))"
    result = project.run(code, "--guard")
    assert (result.code, project.report["steps"], project.report["incomplete"]) == (1, 100, None)
    assert onsets(project) == [("graph-cut", CUT_LINE, 51)]
    assert result.err.count("error[graph-cut]") == 1 and project.report["restored"] == []
    guarded = (project / "best.txt").read_text()
    forked("train", cwd=project.folder)
    assert guarded == (project / "best.txt").read_text() != "older"


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("for i in range(99):\n    step()\n    if i == 50: sys.exit()", "clean"),
        (
            "train(20); threading.Thread(target=lambda: 1 / 0).start(); time.sleep(0.2); step()",
            "clean",
        ),
        ("train(3)", "clean"),
        ("train(50); 1 / 0", "script-failed"),
        ("train(50); os.kill(os.getpid(), 15)", "incomplete"),
        ("train(50); os.kill(os.getpid(), 9)", "script-failed"),
        ("if not os.fork(): train(50); os.kill(os.getpid(), 9)\nos.wait()", "incomplete"),
    ],
)
def test_how_it_ends(project, ending, status):
    project.run(ending, "--guard")
    assert project.report["status"] == status


def test_a_job_that_is_killed_has_told_all_that_it_knew(project):
    project.script("train(50); train(cut=True)")
    command = [sys.executable, "-m", "gradproof", "run", *TO_FILE, "--guard", "train.py"]
    with (project / "err").open("w") as err:
        running = subprocess.Popen(command, cwd=project.folder, stderr=err, start_new_session=True)
    try:
        wait_until(lambda: (project / "report.json").exists() and project.findings)
    finally:
        os.killpg(running.pid, signal.SIGKILL)
        running.wait()
    wait_until(lambda: not project.processes())
    assert onsets(project) == [("graph-cut", CUT_LINE, 51)]
    assert "still going" in project.report["incomplete"]
    assert "error[graph-cut]" in (project / "err").read_text()


def test_the_run_outlives_the_loss_of_our_temporary_folder(project):
    code = """\
        train(20)
        import shutil; shutil.rmtree(os.environ["GRADPROOF_RUN"])
        time.sleep(1); train(20, cut=True); open("done", "w")
    """
    assert project.run(code, "--guard").code == 2
    assert (project / "done").exists()


@pytest.mark.parametrize("as_command", [False, pytest.param(True, marks=slow)])
def test_fail_fast_lets_the_script_save_weights_that_are_still_good(project, as_command):
    code = f"""{POISON}
try:
    train(30); poisoned_step(); train()
finally:
    print(bool(head.weight.isfinite().all()), file=open("saved.txt", "w"))
"""
    if as_command:
        project.script(code)
        result = project.command("--fail-fast", "--", sys.executable, "train.py")
    else:
        result = project.run(code, "--fail-fast")
    assert (result.code, (project / "saved.txt").read_text()) == (1, "True\n")
    assert onsets(project) == [("non-finite", POISON_LINE, 31)]
    assert project.report["script_error"] is None and "--fail-fast" in project.report["incomplete"]
    assert result.err.count("error[non-finite]") == 1


@pytest.mark.parametrize("flag", ["--fix", "--diff", "--prove"])
def test_flags_that_need_a_short_run_are_refused(command, tmp_path, flag):
    (tmp_path / "train.py").write_text("open('ran', 'w')")
    code, _, err = command("run", "--guard", flag, "train.py")
    assert (code, "drop --guard" in err, (tmp_path / "ran").exists()) == (2, True, False)


RANKS = f"""{POISON}
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
body, head = map(torch.nn.parallel.DistributedDataParallel, (body, head))
torch.manual_seed(rank)
train(30)
"""


def under_torchrun(project, is_parent, flag):
    if is_parent:
        run = ["-m", "gradproof", "run", *TO_FILE, flag, "train.py"]
        return fresh(*torchrun(), *run, cwd=project.folder)
    return project.command(flag, "--", sys.executable, *torchrun(), "train.py")


@slow
@pytest.mark.parametrize("is_parent", [True, False])
@pytest.mark.parametrize("flag", ["--guard", "--fail-fast"])
def test_of_several_ranks_the_one_that_made_the_nan_is_blamed(project, is_parent, flag):
    project.script(
        RANKS + "(poisoned_step if rank else step)(); train(30); open(f'done{rank}', 'w')"
    )
    result = under_torchrun(project, is_parent, flag)
    assert project.findings == [("non-finite", POISON_LINE, [1])], result.err
    assert result.err.count("error[non-finite]") == 1 and project.report["script_error"] is None
    assert len(list(project.folder.glob("done?"))) == (2 if flag == "--guard" else 0)


@slow
@pytest.mark.parametrize("is_parent", [True, False])
def test_ranks_that_drift_apart_late_are_told_while_they_run(project, is_parent):
    project.script(f"""{RANKS}
head = head.module
for _ in range(3000):
    train(5); time.sleep(0.02)
    report = open("report.json").read() if os.path.exists("report.json") else ""
    is_told = torch.tensor("unsynced" in report)
    torch.distributed.broadcast(is_told, 0)
    if is_told: sys.exit()
sys.exit("never told")
""")
    result = under_torchrun(project, is_parent, "--guard")
    assert [rule for rule, _, _ in project.findings] == ["unsynced-ranks"], result.err
    assert project.report["script_error"] is None


@slow
def test_a_restart_keeps_what_was_found_before_it(project):
    is_first = "os.environ['TORCHELASTIC_RESTART_COUNT'] == '0'"
    project.script(f"train(20); train(20, cut={is_first}); sys.exit({is_first})")
    project.command("--guard", "--", sys.executable, *torchrun(1), "--max-restarts=1", "train.py")
    assert onsets(project) == [("graph-cut", CUT_LINE, 21)]
    assert project.report["script_error"] is None
