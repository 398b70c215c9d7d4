"""A run that is cut short leaves the user's files as they were."""

import os
import random
import signal
import tempfile
from pathlib import Path

import pytest
from shell import fresh

OLD = "trained for a week"
FILES = {"best.pt": OLD, "run/a.npy": "a", "run/deep/b.txt": "b", "log.txt": "earlier\n"}
SAVE = "torch.save(head.state_dict(), 'best.pt')"


@pytest.fixture
def project(project):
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
}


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
        f"try: train()\nexcept KeyboardInterrupt: pass\n{SAVE}",
        f"try: train()\nfinally: {SAVE}",
        f"import atexit; atexit.register(lambda: {SAVE}); train()",
    ],
    ids=["except", "finally", "atexit"],
)
def test_a_save_that_the_stop_sets_off_is_kept_beside_the_original(project, code):
    inode = (project / "best.pt").stat().st_ino
    project.run(code)
    (restored,) = project.report["restored"]
    assert Path(restored["path"]).read_text() == OLD
    assert Path(restored["path"]).stat().st_ino == inode  # so it was never copied
    assert Path(restored["kept_at"]).read_bytes().startswith(b"PK")


def test_a_log_is_left_alone_and_a_run_that_replaces_nothing_leaves_no_folder(project):
    project.run("print('now', file=open('log.txt', 'a')); open('new.txt', 'w'); train()")
    assert (project / "log.txt").read_text() == "earlier\nnow\n"
    assert (project / "new.txt").exists() and not (project / ".gradproof").exists()


def test_a_new_checkpoint_is_moved_only_if_it_could_pass_for_the_latest_of_older_ones(project):
    project.write({"out/step-900/model.pt": OLD})
    project.run("""\
        step()
        for folder in ("out/step-1", "fresh/one/step-1"):
            os.makedirs(folder)
            torch.save({}, f"{folder}/model.pt")
        train()
    """)
    assert os.listdir(project / "out") == ["step-900"]
    assert (project / "fresh/one/step-1/model.pt").exists()


@pytest.mark.parametrize(
    ("code", "flags"),
    [("train(3)", []), ("train(30)", ["--keep-going"]), ("train(3); 1 / 0", [])],
    ids=["short", "keep-going", "crash"],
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


OPERATIONS = [
    "open({a!r}, 'w').write('w')",
    "open({a!r}, 'r+').write('e')",
    "torch.save({{}}, {a!r})",
    "os.remove({a!r})",
    "os.replace({a!r}, {b!r})",
    "os.link({a!r}, {b!r})",
    "os.symlink({a!r}, {b!r})",
    "os.mkdir({a!r})",
    "shutil.rmtree({a!r})",
    "shutil.move({a!r}, {b!r})",
]


@pytest.mark.parametrize("seed", [*range(10, 16), 45, 70])
def test_any_sequence_of_changes_is_undone(project, seed):
    generator = random.Random(seed)
    names = [*FILES, "latest", "run", "run/deep", "x", "x/a.npy", "run/y"]
    lines = ["import contextlib, shutil", "step()"]
    for operation in generator.choices(OPERATIONS, k=40):
        a, b = generator.sample(names, 2)
        lines.append(
            f"with contextlib.suppress(OSError, RuntimeError): {operation.format(a=a, b=b)}"
        )
    before = project.contents()
    result = project.run("\n".join([*lines, "train()"]))
    assert result.code == 0 and "could not" not in result.err, result.err
    assert before.items() <= project.contents().items()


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
