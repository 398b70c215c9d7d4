"""`compare` on what functions leave behind."""

import copy

import pytest
import torch
import torch.nn.functional as F
from numeric.known_gradients import mlp
from torch import nn, randn

from gradproof import compare

OPTIMIZERS = {
    "none": None,
    "SGD": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9),
    "AdamW": lambda parameters: torch.optim.AdamW(parameters, 0.1),
    "fused AdamW": lambda parameters: torch.optim.AdamW(parameters, 0.1, fused=True),
}


def stepping(model, optimizer, chunks, divisor):
    def step(x, y):
        for part, labels in zip(x.chunk(chunks), y.chunk(chunks), strict=True):
            (F.cross_entropy(model(part), labels) / divisor).backward()
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()

    return step


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("is_copied", [False, True])
@pytest.mark.parametrize("is_warm", [False, True])
def test_one_big_batch_or_accumulation(name, is_copied, is_warm):
    model, batch = mlp(nn.Tanh()), (randn(12, 4), torch.randint(3, (12,)))
    optimizer = OPTIMIZERS[name] and OPTIMIZERS[name](model.parameters())
    if is_warm:
        stepping(model, optimizer, 1, 1)(*batch)
    other, its_optimizer = copy.deepcopy((model, optimizer)) if is_copied else (model, optimizer)
    for ours, theirs in zip(model.parameters(), other.parameters(), strict=True):
        theirs.grad = None if ours.grad is None else ours.grad.clone()

    def state():
        held = optimizer.state_dict()["state"] if optimizer else {}
        return copy.deepcopy([model.state_dict(), [p.grad for p in model.parameters()], held])

    before, whole = state(), stepping(model, optimizer, 1, 1)
    result = compare(whole, stepping(other, its_optimizer, 3, 3), *batch)
    assert result.verdict == "round-off", result
    result = compare(whole, stepping(other, its_optimizer, 3, 1), *batch)
    assert result.verdict == "different", result
    torch.testing.assert_close(state(), before, rtol=0, atol=0)


def test_equal_losses_do_not_hide_unequal_gradients():
    layer = nn.Linear(4, 1)

    def step(scale):
        def run(x):
            loss = layer(x).square().mean()
            (scale * loss).backward()
            return loss.item()

        return run

    result = compare(step(1), step(24), randn(5, 4))
    assert result.differences[0].name == "gradient of layer.weight left in .grad"
    assert "g is 24 times f" in str(result)


def test_inputs_changed_in_place():
    x = randn(5)
    assert compare(lambda x: [x.mul_(2)].clear(), lambda x: [x.add_(x)].clear(), x)
    result = compare(torch.relu, torch.relu_, x)
    assert result.reason.startswith("the outputs agree, but the value left in input differs")


def test_running_statistics_are_compared():
    slow, fast = nn.BatchNorm1d(3, momentum=0.1), nn.BatchNorm1d(3, momentum=0.2)
    assert "value left in running_mean" in compare(slow, fast, randn(5, 3)).reason


def test_functions_that_leave_nothing_are_not_called_equal():
    assert compare(lambda x: None, lambda x: None, randn(3)).verdict == "inconclusive"
