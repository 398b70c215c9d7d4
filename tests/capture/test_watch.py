"""`watch()`, its report, and what it leaves behind."""

import gc
import subprocess
import sys
import threading
import tracemalloc
import weakref

import pytest
import torch
from torch import nn

import gradproof
from gradproof._torch import private
from gradproof.capture.forward import recorder

OUR_FILES = tracemalloc.Filter(True, f"{gradproof.__path__[0]}/*")


class Net(nn.Module):
    def __init__(self, between=lambda h: h):
        super().__init__()
        self.encoder, self.head, self.between = nn.Linear(3, 4), nn.Linear(4, 1), between

    def forward(self, x):
        hidden = self.encoder(x).tanh()
        return self.head(self.between(hidden))


def train(model, steps=3):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(8, 3)).square().mean().backward()
        optimizer.step()


def watched(model, **options):
    with gradproof.watch(**options) as watcher:
        train(model)
    return watcher.report


def test_a_clean_report_shows_what_was_proved():
    model = Net(lambda h: h - h.max().detach())
    model.head.bias.requires_grad_(False)
    report = watched(model)
    assert (report.status, report.steps, report.findings) == ("clean", 3, [])
    assert report.deliberate_stops == 1
    assert {p.name: p.state for p in report.parameters} == {
        "encoder.weight": "updated",
        "encoder.bias": "updated",
        "head.weight": "updated",
        "head.bias": "frozen",
    }
    assert report.parameters[0].gradient_norms[-1] == pytest.approx(
        model.encoder.weight.grad.norm()
    )
    report.raise_for_findings()


def test_a_rate_of_zero_is_not_called_an_update():
    model = Net()
    with gradproof.watch() as watcher:
        model(torch.ones(3)).backward()
        torch.optim.SGD(model.parameters(), lr=0.0).step()
    assert {p.state for p in watcher.report.parameters} == {"reached"}


def test_a_finding_has_the_span_and_the_starved():
    report = watched(Net(lambda h: h.detach()))
    (finding,) = report.findings
    where = finding.location
    assert where.source[where.column - 1 : where.end_column - 1] == "h.detach()"
    assert finding.parameters == ["encoder.weight", "encoder.bias"]
    assert [(flow.source, flow.target) for flow in report.flow if flow.cut] == [("encoder", "head")]
    with pytest.raises(gradproof.GradientError, match="2 parameters get no gradient"):
        report.raise_for_findings()


def test_a_path_leads_to_the_loss_or_to_the_cut():
    def lines(path):
        return [step.location.source.strip() for step in path.lines]

    path = watched(Net()).path("encoder.weight")
    assert path.reached
    assert lines(path)[:2] == [
        "hidden = self.encoder(x).tanh()",
        "return self.head(self.between(hidden))",
    ]
    assert "backward()" in lines(path)[-1]
    report = watched(Net(lambda h: h.data))
    assert not report.path("encoder.bias").reached
    assert "h.data" in lines(report.path("encoder.bias"))[-1]
    with pytest.raises(ValueError, match="did you mean 'encoder.weight'"):
        report.path("encoder.wieght")


def test_an_ignore_comment_silences_its_rule_only():
    assert watched(Net(lambda h: h.detach())).status == "findings"  # gradproof: ignore[broadcast]
    assert watched(Net(lambda h: h.detach())).findings == []  # gradproof: ignore[graph-cut]


def test_an_ignore_comment_covers_its_statement_and_is_not_a_string():
    model = Net(
        lambda h: h.detach(),
    )  # gradproof: ignore[graph-cut]
    assert watched(model).findings == []
    assert watched(Net(lambda h: "# gradproof: ignore[graph-cut]" and h.detach())).findings


def test_nothing_watched_is_never_clean():
    with gradproof.watch() as watcher:
        Net()(torch.ones(3))
    assert watcher.report.status == "nothing-watched"


def test_code_that_never_steps_is_not_blamed_for_it():
    model = Net()
    with gradproof.watch() as watcher:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.ones(3)).backward()
    assert watcher.report.status == "clean"


def test_a_cut_is_found_with_no_optimizer():
    model = Net(lambda h: h.detach())
    with gradproof.watch() as watcher:
        model(torch.ones(3)).backward()
    assert [finding.rule for finding in watcher.report.findings] == ["graph-cut"]


def state_of_torch():
    hooks = sys.modules["torch.optim.optimizer"]
    owners = [torch, torch.autograd, torch.overrides, torch.utils, nn.Parameter, threading.Thread]
    owners += [torch.optim.Optimizer, type(torch.autograd.Variable), torch._dynamo.eval_frame]
    owners += [torch.autograd.function._SingleLevelFunction]
    return (
        [{name: id(value) for name, value in vars(o).items() if callable(value)} for o in owners],
        len(hooks._global_optimizer_pre_hooks) + len(hooks._global_optimizer_post_hooks),
        torch._C._len_torch_function_stack(),
        list(sys.meta_path),
        sys.getprofile(),
    )


