"""However a script ends, or refuses to, there is a report, and "ok" means that it was checked."""

import os
import signal
import time
from textwrap import dedent

import pytest
from projects import CUT_LINE
from shell import fresh

from gradproof.runner.ranks import Ranks

STUBBORN = {
    "bare except": "while True:\n    try: step()\n    except: pass",
    "bare except, no optimizer step": """\
        body.requires_grad_(False)
        del optimizer
        while True:
            try:
                head.zero_grad()
                head(torch.randn(8, 4)).square().mean().backward()
                with torch.no_grad():
                    for p in head.parameters(): p -= 0.01 * p.grad
            except: pass
        """,
    "long evaluation": "try: train()\nexcept KeyboardInterrupt: time.sleep(3600)",
    "blocked thread": "threading.Thread(target=threading.Event().wait).start(); train()",
    "trains in a thread": "t = threading.Thread(target=train); t.start(); t.join()",
    "detached child": """\
        import subprocess
        subprocess.run("sleep 3600 &", shell=True, start_new_session=True)
        train()
        """,
    "data loader": """\
        for _ in torch.utils.data.DataLoader(range(10**6), num_workers=2): step()
        """,
    "closed files": "n = log.fileno(); os.closerange(3, n); os.closerange(n + 1, 256); train()",
}


@pytest.mark.parametrize("code", STUBBORN.values(), ids=STUBBORN)
def test_the_command_ends_with_buffers_flushed_and_no_child_left(project, code):
    result = project.run("log = open('log.txt', 'w'); log.write('buffered')\n" + dedent(code))
    assert project.report["steps"] == 10
    assert "Traceback" not in result.err
    (log,) = project.folder.glob(".gradproof/*/after/log.txt")
    assert log.read_text() == "buffered"


@pytest.mark.parametrize(
    "code",
    [
        "train(3)",
        "train(3); sys.exit()",
        "sys.exit(train(3))",
        "train(3); os._exit(0)",
        "try: sys.exit(2)\nexcept SystemExit: train(3)",
        "threading.Thread(target=lambda: 1 / 0).start(); time.sleep(0.1); train(3)",
        "threading.Thread(target=threading.main_thread().join).start(); train(3)",
        "threading.Thread(target=lambda: time.sleep(0.2) or train(3)).start()",
    ],
)
def test_a_short_script_that_simply_ends_is_clean(project, code):
    assert project.run(code).code == 0
    assert (project.report["status"], project.report["steps"]) == ("clean", 3)


BROKEN_OFF = {
    "for i in range(9):\n    if i == 2: sys.exit()\n    step()": "left its training loop",
    "for i in range(9):\n    step()\n    if i == 2: raise SystemExit": "left its training loop",
    "train(2); os.kill(os.getpid(), 15)": "SIGTERM",
    "import signal; signal.signal(15, lambda *_: sys.exit(0))\n"
    "train(2); os.kill(os.getpid(), 15); train()": "SIGTERM",
    "train(2); raise KeyboardInterrupt": "SIGINT",
    "threading.Thread(target=lambda: train(2) or 1 / 0).start()": "ZeroDivisionError",
    "from concurrent.futures import ThreadPoolExecutor\n"
    "ThreadPoolExecutor().submit(lambda: train(2) or 1 / 0)": "the training thread crashed",
    "if not os.fork(): train(2); os.kill(os.getpid(), 9)\nos.wait()": "ended in mid-training",
}


@pytest.mark.parametrize(("code", "reason"), BROKEN_OFF.items(), ids=BROKEN_OFF.values())
def test_training_that_was_broken_off_is_incomplete(project, code, reason):
    assert project.run(code, "--exit-zero").code == 3
    assert project.report["status"] == "incomplete"
    assert reason in project.report["incomplete"]


@pytest.mark.parametrize(
    ("ending", "error"),
    [
        ("sys.exit(4)", "SystemExit: 4"),
        ("os._exit(4)", "SystemExit: 4"),
        ("os.kill(os.getpid(), 9)", "killed by SIGKILL"),
        ("threading.Thread(target=threading.Event().wait, daemon=True).start(); 1 / 0", "Zero"),
    ],
)
def test_a_script_that_fails_is_not_ok(project, ending, error):
    assert project.run(f"train(2); {ending}").code == 3
    assert project.report["status"] == "script-failed"
    assert error in project.report["script_error"]


