"""ZeRO and the first FSDP, with the real libraries on two ranks."""

import json
from importlib.util import find_spec

import pytest
from projects import Project
from shell import forked

PROGRAM = """\
import os, sys, torch
from torch import nn
kind, cut = sys.argv[1], sys.argv[2] == "cut"
os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", LOCAL_SIZE="2", WORLD_SIZE="2")
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = nn.Linear(8, 16), nn.Linear(16, 16), nn.Linear(16, 1)
    def forward(self, x, labels=None):
        h = self.first(x).relu()
        h = h.detach() if cut else h
        return (self.third(self.second(h).tanh()).square().mean(),)

def with_fsdp(net, batches):
    from torch.distributed.fsdp import FullyShardedDataParallel, wrap
    policy = wrap.ModuleWrapPolicy({nn.Linear}) if "layers" in kind else None
    net = FullyShardedDataParallel(
        net, device_id=torch.device("cpu"), auto_wrap_policy=policy, use_orig_params="orig" in kind
    )
    optimizer = torch.optim.AdamW(net.parameters(), 1e-2)
    for x in batches:
        net(x)[0].backward()
        net.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
    return net

def with_zero(net, batches):
    import deepspeed
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it would be compiled
    zero = {"stage": int(kind[-1]), "reduce_bucket_size": 5000, "allgather_bucket_size": 5000}
    zero["stage3_param_persistence_threshold"] = 0
    config = {"train_batch_size": 32, "gradient_clipping": 1.0, "zero_optimization": zero}
    optimizer = torch.optim.AdamW(net.parameters(), 1e-2)
    if "trainer" in kind:
        from transformers import Trainer, TrainingArguments
        options = TrainingArguments(
            "out", per_device_train_batch_size=16, deepspeed=config, use_cpu=True, report_to=[],
            save_strategy="no", num_train_epochs=1, optim="adamw_torch", ddp_backend="gloo",
        )
        rows = [{"x": x} for x in torch.cat([batches, -batches]).flatten(0, 1)]
        Trainer(net, options, train_dataset=rows).train()
        return net
    engine, *_ = deepspeed.initialize(model=net, optimizer=optimizer, config=config)
    for x in batches:
        engine.backward(engine(x)[0])
        engine.step()
    return engine

def main(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1")
    meeting = "file://" + os.path.abspath(f"meeting-{os.getppid()}")
    torch.distributed.init_process_group("gloo", init_method=meeting, rank=rank, world_size=2)
    torch.manual_seed(0)
    net = Net()
    torch.manual_seed(rank + 1)
    net = (with_zero if "zero" in kind else with_fsdp)(net, torch.randn(12, 16, 8))
    with torch.no_grad():
        open(f"loss{rank}", "w").write(net(torch.ones(1, 8))[0].item().hex())
    torch.distributed.barrier()

torch.multiprocessing.start_processes(main, (), 2, start_method="fork")
"""
CUT_LINE = 11
has_deepspeed = pytest.mark.skipif(not find_spec("deepspeed"), reason="DeepSpeed is not installed")
KINDS = [
    "fsdp",
    pytest.param("fsdp-orig", marks=pytest.mark.slow),
    pytest.param("fsdp-layers", marks=pytest.mark.slow),
    "fsdp-orig-layers",
    *(
        pytest.param(kind, marks=[pytest.mark.slow, has_deepspeed])
        for kind in ("zero1", "zero2", "zero3", "trainer-zero2")
    ),
]


def check(tmp_path, *words):
    project = Project(tmp_path)
    project.write({"train.py": PROGRAM})
    forked("gradproof", "run", "-o", "report.json", *words, cwd=tmp_path)
    return json.loads((project / "report.json").read_text())


@pytest.mark.parametrize("kind", KINDS)
def test_healthy_training_is_clean_and_bit_identical(tmp_path, kind):
    report = check(tmp_path, "--keep-going", "train.py", kind, "whole")
    assert report["verdict"] == "ok", (report["findings"], report["script_error"])
    names = [f"{layer}.{n}" for layer in ("first", "second", "third") for n in ("weight", "bias")]
    states = {each["name"]: each["state"] for each in report["parameters"]}
    assert states == dict.fromkeys(names, "updated")
    assert all(each["gradient_norms"][-1] > 0 for each in report["parameters"])
    watched = (tmp_path / "loss0").read_text()
    (tmp_path / "loss0").unlink()
    assert forked("train", kind, "whole", cwd=tmp_path).code == 0
    assert (tmp_path / "loss0").read_text() == watched


@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_gets_its_line(tmp_path, kind):
    findings = check(tmp_path, "train.py", kind, "cut")["findings"]
    (finding,) = [each for each in findings if each["severity"] != "note"]
    assert (finding["rule"], finding["location"]["line"]) == ("graph-cut", CUT_LINE)
    assert sorted(finding["parameters"]) == ["first.bias", "first.weight"]
