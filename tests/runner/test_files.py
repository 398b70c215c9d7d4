"""A run that is cut short leaves the user's files as they were."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from shell import fresh

OLD = "trained for a week"
FILES = {"best.pt": OLD, "run/a.npy": "a", "run/deep/b.txt": "b", "log.txt": "earlier\n"}
SAVE = "torch.save(head.state_dict(), 'best.pt')"


both_ways = pytest.mark.parametrize("project", ["gradproof", "without_seccomp"], indirect=True)


@pytest.fixture
def project(project, request):
    project.module = getattr(request, "param", "gradproof")
    project.write(FILES)
    (project / "latest").symlink_to("best.pt")
    (project / "best.pt").chmod(0o640)
    return project


WRITERS = {
    "torch.save": SAVE,
    "torch.save through a link": "torch.save({}, 'latest')",
    "TorchScript": "torch.jit.script(head).save('best.pt')",
    "safetensors": "from safetensors.torch import save_model; save_model(head, 'best.pt')",
    "numpy.save": "import numpy; numpy.save('run/a', numpy.ones(3))",
    "numpy.tofile": "import numpy; numpy.ones(3).tofile('best.pt')",
    "numpy.memmap": "import numpy; m = numpy.memmap('best.pt', mode='r+'); m[0] = 0; m.flush()",
    "open": "print('new', file=open('best.pt', 'w'))",
    "edit in place": "with open('best.pt', 'r+') as file: file.write('X')",
    "truncate": "os.truncate('best.pt', 2)",
    "rename over": "torch.save({}, 'draft'); os.replace('draft', 'best.pt')",
    "rotate": f"os.rename('best.pt', 'best.old'); {SAVE}",
    "delete": "os.remove('best.pt')",
    "copy over": "import shutil; shutil.copy('log.txt', 'best.pt')",
    "remake a folder": "import shutil; shutil.rmtree('run'); os.mkdir('run'); open('run/c', 'w')",
    "rename a folder": "os.rename('run', 'run.old')",
    "move a link": "os.remove('latest'); os.symlink('log.txt', 'latest')",
    "after chdir": "os.chdir('run'); open('deep/b.txt', 'w')",
    "thread": f"t = threading.Thread(target=lambda: {SAVE}); t.start(); t.join()",
    "fork": f"if not os.fork(): {SAVE}; os._exit(0)\nos.wait()",
    "append": "print('now', file=open('log.txt', 'a'))",
    "append, then empty": "log = open('log.txt', 'a'); log.write('a'); log.truncate(0)",
    "new files": "os.makedirs('a/b'); torch.save({}, 'a/b/last.pt'); open('new', 'a').write('a')",
    "sqlite": "import sqlite3; sqlite3.connect('runs.db').execute('create table runs (loss)')",
    "h5py": "import h5py; open_file = h5py.File('best.pt', 'w'); open_file['weight'] = [1.0]",
    "parquet": "import pyarrow.parquet as q, pyarrow; q.write_table(pyarrow.table({}), 'best.pt')",
    "shell": "os.system('cp log.txt best.pt; rm -rf run && echo new > log.txt')",
    "child": "import subprocess; subprocess.run(['mv', 'best.pt', 'run'])",
}


@both_ways
@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_every_writer_is_undone_and_listed(project, write):
    before = project.contents()
    result = project.run(f"step()\n{write}\ntrain()")
    assert result.code == 0, result.err
    assert project.contents() == before
    assert project.report["restored"] and "put back: " in result.err


def test_so_is_a_python_that_the_script_starts(project):
    before = project.contents()
    project.script("""\
        import subprocess
        subprocess.run([sys.executable, "-c", "open('best.pt', 'w')"])
        assert not os.path.getsize("best.pt")
        train()
    """)
    assert project.command("train.py").code == 0
    assert project.contents() == before


@pytest.mark.parametrize(
    "code",
    [
        "try: train()\nexcept BaseException: print('late')",
        "try: train()\nfinally: print('late')",
        "import atexit; atexit.register(print, 'late'); train()",
    ],
    ids=["except", "finally", "atexit"],
)
def test_the_stop_runs_none_of_the_scripts_code_and_loses_nothing_printed(project, code):
    result = project.run(f"print('early', end='')\n{code}")
    assert (result.code, result.out) == (0, "early")
    assert not (project / ".gradproof").exists()


def test_the_short_runs_version_is_kept_in_private_and_the_original_is_never_copied(project):
    inode = (project / "best.pt").stat().st_ino
    project.run(f"{SAVE}; train()")
    (restored,) = project.report["restored"]
    assert Path(restored["path"]).stat().st_ino == inode
    assert Path(restored["kept_at"]).read_bytes().startswith(b"PK")
    assert (project / ".gradproof").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("ending", ["1 / 0", "sys.exit(1)", "os.kill(os.getpid(), 9)"])
def test_a_run_that_fails_is_undone_too(project, ending):
    before = project.contents()
    assert project.run(f"os.system('rm -r run'); train(3); {SAVE}; {ending}").code == 3
    assert project.contents() == before


def test_the_store_prunes_the_short_runs_versions_and_never_an_original(project):
    project.write({".gradproof/20200101-000000-1-abcdef/before/best.pt": OLD})
    project.write({".gradproof/20200101-000000-1-abcdef/after/best.pt": "short"})
    for _ in range(4):
        project.run(f"{SAVE}; train()")
    assert len(list(project.folder.glob(".gradproof/*/after"))) == 3
    assert [p.read_text() for p in project.folder.glob(".gradproof/*/before/*")] == [OLD]


def test_a_large_file_that_is_edited_in_place_is_put_back(project):
    with open(project / "bank", "wb") as bank:
        bank.write(b"user")
        bank.truncate(2**26)
    project.run("import numpy; bank = numpy.memmap('bank', mode='r+'); bank[:4] = 0; train()")
    assert (project / "bank").read_bytes()[:4] == b"user"
    assert (project / "bank").stat().st_blocks < 2**14  # it still has its holes


@pytest.mark.parametrize("project", ["without_seccomp"], indirect=True)
def test_a_change_that_could_not_be_heard_is_named_and_fails_the_command(project):
    result = project.run("import ctypes; ctypes.CDLL(None).truncate(b'best.pt', 0); train()")
    assert result.code == 2 and "could not put back" in result.err
    assert [line.partition(" ")[0] for line in project.report["not_restored"]] == [
        str(project / "best.pt")
    ]


@pytest.mark.parametrize("ending", ["", "train()"], ids=["ends", "stopped"])
def test_originals_do_not_take_the_room_that_the_script_frees(project, ending):
    if subprocess.run(["unshare", "-Urm", "true"]).returncode:
        pytest.skip("a small file system can't be mounted here")
    project.script(
        f"train(2); os.remove('last'); open('last', 'w').write('n' * 6 * 10**6); {ending}"
    )
    session = f"""
        mount -t tmpfs -o size=10m tmpfs run && cd run && yes o | head -c 6000000 > last
        '{sys.executable}' -m gradproof run ../train.py >&2 && head -c 1 last && wc -c < last
    """
    home = {"HOME": str(project.folder)}
    command = ["unshare", "-Urm", "sh", "-c", session]
    done = subprocess.run(command, cwd=project.folder, env=os.environ | home, capture_output=True)
    assert done.stdout == (b"o" if ending else b"n") + b"6000000\n", done.stderr


def test_a_process_that_outlives_a_successful_run_can_still_write(project):
    waiting = "while [ ! -e go ]; do sleep 0.05; done; echo late > draft; mv draft late"
    assert project.run(f"os.system('({waiting}) >/dev/null 2>&1 &'); train(3)").code == 0
    project.write({"go": ""})
    project.wait_for("late")
    assert (project / "late").read_text() == "late\n"


@pytest.mark.parametrize(
    ("code", "flags"), [("train(3)", []), ("train(30)", ["--keep-going"])], ids=["short", "goes on"]
)
def test_a_script_that_ends_by_itself_keeps_its_results(project, code, flags):
    os.link(project / "best.pt", project / "twin.pt")
    project.run(f"os.remove('log.txt'); open('best.pt', 'w').write('new'); {code}", *flags)
    assert (project / "best.pt").read_text() == (project / "twin.pt").read_text() == "new"
    assert (project / "best.pt").stat().st_mode & 0o777 == 0o640
    assert not (project / "log.txt").exists() and not (project / ".gradproof").exists()


def test_a_file_on_another_disk_is_kept_on_that_disk(project):
    if not os.path.isdir("/dev/shm") or os.stat("/dev/shm").st_dev == project.folder.stat().st_dev:
        pytest.skip("there is no second file system")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as other:
        file = Path(other, "best.pt")
        file.write_text(OLD)
        inode = file.stat().st_ino
        project.run(f"os.remove({str(file)!r}); train()")
        assert (file.read_text(), file.stat().st_ino) == (OLD, inode)


def test_after_a_kill_the_originals_can_be_found_and_the_next_run_says_where(project):
    project.script(f"step(); {SAVE}; open('saved', 'w'); time.sleep(100)")
    running = project.start("train.py", TMPDIR=str(project.folder))
    project.wait_for("saved")
    os.killpg(running.pid, signal.SIGKILL)
    running.wait()
    (original,) = project.folder.glob(".gradproof/*/before/best.pt")
    assert original.read_text() == OLD
    assert str(original.parent) in project.run("train()").err


def test_reruns_leave_nothing_behind(project):
    result = project.run(
        """\
        for _ in range(3):
            print(os.getpid(), file=open("log.txt", "a"))
            open("best.pt", "w").write(str(os.getpid()))
            open(f"{os.getpid()}.new", "w")
            out = head(body(torch.randn(8, 4)))
            optimizer.zero_grad()
            (out.square().mean() + out.var().item()).backward()
            optimizer.step()
        """,
        "--prove",
    )
    assert "moves the loss and no gradient" in project.report["findings"][0]["details"][-1]
    (only,) = project.folder.glob("*.new")
    assert (project / "best.pt").read_text() == only.stem, result.err
    assert (project / "log.txt").read_text().split() == ["earlier", *[only.stem] * 3]


PLAIN = """\
best = float("inf")
for epoch in range(int(sys.argv[1]) // 4):
    train(4)
    torch.save(head.state_dict(), "out/draft")
    os.replace("out/draft", "out/last.pt")
    torch.save(head.state_dict(), "out/best.pt")
"""
LIGHTNING = """\
import lightning
from lightning.pytorch.callbacks import ModelCheckpoint

class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = head
    def training_step(self, batch):
        return self.layer(batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

saver = ModelCheckpoint("out", save_last=True, save_on_exception=True, enable_version_counter=False)
trainer = lightning.Trainer(max_steps=int(sys.argv[1]), logger=False, callbacks=[saver])
trainer.fit(Task(), torch.utils.data.DataLoader(torch.randn(16, 4), 4))
"""
TRANSFORMERS = """\
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

model = GPT2LMHeadModel(GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=1, n_positions=8))
data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(20, (64, 8))]
arguments = TrainingArguments(
    "out", max_steps=int(sys.argv[1]), save_steps=4, save_total_limit=2, use_cpu=True, report_to=[]
)
trainer = Trainer(model, arguments, train_dataset=data)
try:
    trainer.train()
