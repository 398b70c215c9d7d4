"""Several processes, started by the real launchers, with gloo on loopback."""

import json
import subprocess
import sys

import projects
import pytest

SCRIPT = """\
import os, sys, torch, torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

wrapper, fault = sys.argv[1:]
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 8)
        self.middle = nn.Linear(8, 8)
        self.last = nn.Linear(8, 2)

    def forward(self, x):
        h = self.first(x).tanh()
        h = h.detach() if fault == "cut" else h
        return self.last(h if fault == "unused" else self.middle(h))

model = Net()
if wrapper == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
else:
    for module in (*model.children(), model):
        fully_shard(module)
optimizer = torch.optim.Adam(model.parameters())
torch.manual_seed(rank)
for step in range(4 if fault == "none" else 10**9):
    out = model(torch.randn(5, 4))
    loss = out.square().mean()
    if fault == "one" and rank == 1:
        loss = loss + out.abs().mean().item()
    if fault == "crash" and rank == 1 and step == 1:
        raise ValueError("only here")
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
with open(f"weights{rank}.txt", "a") as file:
    shards = (getattr(p, "to_local", lambda: p)() for p in model.parameters())
    print([shard.tolist() for shard in shards], file=file)
dist.destroy_process_group()
"""
RUN = ["-m", "gradproof", "run", "--output-format", "json"]


def torchrun(folder, *command):
    (folder / "train.py").write_text(SCRIPT)
    launcher = [sys.executable, *projects.torchrun()]
    return subprocess.run([*launcher, *command], cwd=folder, capture_output=True, timeout=180)


def report_of(folder, *arguments):
    done = torchrun(folder, *RUN, "train.py", *arguments)
    report = json.loads(done.stdout)  # one report, and nothing else
    assert (done.returncode == 0) == (report["status"] == "clean")
    return report


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@pytest.mark.slow
def test_healthy_ranks_are_clean_and_unchanged(tmp_path, wrapper):
    report = report_of(tmp_path, wrapper, "none")
    assert (report["status"], report["steps"]) == ("clean", 4)
    assert [p["state"] for p in report["parameters"]] == ["updated"] * 6
    torchrun(tmp_path, "train.py", wrapper, "none")
    for rank in (0, 1):
        watched, plain = (tmp_path / f"weights{rank}.txt").read_text().splitlines()
        assert watched == plain


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_cut_is_found(tmp_path, wrapper):
    (finding,) = report_of(tmp_path, wrapper, "cut")["findings"]
    assert "h.detach()" in finding["location"]["source"]
    assert (finding["parameters"], finding["ranks"]) == (["first.weight", "first.bias"], [])


def test_ranks_stop_together_and_a_finding_names_its_rank(tmp_path):
    report = report_of(tmp_path, "ddp", "one")
    assert report["steps"] == 10
    assert [(f["rule"], f["ranks"]) for f in report["findings"]] == [("graph-cut", [1])]


@pytest.mark.slow
def test_the_unfinished_reduction_is_explained(tmp_path):
    report = report_of(tmp_path, "ddp", "unused")
    assert "Expected to have finished reduction" in report["script_error"]
    (finding,) = report["findings"]
    assert finding["parameters"] == ["middle.weight", "middle.bias"]
    assert "self.middle = " in finding["location"]["source"]


@pytest.mark.slow
def test_a_crash_on_one_rank_hangs_nobody(tmp_path):
    report = report_of(tmp_path, "ddp", "crash")
    assert report["status"] == "script-failed"
    assert report["script_error"].startswith("On rank 1") and "only here" in report["script_error"]