def test_an_exception_removes_every_hook():
    watched(model := Net())
    before = state_of_torch()
    with pytest.raises(KeyError), gradproof.watch() as watcher:
        train(model)
        raise KeyError("mine")
    assert state_of_torch() == before
    assert watcher.report.status == "script-failed"
    assert not weakref.getweakrefs(model.head.weight)


def test_nested_watches_may_end_in_any_order():
    watched(Net())
    before = state_of_torch()
    with gradproof.watch(steps=1) as outer, gradproof.watch() as inner:
        train(Net(lambda h: h.detach()))
    assert state_of_torch() == before
    assert (outer.report.steps, inner.report.steps) == (1, 3)
    assert outer.report.findings[0].location == inner.report.findings[0].location


@pytest.mark.parametrize("by_optimizer", [True, False])
def test_after_the_last_watched_step_nothing_calls_gradproof(by_optimizer):
    model, calls = Net(), []

    def work():
        train(model) if by_optimizer else [model(torch.ones(3)).backward() for _ in range(3)]

    with gradproof.watch(steps=2) as watcher:
        work()
        sys.setprofile(lambda frame, *_: calls.append(frame.f_code.co_filename))
        try:
            work()
        finally:
            sys.setprofile(None)
    assert watcher.report.steps == 2
    assert calls and not [file for file in calls if file.startswith(gradproof.__path__[0])]


@pytest.mark.parametrize(
    "broken",
    [
        "_torch.stats.norms",
        "capture.backward.edge_hooks.EdgeHooks._measure",
        "capture.forward.recorder.link",
        "capture.forward.fast_path.record",
    ],
)
def test_our_own_failure_leaves_training_alone(monkeypatch, broken):
    def weights():
        torch.manual_seed(0)
        train(model := Net())
        return model.head.weight

    plain = weights()
    monkeypatch.setattr(f"gradproof.{broken}", lambda *_: 1 / 0)
    with pytest.warns(RuntimeWarning, match="stopped watching"), gradproof.watch() as watcher:
        assert torch.equal(weights(), plain)
    assert watcher.report.status == "internal-error"
    assert "ZeroDivisionError" in watcher.report.internal_error


def test_past_the_largest_trace_it_stops_and_says_so(monkeypatch):
    monkeypatch.setattr(recorder, "DEEPEST_GRAPH", 2)
    report = watched(Net())
    assert report.status == "incomplete"
    assert "operations deep" in report.incomplete


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_fault_is_found_on_a_gpu():
    with torch.device("cuda"):
        assert watched(Net()).status == "clean"
        assert [f.rule for f in watched(Net(torch.round)).findings] == ["zero-gradient"]


def test_no_activation_is_kept_alive():
    storages = []

    def remember(h):
        storages.append(weakref.ref(h.untyped_storage()))
        return h

    gc.disable()
    try:
        with gradproof.watch():
            train(Net(remember))
            assert [storage() for storage in storages] == [None] * 3
    finally:
        gc.enable()


def test_memory_is_flat_with_carried_state_and_fresh_inputs():
    cell, state, total = nn.GRUCell(2, 2), torch.zeros(1, 2), torch.zeros(())
    optimizer = torch.optim.SGD(cell.parameters(), lr=0.01)
    sizes = []
    with gradproof.watch() as watcher:
        tracemalloc.start()
        for step in range(401):
            state = cell(torch.randn(1, 2, requires_grad=True), state.detach())
            optimizer.zero_grad()
            state.sum().backward()
            optimizer.step()
            total = total + state.detach().sum()
            if step in (150, 400):
                gc.collect()
                ours = tracemalloc.take_snapshot().filter_traces([OUR_FILES])
                sizes.append(sum(trace.size for trace in ours.traces))
        tracemalloc.stop()
    assert watcher.report.status == "clean"
    assert sizes[1] - sizes[0] < 20_000


@pytest.mark.slow
def test_a_very_deep_graph_is_freed_without_overflowing_the_stack():
    code = """if True:
        import torch, gradproof
        def unroll(y):
            for _ in range(40_000):
                y = y * 1.0
            return y
        x = torch.ones(1, requires_grad=True)
        unseen = unroll(x)
        with gradproof.watch() as watched:
            unroll(x)
            outlives = unroll(x)
            (outlives + unseen).backward()
        del outlives, unseen
        print(watched.report.status)
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "clean\n"), done.stderr


def test_a_bad_step_count_is_refused():
    with pytest.raises(ValueError, match="steps: expected a positive integer"):
        gradproof.watch(steps=0)


def test_a_nan_comes_with_its_inputs_and_its_count():
    x = torch.tensor([-4.0, 9.0, -1.0], requires_grad=True)
    with gradproof.watch() as watcher:
        torch.where(x > 0, x**0.5, x).sum().backward()
    (finding,) = watcher.report.findings
    assert finding.details == ["2 of 3 gradients of pow are not finite, where the input is -4, -1"]
    assert "branch not taken" in finding.related[0].label


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_scripted_code_is_listed_as_unseen(jit):
    assert watched(Net()).unobserved == private.MISSING
    *_, note = watched(Net(jit.script(nn.Tanh()))).unobserved
    assert "TorchScript" in note
