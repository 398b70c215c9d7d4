"""Any way of starting the training gives one report. The launchers are real, on loopback."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from projects import CUT_LINE, PRELUDE, TO_FILE, free_port, torchrun
from shell import fresh

slow = pytest.mark.slow
BIN = Path(sys.executable).parent
RUN = ["-m", "gradproof", "run", *TO_FILE]
CUT_ON_RANK_ONE = """\
import torch.distributed as dist
dist.init_process_group("gloo")
torch.save({}, "best.pt")
while True:
    step(cut=dist.get_rank() == 1)
    dist.barrier()
"""


def assert_rank_one_is_blamed(project):
    assert project.findings == [("graph-cut", CUT_LINE, [1])]
    report = project.report
    assert (report["script_error"], report["incomplete"], report["unobserved"]) == (None, None, [])


def test_a_shell_script_is_stopped_in_the_process_that_trains(project):
    project.script("train(cut=True)")
    python = f'"{sys.executable}"'
    project.write({"train.sh": f"{python} -c pass\n{python} -u train.py\ntouch went-on\n"})
    assert project.command("--", "bash", "train.sh").code == 1
    assert project.findings == [("graph-cut", CUT_LINE, [])]
    assert not (project / "went-on").exists()


@pytest.mark.slow
def test_a_console_script_is_watched_and_a_sitecustomize_of_the_users_still_runs(project):
    project.write({"fit": f"#!{sys.executable}\n{PRELUDE}assert sys.greeted; train()"})
    project.write({"site/sitecustomize.py": "import sys; sys.greeted = True"})
    (project / "fit").chmod(0o755)
    path = ":".join([str(project / "site"), *sys.path])
    assert project.command("--", "./fit", PYTHONPATH=path).code == 0
    assert project.report["steps"] == 10


@pytest.mark.parametrize(
    ("words", "code", "status"),
    [(["true"], 3, "nothing-watched"), (["sh", "-c", "exit 7"], 3, "script-failed")],
)
def test_a_command_that_does_not_train_is_not_ok(project, words, code, status):
    assert (project.command("--", *words).code, project.report["status"]) == (code, status)


def test_a_command_that_is_not_there_is_wrong_usage(project):
    result = project.command("--", "no-such-launcher", "train.py")
    assert (result.code, "no-such-launcher was not found" in result.err) == (2, True)


@pytest.mark.parametrize(
    "code",
    [
        "ps = [mp.Process(target=train, args=(10**9, n)) for n in (0, 1)]\n"
        "for p in ps: p.start()\nfor p in ps: p.join()",
        "with mp.Pool(2) as pool: pool.starmap(train, [(10**9, True)] * 3)",
        "from concurrent.futures import ProcessPoolExecutor\n"
        "ProcessPoolExecutor(1).submit(train, cut=True).result()",
        "step(); p = mp.Process(target=train, args=(10**9, True)); p.start(); p.join()",
    ],
    ids=["processes", "pool", "executor", "after a step in the parent"],
)
def test_forked_children_are_watched_and_stopped(project, code):
    result = project.run(f"import multiprocessing as mp; mp.set_start_method('fork')\n{code}")
    assert project.findings == [("graph-cut", CUT_LINE, [])]
    assert (project.report["incomplete"], "Traceback" in result.err) == (None, False)


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=slow)])
@pytest.mark.slow
def test_data_loaders_workers_are_not_watched(project, start):
    project.script(f"""\
        def is_watched(batch):
            return bool(torch.overrides._get_current_function_mode_stack())
        if __name__ == "__main__":
            options = dict(collate_fn=is_watched, multiprocessing_context="{start}")
            for watched in torch.utils.data.DataLoader(range(99), num_workers=1, **options):
                assert not watched
                step()
            """)
    assert project.command("train.py").code == 0


@slow
def test_mp_spawn(project):
    address = f"tcp://127.0.0.1:{free_port()}"
    project.script(f"""\
        import torch.distributed as dist
        def work(rank):
            dist.init_process_group("gloo", "{address}", rank=rank, world_size=2)
            while True:
                step(cut=rank == 1)
                dist.barrier()
        if __name__ == "__main__":
            torch.multiprocessing.spawn(work, nprocs=2)
    """)
    assert project.command("train.py").code == 1
    assert_rank_one_is_blamed(project)


@slow
def test_lightning_on_two_devices(project):
    project.script("""\
        import lightning
        class Task(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.head = head
            def training_step(self, batch):
                out = self.head(batch)
                return out.square().mean() + (out.abs().mean().item() if self.global_rank else 0)
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)
        trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", logger=False)
        trainer.fit(Task(), torch.utils.data.DataLoader(torch.randn(4000, 4)))
    """)
    assert project.command("train.py").code == 1
    assert [(rule, ranks) for rule, _, ranks in project.findings] == [("graph-cut", [1])]


@pytest.mark.parametrize("ranks", [2, pytest.param(8, marks=slow)])
def test_torchrun_as_the_command(project, ranks):
    project.write({"best.pt": "good"})
    project.script(CUT_ON_RANK_ONE)
    result = project.command("--", sys.executable, *torchrun(ranks), "train.py")
    assert (result.code, "Traceback" in result.err) == (1, False)
    assert_rank_one_is_blamed(project)
    assert (project / "best.pt").read_text() == "good"


@slow
@pytest.mark.parametrize(
    ("ranks", "launcher"), [(8, "torch.distributed.run"), (2, "torch.distributed.launch")]
)
def test_torchrun_as_the_parent(project, ranks, launcher):
    project.write({"best.pt": "good"})
    wants_local_rank = "assert sys.argv[1] == '--local-rank=' + os.environ['LOCAL_RANK']\n"
    project.script(wants_local_rank * launcher.endswith("launch") + CUT_ON_RANK_ONE)
    fresh(*torchrun(ranks, launcher), *RUN, "train.py", cwd=project.folder)
    assert_rank_one_is_blamed(project)
    assert (project / "best.pt").read_text() == "good"


@slow
def test_two_machines_meet_through_torchruns_store(project):
    project.script(CUT_ON_RANK_ONE)
    launch = [sys.executable, *torchrun(1), "--nnodes", "2"]
    (project / "other").mkdir()
    machines = [
        subprocess.Popen([*launch, "--node-rank", str(n), *RUN, project / "train.py"], cwd=folder)
        for n, folder in enumerate([project.folder, project / "other"])
    ]
    assert [machine.wait(240) for machine in machines] == [1, 1]
    assert_rank_one_is_blamed(project)


@slow
def test_accelerate_launch(project):
    project.script("""\
        import accelerate
        accelerator = accelerate.Accelerator(cpu=True)
        while True:
            step(cut=accelerator.process_index == 1)
            accelerator.wait_for_everyone()
    """)
    options = ["--multi_gpu", "--num_processes=2", "--main_process_ip=127.0.0.1"]
    launch = [BIN / "accelerate", "launch", *options, f"--main_process_port={free_port()}"]
    assert project.command("--", *launch, "train.py").code == 1
    assert_rank_one_is_blamed(project)


@slow
@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
@pytest.mark.parametrize("is_parent", [True, False])
def test_mpirun(project, is_parent):
    project.script("train(cut=os.environ['OMPI_COMM_WORLD_RANK'] == '1')")
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2"]
    mpirun += ["--mca", "oob_tcp_if_include", "lo", sys.executable]
    if is_parent:
        subprocess.run([*mpirun, *RUN, "train.py"], cwd=project.folder, timeout=240)
    else:
        project.command("--", *mpirun, "train.py")
    assert_rank_one_is_blamed(project)


@pytest.mark.parametrize(
    ("rank", "others"),
    [("RANK", {}), pytest.param("SLURM_PROCID", {"SLURM_STEP_NUM_TASKS": "2"}, marks=slow)],
)
@pytest.mark.slow
def test_ranks_that_only_have_a_number_merge_and_exit_alike(project, rank, others):
    project.script(f"rank = int(os.environ['{rank}']); time.sleep(1 - rank); train(cut=rank)")
    ranks = [project.start("train.py", **{rank: str(n)}, **others) for n in (0, 1)]
    assert [each.wait(240) for each in ranks] == [1, 1]
    assert_rank_one_is_blamed(project)
    assert not (project / ".gradproof").exists()


def test_an_empty_rank_is_no_rank(project):
    project.script("train()")
    assert project.command("train.py", RANK="", WORLD_SIZE="").code == 0


@slow
def test_two_runs_in_one_torchrun(project):
    project.script("train(cut=sys.argv[1] == os.environ['RANK'])")
    runs = [f'"{sys.executable}" -m gradproof run -o {n}.json train.py {n}' for n in (0, 1)]
    fresh(*torchrun(), "--no-python", "sh", "-c", "; ".join([*runs, "true"]), cwd=project.folder)
    for n in (0, 1):
        (finding,) = json.loads((project / f"{n}.json").read_text())["findings"]
        assert finding["ranks"] == [n]


@slow
@pytest.mark.parametrize("is_parent", [True, False])
def test_after_a_restart_the_last_attempt_counts(project, is_parent):
    project.script("train(2); assert os.environ['TORCHELASTIC_RESTART_COUNT'] == '1'; train()")
    launch = [*torchrun(), "--max-restarts", "1"]
    if is_parent:
        result = fresh(*launch, *RUN, "train.py", cwd=project.folder)
    else:
        result = project.command("--", sys.executable, *launch, "train.py")
    assert (result.code, project.report["status"], project.report["steps"]) == (0, "clean", 10)


def notebook(*cells):
    import nbformat.v4 as v4

    return v4.writes(
        v4.new_notebook(cells=[v4.new_markdown_cell("# Title"), *map(v4.new_code_cell, cells)])
    )


@pytest.mark.slow
def test_a_notebook_runs_with_its_magics_and_the_cell_and_line_are_named(project):
    cells = [
        "%env WHO=me\n!touch shell-ran\nopen('shell-ran')",
        f"%%time\n{PRELUDE}",
        "%time train(cut=True)",
    ]
    project.write({"train.ipynb": notebook(*cells)})
    before = (project / "train.ipynb").read_bytes()
    assert project.command("train.ipynb").code == 1
    where = project.report["findings"][0]["location"]
    assert (where["file"], where["line"]) == (f"{project / 'train.ipynb'}:cell 3", CUT_LINE + 1)
    assert "hidden.data" in where["source"]
    assert (project / "train.ipynb").read_bytes() == before


def test_a_notebook_that_fails_or_is_damaged_says_so(project):
    project.write({"a.ipynb": notebook("\nx = 1\n1 / 0", "open('later', 'w')"), "b.ipynb": "{"})
    assert project.command("a.ipynb").code == 3
    assert 'cell 2", line 3' in project.report["script_error"]
    assert not (project / "later").exists()
    result = project.command("b.ipynb")
    assert (result.code, "is not a notebook that can be read" in result.err) == (2, True)


@slow
def test_a_rank_that_fails_in_the_real_run_does_not_wait_for_the_others(project):
    project.script("train(12); assert os.environ['RANK'] == '0', 'only here'; time.sleep(3600)")
    assert fresh(*torchrun(), *RUN, "--keep-going", "train.py", cwd=project.folder).code == 1
    assert "only here" in project.report["script_error"]
    assert sorted(path.name for path in project.folder.iterdir()) == ["report.json", "train.py"]
