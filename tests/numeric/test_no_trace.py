"""The checks leave everything as they found it."""

import contextlib
import copy
import gc
import random
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from torch import nn, randn

from gradproof import compare, influence, verify

CHECKS = {
    "compare": lambda fn, x: compare(fn, lambda x: fn(x) * 1.001, x),
    "verify": verify,
    "verify, failing": lambda fn, x: verify(lambda x: fn(x) * x.sum().item(), x),
    "influence": influence,
}


class Restless(nn.Module):
    """Changes everything that a forward can."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout(0.2))
        self.register_buffer("mean", torch.zeros(2))
        self.calls, self.cache = 0, {}
        self.generator, self.numpy = torch.Generator(), np.random.default_rng(0)

    def forward(self, x):
        self.calls += 1
        self.mean = 0.9 * self.mean + x.detach().mean(0)
        self.cache["table"] = torch.rand(2, generator=self.generator)
        self.last = x.mul_(2)
        noise = random.random() + np.random.rand() + self.numpy.random()
        return self.layers(x * self.calls + self.cache["table"]) * noise


def snapshot(model, x):
    tensors = [x, *model.state_dict(keep_vars=True).values()]
    return {
        "tensors": [(id(t), t.dtype, t.tolist(), t._version, t.requires_grad) for t in tensors],
        "grads": [None if t.grad is None else t.grad.tolist() for t in tensors],
        "attributes": (sorted(vars(model)), model.calls, dict(model.cache)),
        "random": (torch.get_rng_state().tolist(), random.getstate(), str(np.random.get_state())),
        "generators": (model.generator.get_state().tolist(), model.numpy.bit_generator.state),
        "torch": (torch.get_default_dtype(), torch.finfo, torch.is_grad_enabled()),
        "apply": [vars(base).get("apply") for base in torch.autograd.Function.__mro__],
    }


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("crashes", [False, True])
def test_nothing_changes(check, crashes):
    model, x = Restless(), randn(4, 2)
    model.layers[0].weight.grad = randn(2, 2)
    before = snapshot(model, x)
    with pytest.raises(IndexError) if crashes else contextlib.nullcontext():
        result = CHECKS[check](lambda x: model(x)[9 if crashes else 0], x)
        assert "inconclusive" not in str(result)
    assert snapshot(model, x) == before


@pytest.mark.parametrize("check", CHECKS)
def test_copies_are_freed_without_waiting_for_the_garbage_collector(check):
    layer, copies = nn.Linear(2, 2), []

    def remembering(x):
        copies.append(weakref.ref(x))
        return layer(x)

    gc.disable()
    try:
        CHECKS[check](remembering, randn(4, 2))
        assert copies and not any(reference() is not None for reference in copies)
    finally:
        gc.enable()


def test_tensors_rebound_in_closures_and_dicts_are_put_back():
    total, state = torch.zeros(3), {"ema": torch.zeros(3)}
    originals = total, state["ema"]

    def fn(x):
        nonlocal total
        total += x.detach()
        state["ema"] = state["ema"] + x.detach()
        return x * total * state["ema"]

    assert verify(fn, randn(3))
    assert total is originals[0] and state["ema"] is originals[1]
    assert not total.any()


def test_a_pending_backward_is_not_disturbed():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh()), randn(4, 3)
    twin = copy.deepcopy(model)
    hidden = model(x)
    assert verify(model, hidden)
    hidden.sum().backward()
    twin(x).sum().backward()
    assert torch.equal(model[0].weight.grad, twin[0].weight.grad)


FIRST_IMPORT_OF_THE_COMPILER = """
import sys, torch, gradproof
from torch.utils.checkpoint import checkpoint

class Double(torch.autograd.Function):
    forward = backward = staticmethod(lambda ctx, x: 2 * x)

def f(x, rate=0.5):
    return Double.apply(x).clamp(min=torch.finfo(x.dtype).eps) * rate

x = torch.ones(3, requires_grad=True)
assert "torch._dynamo" not in sys.modules
assert gradproof.verify(lambda x: checkpoint(f, x, use_reentrant=False), x).verdict == "correct"
assert "torch._dynamo" in sys.modules
assert torch.compile(f, backend="eager", fullgraph=True)(x).equal(f(x))
"""


@pytest.mark.slow
def test_a_compiler_that_is_first_imported_inside_works_afterwards():
    command = [sys.executable, "-c", FIRST_IMPORT_OF_THE_COMPILER]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
