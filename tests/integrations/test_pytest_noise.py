"""Tests break gradients on purpose. Those pass under `--gradproof`, and real faults still fail."""

import re

import pytest
from shell import forked

TESTS = """\
import unittest

import pytest
import torch
from torch import nn

x = torch.randn(6, 3)

def parts():
    model = nn.ModuleDict(dict(body=nn.Linear(3, 3), a=nn.Linear(3, 1), b=nn.Linear(3, 1)))
    return model.body, model.a, model.b, torch.optim.SGD(model.parameters(), lr=0.1)

def train(optimizer, loss):
    for _ in range(3):
        optimizer.zero_grad()
        loss().square().mean().backward()
        optimizer.step()

def test_fine_expects_no_graph():
    body, a, _, _ = parts()
    with pytest.raises(RuntimeError):
        a(body(x)).detach().sum().backward()

def test_fine_expects_a_freed_graph():
    loss = parts()[0](x).square().sum()
    loss.backward()
    with pytest.raises(RuntimeError):
        loss.backward()

def test_fine_expects_an_overwrite():
    h = parts()[0](x).exp()
    h += 1
    with pytest.raises(RuntimeError):
        h.sum().backward()

def test_fine_expects_a_leaf_to_refuse_a_write():
    with pytest.raises(RuntimeError):
        parts()[0].weight.add_(1)

def test_fine_expects_no_derivative():
    with pytest.raises(RuntimeError):
        torch.igamma(parts()[0](x).abs(), torch.ones(3)).sum().backward()

def test_fine_expects_an_anomaly():
    with pytest.raises(RuntimeError), torch.autograd.set_detect_anomaly(True):
        (0 * parts()[0](x)).sqrt().sum().backward()

def test_fine_expects_a_non_leaf_to_be_refused():
    with pytest.raises(ValueError):
        torch.optim.SGD([2 * parts()[0].weight], lr=0.1)

class Case(unittest.TestCase):
    def test_fine_expects_an_error_with_unittest(self):
        with torch.no_grad():
            loss = parts()[0](x).sum()
        self.assertRaises(RuntimeError, loss.backward)

    def test_fine_asserts_none_with_unittest(self):
        body, a, _, _ = parts()
        a(body(x).detach()).sum().backward()
        self.assertIsNone(body.weight.grad)

def test_fine_asserts_none_for_all():
    body, a, _, _ = parts()
    a(body(x).detach()).sum().backward()
    assert all(p.grad is None for p in body.parameters())

def test_fine_asserts_none_for_the_weight_alone():
    body, a, _, optimizer = parts()
    train(optimizer, lambda: a(body(x).detach()))
    assert body.weight.grad is None
    assert a.weight.grad is not None

def test_fine_asserts_none_for_an_input():
    given = x.clone().requires_grad_()
    parts()[0](given.detach()).sum().backward()
    assert given.grad is None

def test_fine_asserts_none_from_autograd_grad():
    body, a, _, _ = parts()
    loss = a(body(x).detach()).sum()
    assert torch.autograd.grad(loss, body.weight, allow_unused=True) == (None,)

def test_fine_asserts_zeros():
    given = x.clone().requires_grad_()
    given.round().sum().backward()
    assert not given.grad.any()

def test_fine_trains_one_head_and_never_calls_the_other():
    body, a, _, optimizer = parts()
    train(optimizer, lambda: a(body(x)))

def test_fine_trains_one_head_of_two_that_ran():
    body, a, b, optimizer = parts()
    train(optimizer, lambda: [head(body(x)) for head in (a, b)][0])

def test_fine_optimizes_one_head_alone():
    body, a, _, _ = parts()
    train(torch.optim.SGD(a.parameters(), lr=0.1), lambda: a(body(x)))

def test_faulty_cut():
    body, a, _, optimizer = parts()
    train(optimizer, lambda: a(body(x).detach()))

def test_faulty_cut_beside_an_assertion_on_another_layer():
    body, a, b, optimizer = parts()
    train(optimizer, lambda: a(body(x).detach()))
    assert b.weight.grad is None

def test_faulty_cut_after_an_expected_error():
    test_fine_expects_a_freed_graph()
    test_faulty_cut()

def test_faulty_nan():
    body, _, _, optimizer = parts()
    train(optimizer, lambda: (0 * body(x)).sqrt())
"""


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    folder = tmp_path_factory.mktemp("noise")
    (folder / "test_it.py").write_text(TESTS)
    plugin = ["--disable-plugin-autoload", "-p", "gradproof.integrations.pytest_plugin"]
    return forked("pytest", "-rA", *plugin, "--gradproof", cwd=folder).out


@pytest.mark.parametrize("name", re.findall(r"def (test_\w+)", TESTS))
def test_the_outcome(output, name):
    expected = "PASSED" if name.startswith("test_fine") else "FAILED"
    assert re.search(rf"^{expected} \S+::{name}\b", output, re.MULTILINE), output
