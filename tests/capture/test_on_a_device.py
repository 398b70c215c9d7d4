"""Under `--simdevice`: numbers come late, nobody waits for them, and verdicts stay."""

import contextlib
import re
import runpy
from pathlib import Path

import pytest
import torch
from late_faults import Run

import gradproof
from gradproof._torch import private

CORPUS = Path(__file__).parents[1] / "corpus"
pytestmark = pytest.mark.device


def scripts():
    """Without those that can't start twice in one process, or need the CPU."""
    found = sorted([*CORPUS.glob("starter/faulty/*.py"), *CORPUS.glob("updates/*/*.py")])
    found = [each for each in found if not re.search("distributed|cpu|numpy", each.read_text())]
    return [
        pytest.param(each, id=each.stem, marks=[pytest.mark.slow] * bool(number % 5))
        for number, each in enumerate(found)
    ]


@pytest.mark.parametrize(("context", "first"), [(gradproof.watch, 0), (gradproof.guard, 12)])
def test_a_step_does_not_wait_for_the_device(context, first, device):
    run = Run()
    with context() as watched:
        for steps in (first, 30):
            with device.waits() as waits:
                run.train(steps)
    assert not waits and watched.report.status == "clean"


def verdict(script):
    with contextlib.suppress(Exception), torch.enable_grad(), gradproof.watch() as watched:
        runpy.run_path(str(script), run_name="__main__")
    report = watched.report
    return report.status, [(f.rule, f.severity, f.location.line, f.step) for f in report.findings]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("script", scripts())
def test_the_verdict_is_that_on_a_cpu(script, device):
    on_the_device = verdict(script)
    with torch.device("cpu"):
        assert verdict(script) == on_the_device


@pytest.mark.parametrize("name", ["cuda.CUDAGraph", "xpu.XPUGraph", "accelerator.Graph"])
def test_it_steps_aside_while_a_graph_is_captured(name, monkeypatch, device):
    graph = private.lookup(name) or pytest.skip(f"this PyTorch has no {name}")
    for method in ("capture_begin", "capture_end"):
        monkeypatch.setattr(graph, method, lambda graph: None)

    def launches():
        before = device.kernels()
        run.train(1)
        return device.kernels() - before

    run = Run()
    run.train(1)
    plain = launches()
    with gradproof.watch() as watched:
        assert launches() > plain
        graph.capture_begin(None)
        assert launches() == plain
        graph.capture_end(None)
        run.train(2)
    assert (watched.report.status, watched.report.steps) == ("clean", 3)
    assert watched.report.unobserved == ["the replays of CUDA graphs"]


@pytest.mark.parametrize("where", ["cpu", "sim"])
@pytest.mark.parametrize("how", ["grad", "backward"])
@pytest.mark.parametrize(("power", "rules"), [(3, []), (2, ["wrong-backward"])])
def test_a_backward_that_calls_autograd_is_checked(power, rules, how, where, device):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, scale):
            ctx.save_for_backward(x, scale)
            return x**3 * scale

        @staticmethod
        def backward(ctx, gradient):
            with torch.enable_grad():
                inputs = [each.detach().requires_grad_() for each in ctx.saved_tensors]
                again = torch.cat([each**power for each in inputs[0].chunk(2)]) * inputs[1]
                if how == "grad":
                    return torch.autograd.grad(again, inputs, gradient)
                again.backward(gradient)
                return inputs[0].grad, inputs[1].grad

    x, scale = (torch.randn(size, device=where, requires_grad=True) for size in [(4, 3), 3])
    x.sum().backward()  # from now on, autograd refuses to run in a fork
    with gradproof.watch() as watched:
        Cube.apply(x * 2, scale).sum().backward()
    assert [each.rule for each in watched.report.findings] == rules
    assert not watched.report.unobserved