finally:
    trainer.save_model()
"""
SKORCH = """\
import skorch
from skorch.callbacks import Checkpoint, TrainEndCheckpoint

savers = [Checkpoint(dirname="out", monitor="train_loss_best"), TrainEndCheckpoint(dirname="out")]
net = skorch.NeuralNetRegressor(
    head, max_epochs=int(sys.argv[1]) // 4, batch_size=4, train_split=None, callbacks=savers
)
net.fit(torch.randn(16, 4), torch.randn(16, 1))
net.save_params(f_params="out/final.pt")
"""


@pytest.mark.parametrize(
    "code",
    [PLAIN, *(pytest.param(c, marks=pytest.mark.slow) for c in (LIGHTNING, TRANSFORMERS, SKORCH))],
    ids=["plain", "lightning", "transformers", "skorch"],
)
def test_a_folder_of_real_checkpoints_is_the_same_byte_for_byte(project, code):
    (project / "out").mkdir()
    project.script(code if code is PLAIN else f"del optimizer  # or it is waited for\n{code}")
    assert fresh("train.py", 24, cwd=project.folder).code == 0
    before = project.contents()
    result = project.command("train.py", 1000)
    assert result.code == 0, result.err
    assert project.report["steps"] == 10 and project.report["restored"]
    assert project.contents() == before