def test_findings_survive_a_sudden_exit_and_replace_an_older_report(project):
    project.write({"report.json": "older"})
    assert project.run("train(3, cut=True); os._exit(0)").code == 1
    assert project.findings == [("graph-cut", CUT_LINE, [])]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_the_command_brings_the_report_and_the_files_back(project, number):
    project.write({"best.pt": "good", "report.json": "older"})
    project.script("train(3, True); open('best.pt', 'w'); open('ready', 'w'); time.sleep(3600)")
    running = project.start("train.py")
    project.wait_for("ready")
    assert not (project / "report.json").exists()
    os.kill(running.pid, number)
    assert running.wait(60) == 1
    assert project.findings == [("graph-cut", CUT_LINE, [])]
    assert number.name in project.report["incomplete"]
    assert (project / "best.pt").read_text() == "good"


def test_a_run_that_keeps_going_reports_while_it_goes(project):
    project.script("train(12)\nwhile not os.path.exists('enough'): time.sleep(0.02)")
    running = project.start("--keep-going", "train.py")
    project.wait_for("report.json")
    time.sleep(0.2)
    assert running.poll() is None
    project.write({"enough": ""})
    assert running.wait(60) == 0


def test_a_custom_backward_is_checked_in_a_fork_that_is_not_taken_for_the_scripts(project):
    project.run("""\
        class Square(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x * x
            @staticmethod
            def backward(ctx, gradient):
                return gradient * ctx.saved_tensors[0]
        head.register_forward_hook(lambda module, inputs, output: Square.apply(output))
        train()
    """)
    assert [rule for rule, _, _ in project.findings] == ["wrong-backward"]
    assert (project.report["steps"], project.report["incomplete"]) == (10, None)


@pytest.mark.parametrize("send", [os.kill, pytest.param(os.killpg, marks=pytest.mark.slow)])
def test_the_real_run_gets_a_signal_once_and_keeps_what_it_then_saves(project, send):
    project.script("""\
        import signal
        def save(*_):
            print("saving", file=open("saves.txt", "a"))
            time.sleep(1)
            sys.exit()
        signal.signal(signal.SIGTERM, save)
        train()
    """)
    running = project.start("--keep-going", "train.py")
    project.wait_for("report.json")
    send(running.pid, signal.SIGTERM)
    assert running.wait(60) == 0
    assert (project / "saves.txt").read_text() == "saving\n"


@pytest.mark.parametrize("number", [signal.SIGQUIT, signal.SIGRTMIN + 3])
def test_a_guarded_run_gets_any_signal_and_its_exit_code_is_passed_on(project, number):
    project.script(f"""\
        import signal
        signal.signal({int(number)}, lambda *_: sys.exit(85))
        train(12); open("running", "w"); train()
    """)
    running = project.start("--guard", "train.py")
    project.wait_for("running")
    running.send_signal(number)
    assert running.wait(60) == 85


def test_a_guard_changes_no_generator_and_survives_a_full_stderr(project):
    project.script("""\
        import random, numpy
        def states():
            return random.getstate(), numpy.random.get_state()[1].tolist()
        before, sys.stderr = states(), open("/dev/full", "w")
        import gradproof
        with gradproof.guard() as guarded:
            train(20, cut=True)
        print(guarded.report.status, bool(repr(guarded.report)), states() == before, flush=True)
        os._exit(0)
    """)
    assert fresh("train.py", cwd=project.folder).out == "findings True True\n"


def test_a_record_that_windows_refuses_to_replace_is_sent_again(project):
    result = project.run("""\
        import itertools
        replace, turns = os.replace, itertools.count()
        def refusing(*paths):
            if next(turns) % 2 == 0: raise PermissionError(13, "Access is denied")
            replace(*paths)
        os.replace = refusing
        train()
    """)
    assert (result.code, project.report["steps"]) == (0, 10)


@pytest.mark.parametrize(
    ("variables", "is_rank"),
    [
        ({}, False),
        ({"SLURM_STEP_NUM_TASKS": "4", "SLURM_PTY_PORT": "1"}, False),
        ({"SLURM_STEP_NUM_TASKS": "4"}, True),
    ],
    ids=["sbatch", "srun --pty", "srun"],
)
def test_only_a_task_of_a_slurm_step_is_one_rank_of_many(monkeypatch, variables, is_rank):
    for name, value in {"SLURM_PROCID": "0", **variables}.items():
        monkeypatch.setenv(name, value)
    assert Ranks("train.py").is_one_of_many == is_rank
