"""What every stack has to show: the same bits, a clean report, and a fault found at its line."""

import random
import warnings

import numpy
import torch
from scripts import MARKER

from gradproof.watcher import Options, Watcher

STEPS = 3


class Net(torch.nn.Module):
    """Two layers, with a cut between them if `fault` is set."""

    def __init__(self, fault=False, body=None):
        super().__init__()
        layers = torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Dropout(0.1)
        self.body = body or torch.nn.Sequential(*layers)
        self.head = torch.nn.Linear(4, 1)
        self.fault = fault

    def forward(self, x):
        return self.head(cut(self.body(x), self.fault)).square().mean()


def cut(hidden, fault):
    if fault:
        return hidden.detach()  # fault: graph-cut
    return hidden


def fit(model, loss=None, optimizer=None):
    """The plain training loop. Returns all that it computed."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    losses = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        value = (model if loss is None else loss)(torch.randn(8, 4))
        value.backward()
        optimizer.step()
        losses.append(value.detach())
    return losses, state_of(model)


def state_of(model):
    return model.state_dict(), [parameter.grad for parameter in model.parameters()]


def seeded(program, *arguments):
    """The program's result, and the state that it left the random generators in."""
    torch.manual_seed(0)
    numpy.random.seed(0)
    random.seed(0)
    with warnings.catch_warnings(action="ignore"):
        result = program(*arguments)
    return result, torch.get_rng_state(), numpy.random.random(), random.random()


def watched(program, *arguments, eager=False):
    with Watcher(Options(eager=eager)) as watcher:
        result = seeded(program, *arguments)
    assert watcher.report.internal_error is None, watcher.report.internal_error
    return result, watcher.report


def assert_invisible(program, *arguments, eager=False):
    """Watching changes no bit of what the program returns. Gives the report."""
    expected = seeded(program, *arguments)
    result, report = watched(program, *arguments, eager=eager)
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)
    return report


def assert_clean(report):
    assert report.status == "clean", report


def assert_located(report):
    """There is one alarm, on a line that is marked with its rule."""
    alarms = [finding for finding in report.findings if finding.fails]
    assert len(alarms) == 1, report
    marker = MARKER.search(alarms[0].location.source.splitlines()[0])
    assert marker and alarms[0].rule in marker[1].split("|"), report
    return alarms[0]


def assert_supported(train, steps=STEPS, eager=False):
    """`train(fault)` passes all three checks. Gives the healthy run's report."""
    report = assert_invisible(train, False, eager=eager)
    assert_clean(report)
    assert report.steps == steps
    assert any(parameter.state == "updated" for parameter in report.parameters), report
    assert_located(assert_invisible(train, True, eager=eager))
    return report
