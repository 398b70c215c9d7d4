"""The benchmarks' count of launches and waits, on code whose cost on a GPU is well known."""

import pytest
import torch
from device_counts import counting

X = torch.randn(4, 3)
DEVICE = X.device


@pytest.mark.parametrize(
    ("call", "launches", "waits"),
    [
        (lambda: X.T[1:].unsqueeze(0), 0, 0),
        (lambda: (X + 1).sum(), 2, 0),
        (lambda: X.sum().item(), 1, 1),
        (lambda: X.tolist(), 0, 1),
        (lambda: X[X > 0], 2, 1),
        (lambda: X[X.argmax(0)], 2, 0),
        (lambda: (X.cpu() + 1).nonzero().tolist(), 0, 1),
        (lambda: (X.cpu(), X + 1), 1, 1),
        (lambda: torch.arange(3, device="cpu").sum().item(), 0, 0),
        (lambda: torch.arange(3, device="cpu").to(DEVICE) + 1, 1, 1),
        (lambda: torch.arange(3, device="cpu").to(DEVICE, non_blocking=True) + 1, 1, 0),
        (lambda: torch.tensor([1, 2], device=DEVICE), 0, 1),
    ],
)
def test_counts(call, launches, waits):
    with counting() as counts:
        call()
    assert (counts.launches, counts.waits) == (launches, waits), counts


def test_backward_is_counted():
    x = X.clone().requires_grad_()
    total = x[x > 0].sum()
    with counting() as counts:
        total.backward()
    assert counts.launches >= 2
    assert counts.waits == 1


def test_an_lstm_cell_is_counted_as_fused_and_keeps_its_values():
    cell = torch.nn.LSTMCell(3, 2)
    state = torch.randn(4, 2), torch.randn(4, 2)

    def gradients(outputs):
        return outputs, torch.autograd.grad(outputs, list(cell.parameters()), state)

    with counting() as counts:
        outputs = cell(X, state)
    assert counts.launched == {"addmm": 2, "lstm_cell": 1}
    torch.testing.assert_close(gradients(outputs), gradients(cell(X, state)))
