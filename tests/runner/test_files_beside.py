"""Whatever a short run does to files is undone, and what others write meanwhile stays."""

import random
import sqlite3
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

NAMES = ["best.pt", "log.txt", "run/a.npy", "run/deep/b.txt"]
PYTHON = [
    "open({a!r}, 'w').write('w')",
    "open({a!r}, 'a').write('appended')",
    "held.append(open({a!r}, 'a', buffering=1)); held[-1].write('held\\n')",
    "[file.write('more\\n') for file in held]",
    "with open({a!r}, 'r+') as file: file.write('e')",
    "os.truncate({a!r}, 1)",
    "os.chmod({a!r}, 0o700)",
    "os.remove({a!r})",
    "os.replace({a!r}, {b!r})",
    "os.link({a!r}, {b!r})",
    "os.symlink({a!r}, {b!r})",
    "os.mkdir({a!r})",
    "shutil.rmtree({a!r})",
    "shutil.copy2({a!r}, {b!r})",
]
COMPILED = [
    "torch.save({{}}, {a!r})",
    "sqlite3.connect('runs.db', isolation_level=None).execute('insert into runs values (2)')",
    "numpy.memmap({a!r}, mode='r+')[0] = 0",
]
SHELL = ["cp -r {a} {b}", "mv {a} {b}", "rm -rf {a}", "echo x > {a}", "echo y >> {a}", "touch {a}"]
OPERATIONS = [*PYTHON, *COMPILED, *(f"os.system('{line} 2>/dev/null')" for line in SHELL)]
AWAIT = "while not os.path.exists({!r}): time.sleep(0.01)"


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(s, marks=pytest.mark.slow) for s in range(6, 60))]
)
def test_any_sequence_of_changes_is_undone_while_another_program_writes(project, seed):
    generator = random.Random(seed)
    project.write({name: f"the user's {name}\n" for name in (*NAMES, "shared.log")})
    (project / "latest").symlink_to("best.pt")
    with sqlite3.connect(project / "runs.db") as runs:
        runs.execute("create table runs as select 1")
    names = [*NAMES, "latest", "run", "run/deep", "x", "x/a.npy", "run/y"]
    lines = ["import contextlib, numpy, shutil, sqlite3", "held = []"]
    lines.append(
        "os.makedirs('both', exist_ok=True); shared = open('shared.log', 'a', buffering=1)"
    )
    for number, operation in enumerate(generator.choices(OPERATIONS, k=60)):
        a, b = generator.sample(names, 2)
        lines.append(f"with contextlib.suppress(Exception):\n    {operation.format(a=a, b=b)}")
        if number % 5 == 4:
            lines.append(f"shared.write('ours {number}\\n'); step()")
    expected, is_over = project.contents(), threading.Event()

    def other_program():
        count = 0
        while not is_over.wait(0.01):
            count += 1
            with open(project / "shared.log", "a") as log:
                log.write(f"theirs {count}\n")
            if (project / "both").exists():
                project.write({"both/theirs": "theirs"})
            project.write({"theirs.pt": str(count)})
        return count

    with ThreadPoolExecutor() as pool:
        writing = pool.submit(other_program)
        result = project.run("\n".join([*lines, "train()"]), "--steps", generator.randint(2, 12))
        is_over.set()
    assert result.code == 0, result.err
    found, count = project.contents(), writing.result()
    theirs = "".join(f"theirs {number}\n" for number in range(1, count + 1))
    assert found.pop("shared.log")[0] == expected.pop("shared.log")[0] + theirs.encode()
    assert found.pop("theirs.pt")[0] == str(count).encode()
    assert found.pop("both") and found.pop("both/theirs")[0] == b"theirs"
    assert found == expected


def run_beside(project, code, other, *flags):
    """Call `other` while the script waits, after `code`."""
    with ThreadPoolExecutor() as pool:
        waiting = f"open('waiting', 'w')\n{AWAIT.format('go')}\ntrain()"
        running = pool.submit(project.run, f"{code}\n{waiting}", *flags)
        project.wait_for("waiting")
        other()
        project.write({"go": ""})
        return running.result()


@pytest.mark.parametrize("module", ["gradproof", "without_seccomp"])
@pytest.mark.parametrize("again", ["", "step(); torch.save({}, 'last.pt')"], ids=["once", "twice"])
def test_a_checkpoint_that_another_program_saves_stays_and_so_does_the_older(
    project, module, again
):
    project.module = module
    project.write({"last.pt": "epoch 99"})
    code = f"torch.save({{}}, 'last.pt'); open('waiting', 'w')\n{AWAIT.format('go')}\n{again}"
    result = run_beside(project, code, lambda: project.write({"last.pt": "epoch 100"}))
    assert (result.code, (project / "last.pt").read_text()) == (0, "epoch 100")
    (older,) = project.folder.glob(".gradproof/*/before/last.pt")
    assert older.read_text() == "epoch 99" and str(older) in result.err


def test_a_log_that_another_program_holds_open_loses_nothing_and_is_named(project):
    with open(project / "log", "a", buffering=1) as log:
        code = "print('ours', file=open('log', 'a'))"
        result = run_beside(project, code, lambda: log.write("theirs\n"))
    assert (project / "log").read_text() == "ours\ntheirs\n"
    assert result.code == 2 and "another program is writing" in result.err


@pytest.mark.parametrize("last", ["first", "second"])
def test_two_checks_at_once_leave_the_users_checkpoint(project, last):
    project.write({"last.pt": "a week"})
    before = project.contents()
    project.script("""\
        name = os.environ["NAME"]
        step(); torch.save(name, "last.pt"); open("saved-" + name, "w")
        while not os.path.exists("go-" + name): time.sleep(0.01)
        step(); torch.save(name, "last.pt"); train()
    """)
    checks = {}
    for name in ("first", "second"):
        checks[name] = project.start("train.py", NAME=name)
        project.wait_for(f"saved-{name}")
    for name in sorted(checks, key=lambda name: name == last):
        project.write({f"go-{name}": ""})
        assert checks[name].wait(60) == 0
        (project / f"go-{name}").unlink()
    assert project.contents() == before
    assert not list(project.folder.glob(".gradproof/*/before"))


@pytest.mark.parametrize("mode", ["wb", "r+b"])
def test_ranks_that_write_one_file_at_the_same_moment(project, mode):
    ranks = 6
    project.write({"best.pt": "a week" * 1_000_000})
    before = project.contents()
    script = f"""\
        import glob, os
        open("ready-" + os.environ["RANK"], "w").close()
        while len(glob.glob("ready-*")) < {ranks}: pass
        open("best.pt", "{mode}").write(b"ten steps")
        raise SystemExit(1)
    """
    project.write({"train.py": textwrap.dedent(script)})
    checks = [project.start("train.py", RANK=str(n), WORLD_SIZE=str(ranks)) for n in range(ranks)]
    assert [check.wait(60) for check in checks] == [3] * ranks
    assert project.contents() == before
    assert not list(project.folder.glob(".gradproof/*/before"))
