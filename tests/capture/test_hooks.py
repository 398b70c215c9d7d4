"""The hooks through which checks measure a run."""

from collections import Counter

import pytest
import torch

import gradproof
from gradproof.capture import session
from gradproof.capture.check import Check
from gradproof.config import Settings
from gradproof.watcher import Options, Watcher


def train(steps, cut=False):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        hidden = model[0](torch.randn(4, 3)).tanh_()
        model[1](hidden.detach() if cut else hidden).square().mean().backward()
        optimizer.step()


@pytest.fixture
def calls(monkeypatch):
    """Counts the calls of each hook of one more check."""
    counts = Counter()

    def counting(hook):
        return lambda self, *args: counts.update([hook])

    hooks = (
        "operation write before_backward after_backward before_step after_step before_stop finish"
    )
    body = {hook: counting(hook) for hook in hooks.split()}
    kind = type("Counting", (Check,), {**body, "operations": {"tanh"}, "rules": ["broadcast"]})
    monkeypatch.setattr(session, "all_checks", lambda: [kind])
    return counts


def test_a_guard_reports_every_step_and_the_operations_of_recorded_ones(calls):
    with gradproof.guard(steps=4):
        train(30)
    every_step = dict.fromkeys(["before_backward", "after_backward", "before_step"], 30)
    assert calls == {"operation": 4, "write": 4, **every_step, "after_step": 30, "finish": 1}


def test_only_a_program_that_is_stopped_gets_before_stop(calls):
    with Watcher(Options(steps=2, stops_program=True)):
        train(5)
    assert (calls["before_stop"], calls["after_step"]) == (1, 2)


def test_a_check_whose_rules_are_ignored_does_not_run(calls):
    with Watcher(Options(settings=Settings(ignore=frozenset({"broadcast"})))):
        train(2)
    assert not calls


def test_a_check_that_fails_costs_only_that_check(monkeypatch):
    class Broken(Check):
        subject = "the moon"

        def after_backward(self, call):
            raise ValueError("no such phase")

    monkeypatch.setattr(session, "all_checks", lambda: [Broken])
    with gradproof.watch() as watched:
        train(5, cut=True)
    report = watched.report
    assert [finding.rule for finding in report.findings] == ["graph-cut"] and report.steps == 5
    (line,) = report.unobserved
    assert line.startswith("the moon: this check failed") and "no such phase" in line


def test_a_check_can_hear_operations_between_recorded_steps(monkeypatch):
    heard = []

    class Listening(Check):
        operations = {"tanh"}

        def after_step(self, step):
            if step.step.number == 20:
                self.context.listen()

        def operation(self, call):
            heard.append(self.trace.step)

    monkeypatch.setattr(session, "all_checks", lambda: [Listening])
    with gradproof.guard(steps=2) as guarded:
        train(30)
    assert heard == [1, 2, 21] and guarded.report.status == "clean"
