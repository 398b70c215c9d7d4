"""The path of a GPU, on a CPU: numbers come late, nobody waits for them, and verdicts stay."""

import contextlib
import runpy
from pathlib import Path

import pytest
import torch
from late_faults import Run
from late_readings import lagging

import gradproof

CORPUS = Path(__file__).parents[1] / "corpus"
SCRIPTS = [
    script
    for script in sorted([*CORPUS.glob("starter/faulty/*.py"), *CORPUS.glob("updates/*/*.py")])
    if "torch.distributed" not in script.read_text()  # it can't start twice in one process
]


@pytest.mark.parametrize(("context", "first"), [(gradproof.watch, 0), (gradproof.guard, 12)])
def test_a_step_does_not_wait_for_the_device(context, first):
    run = Run()
    with lagging() as device, context():
        for steps in (first, 50):
            device.waits = 0
            run.train(steps)
        assert device.waits == 0 and device.begun > 100


def verdict(script):
    with contextlib.suppress(Exception), gradproof.watch() as watched:
        runpy.run_path(str(script), run_name="__main__")
    report = watched.report
    return report.status, [(f.rule, f.severity, f.location.line, f.step) for f in report.findings]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_the_verdict_is_the_same(script):
    with torch.enable_grad():
        prompt = verdict(script)
    with torch.enable_grad(), lagging():
        assert verdict(script) == prompt


def test_it_steps_aside_while_a_cuda_graph_is_captured(monkeypatch):
    for name in ("capture_begin", "capture_end"):
        monkeypatch.setattr(torch.cuda.CUDAGraph, name, lambda graph: None)
    run = Run()
    with lagging() as device, gradproof.watch() as watched:
        run.train(3)
        torch.cuda.CUDAGraph.capture_begin(None)
        begun = device.begun
        run.train(1)
        assert device.begun == begun and not torch.overrides._get_current_function_mode_stack()
        torch.cuda.CUDAGraph.capture_end(None)
        run.train(2)
    assert (watched.report.status, watched.report.steps) == ("clean", 5)
    assert watched.report.unobserved == ["the replays of CUDA graphs"]
